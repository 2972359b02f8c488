"""One request after another. Its streams do not all progress, but it pays for no threads."""

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            prompt, count = (
                pb_utils.get_input_tensor_by_name(request, name).as_numpy() for name in ("prompt", "count")
            )
            sender = request.get_response_sender()
            for _ in range(count[0]):
                sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("output", prompt)]))
            sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
