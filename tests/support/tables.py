"""A small table to train on, and ways to give rows to a tabular model: over each protocol, or in this process."""

import json
import pickle

import joblib
import numpy as np
import pandas as pd
import skops.io
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import np_to_triton_dtype

from inferry.client.arguments import name_inputs, to_arrays, to_tensors
from inferry.core.request import Request
from inferry.core.settings import ModelSpec, Settings
from inferry.engine.requests.validation import RequestValidator
from inferry.repository.formats import runtime_of
from inferry.runtimes import loading
from inferry.tables import body
from inferry.wire import instances

ROUTES = ["v1", "http", "grpc"]


def customers(rows=240):
    """Columns of mixed types with empty cells, and a text label for each row."""
    random = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "amount": random.normal(50, 20, rows).round(2),
            "visits": random.integers(0, 9, rows),
            "country": random.choice(["de", "fr", "jp"], rows),
            "member": random.random(rows) < 0.5,
        }
    )
    score = table.amount + 4 * table.visits + 25 * (table.country == "fr") - 20 * table.member
    table.loc[1::5, "amount"] = np.nan
    table.loc[2::7, "country"] = np.nan
    return table, np.select([score < 50, score < 80], ["bas", "moyen"], "élevé")


def save(model, path):
    if path.suffix == ".skops":
        skops.io.dump(model, path)
    elif path.suffix == ".joblib":
        joblib.dump(model, path)
    elif path.suffix == ".pkl":
        path.write_bytes(pickle.dumps(model))
    else:
        getattr(model, "booster_", model).save_model(path)
    return path


class Loaded:
    """A model's file, loaded as a worker loads it but in this process, which has imported the libraries already."""

    def __init__(self, path, **settings):
        spec = ModelSpec(path.stem, "1", runtime_of(path), str(path), None, Settings(**{"threads": 1} | settings))
        self.runtime = loading.load(spec)
        self.signature = self.runtime.description.main
        self.fast_path = self.runtime.description.execution.fast_path
        self.execution = self.runtime.description.execution.summary

    def call(self, rows, output=None):
        """For a DataFrame or an array, as a model handle takes them."""
        return self.run(Request(to_tensors(self.signature, name_inputs(self.signature, rows))), output)

    def json(self, rows, output=None):
        message = instances.decode(json.dumps({"instances": rows}).encode())
        return self.run(instances.to_request(message, self.signature), output)

    def csv(self, text, output=None, content_type="text/csv"):
        data = text.encode() if isinstance(text, str) else text
        return self.run(body.read(data, content_type.encode(), self.signature), output)

    def run(self, request, output):
        inputs, form = RequestValidator(self.signature).validate(request)
        output = output or form.outputs[0]
        return to_arrays(self.runtime.run("predict", inputs, {}, [output], form.rows))[output]


def ask(server, route, model, inputs, outputs):
    """The outputs by name, for a DataFrame or for arrays by name. Text comes back as `str`."""
    if route == "v1":
        columns = {name: np.where(pd.isna(values), None, values).tolist() for name, values in inputs.items()}
        rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        reply = server.predict(model, rows, outputs=outputs)
        assert reply.status == 200, reply.body
        rows = reply.json["predictions"]
        return {name: np.array([row[name] for row in rows] if len(outputs) > 1 else rows) for name in outputs}
    library = tritonclient.http if route == "http" else tritonclient.grpc
    tensors = []
    for name, values in inputs.items():
        array = np.asarray(values)
        if array.dtype == object:  # A binary tensor has no null, so an empty cell is an empty string.
            array = np.where(pd.isna(array), "", array)
        tensors.append(library.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)))
        tensors[-1].set_data_from_numpy(array)
    with library.InferenceServerClient(getattr(server, route)) as client:
        result = client.infer(model, tensors, outputs=[library.InferRequestedOutput(name) for name in outputs])
    arrays = {name: result.as_numpy(name) for name in outputs}
    return {name: np.char.decode(a.astype(bytes)) if a.dtype == object else a for name, a in arrays.items()}


def assert_same(got, expected):
    expected = np.asarray(expected)
    assert got.shape == expected.shape
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-7)
    else:
        assert got.tolist() == expected.tolist()
