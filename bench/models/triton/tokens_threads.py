"""A thread a request, which is how Triton's decoupled models are usually written."""

import threading

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            prompt, count = (
                pb_utils.get_input_tensor_by_name(request, name).as_numpy() for name in ("prompt", "count")
            )
            threading.Thread(
                target=generate, args=(request.get_response_sender(), prompt, count[0]), daemon=True
            ).start()


def generate(sender, prompt, count):
    for _ in range(count):
        sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("output", prompt)]))
    sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
