"""Each request has one tensor a column. The rows of all requests go through the model at once."""

import json

import functions
import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, arguments):
        self.predict = functions.load("pipeline")
        self.columns = [tensor["name"] for tensor in json.loads(arguments["model_config"])["input"]]

    def execute(self, requests):
        labels = self.predict(np.array([self.read_row(request) for request in requests], object))
        return [pb_utils.InferenceResponse([pb_utils.Tensor("output", label)]) for label in labels.reshape(-1, 1, 1)]

    def read_row(self, request):
        # One pass over the tensors is faster than `get_input_tensor_by_name`, which searches them for each column.
        cells = {tensor.name(): tensor.as_numpy().item() for tensor in request.inputs()}
        return [cell.decode() if type(cell) is bytes else cell for cell in map(cells.get, self.columns)]
