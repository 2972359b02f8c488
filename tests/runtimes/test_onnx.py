"""ONNX graphs, served from their files and compared with ONNX Runtime called directly."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx.parser
import onnxruntime
import pytest
from skl2onnx import to_onnx
from skl2onnx.common.data_types import DictionaryType, FloatTensorType, StringTensorType
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction import DictVectorizer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.multioutput import MultiOutputClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from support.server import run_inferry, serve, write_files
from support.tables import ROUTES, ask, assert_same, customers

import inferry

TABLE, LABELS = customers()
TABLE = TABLE[["amount", "country"]].fillna({"amount": 0, "country": "de"}).astype({"amount": "float32"})
MATRIX = np.column_stack([TABLE.amount, TABLE.country == "fr"]).astype("float32")


RECORDS = [{"age": 30, "city=Bern": 1}, {"age": 4.5, "city=Köln": 1}, {"rooms": 3}, {"age": 61, "rooms": 1}]
TEXTS = ["ÉCOLE été", "Grüße aus KÖLN", "good MORNING", "ДОБРЫЙ день"]
TARGETS = np.column_stack([MATRIX[:, 0] > 50, np.unique(LABELS, return_inverse=True)[1]])


def graph(text):
    header = '<ir_version: 8, opset_import: ["": 17, "ai.onnx.ml": 1, "local": 1]>'
    return onnx.parser.parse_model(f"{header} {text}").SerializeToString()


def vectorizer(key, value, vocabulary):
    node = f"y = ai.onnx.ml.DictVectorizer<{vocabulary}>(x)"
    return graph(f"g (map({key}, {value}) x) => ({value}[1, 1] y) {{ {node} }}")


def normalizer(attributes):
    return graph(
        f'g (string[N] x) => (string[N] y) {{ y = StringNormalizer<case_change_action = "LOWER"{attributes}>(x) }}'
    )


def floats(values):
    return np.array(values, np.float32)


DEFAULTS = graph(
    "g (float[N, 2] x, float[2] bias = {1, 2}, float by = {2}) => (float[N, 2] y) { z = Add(x, bias)\n y = Mul(z, by) }"
)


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
    "defaults.onnx": DEFAULTS,
    "batched_defaults.onnx": DEFAULTS,
    "batched_defaults.toml": "max_batch_size = 2\nmax_wait_ms = 50",
    "shifted.onnx": graph("g (float[N, 2] x, float by = {1}) => (float[N, 2] y) { y = Add(x, by) }"),
    "offsets.onnx": graph(
        "g (float[N] x, float[M] offset) => (float[N] y) <float[1] offset = {1}> { y = Add(x, offset) }"
    ),
    "pieces.onnx": graph(
        "g (float[N] x) => (seq(float[M]) y) { z = Concat<axis = 0>(x, x)\n y = SequenceConstruct(x, z) }"
    ),
    "numbered.onnx": vectorizer("int64", "float", "int64_vocabulary = [7]"),
    "mixed.onnx": graph(
        """g (map(string, float) x, float[1, 2] plus, float by = {2}) => (float[1, 2] y, seq(float[1, 2]) steps) {
            v = ai.onnx.ml.DictVectorizer<string_vocabulary = ["a", "b"]>(x)
            z = Add(v, plus)
            y = Mul(z, by)
            steps = SequenceConstruct(v, z)
        }"""
    ),
    "lower.onnx": normalizer(""),
    "english.onnx": normalizer(', locale = "en_GB.UTF-8"'),
    "nested.onnx": graph(
        """g (string[N] x) => (string[N] y) {
            yes = Constant<value = bool {1}>()
            y = If(yes) <
                then_branch = a () => (string[N] p) { p = local.Lower(x) },
                else_branch = b () => (string[N] q) { q = StringNormalizer<case_change_action = "UPPER">(x) }
            >
        }
        <domain: "local", opset_import: ["": 17]>
        Lower (s) => (t) { t = StringNormalizer<case_change_action = "LOWER">(s) }"""
    ),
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
def exports(estimators):
    records = make_pipeline(DictVectorizer(), LogisticRegression()).fit(RECORDS, ["a", "b", "c", "a"])
    record_type = DictionaryType(StringTensorType([1]), FloatTensorType([1]))
    texts = make_pipeline(TfidfVectorizer(), LogisticRegression()).fit(TEXTS, ["fr", "de", "en", "ru"])
    text_types = [("X", StringTensorType([None, 1]))]
    targets = MultiOutputClassifier(LogisticRegression(max_iter=1000)).fit(MATRIX, TARGETS)
    models = {
        "matrix": to_onnx(estimators["matrix"], MATRIX[:1]),
        "columns": to_onnx(estimators["columns"], TABLE[:1]),
        "records": to_onnx(records, initial_types=[("X", record_type)]),
        "texts": to_onnx(texts, initial_types=text_types),
        "texts_with_locale": to_onnx(texts, initial_types=text_types, options={TfidfVectorizer: {"locale": "C.UTF-8"}}),
        "targets": to_onnx(targets, MATRIX[:1], options={"zipmap": False}),
    }
    return {f"{name}.onnx": model.SerializeToString() for name, model in models.items()}


@pytest.fixture(scope="module")
def server(exports, tmp_path_factory):
    batched = {"batched_records.onnx": exports["records.onnx"], "batched_records.toml": "max_batch_size = 3"}
    folder = write_files(tmp_path_factory.mktemp("models"), GRAPHS | exports | batched)
    external = onnx.parser.parse_model(
        """<ir_version: 8, opset_import: ["": 17]> g (string[N] x) => (string[N] y, float[300] z) {
            y = StringNormalizer<case_change_action = "LOWER">(x)
            z = Neg(weights)
        }"""
    )
    external.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(300, np.float32), "weights"))
    (folder / "external").mkdir()
    onnx.save(external, folder / "external/model.onnx", save_as_external_data=True, location="weights.data")
    with serve(folder) as server:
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


@pytest.mark.parametrize("route", ["http", "grpc"])
@pytest.mark.parametrize("model", ["defaults", "batched_defaults"])
@pytest.mark.parametrize("given", [{}, {"bias": [10, 20]}, {"by": 5}, {"bias": [10, 20], "by": 5}])
@pytest.mark.parametrize("rows", [1, 2, 5])
def test_an_input_with_a_default_is_used_when_it_is_given(server, route, model, given, rows):
    inputs = {"x": MATRIX[:rows]} | {name: floats(value) for name, value in given.items()}
    [expected] = onnxruntime.InferenceSession(DEFAULTS).run(None, inputs)
    assert np.array_equal(ask(server, route, model, inputs, ["y"])["y"], expected)
    reply = server.predict(model, [{"x": row, **given} for row in MATRIX[:rows].tolist()])
    assert reply.json == {"predictions": expected.tolist()}


def test_a_graph_with_defaults_still_takes_bare_rows_and_csv(server):
    assert server.predict("defaults", [[1, 2]]).json == {"predictions": [[4, 8]]}
    for body in b"a,b\n1,2\n", b"1,2\n":
        reply = server.post("/v1/models/defaults:predict", body, {"Content-Type": "text/csv"})
        assert reply.json == {"predictions": [[4, 8]]}
    reply = server.post("/v1/models/shifted:predict", b"1,2\n3,4\n", {"Content-Type": "text/csv"})
    assert reply.json == {"predictions": [[2, 3], [4, 5]]}


def test_requests_that_override_a_default_never_share_a_batch(server):
    with ThreadPoolExecutor(6) as pool:
        replies = pool.map(lambda n: server.predict("batched_defaults", [{"x": [0, 0], "bias": [n, 1]}]), range(6))
    assert [reply.json["predictions"] for reply in replies] == [[[2 * n, 2]] for n in range(6)]


def test_an_input_with_a_default_may_have_a_value_for_each_row(server):
    assert server.predict("offsets", [{"x": 1, "offset": 10}, {"x": 2, "offset": 20}]).json["predictions"] == [11, 22]


@pytest.mark.parametrize(
    ("second", "message"),
    [({"by": 4}, "must be the same in every instance"), ({}, "instance 1: give input 'by' in every instance")],
)
def test_instances_that_disagree_about_an_input_with_a_default_are_refused(server, second, message):
    reply = server.predict("defaults", [{"x": [1, 2], "by": 3}, {"x": [1, 2], **second}])
    assert reply.status == 400
    assert message in reply.error


def test_a_sequence_of_tensors_is_one_json_value(server):
    expected = [[1, 2], [1, 2, 1, 2]]
    assert server.predict("pieces", [1, 2]).json == {"predictions": [expected]}
    for route in "http", "grpc":
        assert json.loads(ask(server, route, "pieces", {"x": floats([1, 2])}, ["y"])["y"].item()) == expected
    for url in f"http://{server.http}", f"grpc://{server.grpc}":
        with inferry.Client(url) as client:
            assert client.model("pieces").predict(x=floats([1, 2]))["y"].item() == expected


@pytest.mark.parametrize("rows", [1, 2, 3])
def test_the_probabilities_of_several_targets_are_never_taken_for_rows(server, exports, rows):
    labels, scores = onnxruntime.InferenceSession(exports["targets.onnx"]).run(None, {"X": MATRIX[:rows]})
    expected = {"label": labels.tolist(), "probabilities": [target.tolist() for target in scores]}
    assert server.predict("targets", MATRIX[:rows].tolist()).json == {"predictions": [expected]}


@pytest.mark.parametrize("model", ["records", "batched_records"])
def test_a_map_input_takes_one_json_object_for_each_row(server, exports, model):
    session, records = onnxruntime.InferenceSession(exports["records.onnx"]), [*RECORDS, {"unseen": 1}]
    results = [session.run(None, {"X": record}) for record in records]
    expected = [{"output_label": label, "output_probability": [*scores.values()]} for [label], [scores] in results]
    assert server.predict(model, records).json == {"predictions": expected}
    assert server.predict(model, [{"X": record} for record in records]).json == {"predictions": expected}
    assert server.predict(model, records[:1]).json == {"predictions": expected[:1]}
    for route in "http", "grpc":
        texts = np.array([json.dumps(record) for record in records], object)
        got = ask(server, route, model, {"X": texts}, ["output_probability"])
        assert got["output_probability"].tolist() == [row["output_probability"] for row in expected]


def test_a_map_may_have_whole_numbers_as_keys(server):
    assert server.predict("numbered", [{"7": 2}, {"8": 3}]).json == {"predictions": [[2], [0]]}
    reply = server.predict("numbered", [{"seven": 2}])
    assert reply.status == 400
    assert "whole numbers as keys" in reply.error


def test_the_other_inputs_and_outputs_of_a_graph_with_a_map_go_by_row(server):
    rows = [{"x": {"a": 1}, "plus": [10, 20], "by": 3}, {"x": {"b": 2}, "plus": [30, 40], "by": 3}]
    assert server.predict("mixed", rows).json["predictions"] == [
        {"y": [33, 60], "steps": [[[1, 0]], [[11, 20]]]},
        {"y": [90, 126], "steps": [[[0, 2]], [[30, 42]]]},
    ]


@pytest.mark.parametrize("record", [{}, {"city": "Bern"}, {"age": None}, {"age": 1e300}, {"age": [1]}, [1], 5])
def test_a_row_that_is_no_map_of_numbers_is_refused_by_its_number(server, record):
    reply = server.predict("records", [RECORDS[0], record])
    assert reply.status == 400
    assert reply.error.startswith("input 'X': row 1: expected a JSON object of one or more FP32 numbers")


def test_an_exported_text_pipeline_needs_no_english_locale(server, exports):
    inputs = {"X": np.array(TEXTS, object)[:, None]}
    labels, scores = onnxruntime.InferenceSession(exports["texts_with_locale.onnx"]).run(None, inputs)
    got = ask(server, "v1", "texts", inputs, ["output_label", "output_probability"])
    assert got["output_label"].tolist() == labels.tolist()
    assert got["output_probability"].tolist() == [list(row.values()) for row in scores]


@pytest.mark.parametrize("model", ["lower", "english", "nested", "external"])
def test_text_outside_ascii_changes_case_with_no_english_locale(server, model):
    assert server.predict(model, TEXTS, outputs=["y"]).json == {"predictions": [text.lower() for text in TEXTS]}


def test_a_graph_that_cannot_be_served_says_why(tmp_path):
    files = {
        "fixed.onnx": graph("g (float[1, 2] x) => (float[1, 2] y) { y = Neg(x) }"),
        "fixed.toml": "max_batch_size = 8",
        "sequence.onnx": graph("g (seq(float[N]) x) => (int64 y) { y = SequenceLength(x) }"),
        "batched.onnx": GRAPHS["pieces.onnx"],
        "batched.toml": "max_batch_size = 8",
        "doubles.onnx": vectorizer("string", "double", 'string_vocabulary = ["a"]'),
        "klingon.onnx": normalizer(', locale = "tlh_QO.UTF-8"'),
        "cut.onnx": CENTRE[:40],
    }
    ended = run_inferry("serve", "--http-port=0", "--grpc-port=0", write_files(tmp_path, files))
    assert ended.returncode == 1
    assert "fixed: max_batch_size needs a first axis of any size, and x: FP32[1, 2] has none" in ended.stderr
    assert "sequence: input 'x' is a seq(tensor(float)), which no tensor can carry" in ended.stderr
    assert "batched: max_batch_size needs a first axis of any size, and y: BYTES[] has none" in ended.stderr
    assert "doubles: input 'x' is a map(string,tensor(double)), but ONNX Runtime takes only maps of" in ended.stderr
    assert "klingon: the graph's StringNormalizer needs the locale 'tlh_QO.UTF-8'" in ended.stderr
    assert "apt-get install locales-all" in ended.stderr
    assert "cut: InvalidProtobuf" in ended.stderr
