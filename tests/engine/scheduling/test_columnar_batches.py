"""Requests that a real server joins as columns each get their own response, whatever else is in their batch."""

import gzip
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.grpc as triton
from support.server import serve, write_files

#: A batch leaves when it has four rows, and each row of `size` tells how many the call had.
MODEL = """
    from typing import TypedDict
    import inferry

    class Result(TypedDict):
        total: float
        size: int

    @inferry.batched(max_size=4)
    def predict(price: list[float], count: list[int]) -> list[Result]:
        if min(count) < 0:
            raise inferry.InvalidInput("a count is negative")
        return [{"total": each * times, "size": len(price)} for each, times in zip(price, count)]
"""
WIDE = """
    import numpy as np

    def predict(x: np.ndarray) -> np.ndarray:
        return np.zeros(int(x[0]))
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    files = {"m.py": MODEL, "m.toml": "max_wait_ms = 60000", "wide.py": WIDE}
    with serve(write_files(tmp_path_factory.mktemp("models"), files)) as server:
        yield server


def over_v2(server, prices, counts):
    inputs = [("count", "INT64", counts), ("price", "FP64", prices)]
    tensors = [{"name": name, "datatype": kind, "shape": [len(data), 1], "data": data} for name, kind, data in inputs]
    reply = server.post("/v2/models/m/infer", {"id": str(prices), "inputs": tensors})
    if reply.status != 200:
        return reply.error
    assert reply.json["id"] == str(prices)
    return [output["data"] for output in reply.json["outputs"]]


def over_v1(server, prices, counts):
    reply = server.predict("m", [{"price": price, "count": count} for price, count in zip(prices, counts, strict=True)])
    return [[row[name] for row in reply.json["predictions"]] for name in ("total", "size")]


def over_grpc(server, prices, counts):
    arrays = [("price", "FP64", np.array(prices, np.float64)), ("count", "INT64", np.array(counts, np.int64))]
    inputs = [triton.InferInput(name, array.shape, kind).set_data_from_numpy(array) for name, kind, array in arrays]
    with triton.InferenceServerClient(server.grpc) as client:
        result = client.infer("m", inputs, request_id=str(prices))
    assert result.get_response().id == str(prices)
    return [result.as_numpy(name).tolist() for name in ("total", "size")]


def together(server, *calls):
    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(lambda call: call[0](server, *call[1:]), calls))


@pytest.mark.parametrize("ways", [[over_v2] * 3, [over_v1] * 3, [over_grpc] * 3, [over_v2, over_v1, over_grpc]])
def test_each_request_of_a_batch_gets_its_own_rows_and_id(server, ways):
    results = together(server, (ways[0], [1.5], [2]), (ways[1], [2.0, 3.0], [10, 20]), (ways[2], [4.0], [0]))
    assert results == [[[3.0], [4]], [[20.0, 60.0], [4, 4]], [[0.0], [4]]]


def test_a_request_that_the_model_refuses_fails_alone(server):
    bad, *good = together(server, *[(over_v2, [float(price)], [price]) for price in (-1, 1, 2, 3)])
    assert bad == "a count is negative"
    assert [totals for totals, _ in good] == [[1.0], [4.0], [9.0]]


def test_a_nan_in_one_response_does_not_change_the_others(server):
    first, *others = together(server, *[(over_v2, [price], [2]) for price in (None, 1.0, 2.0, 3.0)])
    assert np.isnan(first[0][0])
    assert [totals for totals, _ in others] == [[2.0], [4.0], [6.0]]


@pytest.mark.parametrize("count", [3, 1000])
def test_a_response_of_a_batch_is_compressed_for_a_client_that_asks(server, count):
    body = {"inputs": [{"name": "x", "datatype": "INT64", "shape": [1], "data": [count]}]}
    reply = server.post("/v2/models/wide/infer", body, {"accept-encoding": "gzip"})
    assert json.loads(gzip.decompress(reply.body))["outputs"][0]["data"] == [0] * count
