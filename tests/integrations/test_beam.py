"""The handlers in real pipelines, on Beam's FnApiRunner."""

import contextlib
import json
import os
import pickle
import signal
import subprocess
import sys
from typing import NamedTuple

import apache_beam as beam
import joblib
import numpy as np
import pandas as pd
import psutil
import pytest
from apache_beam.ml.inference.base import KeyedModelHandler, KeyModelMapping, ModelMetadata, RunInference
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression
from support import beam_pipelines
from support.beam_pipelines import run, through
from support.net import MODELS, model
from support.scripted import MODEL, Scripted, is_gone
from support.server import environment, serve, wait_for, write_files

import inferry
from inferry.beam import FailedElement, InferryModelHandler, InferryRemoteModelHandler, RunInferry


def triton(name, config, body, decoupled=False):
    """A Python model of Triton's, whose `body` yields a dict of outputs for the array `x`."""
    source = f"""
import numpy as np
import triton_python_backend_utils as pb_utils

def answers(x):
    {body}

class TritonPythonModel:
    def execute(self, requests):
        made = []
        for request in requests:
            for outputs in answers(request.inputs()[0].as_numpy()):
                made.append(pb_utils.InferenceResponse([pb_utils.Tensor(*each) for each in outputs.items()]))
                if {decoupled}:
                    request.get_response_sender().send(made.pop())
            if {decoupled}:
                request.get_response_sender().send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
        return made or None
"""
    policy = "model_transaction_policy { decoupled: true }" * decoupled
    return {f"{name}/config.pbtxt": f'backend: "python"\n{config}\n{policy}', f"{name}/1/model.py": source}


def tensor(role, name, datatype, dims):
    return f'{role} {{ name: "{name}" data_type: TYPE_{datatype} dims: {dims} }}\n'


FILES = {
    **MODELS,
    "broken.py": "raise OSError('the weights are missing')\ndef predict(x: int) -> int: ...",
    "texts.py": """
        from typing import TypedDict

        class Both(TypedDict):
            text: str
            parts: list[str]

        def predict(text: str) -> Both:
            return {"text": text, "parts": text.split()}
    """,
    "chat.py": """
        def predict(messages: list[dict]) -> list[dict]:
            return [*messages, {"count": len(messages)}]
    """,
    "total.py": """
        import numpy as np
        import inferry

        @inferry.batched
        def predict(x: np.ndarray) -> np.ndarray:
            return x.sum(axis=1)
    """,
    "sides.py": """
        import numpy as np

        def predict(left: np.ndarray | None = None, right: np.ndarray | None = None) -> dict:
            return {"side": "left" if right is None else "right", "sum": (left if right is None else right).sum()}
    """,
    "short.py": """
        import numpy as np
        import inferry

        @inferry.batched
        def predict(x: np.ndarray) -> np.ndarray:
            return x[1:]
    """,
    "tokens.py": """
        from collections.abc import Iterator

        def generate(prompt: str) -> Iterator[str]:
            yield from prompt.upper().split()
    """,
    "outer.py": """
        import inferry

        def predict(text: str) -> int:
            return len(inferry.model("texts").predict(text)["parts"][0])
    """,
    **triton(
        "batching",
        "max_batch_size: 4\n"
        + tensor("input", "X", "FP32", [2, 2])
        + tensor("output", "Y", "FP32", [2, 2])
        + tensor("output", "ROWS", "INT32", [1]),
        'yield {"Y": x * 2, "ROWS": np.full((len(x), 1), len(x), np.int32)}',
    ),
    **triton(
        "whole", tensor("input", "X", "INT32", [-1]) + tensor("output", "Y", "INT32", [-1]), 'yield {"Y": x[::-1]}'
    ),
    **triton(
        "strings",
        "max_batch_size: 4\n" + tensor("input", "X", "STRING", [1]) + tensor("output", "Y", "STRING", [1]),
        'yield {"Y": x}',
    ),
    **triton(
        "decoupled",
        tensor("input", "X", "INT32", [1]) + tensor("output", "Y", "INT32", [1]),
        'yield from ({"Y": np.array([each], np.int32)} for each in range(x[0]))',
        decoupled=True,
    ),
}
X = np.random.default_rng(0).random((300, 2), np.float32)
# Each of Beam's processes takes seconds to start, and far more on a busy machine.
pytestmark = pytest.mark.timeout(400)


class Line(NamedTuple):
    text: str
    count: int


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("models"), FILES)


@pytest.fixture
def infer(repository):
    """The inferences of a pipeline with one worker, which keeps the order."""

    def infer(name, elements, inference_args=None, **options):
        handler = InferryModelHandler(repository, name, **{"min_batch_size": 50, **options})
        results = through(RunInferry(handler, inference_args), elements)
        assert plain([result.example for result in results]) == plain(elements)
        return plain([result.inference for result in results])

    return infer


@pytest.fixture
def scripted(tmp_path):
    """The model `m` of the repository `tmp_path`."""
    return Scripted(None, write_files(tmp_path / "m", {"model.py": MODEL}), None)


def plain(value):
    if isinstance(value, dict):
        return {name: plain(each) for name, each in value.items()}
    if isinstance(value, list):
        return [*map(plain, value)]
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def live(pids):
    found = []
    for pid in pids:
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [] if is_gone(psutil.Process(pid)) else [pid]
    return found


# Answers.


@pytest.mark.parametrize("mode", ["in_memory", "multi_threading", "multi_processing"])
def test_each_element_gets_the_answer_of_the_direct_call_under_its_own_key(repository, mode):
    handler = KeyedModelHandler(InferryModelHandler(repository, "scale"))
    results = sorted(through(RunInferry(handler), list(enumerate(X)), mode), key=lambda each: each[0])
    assert [key for key, _ in results] == list(range(len(X)))
    np.testing.assert_array_equal([each.example for _, each in results], X, strict=True)
    np.testing.assert_array_equal([each.inference["output"] for _, each in results], model("scale")(X), strict=True)
    assert {each.model_id for _, each in results} == {"scale/1"}


def test_a_scikit_learn_file_takes_arrays_lists_and_dicts_of_columns(tmp_path):
    table, labels = load_iris(return_X_y=True, as_frame=True)
    joblib.dump(fitted := LogisticRegression(max_iter=500).fit(table, labels), tmp_path / "iris.joblib")
    forms = [list(table.to_numpy()), table.to_numpy().tolist(), table.to_dict("records")]
    handler = InferryModelHandler(tmp_path, "iris", output_tensor_name="predict", parse_output_fn=dict.get)
    results = through(RunInferry(handler), [row for form in forms for row in form])
    assert [each.inference for each in results] == fitted.predict(table).tolist() * 3


def test_rows_are_cast_reshaped_and_kept_within_a_triton_models_batch_size(infer):
    rows = np.arange(80, dtype=np.float64).reshape(20, 4)
    results = infer("batching", [*rows[:10], *rows[10:].reshape(-1, 2, 2)])
    assert [each["Y"] for each in results] == (rows * 2).reshape(-1, 2, 2).tolist()
    assert max(each["ROWS"] for each in results) == [4]


def test_a_triton_model_that_does_not_batch_gets_each_element_as_its_whole_tensor(infer):
    elements = [np.array([1, 2, 3]), [4], np.array([5, 6], np.int8), {"X": [7, 8]}]
    assert infer("whole", elements) == [{"Y": [3, 2, 1]}, {"Y": [4]}, {"Y": [6, 5]}, {"Y": [8, 7]}]


def test_ragged_elements_of_one_batch_each_get_their_answer(infer):
    elements = [np.arange(size) for size in (1, 3, 3, 2, 5, 5, 5, 0)] + [[1, 2], [3]]
    assert infer("total", elements) == [{"output": sum(each)} for each in elements]


def test_several_inputs_come_from_dicts_named_tuples_and_beams_rows(infer):
    elements = [{"text": "é", "count": 2}, Line("ab", 1), beam.Row(text="c", count=3)]
    assert infer("words", elements) == [model("words")(*each) for each in (("é", 2), ("ab", 1), ("c", 3))]


def test_json_is_decoded_where_it_is_declared_and_nowhere_else(infer):
    texts = ["1", '{"a": 1}', "not json", ""]
    assert infer("texts", texts) == [{"text": text, "parts": text.split()} for text in texts]
    assert infer("strings", texts) == [{"Y": [text.encode()]} for text in texts]


def test_a_structured_element_is_one_row(infer):
    elements = [[{"a": 1}], [], [{"b": 2}, {"c": 3}]]
    assert infer("chat", elements) == [{"output": [*each, {"count": len(each)}]} for each in elements]


def test_a_model_that_streams_gives_one_result_an_element_even_with_no_chunk(infer):
    assert infer("tokens", ["a b", "", "c"]) == [{"output": "AB"}, {"output": None}, {"output": "C"}]
    assert infer("decoupled", [3, 0, 1]) == [{"Y": [0, 1, 2]}, {"Y": None}, {"Y": [0]}]


def test_a_model_may_call_another_of_its_repository(infer):
    assert infer("outer", ["a b", "c"]) == [{"output": 2}, {"output": 1}]


def test_parse_output_fn_gets_a_rows_outputs_and_the_name(infer):
    def parse(outputs, name):
        return [name, outputs]

    assert infer("total", [[1, 2]], parse_output_fn=parse) == [["output", {"output": 3}]]
    assert infer("texts", ["a"], parse_output_fn=parse) == [[None, {"text": "a", "parts": ["a"]}]]
    assert infer("texts", ["a"], {"output_tensor_name": "parts"}, parse_output_fn=parse) == [
        ["parts", {"parts": ["a"]}]
    ]


def test_names_are_arguments_and_inference_args_override_those(infer):
    names, elements = {"input_tensor_name": "left", "output_tensor_name": "side"}, [np.array([1, 2])]
    assert infer("sides", elements, **names) == [{"side": "left"}]
    assert infer("sides", elements, {"input_tensor_name": "right"}, **names) == [{"side": "right"}]
    assert infer("sides", elements, {"output_tensor_name": ["sum"]}, **names) == [{"sum": 3}]


def test_options_are_the_parameters_of_inference_args(infer):
    assert infer("scale", [[1, 2]], {"parameters": {"factor": 3}}) == [{"output": [3, 6]}]


def test_beams_own_wrappers_and_batch_limits_apply(scripted, tmp_path):
    handler = InferryModelHandler(tmp_path, "m", min_batch_size=3, max_batch_size=3)
    wrapped = handler.with_preprocess_fn(str).with_postprocess_fn(lambda result: result.inference["output"])
    assert through(RunInferry(wrapped), range(6)) == [*"012345"]
    assert scripted.calls == [[*"012"], [*"345"]]
    results = through(RunInferry(handler.with_no_batching()), [["a", "b"], [], ["c"]])
    assert [result.inference["output"] for result in results] == [*"ABC"]


def test_each_key_may_have_a_model_of_its_own(repository):
    mappings = [KeyModelMapping([name], InferryModelHandler(repository, name)) for name in ("total", "scale")]
    results = through(RunInferry(KeyedModelHandler(mappings)), [("total", [1, 2]), ("scale", [1, 2])])
    assert {key: plain(result.inference["output"]) for key, result in results} == {"total": 3, "scale": [2, 4]}


def test_the_bytes_of_a_batch_are_estimated_for_beams_metrics(repository):
    sizes = map(InferryModelHandler(repository, "any").get_num_bytes, [list(X), ["abc"] * 20, [{"a": X[0]}], []])
    assert [*sizes] == [X.nbytes, 60, 8, 0]


# Mistakes and failures.


@pytest.mark.parametrize(
    ("name", "options", "error", "why"),
    [
        ("scal", {}, inferry.LoadError, "there is no model 'scal'.*did you mean 'scale'"),
        ("scale", {"model_version": 7}, inferry.LoadError, "'scale' has no version '?7"),
        ("broken", {}, inferry.LoadError, "broken: OSError: the weights are missing"),
        ("texts", {"output_tensor_name": "a"}, inferry.InvalidInput, "no output 'a'; its outputs are 'text', 'parts'"),
        ("words", {"input_tensor_name": "a"}, inferry.InvalidInput, "no input 'a'; its inputs are 'text', 'count'"),
    ],
)
def test_what_is_missing_fails_at_load_by_name_and_leaves_no_worker(repository, name, options, error, why):
    before = {*psutil.Process().children()}
    with pytest.raises(error, match=why):
        InferryModelHandler(repository, name, **options).load_model()
    assert {*psutil.Process().children()} <= before


def test_a_missing_model_or_output_fails_the_pipeline_and_is_no_dead_letter(repository):
    for name, arguments, why in (
        ("absent", {}, "there is no model 'absent'"),
        ("texts", {"output_tensor_name": "a"}, "its outputs are 'text', 'parts'"),
        ("scale", {"parameters": {"factor": "x"}}, "option 'factor'"),
    ):
        with pytest.raises(Exception, match=why):
            through(RunInferry(InferryModelHandler(repository, name), arguments).with_dead_letter(), [[1, 2]])


def test_the_public_names_are_these():
    assert {*inferry.beam.__all__} == {
        "FailedElement",
        "InferryModelHandler",
        "InferryRemoteModelHandler",
        "RunInferry",
    }


def test_a_misspelt_argument_fails_while_the_pipeline_is_built(repository):
    with pytest.raises(TypeError, match="did you mean 'max_batch_size'"):
        InferryModelHandler(repository, "scale", max_batchsize=4)
    with pytest.raises(ValueError, match="did you mean 'output_tensor_name'"):
        through(RunInference(InferryModelHandler(repository, "scale"), inference_args={"output_name": "a"}), [1])
    with pytest.raises(ValueError, match="postprocess"):
        RunInferry(InferryModelHandler(repository, "scale").with_postprocess_fn(str)).with_dead_letter()


def test_the_dead_letter_holds_only_the_bad_elements_with_their_keys(scripted, tmp_path):
    words = [f"w{number}" for number in range(40)]
    bad = {3: "refuse", 4: "raise", 17: 5, 25: {"wrod": "a"}, 30: "exit", 39: None}
    handler = KeyedModelHandler(InferryModelHandler(tmp_path, "m", min_batch_size=40))
    good, failed = through(RunInferry(handler).with_dead_letter(), list((dict(enumerate(words)) | bad).items()))
    expected = {key: word.upper() for key, word in enumerate(words) if key not in bad}
    assert {key: result.inference["output"] for key, result in good} == expected
    assert {key: each.example for key, each in failed} == bad
    assert dict(failed)[3] == FailedElement("refuse", "InvalidInput", "will not take refuse")
    assert (dict(failed)[4].error, "ValueError: cannot take raise" in dict(failed)[4].message) == ("ModelError", True)


def test_an_elements_fate_does_not_depend_on_its_neighbours(tmp_path):
    model = """
        def predict(text: str, note: str | None, repeat: int = 1) -> str:
            return text * repeat
    """
    handler = InferryModelHandler(write_files(tmp_path, {"m.py": model}), "m", min_batch_size=4)
    elements = [{"text": "a", "note": "n", "repeat": 2}, {"text": "b", "note": "n", "repeat": 3}, {"text": "c"}]
    good, failed = through(RunInferry(handler).with_dead_letter(), [*elements, pd.Series({"text": "d", "note": "n"})])
    assert [each.inference["output"] for each in good] == ["aa", "bbb", "d"]
    assert [each.example for each in failed] == [{"text": "c"}]


def test_the_dead_letter_is_as_exact_for_a_model_that_may_not_run_twice(tmp_path):
    config = "max_batch_size: 4\n" + tensor("input", "X", "INT32", [1]) + tensor("output", "Y", "INT32", [1])
    write_files(tmp_path, triton("m", config, 'assert x.all(); yield {"Y": x}'))
    handler = InferryModelHandler(tmp_path, "m", min_batch_size=4)
    good, failed = through(RunInferry(handler).with_dead_letter(), [1, 0, 2, 3])
    assert (plain([each.inference["Y"] for each in good]), [each.example for each in failed]) == ([[1], [2], [3]], [0])


def test_a_model_that_gives_too_few_rows_drops_no_element_in_silence(repository):
    handler = InferryModelHandler(repository, "short", min_batch_size=3)
    good, failed = through(RunInferry(handler).with_dead_letter(), [[1], [2], [3]])
    assert (good, [(each.example, each.error) for each in failed]) == ([], [([n], "ModelError") for n in (1, 2, 3)])


def test_beams_own_exception_handling_sees_the_errors_own_class(scripted, tmp_path):
    def build(pipeline):
        step = RunInference(InferryModelHandler(tmp_path, "m", max_batch_size=1))
        results, letters = pipeline | beam.Create(["a", "refuse"]) | step.with_exception_handling()
        return results, letters.failed_inferences

    [good], [(batch, (kind, text, _))] = run(build)
    assert (good.inference, batch, kind, "will not take" in text) == (
        {"output": "A"},
        ["refuse"],
        inferry.InvalidInput,
        True,
    )


# The life of the workers.


def test_only_the_named_model_loads_once_for_all_threads_and_runinferry_closes_it(scripted, tmp_path):
    write_files(tmp_path / "other", {"model.py": MODEL})
    handler = InferryModelHandler(tmp_path, "m")
    assert len(through(RunInferry(handler), ["a"] * 100, "multi_threading")) == 100
    [pid] = scripted.noted("loads")
    assert (scripted.noted("closes"), live([pid]), (tmp_path / "other/loads.tmp").exists()) == ([pid], [], False)


def test_a_handler_serves_another_pipeline_after_the_first_has_closed_it(scripted, tmp_path):
    handler = InferryModelHandler(tmp_path, "m")
    assert (through(RunInferry(handler), []), live(scripted.noted("loads"))) == ([], [])
    for word in "ab":
        assert [result.inference for result in through(RunInferry(handler), [word])] == [{"output": word.upper()}]
        assert live(scripted.noted("loads")) == []


def test_a_pipeline_that_fails_has_its_workers_closed_too_even_after_one_that_failed_to_load(scripted, tmp_path):
    with pytest.raises(Exception, match="there is no model 'absent'"):
        through(RunInferry(InferryModelHandler(tmp_path, "absent")), ["a"])
    with pytest.raises(Exception, match="will not take refuse"):
        through(RunInferry(InferryModelHandler(tmp_path, "m")), ["refuse"])
    assert live(scripted.noted("loads")) == []


def updated(handler, model_ids):
    """One element for each model, in a window of its own whose side input names that model."""

    def build(pipeline):
        def timed(label, values):
            stamped = [beam.window.TimestampedValue(value, at) for at, value in enumerate(values)]
            made = pipeline | label >> beam.Create([0]) | f"{label} out" >> beam.FlatMap(lambda _: stamped)
            return made | f"{label} in windows" >> beam.WindowInto(beam.window.FixedWindows(1))

        updates = timed("updates", [ModelMetadata(str(each), "update") for each in model_ids])
        results = timed("words", ["a"] * len(model_ids)) | RunInferry(handler, model_metadata_pcoll=updates)
        return results | beam.WindowInto(beam.window.GlobalWindows())

    return [(result.model_id, result.inference["output"]) for result in run(build)]


@pytest.mark.parametrize("shared", [False, True], ids=["own", "large_model"])
def test_an_update_switches_the_model_and_the_old_ones_workers_are_gone_by_then(tmp_path, shared):
    source = """
        import os, pathlib, psutil

        LOG = pathlib.Path({log!r})
        with LOG.open("a") as file:
            print(os.getpid(), file=file)

        def predict(word: str) -> str:
            return f"{tag}, of {{sum(psutil.pid_exists(int(pid)) for pid in LOG.read_text().split())}} alive"
    """
    places = {"old/m.py": "old", "new/m.py": "new", "new/other.py": "other", "renamed.py": "renamed"}
    write_files(tmp_path, {path: source.format(log=str(tmp_path / "log"), tag=tag) for path, tag in places.items()})
    paths = [tmp_path / each for each in (("old", "new") if shared else ("old", "new", "renamed.py", "old"))]
    results = updated(InferryModelHandler(tmp_path / "old", "m", large_model=shared), paths)
    assert results == [(str(path), f"{path.stem}, of 1 alive") for path in paths]
    assert live(map(int, (tmp_path / "log").read_text().split())) == []


@contextlib.contextmanager
def job(repository, *arguments):
    command = [sys.executable, "-P", beam_pipelines.__file__, repository, *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment(), process_group=0) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.parametrize(("mode", "sharing"), [("in_memory", "own"), ("multi_processing", "shared")])
def test_with_beams_own_transform_a_model_loads_once_and_ends_with_the_process(scripted, tmp_path, mode, sharing):
    with job(tmp_path, mode, sharing, "a") as process:
        assert (process.stdout.readline(), process.wait()) == ("{'A'}\n", 0)
        assert len(scripted.noted("loads")) == 1
        wait_for(lambda: not live(scripted.noted("loads")), "the workers to go")


@pytest.mark.parametrize(
    ("mode", "sharing"), [("in_memory", "own"), ("in_memory", "shared"), ("multi_processing", "own")]
)
def test_no_worker_outlives_a_killed_pipeline_even_in_mid_call(scripted, tmp_path, mode, sharing):
    with job(tmp_path, mode, sharing, "wait") as process:
        wait_for(lambda: scripted.calls, "the first call", 170)
        process.kill()
        if mode == "multi_processing":  # Beam's own process, whose workers they are, stays until the call returns.
            scripted.touch("wait")
        wait_for(lambda: not live(scripted.noted("loads")), "the workers to go")


def test_building_a_pipeline_needs_neither_the_repository_nor_the_server():
    program = """if True:
        import json, pickle, sys
        import apache_beam as beam
        from inferry.beam import InferryModelHandler, RunInferry

        handler = InferryModelHandler("/on/the/workers", "m")
        beam.Pipeline("FnApiRunner") | beam.Create(["a"]) | RunInferry(pickle.loads(pickle.dumps(handler)))
        print(json.dumps([*sys.modules]))
    """
    imported = json.loads(subprocess.check_output([sys.executable, "-c", program], env=environment()))
    assert {"inferry.server", "inferry.engine", "uvloop"}.isdisjoint(imported)


# A running server.


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    versions = {f"m/{n}/model.py": f"def predict(word: str) -> str:\n    return word * {n}" for n in (1, 2)}
    files = {"scale.py": FILES["scale.py"], "texts.py": FILES["texts.py"], **versions}
    with serve(write_files(tmp_path_factory.mktemp("served"), files), env={"INFERRY_API_KEY": "test-key"}) as server:
        yield server


@pytest.mark.parametrize("scheme", ["http", "grpc"])
def test_the_remote_handler_gives_the_direct_answers_and_a_dead_letter(server, scheme):
    handler = InferryRemoteModelHandler(
        f"{scheme}://{getattr(server, scheme)}", "scale", client_args={"api_key": "test-key"}
    )
    good, [bad] = through(RunInferry(handler).with_dead_letter(), [*X, np.zeros(3)], "multi_threading")
    assert sorted(plain([[each.example, each.inference["output"]] for each in good])) == sorted(
        np.stack([X, model("scale")(X)], axis=1).tolist()
    )
    assert (bad.example.tolist(), bad.error) == ([0, 0, 0], "InvalidInput")


def test_the_remote_handler_reads_its_key_where_it_runs_and_takes_updates(server, monkeypatch):
    handler = InferryRemoteModelHandler(f"http://{server.http}", "texts")
    with pytest.raises(inferry.Unauthenticated):
        handler.load_model()
    monkeypatch.setenv("INFERRY_API_KEY", "test-key")
    assert updated(handler, ["m", "m/2"]) == [("m", "aa"), ("m/2", "aa")]
    assert b"test-key" not in pickle.dumps(handler)
    with pytest.raises(inferry.NotFound, match="'absent'"):
        InferryRemoteModelHandler(f"http://{server.http}", "absent").load_model()
