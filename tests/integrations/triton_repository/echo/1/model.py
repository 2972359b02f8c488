"""Gives each input back as NAME_out, and in `seen` tells how it was called. Most models here are links to this."""

import json
import os
import time
from pathlib import Path

import numpy as np
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        self.args, self.config = args, json.loads(args["model_config"])
        self.history = []

    def execute(self, requests):
        return [self.answer(request, requests) for request in requests]

    def answer(self, request, batch):
        parameters = json.loads(request.parameters())
        inputs = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
        self.history.append({name: array.tolist() for name, array in inputs.items()})
        if "gate" in parameters:
            wait_at(Path(parameters["gate"]), request)
        if "raise" in parameters:
            raise ValueError(parameters["raise"])
        if "code" in parameters:
            error = pb_utils.TritonError("as asked", getattr(pb_utils.TritonError, parameters["code"]))
            return pb_utils.InferenceResponse(error=error)
        seen = {
            "inputs": {name: [str(array.dtype), array.shape, array.tolist()] for name, array in inputs.items()},
            "parameters": {key: value for key, value in parameters.items() if key != "gate"},
            "request": [request.request_id(), request.correlation_id(), request.flags(), request.timeout()],
            "wanted": sorted(request.requested_output_names()),
            "version": self.args["model_version"],
        }
        extras = {
            "batch": [len(batch), batch.index(request)],
            "instance": self.args["model_instance_name"],
            "pid": os.getpid(),
            "turn": len(self.history),
            "first": self.history[:3],
        }
        seen |= {key: extras[key] for key in parameters.get("tell", "").split()}
        rows = next(iter(inputs.values())).shape[:1] if self.config["max_batch_size"] and inputs else ()
        outputs = {f"{name}_out": array for name, array in inputs.items()}
        outputs["seen"] = np.full((*rows, 1), json.dumps(seen, default=repr, sort_keys=True), object)
        declared = [name for name in outputs if pb_utils.get_output_config_by_name(self.config, name)]
        return pb_utils.InferenceResponse([pb_utils.Tensor(name, outputs[name]) for name in declared])


def wait_at(gate, request):
    gate.with_suffix(".reached").touch()
    while not gate.exists():
        if request.is_cancelled():
            gate.with_suffix(".cancelled").touch()
            return
        time.sleep(0.005)
