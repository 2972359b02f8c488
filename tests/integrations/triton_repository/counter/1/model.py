"""Sends the numbers below `count` from a thread, and then ends as the parameter `ending` says."""

import json
import threading
import time
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb_utils

FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL


class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            count = pb_utils.get_input_tensor_by_name(request, "count").as_numpy().item()
            ending = json.loads(request.parameters()).get("ending", "flag")
            if ending == "raise":
                raise ValueError("as asked")
            threading.Thread(target=send, args=(request.get_response_sender(), count, ending)).start()


def send(sender, count, ending):
    for n in range(count):
        sender.send(number(n))
    if ending == "value":
        return sender.send(number(-1), FINAL)
    if ending.startswith("error"):
        sender.send(pb_utils.InferenceResponse(error=pb_utils.TritonError("as asked")), FINAL * (ending == "error"))
        return None if ending == "error" else sender.send(number(-1), FINAL)
    if ending != "flag":  # A file to make once the caller has left.
        while not sender.is_cancelled():
            time.sleep(0.005)
        Path(ending).touch()
    return sender.send(flags=FINAL)


def number(n):
    return pb_utils.InferenceResponse([pb_utils.Tensor("n", np.array([n], np.int32))])
