"""ONNX graphs in a Triton repository, with no configuration, with a part of one, and with a whole one."""

import numpy as np
import onnx.parser
import pytest
from support.triton_site import fails, tensors, triton_site
from tritonclient.grpc import InferRequestedOutput


def graph(text):
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {text}').SerializeToString()


def tensor(role, name, dims, more="", data_type="FP32"):
    return f'{role} {{ name: "{name}" data_type: TYPE_{data_type} dims: {dims} {more} }}\n'


def floats(*values):
    return np.array(values, np.float32)


def outline(config):
    return [(each["name"], each["data_type"], each["dims"]) for each in (*config["input"], *config["output"])]


PAIR = graph(
    "g (float[N, 3] x) => (float[N, 3] y, int64[N] best) { y = Neg(x)\n best = ArgMax<axis=1, keepdims=0>(x) }"
)
FIXED = graph("g (float[1, 3] x) => (float[1, 3] y) { y = Neg(x) }")
#: Each row less the mean of all rows, which shows what shared its call.
CENTRE = graph("g (float[N, 1] x) => (float[N, 1] y) { m = ReduceMean<axes = [0]>(x)\n y = Sub(x, m) }")
RAGGED = graph("g (float[N] x, float[M] ends) => (float[N] y) { y = Mul(x, ends) }")
#: Its state is the sum so far, and it adds 100 at a sequence's start.
SUMMING = graph(
    "g (float[N, 1] x, float[N, 1] before, float[N, 1] start) => (float[N, 1] y, float[N, 1] after)"
    " { after = Add(x, before)\n y = Add(after, start) }"
)
X, Y = tensor("input", "x", 3), tensor("output", "y", 3)
ONE_BY_ONE = tensor("input", "x", 1) + tensor("output", "y", 1)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with triton_site(tmp_path_factory.mktemp("models")) as site:
        yield site


def load(site, config, model, files=None):
    return site.model().write(config, {"1/model.onnx": model, **(files or {})}).load()


def test_with_no_configuration_a_graph_batches_if_its_first_axes_are_free(site):
    model = load(site, None, PAIR)
    config = model.config
    assert (config["platform"], config["backend"], config["max_batch_size"]) == ("onnxruntime_onnx", "onnxruntime", 4)
    assert outline(config) == [("x", "TYPE_FP32", [3]), ("y", "TYPE_FP32", [3]), ("best", "TYPE_INT64", [1])]
    assert config["dynamic_batching"]["preferred_batch_size"] == [4]
    result = model.infer(x=floats([1, 3, 2], [6, 5, 4]))
    assert result.as_numpy("y").tolist() == [[-1, -3, -2], [-6, -5, -4]]
    assert result.as_numpy("best").tolist() == [[1], [0]]
    with fails("batch-size must be <= 4", "INVALID_ARGUMENT"):
        model.infer(x=np.zeros((5, 3), np.float32))
    config = load(site, None, FIXED).config
    assert (config["max_batch_size"], config["input"][0]["dims"], "dynamic_batching" in config) == (0, [1, 3], False)


@pytest.mark.parametrize(
    ("config", "size", "expected"),
    [
        ('max_batch_size: 16 output { name: "y" }', 16, [("x", "TYPE_FP32", [3]), ("y", "TYPE_FP32", [3])]),
        (
            tensor("input", "x", [-1, 3]),
            0,
            [("x", "TYPE_FP32", [-1, 3]), ("y", "TYPE_FP32", [-1, 3]), ("best", "TYPE_INT64", [-1])],
        ),
    ],
    ids=["batches", "whole shapes"],
)
def test_a_partial_configuration_is_completed_from_the_graph(site, config, size, expected):
    model = load(site, config, PAIR)
    assert (model.config["max_batch_size"], outline(model.config)) == (size, expected)
    result = model.infer(x=np.ones((9, 3), np.float32))
    assert [each.name for each in result.get_response().outputs] == [name for name, *_ in expected[1:]]


def test_a_whole_configuration_reshapes_names_its_file_labels_classes_and_warms_up(site):
    config = (
        'platform: "onnxruntime_onnx" default_model_filename: "net.onnx" max_batch_size: 8\n'
        + tensor("input", "x", [3, 1], "reshape { shape: 3 }")
        + tensor("output", "y", [1, 3], 'reshape { shape: 3 } label_filename: "labels.txt"')
        + tensor("output", "best", 1, "reshape { shape: [] }", "INT64")
        + 'model_warmup { name: "w" batch_size: 2 inputs { key: "x" value { data_type: TYPE_FP32 dims: [3, 1] '
        "random_data: true } } }"
    )
    files = {"1/net.onnx": PAIR, "labels.txt": "cat\r\nbär, brown\r\n".encode("utf-8-sig")}
    model, x = site.model().write(config, files).load(), floats([[1], [2], [3]], [[6], [5], [4]])
    result = model.infer(x=x)
    assert (result.as_numpy("y").tolist(), result.as_numpy("best").tolist()) == (
        [[[-1, -2, -3]], [[-6, -5, -4]]],
        [[2], [0]],
    )
    classes = model.infer([InferRequestedOutput("y", class_count=2)], x=x).as_numpy("y")
    assert [[each.decode() for each in row] for row in classes] == [
        ["-1.000000:0:cat", "-2.000000:1:bär, brown"],
        ["-4.000000:2", "-5.000000:1:bär, brown"],
    ]


@pytest.mark.parametrize(
    ("config", "model", "message"),
    [
        (tensor("input", "z", 3), PAIR, "the graph has no input 'z'"),
        ("max_batch_size: 2 " + tensor("input", "x", 3, data_type="FP16"), PAIR, "makes it FP16"),
        ("max_batch_size: 2 " + X + Y, FIXED, r"the configuration makes it FP32\[-1, 3\]"),
        ('batch_input { target_name: "ends" data_type: TYPE_FP32 }', RAGGED, "the source_input of"),
        ("", b"not a graph", "(?i:protobuf)"),
    ],
    ids=["name", "datatype", "shape", "source", "file"],
)
def test_a_configuration_that_its_graph_contradicts_fails_the_load(site, config, model, message):
    with fails(message):
        load(site, config, model)


def test_dynamic_batching_joins_rows(site):
    batching = "dynamic_batching { max_queue_delay_microseconds: 3600000000 }"
    model = load(site, f"max_batch_size: 3 {ONE_BY_ONE} {batching}", CENTRE)
    sent = [model.send(inputs=tensors({"x": x})) for x in (floats([1], [2]), floats([6]))]
    assert [pending.result(60).as_numpy("y").tolist() for pending in sent] == [[[-2], [-1]], [[3]]]
    assert f"model '{model.name}': a batch waits for at most 60 s" in site.server.output


def test_a_ragged_input_is_flat_and_comes_with_its_length(site):
    config = (
        "max_batch_size: 4 dynamic_batching {}"
        + tensor("input", "x", -1, "allow_ragged_batch: true")
        + tensor("output", "y", -1)
        + 'batch_input { kind: BATCH_ACCUMULATED_ELEMENT_COUNT target_name: "ends" data_type: TYPE_FP32 '
        'source_input: "x" } batch_output { kind: BATCH_SCATTER_WITH_INPUT_SHAPE target_name: "y" source_input: "x" }'
    )
    model = load(site, config, RAGGED)
    sent = [model.send(inputs=tensors({"x": x})) for x in (floats([1, 2]), floats([1, 2, 3]))]
    assert [pending.result(60).as_numpy("y").tolist() for pending in sent] == [[[2, 4]], [[3, 6, 9]]]


@pytest.mark.parametrize(
    ("strategy", "initial", "first"),
    [("direct {}", "zero_data: true", 0), ("oldest { max_candidate_sequences: 2 }", 'data_file: "ten"', 10)],
    ids=["direct", "oldest"],
)
def test_each_sequence_has_a_state_of_its_own_that_no_caller_sees(site, strategy, initial, first):
    config = f"""
        max_batch_size: 2
        sequence_batching {{
          max_sequence_idle_microseconds: 3600000000
          {strategy}
          control_input {{ name: "start" control {{ kind: CONTROL_SEQUENCE_START fp32_false_true: [0, 100] }} }}
          state {{
            input_name: "before" output_name: "after" data_type: TYPE_FP32 dims: 1
            initial_state {{ data_type: TYPE_FP32 dims: 1 {initial} name: "initial" }}
          }}
        }}
    """
    model = load(site, config, SUMMING, {"initial_state/ten": floats(10).tobytes()})
    assert outline(model.config) == [("x", "TYPE_FP32", [1]), ("y", "TYPE_FP32", [1])]
    for starts, values, expected in [(True, (1, 2), (101, 102)), (False, (3, 5), (4, 7)), (True, (7, 8), (107, 108))]:
        sent = [
            model.send(inputs=tensors({"x": floats([value])}), sequence_id=id, sequence_start=starts)
            for id, value in enumerate(values, 1)
        ]
        assert tuple(pending.result(60).as_numpy("y").item() - first for pending in sent) == expected
    assert [each.name for each in sent[0].result().get_response().outputs] == ["y"]


def test_an_input_with_a_default_is_served_only_if_the_configuration_lists_it(site):
    shifted = graph("g (float[N, 1] x, float[1, 1] bias = {5}) => (float[N, 1] y) { y = Add(x, bias) }")
    model = load(site, None, shifted)
    assert model.config["max_batch_size"] == 4
    assert outline(model.config) == [("x", "TYPE_FP32", [1]), ("y", "TYPE_FP32", [1])]
    assert model.infer(x=floats([1])).as_numpy("y").tolist() == [[6]]
    model = load(site, tensor("input", "bias", [1, 1], "optional: true"), shifted)
    assert model.infer(x=floats([1])).as_numpy("y").tolist() == [[6]]
    assert model.infer(x=floats([1]), bias=floats([7])).as_numpy("y").tolist() == [[8]]
