import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        return list(map(answer, requests))


def answer(request):
    a, b = (pb_utils.get_input_tensor_by_name(request, name).as_numpy() for name in "ab")
    if (a == 13).any():
        return pb_utils.InferenceResponse(error=pb_utils.TritonError("unlucky", pb_utils.TritonError.INVALID_ARG))
    return pb_utils.InferenceResponse([pb_utils.Tensor("sum", a + b)])
