"""A small table to train on, and one way to send columns over each protocol."""

import numpy as np
import pandas as pd
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import np_to_triton_dtype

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
