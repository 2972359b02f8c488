"""ONNX graphs, served from their files and compared with ONNX Runtime called directly."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx.parser
import onnxruntime
import pytest
from skl2onnx import to_onnx
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from support.server import run_inferry, serve, write_files
from support.tables import ROUTES, ask, assert_same, customers

TABLE, LABELS = customers()
TABLE = TABLE[["amount", "country"]].fillna({"amount": 0, "country": "de"}).astype({"amount": "float32"})
MATRIX = np.column_stack([TABLE.amount, TABLE.country == "fr"]).astype("float32")


def graph(text):
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {text}').SerializeToString()


#: Each row less the mean of all rows, which shows what shared its call.
CENTRE = graph("g (float[N, 2] x) => (float[N, 2] y) { m = ReduceMean<axes = [0]>(x)\n y = Sub(x, m) }")
GRAPHS = {
    "pair.onnx": graph(
        "g (int64[N] a, int64[N] b) => (int64[N] sum, bool[N] less) { sum = Add(a, b)\n less = Less(a, b) }"
    ),
    "lookup.onnx": graph(
        "g (int64[N] ids) => (float[N] y) { t = Constant<value = float[2] {5, 7}>()\n y = Gather(t, ids) }"
    ),
    "scale.onnx": graph("g (float[N] x, float by) => (float[N] y) { y = Mul(x, by) }"),
    "alone.onnx": CENTRE,
    "joined.onnx": CENTRE,
    "joined.toml": "max_batch_size = 2\nmax_wait_ms = 60000",
}


@pytest.fixture(scope="module")
def estimators():
    columns = make_column_transformer((StandardScaler(), ["amount"]), (OneHotEncoder(), ["country"]))
    return {
        "matrix": LogisticRegression(max_iter=1000).fit(MATRIX, LABELS),
        "columns": make_pipeline(columns, LogisticRegression()).fit(TABLE, LABELS),
    }


@pytest.fixture(scope="module")
def server(estimators, tmp_path_factory):
    exports = {
        f"{name}.onnx": to_onnx(estimators[name], rows[:1]).SerializeToString()
        for name, rows in (("matrix", MATRIX), ("columns", TABLE))
    }
    with serve(write_files(tmp_path_factory.mktemp("models"), GRAPHS | exports)) as server:
        yield server


@pytest.mark.parametrize("route", ROUTES)
def test_a_graph_keeps_its_own_names(server, route):
    inputs = {"b": np.array([2, 2**60]), "a": np.array([3, 1])}
    got = ask(server, route, "pair", inputs, ["less", "sum"])
    expected = onnxruntime.InferenceSession(GRAPHS["pair.onnx"]).run(["less", "sum"], inputs)
    assert [array.tolist() for array in got.values()] == [array.tolist() for array in expected]


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", ["matrix", "columns"])
def test_a_default_scikit_learn_export_gives_text_labels_and_a_tensor_of_probabilities(server, estimators, route, name):
    rows = MATRIX if name == "matrix" else TABLE
    inputs = {"X": MATRIX} if name == "matrix" else {column: TABLE[[column]].to_numpy() for column in TABLE}
    got = ask(server, route, name, inputs, ["output_label", "output_probability"])
    assert_same(got["output_label"], estimators[name].predict(rows))
    np.testing.assert_allclose(got["output_probability"], estimators[name].predict_proba(rows), atol=1e-5)


def test_the_columns_of_an_exported_pipeline_take_plain_cells(server, estimators):
    got = ask(server, "v1", "columns", TABLE, ["output_label"])
    assert_same(got["output_label"], estimators["columns"].predict(TABLE))


def test_the_signature_comes_from_the_file(server):
    metadata = server.get("/v2/models/matrix").json
    assert [(tensor["name"], tensor["datatype"], tensor["shape"]) for tensor in metadata["inputs"]] == [
        ("X", "FP32", [-1, 2])
    ]
    assert [tensor["name"] for tensor in metadata["outputs"]] == ["output_label", "output_probability"]


def test_a_scalar_input_is_taken(server):
    assert ask(server, "http", "scale", {"x": np.ones(2, "f"), "by": np.array(3, "f")}, ["y"])["y"].tolist() == [3, 3]


@pytest.mark.parametrize(("model", "expected"), [("alone", [0, 0]), ("joined", [-2, 2])])
def test_requests_share_a_batch_only_once_max_batch_size_is_set(server, model, expected):
    with ThreadPoolExecutor(2) as pool:
        replies = pool.map(lambda value: server.predict(model, [[value, 0]]), [1, 5])
    assert [reply.json["predictions"][0][0] for reply in replies] == expected
    assert ("batches" in server.output.partition(f"  {model} (")[2].partition("\n")[0]) == (model == "joined")


def test_a_request_larger_than_a_batch_is_run_in_parts(server):
    reply = server.predict("joined", [[value, 0] for value in (0, 2, 10, 20, 7)])
    assert [row[0] for row in reply.json["predictions"]] == [-1, 1, -5, 5, 0]


@pytest.mark.parametrize(
    ("model", "inputs", "message"),
    [
        ("lookup", {"ids": ("INT32", [0])}, "input 'ids': expected datatype INT64, got INT32"),
        ("lookup", {"ids": ("INT64", [2])}, "the graph refused its inputs"),
        ("pair", {"a": ("INT64", [1])}, "missing input 'b'"),
        ("pair", {"a": ("INT64", [1, 2]), "b": ("INT64", [1, 2, 3])}, "input 'b': expected 2 along axis 'N'"),
    ],
)
def test_inputs_that_the_graph_cannot_take_are_the_callers_fault(server, model, inputs, message):
    tensors = [
        {"name": name, "datatype": datatype, "shape": [len(data)], "data": data}
        for name, (datatype, data) in inputs.items()
    ]
    reply = server.post(f"/v2/models/{model}/infer", {"inputs": tensors})
    assert reply.status == 400
    assert message in reply.error


def test_a_graph_that_cannot_be_served_says_why(tmp_path):
    files = {
        "fixed.onnx": graph("g (float[1, 2] x) => (float[1, 2] y) { y = Neg(x) }"),
        "fixed.toml": "max_batch_size = 8",
        "sequence.onnx": graph("g (float[N] x) => (seq(float[N]) y) { y = SequenceConstruct(x) }"),
        "cut.onnx": CENTRE[:40],
    }
    ended = run_inferry("serve", "--http-port=0", "--grpc-port=0", write_files(tmp_path, files))
    assert ended.returncode == 1
    assert "fixed: max_batch_size needs a first axis of any size, and x: FP32[1, 2] has none" in ended.stderr
    assert "sequence: output 'y' is a seq(tensor(float)), which no tensor can carry" in ended.stderr
    assert "cut: InvalidProtobuf" in ended.stderr
