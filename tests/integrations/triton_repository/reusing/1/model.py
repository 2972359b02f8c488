"""Answers a batch of two from one buffer, and fails for 13. With the parameter `late`, it sends only at the end."""

import numpy as np
import triton_python_backend_utils as pb_utils

BUFFER = np.zeros((1, 1), np.int32)


class TritonPythonModel:
    def execute(self, requests):
        responses = map(answer, requests)
        if "late" in requests[0].parameters():
            responses = list(responses)
        for request, response in zip(requests, responses, strict=True):
            request.get_response_sender().send(response, pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)


def answer(request):
    BUFFER[:] = request.inputs()[0].as_numpy()
    if BUFFER.item() == 13:
        return pb_utils.InferenceResponse(error=pb_utils.TritonError("unlucky"))
    return pb_utils.InferenceResponse([pb_utils.Tensor("y", BUFFER)])
