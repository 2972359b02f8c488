"""For a model whose calls are costly: the rows of all requests go through it at once."""

import functions
import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, arguments):
        self.predict = functions.load(arguments["model_name"])

    def execute(self, requests):
        rows = np.concatenate([request.inputs()[0].as_numpy() for request in requests])
        answers = self.predict([text.decode() for text in rows[:, 0]] if rows.dtype == object else rows)
        return [
            pb_utils.InferenceResponse([pb_utils.Tensor("output", answer)])
            for answer in answers.reshape(len(requests), 1, -1)
        ]
