"""One repository, served by real Triton and by Inferry. Each case asks both the same, and they must answer alike.

A case is a function of a caller that returns what it observed. `DIFFERENCES` has all those that may differ.
"""

import contextlib
import functools
import json
import queue
import re
import secrets
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import psutil
import pytest
from support.beside_triton import MODELS, Caller, Pair, Refused, answer, outcome, plain
from support.server import wait_for
from tritonclient.utils import InferenceServerException, shared_memory

pytestmark = pytest.mark.timeout(900)  # The first run installs Triton.

INVALID, NOT_FOUND, INTERNAL = Refused("INVALID_ARGUMENT"), Refused("NOT_FOUND"), Refused("INTERNAL")
UNSUPPORTED, UNAVAILABLE = Refused("UNIMPLEMENTED"), Refused("UNAVAILABLE")
CONFLICT, FORBIDDEN, ERROR_WITH_200 = Refused("ALREADY_EXISTS"), Refused("PERMISSION_DENIED"), Refused("200")


class Difference(NamedTuple):
    why: str
    triton: object
    inferry: object


def echoed(name, datatype, value):
    output = {"name": name, "datatype": datatype, "shape": [1, 1], "data": [value]}
    return {"model_name": "echo", "model_version": "1", "outputs": [output]}


UNKNOWN_IS_NOT_FOUND = Difference("an unknown model is not found, on every route", INVALID, NOT_FOUND)
CALLERS_MISTAKE = Difference("a caller's mistake is a 4xx", INTERNAL, INVALID)
EXISTS_IS_409 = Difference("what exists already is a 409", INVALID, CONFLICT)
ZERO, ONE = ("me", [0], False), ("me", [1], False)
#: By the name of a case, or by that and its protocol.
DIFFERENCES = {
    # Statuses.
    "get_inference_statistics of an unknown model": UNKNOWN_IS_NOT_FOUND,
    "get_inference_statistics of an unknown version": UNKNOWN_IS_NOT_FOUND,
    "trace settings of an unknown model": UNKNOWN_IS_NOT_FOUND,
    "JSON with too few values": CALLERS_MISTAKE,
    "JSON that is cut short": CALLERS_MISTAKE,
    "a log setting of a wrong type": CALLERS_MISTAKE,
    "a key that is not there": CALLERS_MISTAKE,
    "an output with no room": CALLERS_MISTAKE,
    "a region beyond its memory": CALLERS_MISTAKE,
    "generate with parameters that are no object": CALLERS_MISTAKE,
    ("an unknown log format", "http"): Difference(CALLERS_MISTAKE.why, UNAVAILABLE, INVALID),
    ("the code ALREADY_EXISTS", "http"): EXISTS_IS_409,
    ("a region twice", "http"): EXISTS_IS_409,
    "generate with two responses": Difference("an error never has the status 200", ERROR_WITH_200, UNSUPPORTED),
    # What Inferry refuses.
    "JSON out of range": Difference("integers never wrap", echoed("uint8_out", "UINT8", 1), INVALID),
    "an unknown trace level": Difference("a setting is never dropped in silence", True, INVALID),
    "a name for a number": Difference("Triton gives the model the name's bytes as its number", "name", INVALID),
    "files with no configuration": Difference("files may be code, and so need the admin key", INTERNAL, FORBIDDEN),
    "cuda extension": Difference("CUDA shared memory is not supported", True, False),
    "generate with a parameter twice": Difference(
        "a value is never dropped in silence", {"model_name": "add", "model_version": "1", "sum": 2}, INVALID
    ),
    "metadata with a space at its end": Difference("libnghttp2 refuses it, as RFC 9113 says to", True, INTERNAL),
    # What Triton refuses.
    "JSON FP16": Difference("FP16 works in JSON", INVALID, echoed("fp16_out", "FP16", 0.5)),
    "no rows": Difference("an empty batch reaches the model", INVALID, ("FP32", [0, 2], [])),
    "one output of an ensemble": Difference("Triton deadlocks if that output also feeds a step", INVALID, [2, 4]),
    "a region that starts within a page": Difference("a region may start anywhere", INTERNAL, None),
    "a gpu that is not there": Difference("the model runs on the CPU", INVALID, True),
    "probe a tensors datatype": Difference("Triton cannot give it to Python", "TypeError", 11),
    **{
        ("reply with parameters", protocol): Difference(
            "only a newer Triton has them", INTERNAL, {"parameters": given, "outputs": {"value": ("FP32", [2], [1, 1])}}
        )
        for protocol, given in [
            ("http", {"k": "v", "n": 2, "b": True}),
            ("grpc", {"k": {"string_param": "v"}, "n": {"int64_param": 2}, "b": {"bool_param": True}}),
        ]
    },
    "generate with no response": Difference(
        "any number of responses are joined", ERROR_WITH_200, {"model_name": "counter", "model_version": "1"}
    ),
    # Answers.
    "a buffer reused before it is sent": Difference(
        "a client never gets another's answer",
        [("a", [2], True), ("b", [2], True)],
        [("a", [1], True), ("b", [2], True)],
    ),
    "the cache and parameters": Difference("parameters are part of the cache's key", ["a", "a"], ["a", "b"]),
    "probe the code of a failed call": Difference("a call to another model keeps its error's code", 1, 3),
    "an ensemble's parameters": Difference(
        "an ensemble adds none of its own", {"sequence_id": 0, "sequence_start": False, "sequence_end": False}, None
    ),
    "the version in an empty message": Difference("it is always the one that ran", None, "1"),
    "a plain load after a configuration": Difference("it reads the file again, changed or not", "y", "x"),
    "an ensemble's newer fields": Difference("the schema is newer", ["step"], ["max_inflight_requests", "step"]),
    "a stream that ends by value, marked": Difference(
        "some clients drop the outputs of a final message, so those who ask for an empty one always get it",
        [ZERO, ONE, ("me", [-1], True)],
        [ZERO, ONE, ("me", [-1], False), ("me", [], True)],
    ),
    "a stream that goes on after an error": Difference(
        "an error ends its request", [ZERO, "error", ("me", [-1], True)], [ZERO, "error"]
    ),
}

LOADED = sorted(folder.name for folder in MODELS.iterdir() if folder.name != "spare")
BOTH, HTTP, GRPC = ("http", "grpc"), ("http",), ("grpc",)
X, ROW, PAIR = {"x": [1]}, {"x": [[1]]}, {"a": [[1], [2]], "b": [[10], [20]]}
CASES = []


def add(name, function, protocols=BOTH, refused=None):
    """`refused` is text that both servers' errors must hold. With none, the case must succeed."""
    CASES.extend(pytest.param(name, each, function, refused, id=f"{name}-{each}") for each in protocols)


def case(protocols=BOTH, refused=None):
    return lambda function: add(function.__name__.replace("_", " "), function, protocols, refused)


def infers(name, *arguments, protocols=BOTH, refused=None, **more):
    add(name, lambda it: it.infer(*arguments, **more), protocols, refused)


def calls(name, method, *arguments, protocols=BOTH, refused=None, **more):
    add(name, lambda it: getattr(it, method)(*arguments, **more), protocols, refused)


def floats(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape) / 4


def texts(value):
    return np.array(value, object)


def values(response, name):
    return response["outputs"][name][2]


def without(found, *keys):
    return {key: value for key, value in found.items() if key not in keys}


# The server, and what it tells of its models.

add("health", lambda it: [it.is_server_live(), it.is_server_ready(), it.get_server_metadata()["name"]])
add("extensions", lambda it: [e for e in it.get_server_metadata()["extensions"] if e != "cuda_shared_memory"])
add("cuda extension", lambda it: "cuda_shared_memory" in it.get_server_metadata()["extensions"])
for model in LOADED:
    calls(f"metadata of {model}", "get_model_metadata", model)
    calls(f"configuration of {model}", "config", model)
for method in ("get_model_metadata", "get_model_config", "get_inference_statistics"):
    calls(f"{method} of an unknown model", method, "absent", refused="")
    calls(f"{method} of an unknown version", method, "versions", "10", refused="")
calls("metadata of a version", "get_model_metadata", "versions", "1")
add("readiness of versions", lambda it: [it.is_model_ready("versions", each) for each in ("", "1", "2", "10", "3")])
calls("readiness of an unknown model", "is_model_ready", "absent")

# Tensors.

for kind in ("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64", "fp16", "fp32", "fp64"):
    dtype = np.dtype(kind.replace("fp", "float"))
    limits = np.iinfo(dtype) if dtype.kind in "iu" else np.finfo(np.float16)
    infers(kind, "echo", {kind: np.array([[limits.min, 0, limits.max]], dtype)})
infers("bytes", "echo", {"string": texts([[b"", b"\0\xff"], ["é".encode(), b"a\0"]])})
infers("an empty tensor", "echo", {"fp32": floats(2, 0)})
infers("no inputs", "echo", {})
infers("a large tensor", "echo", {"fp32": floats(300, 300)}, ["fp32_out"])
infers("a full batch", "rows", {"x": floats(4, 2), "text": texts([[b"a", b"b"]] * 4)}, request_id="me")
infers("an optional input left out", "rows", {"x": floats(1, 2)})
infers("chosen outputs", "rows", {"x": floats(1, 2)}, ["seen", "x_out"])
infers("an output that the model does not give", "rows", {"x": floats(1, 2)}, ["text_out", "x_out"])
infers("reshape", "reshaped", {"one": [[1], [2]], "flat": [[1, 2, 3, 4]] * 2, "free": [[[1, 2]] * 3] * 2})
infers("auto-complete", "completed", {"x": [[1, 2, 3]]})
infers("the newest version", "versions", X)
infers("an older version", "versions", X, model_version="1")
add("warm-up", lambda it: it.seen("warm", ROW, "first")["first"])
infers("an unknown model", "absent", X, refused="Request for unknown model: 'absent' is not found")
infers("a version outside the policy", "versions", X, model_version="10", refused="'versions' version 10 is not found")
infers("too many rows", "rows", {"x": floats(5, 2)}, refused="batch-size must be <= 4")
add("no rows", lambda it: it.infer("rows", {"x": floats(0, 2)})["outputs"]["x_out"])
infers("unequal rows", "add", {"a": [[1]], "b": [[1], [2]]}, refused="")
infers("a wrong shape", "rows", {"x": floats(1, 3)}, refused="unexpected shape for input 'x'")
infers("no batch axis", "rows", {"x": floats(2)}, refused="unexpected shape for input 'x'")
infers("a wrong datatype", "rows", {"x": [[1, 2]]}, refused="")
infers("a missing input", "add", {"a": [[1]]}, refused="")
infers("an unknown input", "add", {"a": [[1]], "c": [[1]]}, refused="unexpected inference input 'c'")
infers("an unknown output", "add", PAIR, ["odd"], refused="unexpected inference output 'odd'")
infers("an exception", "versions", X, parameters={"raise": "as asked"}, refused="ValueError: as asked")
for code in ("UNKNOWN", "INTERNAL", "NOT_FOUND", "INVALID_ARG", "UNAVAILABLE", "UNSUPPORTED", "ALREADY_EXISTS"):
    infers(f"the code {code}", "versions", X, parameters={"code": code}, refused="as asked")
infers("the code CANCELLED", "versions", X, parameters={"code": "CANCELLED"}, refused="")


@case(refused="input byte size mismatch")
def too_few_bytes(it):
    [tensor] = it.tensors({"x": floats(1, 2)})
    return it.client.infer("rows", [tensor.set_shape([2, 2])])


@case()
def compression(it):
    keys = ["compression_algorithm"]
    keys = keys if it.protocol == "grpc" else [f"{side}_{keys[0]}" for side in ("request", "response")]
    return [it.infer("echo", {"fp32": floats(40, 40)}, **dict.fromkeys(keys, each)) for each in ("gzip", "deflate")]


def posts(name, path, body, headers=None, refused=None):
    def post(it):
        reply = it.side.request("POST", f"/v2/models/{path}", body, headers)
        if reply.status != 200 or reply.body.startswith(b'{"error"'):
            return Refused.of(reply.status, reply.body.decode())
        if "event-stream" in reply.headers["content-type"]:
            events = [json.loads(each.removeprefix(b"data: ")) for each in reply.body.split(b"\n\n")[:-1]]
            return ["error" if "error" in event else event for event in events]
        size = int(reply.headers.get("inference-header-content-length", len(reply.body)))
        found = json.loads(reply.body[:size])
        if "outputs" in found:
            found["outputs"].sort(key=lambda output: output["name"])
        return [found, reply.body[size:]] if reply.body[size:] else found

    add(name, post, HTTP, refused)


def as_json(name, datatype, shape, data, **more):
    inputs = [{"name": name, "datatype": datatype, "shape": shape, "data": data}]
    return {"inputs": inputs, "outputs": [{"name": f"{name}_out"}], **more}


posts("JSON numbers", "echo/infer", as_json("fp32", "FP32", [2, 2], [[1, 2.5], [-3, 0.25]], id="me"))
posts("JSON text", "echo/infer", as_json("string", "BYTES", [1, 2], ["é", ""]))
posts("JSON booleans", "echo/infer", as_json("bool", "BOOL", [1, 2], [True, False]))
posts("JSON infinity", "echo/infer", as_json("fp64", "FP64", [1, 1], [float("inf")]))
posts("JSON FP16", "echo/infer", as_json("fp16", "FP16", [1, 1], [0.5]))
posts("JSON out of range", "echo/infer", as_json("uint8", "UINT8", [1, 1], [257]))
posts("JSON with too few values", "echo/infer", as_json("fp32", "FP32", [1, 2], [1]), refused="")
posts("JSON that is cut short", "echo/infer", b'{"inputs": [', refused="")
posts("bare bytes", "classes/infer", floats(4).tobytes(), {"Inference-Header-Content-Length": "0"})

# Parameters and classification.

infers("parameters", "versions", X, parameters={"text": "é", "number": -3, "flag": True})
infers("a parameter that is a float", "versions", X, ["x_out"], parameters={"heat": 0.5})
infers("controls are no parameters", "versions", X, priority=1, timeout=5_000_000)
add("forwarded headers", lambda it: it.infer("versions", X, headers={"x-team": "red", "x-other": "blue"}))
for name, headers, protocols in [
    ("a forwarded header's case", {"X-Team": "a", "My-Key": "b", "my-other": "c"}, HTTP),
    ("a pattern's POSIX class", {"y_a": "a", "ya": "b"}, BOTH),
    ("forwarded headers with reserved names", {"timeout": "soon", "triton_x": "a"}, BOTH),
]:
    add(name, lambda it, headers=headers: it.seen("versions", X, headers=dict(headers)), protocols)
calls("metadata with a space at its end", "is_server_live", headers={"authorization": "Bearer "}, protocols=GRPC)
posts(
    "a reserved parameter", "echo/infer", as_json("int8", "INT8", [1, 1], [1], parameters={"triton_x": 1}), refused=""
)
SCORES = {"x": np.array([[0.1, 0.9, 0.5, -2], [1, 2, 3, 4]], np.float32)}
infers("classes with labels", "classes", SCORES, ["x_out"], 2)
infers("more classes than values", "classes", SCORES, ["x_out"], 9)
infers("classes of an ensemble", "labelled", SCORES, ["x_out"], 1)
infers("classes with no batch", "echo", {"int32": [[1, 7], [-3, 4]]}, ["int32_out"], 3)
infers("classes that tie", "echo", {"int32": [[1, 1, 2, 1]]}, ["int32_out"], 4)

# The scheduler.


@contextlib.contextmanager
def callers(it):
    """Gives a function that makes a call from a thread of its own."""

    def call(*arguments, **more):
        with contextlib.closing(Caller(it.side, it.protocol)) as caller:
            return outcome(caller.seen, *arguments, **more)

    with ThreadPoolExecutor(16) as pool:
        yield lambda *arguments, **more: pool.submit(call, *arguments, **more)


@contextlib.contextmanager
def held(it, start, model, inputs, tell=""):
    """Keeps one instance of the model busy."""
    gate = it.side.folder / secrets.token_hex(8)
    call = start(model, inputs, tell, {"gate": str(gate)})
    try:
        wait_for(gate.with_suffix(".reached").exists, "the model to be reached")
        yield call
    finally:
        gate.touch()


def behind_a_busy_model(it, *requests):
    """Triton takes the first few out of its queue ahead of time, so those are four that nobody looks at."""
    sent = []
    with callers(it) as start, held(it, start, "queued", ROW):
        for more in [{}] * 4 + list(requests):
            sent.append(start("queued", ROW, "turn", **more))
            wait_for(lambda: it.side.pending("queued") + sum(call.done() for call in sent) >= len(sent), "the queue")
    return [call.result() for call in sent[4:]]


def in_order_of_running(answers):
    return sorted(range(len(answers)), key=lambda index: answers[index]["turn"])


@case()
def a_ragged_batch(it):
    with callers(it) as start:
        sent = [start("batching", {"x": x}, "batch") for x in ([[1]], [[1, 2], [3, 4]], [[1, 2, 3]])]
    return [(call.result()["inputs"], call.result()["batch"][0]) for call in sent]


@case()
def instances_run_side_by_side(it):
    with callers(it) as start, contextlib.ExitStack() as stack:
        sent = [stack.enter_context(held(it, start, "instances", X, "instance pid")) for _ in range(2)]
    return sorted(call.result()["instance"] for call in sent), len({call.result()["pid"] for call in sent})


@case()
def priorities(it):
    return in_order_of_running(behind_a_busy_model(it, *[{"priority": level} for level in (3, 0, 2, 1, 9)]))


@case(refused="Exceeds maximum queue size")
def a_full_queue(it):
    *taken, last = behind_a_busy_model(it, *[{"priority": 3}] * 3)
    assert in_order_of_running(taken) == [0, 1]
    return last


@case(refused="Request timeout expired")
def a_timeout_in_the_queue(it):
    return behind_a_busy_model(it, {"timeout": 1000})[0]


@case()
def a_timeout_that_only_delays(it):
    return in_order_of_running(behind_a_busy_model(it, {"priority": 4}, {"priority": 3}))


# Statistics and the cache.


def counts(it, model):
    [found] = it.get_inference_statistics(model)["model_stats"]
    totals = {key: found.get(key, 0) for key in ("inference_count", "execution_count")}
    totals |= {key: each.get("count", 0) for key, each in found["inference_stats"].items()}
    totals |= {each["batch_size"]: each["compute_infer"]["count"] for each in found.get("batch_stats", ())}
    return totals | it.side.metrics(f'nv_(inference_(request_[sf]|count|exec)|cache_num).*model="{model}"')


def counted(it, model, *requests, ended=None):
    """How the counts grow. Triton adds to them after it has answered, so a last, plain request marks the end."""
    wait_for(lambda: (now := counts(it, model)) == counts(it, model) and now, "the counts to settle")
    before = counts(it, model)
    for inputs, more in requests:
        outcome(it.infer, model, inputs, **more)

    def grown():
        now = counts(it, model)
        return {key: now[key] - before.get(key, 0) for key in now if now[key] != before.get(key, 0)}

    wait_for(lambda: (now := grown()).get("success", 0) + now.get("fail", 0) >= (ended or len(requests)), "the counts")
    return grown()


add("statistics", lambda it: counted(it, "rows", ({"x": floats(3, 2)}, {}), ({"x": floats(1, 2)}, {})))
add("statistics of a failure", lambda it: counted(it, "rows", ({"x": floats(3, 2)}, {"parameters": {"raise": "x"}})))
add(
    "statistics of a refusal",
    lambda it: counted(it, "rows", ({"x": floats(9, 2)}, {}), ({"x": floats(1, 2)}, {}), ended=1),
)
add("statistics of an ensemble", lambda it: counted(it, "diamond", (PAIR, {})))
add("statistics of the cache", lambda it: counted(it, "cached", *[({"x": [[90 + BOTH.index(it.protocol)]]}, {})] * 3))


@case()
def statistics_of_every_model(it):
    found = it.get_inference_statistics()["model_stats"]
    return [(each["name"], each["version"]) for each in found]


@case(HTTP)
def the_form_of_statistics(it):
    it.infer("add", PAIR)
    [found] = it.get_inference_statistics("add")["model_stats"]
    return sorted(found), {key: sorted(each) for key, each in found["inference_stats"].items()}


@case()
def the_cache_answers_what_it_has_seen(it):
    first = 10 * BOTH.index(it.protocol)
    turns = [it.seen("cached", {"x": [[first + x]]}, "turn")["turn"] for x in (1, 2, 1, 2, 3)]
    return [turn - turns[0] for turn in turns]


@case()
def the_cache_and_parameters(it):
    inputs = {"x": [[50 + BOTH.index(it.protocol)]]}
    return [it.seen("cached", inputs, "", {"k": k})["parameters"]["k"] for k in "ab"]


# The Python backend.

for name in re.findall(r"def ((?:probe|reply)_\w+)", (MODELS / "api/1/model.py").read_text()):

    def probe(it, name=name):
        response = it.infer("api", {"probe": texts([name.encode()])})
        return (
            values(response, "seen")[0]
            if name.startswith("probe")
            else without(response, "model_name", "model_version")
        )

    add(name.replace("_", " "), probe, BOTH if name.startswith("reply") else HTTP, "" if "wrongly" in name else None)


@case(HTTP)
def custom_metrics(it):
    it.infer("api", {"probe": texts([b"probe_metrics"])})
    return it.side.metrics("probe_")


@case(HTTP)
def a_models_log(it):
    start = len(it.side.log.read_text())
    it.infer("api", {"probe": texts([b"probe_logging"])})
    wait_for(lambda: "probe says level" in it.side.log.read_text()[start:], "the log")
    return re.findall(r"probe says (\w+)", it.side.log.read_text()[start:])


# Streams and decoupled models.


def in_brief(message):
    """Its id, its values, and whether it is marked as final."""
    if not isinstance(message, dict):
        return message.status() or "error"
    flat = [value for _, _, each in message["outputs"].values() for value in each]
    return message.get("id", ""), flat, message["parameters"]["triton_final_response"]["bool_param"]


def streams(name, *requests, headers=None):
    def stream(it):
        messages = it.stream(*requests, headers=headers)
        return list(map(in_brief, messages))

    add(name, stream, GRPC)


def count(n, ending="flag", model="counter", **more):
    return model, {"count": [n]}, {"parameters": {"ending": ending}, "request_id": "me", **more}


for marked in (False, True):
    for ending in ("flag", "value", "error", "raise"):
        streams(
            f"a stream that ends by {ending}{', marked' * marked}", count(2, ending, enable_empty_final_response=marked)
        )
    streams(f"an empty stream{', marked' * marked}", count(0, enable_empty_final_response=marked))
add("a stream's messages", lambda it: it.stream(count(2, "value")), GRPC)
add(
    "the version in an empty message",
    lambda it: it.stream(count(0, enable_empty_final_response=True))[0].get("model_version"),
    GRPC,
)
streams("a stream that goes on after an error", count(1, "error and more"))
streams("a stream of plain requests", *[("add", PAIR, {"request_id": id}) for id in "abc"])
streams("a stream outlasts a bad request", ("absent", X, {}), ("add", {"a": [[1]]}, {}), ("add", PAIR, {}))
streams(
    "an error as the stream's status", ("add", {"a": [[13]], "b": [[1]]}, {}), headers={"triton_grpc_error": "true"}
)
for name, first, parameters in [
    ("an error before an answer in one batch", 13, {}),
    ("a buffer reused after it is sent", 1, {}),
    ("a buffer reused before it is sent", 1, {"late": True}),
]:
    streams(
        name,
        *[
            ("reusing", {"x": [[x]]}, {"request_id": id, "parameters": parameters})
            for id, x in [("a", first), ("b", 2)]
        ],
    )
infers("a decoupled model with no stream", "counter", {"count": [1]}, refused="decoupled transaction policy")

# Ensembles.

infers("parallel branches", "diamond", PAIR, request_id="me")
add("one output of an ensemble", lambda it: values(it.infer("diamond", PAIR, ["left"]), "left"))
add(
    "an ensemble's parameters",
    lambda it: it.client.infer("diamond", it.tensors(PAIR)).get_response().get("parameters"),
    HTTP,
)
add("an ensemble's newer fields", lambda it: sorted(it.get_model_config("diamond")["ensemble_scheduling"]), HTTP)
infers("nested ensembles", "nested", {"x": [[1], [2]]}, request_id="me", parameters={"k": "v"})
infers("a step that fails", "diamond", {"a": [[13]], "b": [[1]]}, refused="in ensemble 'diamond', unlucky")
infers("too many rows for an ensemble", "nested", {"x": [[1]] * 3}, refused="batch-size must be <= 2")


@case(GRPC)
def a_decoupled_ensemble(it):
    messages = it.stream(count(3, model="streaming", enable_empty_final_response=True))
    return [values(each, "n") for each in messages if each["outputs"]], messages[-1]["parameters"]


# Sequences.


def step(it, model, id, marks="", tell="", inputs=ROW):
    return it.seen(model, inputs, tell, sequence_id=id, sequence_start="<" in marks, sequence_end=">" in marks)


add("a direct sequence", lambda it: [step(it, "direct", 5, marks) for marks in ("<", "", "<", ">", "<>")])
add("a sequence by name", lambda it: [step(it, "oldest", "é", marks) for marks in ("<", "", ">")])
add("a sequence's response", lambda it: it.infer("direct", ROW, sequence_id=6, sequence_start=True, sequence_end=True))
infers("no sequence", "direct", ROW, refused="must specify a non-zero or non-empty correlation ID")
infers("no start", "direct", ROW, sequence_id=8, refused="must specify the START flag on the first request")
add("a step after the end", lambda it: [step(it, "direct", 9, marks) for marks in ("<>", "")], refused="START flag")
add("two rows in a sequence", lambda it: step(it, "direct", 10, "<>", "", {"x": [[1], [2]]}), refused="batch-size 1")
add("a name for a number", lambda it: step(it, "direct", "name", "<>")["request"][1])
add("a sequence to a plain model", lambda it: step(it, "versions", 4, "<", "", X))


@case()
def sequences_keep_their_slots(it):
    steps = [(1, "<"), (2, "<"), (2, ""), (1, ""), (1, ">"), (2, ">")]
    places = [(id, step(it, "direct", id, marks, "batch")["batch"][1]) for id, marks in steps]
    return len(set(places)), sorted({place for _, place in places})


@case()
def a_sequence_waits_for_a_slot(it):
    for id in "abc":
        step(it, "oldest", id, "<")
    with callers(it) as start:
        late = start("oldest", ROW, "turn", sequence_id="d", sequence_start=True, sequence_end=True)
        wait_for(lambda: it.side.pending("oldest"), "the request to wait")
        turns = [step(it, "oldest", "a", marks, "turn")["turn"] for marks in ("", ">")]
    for id in "bc":
        step(it, "oldest", id, ">")
    return [turn - late.result()["turn"] for turn in turns]


@case(refused="must specify the START flag")
def an_idle_sequence_ends(it):
    step(it, "forgetful", 1, "<", "", X)
    step(it, "forgetful", 2, "<>", "", X)
    return step(it, "forgetful", 1, "", "", X)


# Generate.

posts("generate", "add/generate", {"a": 1, "b": [2]})
posts("generate with a list", "completed/generate", {"x": [1, 2, 3]})
posts("generate with parameters", "versions/versions/1/generate", {"x": 1, "k": "v", "parameters": {"n": 2}})
posts("generate with an id", "add/generate", {"a": 1, "b": 2, "id": "me"})
posts("generate with one response", "counter/generate", {"count": 1})
posts("generate with two responses", "counter/generate", {"count": 2}, refused="")
posts("generate with no response", "counter/generate", {"count": 0}, refused="")
posts("generate with a missing input", "add/generate", {"a": 1}, refused="")
posts("generate with a nested parameter", "add/generate", {"a": 1, "b": 2, "k": {"a": 1}}, refused="")
posts("generate that fails", "add/generate", {"a": 13, "b": 2}, refused="unlucky")
posts("generate with an input twice", "add/generate", b'{"a": 1, "a": 2, "b": 1}', refused="'a'")
posts("generate with a parameter twice", "add/generate", b'{"a": 1, "b": 1, "k": 1, "k": 2}')
posts("generate with parameters that are no object", "add/generate", {"a": 1, "b": 2, "parameters": 3}, refused="")
posts("generate that raises", "versions/generate", {"x": 1, "raise": "as asked"}, refused="as asked")
for code in ("INTERNAL", "NOT_FOUND", "UNAVAILABLE", "UNSUPPORTED"):
    posts(f"generate with the code {code}", "versions/generate", {"x": 1, "code": code}, refused="as asked")
posts("generate_stream", "counter/generate_stream", {"count": 3})
posts("generate_stream of a plain model", "add/generate_stream", {"a": 1, "b": 2})
posts("generate_stream that fails later", "counter/generate_stream", {"count": 2, "ending": "error"})
posts("generate_stream that fails at once", "counter/generate_stream", {"count": 0, "ending": "error"}, refused="asked")

# Log and trace settings.


def settings(found):
    return without(found.get("settings", found), "log_file", "trace_file")


@case()
def log_settings(it):
    changes = {"log_info": False, "log_verbose_level": 2, "log_format": "ISO8601"}
    back = {"log_info": True, "log_verbose_level": 0, "log_format": "default"}
    return list(map(settings, [it.get_log_settings(), it.update_log_settings(changes), it.update_log_settings(back)]))


calls("the log's file", "update_log_settings", {"log_file": "other"}, refused="can not be updated")
calls("an unknown log format", "update_log_settings", {"log_format": "odd"}, refused="")
calls("a log setting of a wrong type", "update_log_settings", {"log_info": "yes"}, protocols=HTTP, refused="")
calls("the trace's file", "update_trace_settings", settings={"trace_file": "other"}, refused="can not be updated")
calls("a trace rate that is no number", "update_trace_settings", settings={"trace_rate": "x"}, refused="")
add("an unknown trace level", lambda it: bool(it.update_trace_settings(settings={"trace_level": ["ODD"]})))
calls("trace settings of an unknown model", "get_trace_settings", "absent", refused="")


@case()
def trace_settings(it):
    found = [
        it.get_trace_settings(),
        it.update_trace_settings("add", {"trace_rate": "5", "trace_level": ["TIMESTAMPS"]}),
        it.update_trace_settings(settings={"trace_rate": "7", "log_frequency": "3"}),
        it.get_trace_settings("add"),
        it.update_trace_settings("add", {"trace_rate": None, "trace_level": None}),
        it.update_trace_settings(settings={"trace_rate": "1000", "log_frequency": "0"}),
    ]
    return list(map(settings, found))


@case(HTTP)
def a_trace(it):
    def written():
        with contextlib.suppress(OSError, ValueError):
            return json.loads((it.side.folder / "trace.0").read_text())

    it.update_trace_settings("classes", {"trace_level": ["TIMESTAMPS"], "trace_rate": "1", "log_frequency": "1"})
    it.infer("classes", SCORES, request_id="me")
    it.update_trace_settings("classes", {"trace_level": ["OFF"]})
    entries = wait_for(written, "the trace")
    times = {stamp["name"]: stamp["ns"] for entry in entries for stamp in entry.get("timestamps", ())}
    order = [times[name] for name in ("REQUEST_START", "QUEUE_START", "COMPUTE_START", "COMPUTE_END", "REQUEST_END")]
    return [without(entry, "id") for entry in entries if "model_name" in entry], order == sorted(order)


# System shared memory.


@contextlib.contextmanager
def region(it):
    """64 bytes of floats, of which the first 56 are registered as `r`."""
    key = f"/inferry-test-{secrets.token_hex(8)}"
    handle = shared_memory.create_shared_memory_region("r", key, 64)
    try:
        shared_memory.set_shared_memory_region(handle, [floats(16)])
        it.register_system_shared_memory("r", key, 56)
        yield key, handle
    finally:
        wait_for(lambda: unregister_regions(it), "the regions to be unregistered")
        shared_memory.destroy_shared_memory_region(handle)


def unregister_regions(it):
    """Triton keeps a region until it has released the last request that used it, which may be after the response."""
    with contextlib.suppress(InferenceServerException):
        it.unregister_system_shared_memory()
    return not it.get_system_shared_memory_status()


def through_memory(it, source=("r", 16, 8), target=("r", 16, 32)):
    with region(it) as (_, handle):
        x, x_out = it.module.InferInput("x", [2, 2], "FP32"), it.module.InferRequestedOutput("x_out")
        x.set_shared_memory(*source)
        x_out.set_shared_memory(*target)
        response = plain(it.client.infer("rows", [x], outputs=[x_out]).get_response())
        return response, shared_memory.get_contents_as_numpy(handle, np.float32, [16]).tolist()


add("tensors in shared memory", through_memory)
add("an input beyond its region", lambda it: through_memory(it, source=("r", 16, 48)), refused="")
add("an input of a wrong size", lambda it: through_memory(it, source=("r", 12, 0)), refused="")
add("an output with no room", lambda it: through_memory(it, target=("r", 8, 0)), refused="should be at least 16 bytes")
add("an unknown region", lambda it: through_memory(it, source=("odd", 16, 0)), refused="Unable to find")
calls("the status of an unknown region", "get_system_shared_memory_status", "odd", refused="Unable to find")
calls(
    "a key that is not there", "register_system_shared_memory", "r", "/inferry-test-absent", 8, refused="Unable to open"
)
add("no cuda regions", lambda it: [it.get_cuda_shared_memory_status(), it.unregister_cuda_shared_memory()])


@case()
def the_status_of_regions(it):
    with region(it) as (key, _):
        found = [it.get_system_shared_memory_status(), it.get_system_shared_memory_status("r")]
        it.unregister_system_shared_memory("r")
        it.unregister_system_shared_memory("odd")
        return json.dumps([*found, it.get_system_shared_memory_status()], sort_keys=True).replace(key, "key")


@case()
def a_region_that_starts_within_a_page(it):
    with region(it) as (key, _):
        it.register_system_shared_memory("later", key, 8, 8)


@case(refused="already in manager")
def a_region_twice(it):
    with region(it) as (key, _):
        it.register_system_shared_memory("r", key, 8)


@case(refused="")
def a_region_beyond_its_memory(it):
    with region(it) as (key, _):
        it.register_system_shared_memory("long", key, 65)


# The repository.

SPARE = {
    "backend": "python",
    "max_batch_size": 2,
    "input": [{"name": "y", "data_type": "TYPE_INT32", "dims": ["1"]}],
    "output": [{"name": "y_out", "data_type": "TYPE_INT32", "dims": [1]}],
}


def controlled(*pairs):
    entries = [
        {"name": name, "control": [{"kind": f"CONTROL_SEQUENCE_{kind}", "int32_false_true": [0, 1]}]}
        for name, kind in pairs
    ]
    return {"sequence_batching": {"control_input": entries}}


def one_step(model, **output_map):
    step = {"model_name": model, "model_version": -1, "input_map": {"x": "y"}, "output_map": output_map}
    return {"backend": "", "platform": "ensemble", "ensemble_scheduling": {"step": [step]}}


def index(it, *names):
    return [row for row in it.listed("get_model_repository_index", "models") if row["name"] in names]


@contextlib.contextmanager
def loaded(it, name, config=None, **more):
    it.load_model(name, config=config and json.dumps(config), **more)
    try:
        yield
    finally:
        it.unload_model(name)
        wait_for(lambda: all(row.get("state") != "UNLOADING" for row in index(it, name)), "the unloading")


def try_to_load(config, it):
    """Triton remembers an ensemble that failed to load until it is unloaded."""
    try:
        return it.load_model("spare", config=json.dumps(config))
    finally:
        it.unload_model("spare")


add("the index", lambda it: index(it, *LOADED))
calls("loading an unknown model", "load_model", "absent", refused="failed to load 'absent', failed to poll from")
calls("unloading an unknown model", "unload_model", "absent")
calls("a configuration that is no JSON", "load_model", "spare", config="{", refused="failed to load 'spare'")
calls("files with no configuration", "load_model", "spare", files={"file:1/model.py": b""}, refused="")
for name, change in {
    "another name": {"name": "other"},
    "an unknown field": {"odd": 1},
    "no dims": {"input": [{"name": "y", "data_type": "TYPE_INT32"}]},
    "a preferred size over the limit": {"dynamic_batching": {"preferred_batch_size": [3]}},
    "an unknown backend": {"backend": "odd"},
    "a bad batch_input source": {
        "batch_input": [{"target_name": ["n"], "data_type": "TYPE_FP32", "source_input": ["z"]}]
    },
    "a bad batch_input type": {
        "batch_input": [{"target_name": ["n"], "data_type": "TYPE_INT8", "source_input": ["y"]}]
    },
    "a bad batch_output source": {"batch_output": [{"target_name": ["y_out"], "source_input": ["z"]}]},
    "a bad batch_output target": {"batch_output": [{"target_name": ["z"], "source_input": ["y"]}]},
    "one tensor for two controls": controlled(("a", "START"), ("a", "END")),
    "two tensors for one control": controlled(("a", "START"), ("b", "START")),
    "a moved variable dimension": {"input": [SPARE["input"][0] | {"dims": [2, -1], "reshape": {"shape": [1, -1, 2]}}]},
    "an image format for one dimension": {"input": [SPARE["input"][0] | {"format": "FORMAT_NCHW"}]},
    "gpus in a CPU group": {"instance_group": [{"kind": "KIND_CPU", "gpus": [0]}]},
    "gpus in a MODEL group": {"instance_group": [{"kind": "KIND_MODEL", "gpus": [0]}]},
    "ordering and priorities": {
        "dynamic_batching": {"preserve_ordering": True, "priority_levels": 2, "default_priority_level": 1}
    },
    "a slot utilization over 1": {"sequence_batching": {"direct": {"minimum_slot_utilization": 2}}},
    "an oldest size over the limit": {"sequence_batching": {"oldest": {"preferred_batch_size": [3]}}},
    "an unused tensor": one_step("rows", x_out="y_out", seen="unused"),
    "a step that lacks the tensor": one_step("add", sum="y_out"),
}.items():
    add(f"a configuration with {name}", functools.partial(try_to_load, SPARE | change), refused="'spare'")


@case()
def load_and_unload(it):
    with loaded(it, "spare"):
        during = [index(it, "spare"), it.infer("spare", X)]
    return during, index(it, "spare"), it.is_model_ready("spare"), it.is_server_ready()


@case(refused="Request for unknown model: 'spare'")
def a_model_that_was_unloaded(it):
    with loaded(it, "spare"):
        pass
    return it.infer("spare", X)


@case()
def a_configuration_in_place_of_the_file(it):
    with loaded(it, "spare", SPARE):
        during = [it.config("spare"), it.infer("spare", {"y": [[1]]})]
        outcome(it.load_model, "spare", config="{")
        return during, it.infer("spare", {"y": [[2]]})


@case(HTTP)
def a_plain_load_after_a_configuration(it):
    with loaded(it, "spare", SPARE):
        it.load_model("spare")
        return it.config("spare")["input"][0]["name"]


@case(HTTP)
def other_version_policies(it):
    found, written = [], it.config("versions")
    for policy in ({"all": {}}, {"latest": {"num_versions": 2}}):
        it.load_model("versions", config=json.dumps(written | {"version_policy": policy}))
        found.append([it.is_model_ready("versions", each) for each in ("1", "2", "10")])
        found.append(it.infer("versions", X)["model_version"])
    it.load_model("versions", config=json.dumps(written))
    return found


@case(HTTP)
def a_gpu_that_is_not_there(it):
    with loaded(it, "spare", SPARE | {"instance_group": [{"kind": "KIND_GPU"}]}):
        return it.is_model_ready("spare")


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    with Pair(tmp_path_factory.mktemp("beside"), LOADED) as running:
        yield running


def test_every_difference_has_its_case():
    assert DIFFERENCES.keys() <= {key for each in CASES for key in (each.values[0], each.values[:2])}


def observe(side, protocol, function):
    with contextlib.closing(Caller(side, protocol)) as caller:
        return outcome(function, caller)


@pytest.mark.parametrize(("name", "protocol", "function", "refused"), CASES)
def test_both_answer_alike(pair, name, protocol, function, refused):
    def check(*sides):
        triton, inferry = (observe(side, protocol, function) for side in sides)
        if difference := DIFFERENCES.get(name) or DIFFERENCES.get((name, protocol)):
            assert (triton, inferry) == (difference.triton, difference.inferry), difference.why
            return
        assert inferry == triton
        assert isinstance(triton, Refused) == (refused is not None), triton
        if refused:
            assert refused in triton.message
            assert refused in inferry.message

    pair.compare(check)


def alike(function, *sides):
    triton, inferry = (observe(side, "grpc", function) for side in sides)
    assert inferry == triton
    assert not isinstance(triton, Refused)


def cancel_a_call(it):
    gate = it.side.folder / "gate"
    call = it.client.async_infer("versions", it.tensors(X), lambda **_: None, parameters={"gate": str(gate)})
    wait_for(gate.with_suffix(".reached").exists, "the model to be reached")
    call.cancel()
    return wait_for(gate.with_suffix(".cancelled").exists, "the model to see it")


def cancel_a_stream(it, model="counter"):
    mark, messages = it.side.folder / "cancelled", queue.SimpleQueue()
    it.client.start_stream(lambda result, error: messages.put(error or answer(result)))
    it.client.async_stream_infer(model, it.tensors({"count": [1]}), parameters={"ending": str(mark)})
    first = messages.get(timeout=60)
    it.client.stop_stream(cancel_requests=True)
    return first, wait_for(mark.exists, "the model to see it")


@pytest.mark.parametrize(("model", "function"), [("versions", cancel_a_call), ("counter", cancel_a_stream)])
def test_a_model_sees_that_its_caller_has_left(tmp_path, model, function):
    """Each has servers of its own, since this Triton may crash after a call is cut short."""
    with Pair(tmp_path, [model]) as pair:
        pair.compare(lambda *sides: alike(function, *sides))


def test_a_comparison_is_repeated_only_when_triton_crashes_and_not_for_ever(tmp_path):
    def tries(*mishaps):
        """How many times the comparison ran, with one of those before each, and whether it passed in the end."""
        folders = []

        def check(*sides):
            folders.append(sides[1].folder)
            if len(folders) <= len(mishaps):
                mishaps[len(folders) - 1](*sides)
            alike(lambda it: it.infer("add", PAIR), *sides)

        with contextlib.suppress(AssertionError):
            pair.compare(check)
            return len(set(folders)), True
        return len(folders), False

    def crash(*_):
        pair.triton.kill()

    def crash_of_a_model(*_):
        [stub] = psutil.Process(pair.triton.pid).children()
        stub.kill()

    def fault_of_inferrys(_, inferry):
        inferry.request("POST", "/v2/repository/models/add/unload", {})

    with Pair(tmp_path, ["add"]) as pair, pytest.warns(UserWarning, match="Triton crashed"):
        found = [tries(crash, crash_of_a_model), tries(fault_of_inferrys), tries(crash, crash, crash)]
    assert found == [(3, True), (1, False), (3, False)]
