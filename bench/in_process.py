"""The tabular models with no server, beside ONNX Runtime, and the time that acceleration adds to a start."""

import copy
import functools
import time

import joblib
import numpy as np
import onnxruntime
import skl2onnx
from skl2onnx.common.data_types import FloatTensorType, StringTensorType
from sklearn.ensemble import RandomForestClassifier
from sklearn.pipeline import make_pipeline

from bench import calls, servers, tables, workloads
from bench.targets import BATCH_SIZES, ONNX_RUNTIME, OURS, PIPELINE_START, UNACCELERATED, in_process_name
from inferry.client.arguments import name_inputs, to_arrays, to_tensors
from inferry.core.request import Request
from inferry.core.settings import ModelSpec, Settings
from inferry.engine.requests.validation import RequestValidator
from inferry.runtimes import loading

#: A turn cycles through about this many different rows, so that the processor cannot learn one row's branches.
_ROWS = 8192
#: The most batches that are made of those rows, which bounds the time that checking their answers takes.
_BATCHES = 1024
#: ONNX Runtime scales and adds in float32, so a row near a threshold or a tie may get another label.
_ONNX_WRONG_SHARE = 0.005


def in_process(run):
    workloads.forest(run.scratch)
    _compare_calls(run, "forest", tables.forest_rows(_ROWS), _forest_exports)
    pipeline = workloads.pipeline(run.scratch)
    _compare_calls(run, "pipeline", tables.pipeline_rows(_ROWS), _pipeline_exports)
    _compare_starts(run, pipeline)


def _compare_calls(run, name, rows, export):
    """Time the model that was last saved in the scratch folder. Both sides are asked only for its labels."""
    file = servers.model_folder(run, name, run.scratch / "model.joblib", "") / "model.joblib"
    model = joblib.load(file)
    expected, exports = model.predict(rows), export(model)
    runtime = loading.load(ModelSpec(name, "1", "sklearn", str(file), None, Settings(threads=1)))
    sessions = {form: (_session(exported, feed(rows[:1])), feed) for form, (exported, feed) in exports.items()}
    for size in BATCH_SIZES:
        batches = [rows[start : start + size] for start in range(0, _ROWS, size)[:_BATCHES]]
        labels, contest = expected[: size * len(batches)], in_process_name(name, size)
        ours = _inferry_turn(runtime, batches, labels)
        forms = {form: _onnx_turn(session, feed, batches, labels) for form, (session, feed) in sessions.items()}
        with run.on_server_core():
            theirs = run.best(contest, ONNX_RUNTIME, forms, "us")
            run.compare(contest, {OURS: ours, ONNX_RUNTIME: theirs}, "us", length=0.5)


def _inferry_turn(runtime, batches, labels):
    signature = runtime.description.signatures["predict"]
    checker, arguments = RequestValidator(signature), []
    for batch in batches:
        inputs, _ = checker.validate(Request(to_tensors(signature, name_inputs(signature, batch)), None, ("predict",)))
        arguments.append(("predict", inputs, {}, ["predict"], len(batch)))
    return _turn(runtime.run, arguments, lambda outputs: to_arrays(outputs)["predict"], labels, wrong_share=0)


def _onnx_turn(session, feed, batches, labels):
    arguments = [(["label"], feed(batch)) for batch in batches]
    return _turn(session.run, arguments, lambda outputs: outputs[0], labels, wrong_share=_ONNX_WRONG_SHARE)


def _turn(function, arguments, read_labels, expected, *, wrong_share):
    """Return a turn that calls `function` with each of `arguments` in a cycle, and then checks the answers."""
    position = 0

    def take(seconds):
        nonlocal position
        outputs, first, count = [None] * len(arguments), position, len(arguments)
        started = time.perf_counter()
        while (elapsed := time.perf_counter() - started) < seconds:
            outputs[position % count] = function(*arguments[position % count])
            position += 1
        batches = zip(outputs, np.split(expected, count), strict=True)
        wrong = sum((read_labels(output) != labels).sum() for output, labels in batches if output is not None)
        if wrong > wrong_share * len(expected):
            raise RuntimeError(f"{function.__qualname__} and scikit-learn differ on the labels of {wrong} rows")
        return {"us": elapsed / (position - first) * 1e6}

    return take


def _forest_exports(model):
    """Return, by form, the model to export and the function that turns rows into its inputs."""
    return {"one input": (model, lambda rows: {"x": rows})}


def _pipeline_exports(model):
    """Like `_forest_exports`. Fewer inputs cost less a call, but need the columns to be chosen by position."""
    names = list(model.feature_names_in_)
    by_position = copy.copy(model[0])
    by_position.transformers_ = [
        (name, step, list(map(names.index, columns))) for name, step, columns in by_position.transformers_
    ]
    grouped = {"numbers": tables.NUMBER_COLUMNS, "texts": tables.TEXT_COLUMNS}
    return {
        "one input a column": (model, functools.partial(_feed, {name: [name] for name in names})),
        "one input a datatype": (make_pipeline(by_position, model[-1]), functools.partial(_feed, grouped)),
    }


def _feed(columns_by_input, frame):
    return {
        name: np.ascontiguousarray(frame[columns], object if columns[0] in tables.TEXT_COLUMNS else np.float32)
        for name, columns in columns_by_input.items()
    }


def _session(model, example_inputs):
    types = [
        (name, (StringTensorType if array.dtype == object else FloatTensorType)([None, array.shape[1]]))
        for name, array in example_inputs.items()
    ]
    graph = skl2onnx.convert_sklearn(model, initial_types=types, options={RandomForestClassifier: {"zipmap": False}})
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(graph.SerializeToString(), options, providers=["CPUExecutionProvider"])


def _compare_starts(run, workload):
    call = calls.Tensors(workload)

    def start(settings, _):
        folder = servers.model_folder(run, workload.name, run.scratch / "model.joblib", settings)
        with servers.inferry(run, call, folder) as server:
            call.check("http", server.ports["http"])
            return {"seconds": server.start_seconds}

    turns = {OURS: functools.partial(start, ""), UNACCELERATED: functools.partial(start, servers.UNACCELERATED)}
    run.compare_processes(PIPELINE_START, turns)
    for accelerated, plain in zip(*(run.figures[PIPELINE_START][name]["seconds"] for name in turns), strict=True):
        run.note(PIPELINE_START, OURS, extra_seconds=accelerated - plain)
