"""Runs the function that the request names. What a `probe_` returns goes out as JSON, and a `reply_` is the reply."""

import asyncio
import inspect
import json
from pathlib import Path

import c_python_backend_utils as classes
import numpy as np
import triton_python_backend_utils as pb_utils

from . import neighbour

# While Triton imports a model, `pb_utils` may not have its classes yet.
Tensor, Request, Response = classes.Tensor, classes.InferenceRequest, classes.InferenceResponse
Family, Error = classes.MetricFamily, classes.TritonError
FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL
ARGS, KEPT = {}, []


class TritonPythonModel:
    def initialize(self, args):
        ARGS.update(args)

    async def execute(self, requests):
        name = pb_utils.get_input_tensor_by_name(requests[0], "probe").as_numpy()[0].decode()
        if name.startswith("reply_"):
            return globals()[name](requests[0])
        result = globals()[name]()
        text = json.dumps(await result if inspect.iscoroutine(result) else result, default=repr)
        return [Response([Tensor("seen", np.array([text], object))])]


def attempt(function, *arguments, **keywords):
    try:
        result = function(*arguments, **keywords)
    except Exception as error:
        return type(error).__name__
    return result if isinstance(result, str | int | float | list | None) else "done"


def shown(response):
    if response.has_error():
        return "error"
    return {each.name(): each.as_numpy().tolist() for each in response.output_tensors()}


def call(model, outputs, inputs, **more):
    tensors = [Tensor(name, np.array(value, np.int32)) for name, value in inputs.items()]
    return Request(model_name=model, requested_output_names=outputs, inputs=tensors, **more)


def seen_by(request):
    return json.loads(pb_utils.get_output_tensor_by_name(request.exec(), "seen").as_numpy().item())


def value(*shape, dtype=np.float32, name="value"):
    return Response([Tensor(name, np.ones(shape, dtype))])


def probe_arguments():
    folders = {"model_repository": Path(ARGS["model_repository"]).name}
    return {**ARGS, **folders, "model_config": json.loads(ARGS["model_config"])}


def probe_folder():
    return [Path(pb_utils.get_model_dir()).parts[-2:], __name__, neighbour.NAME]


def probe_configuration():
    config = json.loads(ARGS["model_config"])
    return [
        [pb_utils.get_input_config_by_name(config, name) for name in ("probe", "absent")],
        [pb_utils.get_output_config_by_name(config, name) for name in ("value", "absent")],
        pb_utils.using_decoupled_model_transaction_policy(config),
    ]


def probe_completing():
    def after(method, *arguments):
        written = {"name": "m", "max_batch_size": 4, "input": [x], "output": [], "sequence_batching": {}}
        return attempt(getattr(pb_utils.ModelConfig(json.dumps(written)), method), *arguments)

    x = {"name": "x", "data_type": "TYPE_FP32", "dims": [2]}
    return [
        [after("set_max_batch_size", size) for size in (2, 4, 8)],
        [after("add_input", x | change) for change in ({}, {"dims": [3]}, {"data_type": "TYPE_INT8"}, {"odd": 1})],
        [after("add_output", each) for each in (x, {"name": "y"}, x | {"optional": True})],
        [after("set_model_transaction_policy", each) for each in ({"decoupled": True}, {"odd": True})],
        after("set_dynamic_batching"),
    ]


def probe_constants():
    names = ["REQUEST_FLAG_SEQUENCE_START", "REQUEST_FLAG_SEQUENCE_END", "RESPONSE_COMPLETE_FINAL"]
    names += ["REQUEST_RELEASE_ALL", "REQUEST_RELEASE_RESCHEDULE", "MEMORY_CPU", "MEMORY_GPU"]
    return {name: int(getattr(pb_utils, f"TRITONSERVER_{name}")) for name in names}


def probe_datatypes():
    kinds = pb_utils.TRITON_STRING_TO_NUMPY
    types = {name: np.dtype(pb_utils.triton_string_to_numpy(name)) for name in kinds}
    return [
        {name: [each.name, pb_utils.numpy_to_triton_type(each.type)] for name, each in types.items()},
        [(kind := pb_utils.triton_to_numpy_type(number)) and np.dtype(kind).name for number in range(16)],
        pb_utils.numpy_to_triton_type(np.bytes_),
    ]


def probe_serializing():
    packed = pb_utils.serialize_byte_tensor(np.array([[b"a\0", "é"], [3, b""]], object))
    return [packed, pb_utils.deserialize_bytes_tensor(packed).tolist()]


def probe_tensors():
    arrays = [np.zeros((2, 0)), np.array(1, np.int8), np.eye(2, dtype=bool).T, np.array([b"ab"]), np.array(["a"], "O")]
    tensors = [Tensor("t", array) for array in arrays]
    return [[t.name(), list(t.shape()), t.is_cpu(), t.as_numpy().tolist()] for t in tensors]


def probe_a_tensor_with_no_name():
    return attempt(Tensor, "", np.zeros(1))


def probe_a_tensors_datatype():
    return attempt(Tensor("t", np.zeros(1, np.float32)).triton_dtype)


def probe_dlpack():
    """Not from a NumPy array, which crashes Triton's process."""
    tensor = Tensor("t", np.arange(6, dtype=np.float32).reshape(2, 3))
    return [
        Tensor.from_dlpack("u", tensor.to_dlpack()).as_numpy().tolist(),
        np.from_dlpack(tensor).tolist(),
        tensor.__dlpack_device__(),
        attempt(Tensor("s", np.array([b"a"], object)).to_dlpack),
    ]


def probe_errors():
    names = ["UNKNOWN", "INTERNAL", "NOT_FOUND", "INVALID_ARG", "UNAVAILABLE", "UNSUPPORTED", "ALREADY_EXISTS"]
    failed = Response(error=Error("why"))
    return [
        [int(Error("why", getattr(Error, name)).code()) for name in names],
        [failed.has_error(), failed.error().message(), failed.error().code() == Error.INTERNAL],
        [value(2).has_error(), value(2).error(), str(pb_utils.TritonModelException("why"))],
    ]


def probe_a_request_of_its_own():
    more = {"request_id": "me", "correlation_id": "s", "flags": 3, "timeout": 7, "parameters": {"k": 1, "b": True}}
    return [
        [r.request_id(), r.correlation_id(), r.flags(), r.timeout(), json.loads(r.parameters()), len(r.inputs())]
        for r in (call("add", ["sum"], {"a": [[1]]}), call("add", ["sum"], {}, **more))
    ]


def probe_parameters_of_other_types():
    return [attempt(call, "add", [], {}, parameters=each) for each in ({"k": [1]}, {1: 1}, {"k": None})]


def probe_bytes_for_text():
    found = []
    for kind in (bytes, bytearray, np.bytes_):
        inputs = [Tensor(kind(name), np.array([[1]], np.int32)) for name in (b"a", b"b")]
        more = {"request_id": kind(b"me"), "requested_output_names": [kind(b"sum")]}
        request = Request(model_name=kind(b"add"), inputs=inputs, **more)
        found += [request.request_id(), shown(request.exec()), Error(kind(b"why")).message()]
        found.append(pb_utils.is_model_ready(kind(b"add"), kind(b"1")))
    return found


def probe_numpy_for_numbers():
    found = []
    for one in (np.int64(1), np.uint8(1), np.array(1), np.array([1]), np.float32(1), np.True_):
        request = call("versions", ["seen"], {"x": [1]}, model_version=one, flags=one, timeout=one)
        found += [request.flags(), request.timeout()]
    return [found, seen_by(call("versions", ["seen"], {"x": [1]}, model_version=np.int64(1)))]


def probe_values_of_wrong_types():
    wrong = {"request_id": [1, None], "model_version": ["1", 1.0, 2**63], "flags": [-1, 2**32], "timeout": [-1, "1"]}
    return [
        [attempt(call, "add", [], {}, **{key: each}) for key in wrong for each in wrong[key]],
        [attempt(call, model, outputs, {}) for model, outputs in [(1, []), (None, []), ("add", [1])]],
        [attempt(Tensor, 1, np.zeros(1)), attempt(Response, [1]), attempt(Response, error=1)],
        [attempt(pb_utils.is_model_ready, 1), attempt(pb_utils.Logger.log, "x", 2**63)],
    ]


def probe_a_buffer_that_is_filled_late():
    buffer = np.zeros((1, 1), np.int32)
    request = Request(model_name="add", requested_output_names=[], inputs=[Tensor(name, buffer) for name in "ab"])
    buffer[:] = 4
    return shown(request.exec())


def probe_readiness():
    asked = [("add", ""), ("versions", "1"), ("versions", "10"), ("absent", "")]
    return [attempt(pb_utils.is_model_ready, model_name=name, model_version=version) for name, version in asked]


def probe_loading():
    """Only what works, since a load that fails from here can crash Triton."""
    pb_utils.load_model(model_name="spare")
    ready = pb_utils.is_model_ready(model_name="spare")
    pb_utils.unload_model(model_name="spare")
    return [ready, pb_utils.is_model_ready(model_name="spare")]


def probe_a_call():
    return [shown(call(model, [], {"a": [[1]], "b": [[2]]}).exec()) for model in ("add", "diamond")]


def probe_what_a_call_carries():
    more = {"request_id": "me", "model_version": 1, "parameters": {"k": "v", "n": 2, "b": False}}
    return seen_by(call("versions", ["seen"], {"x": [1]}, **more))


def probe_a_call_to_a_sequence():
    return [seen_by(call("direct", ["seen"], {"x": [[1]]}, correlation_id=77, flags=flags)) for flags in (1, 0, 2)]


def probe_calls_that_fail():
    requests = [
        call("add", ["sum"], {"a": [[13]], "b": [[2]]}),
        call("add", ["sum"], {"a": [[1]]}),
        call("add", ["absent"], {"a": [[1]], "b": [[2]]}),
        call("absent", [], {}),
        call("versions", [], {"x": [1]}, model_version=10),
        call("counter", ["n"], {"count": [1]}),
    ]
    responses = [request.exec() for request in requests]
    return [list(map(shown, responses)), "unlucky" in responses[0].error().message()]


def probe_the_code_of_a_failed_call():
    return int(call("add", ["sum"], {"a": [[13]], "b": [[2]]}).exec().error().code())


async def probe_calls_at_once():
    calls = [call("add", ["sum"], {"a": [[a]], "b": [[2]]}).async_exec() for a in (1, 13, 3)]
    return list(map(shown, await asyncio.gather(*calls)))


async def probe_decoupled_calls():
    """None ends with an error after its first response, since Triton then waits for ever."""
    streams = [
        call("counter", ["n"], {"count": [2]}, parameters={"ending": "value"}).exec(decoupled=True),
        call("add", ["sum"], {"a": [[1]], "b": [[2]]}).exec(decoupled=True),
        call("absent", [], {}).exec(decoupled=True),
        await call("counter", ["n"], {"count": [2]}, parameters={"ending": "value"}).async_exec(decoupled=True),
    ]
    return [list(map(shown, stream)) for stream in streams]


def probe_the_end_of_a_decoupled_call():
    return [list(map(shown, call("counter", ["n"], {"count": [n]}).exec(decoupled=True))) for n in (0, 1)]


def probe_metrics():
    families = [Family(name=f"probe_{n}", description="A probe", kind=getattr(Family, n)) for n in ("COUNTER", "GAUGE")]
    counter, gauge = (family.Metric(labels={"b": 'say "x"', "a": "1"}) for family in families)
    sizes = Family(name="probe_sizes", description="Sizes", kind=Family.HISTOGRAM)
    histogram = sizes.Metric(labels={"a": "1"}, buckets=[1, 2.5])
    KEPT.extend([families, sizes, counter, gauge, histogram])
    before = counter.value()
    counter.increment(2)
    gauge.set(5)
    gauge.increment(-1.5)
    histogram.observe(2)
    return [counter.value() - before, gauge.value()]


def probe_logging():
    for level in ("info", "warn", "error", "verbose"):
        getattr(pb_utils.Logger, f"log_{level}")(f"probe says {level}")
    pb_utils.Logger.log("probe says plain")
    pb_utils.Logger.log("probe says level", pb_utils.Logger.WARNING)


def reply_through_the_sender(request):
    request.get_response_sender().send(value(2), FINAL)
    return [None]


def reply_with_strided_values(_):
    return [Response([Tensor("value", np.arange(4, dtype=np.float32)[::2])])]


def reply_with_another_datatype(_):
    return [value(2, dtype=np.int64)]


def reply_with_another_shape(_):
    return [value(3, 1)]


def reply_with_an_undeclared_output(_):
    return [value(2, name="odd")]


def reply_with_no_outputs(_):
    return [Response([])]


def reply_with_objects_as_text(_):
    return [Response([Tensor("seen", np.array([12], object))])]


def reply_with_fixed_width_text(_):
    return [Response([Tensor("seen", np.array([b"12"], "S4"))])]


def reply_with_parameters(_):
    return [Response(value(2).output_tensors(), parameters={"k": "v", "n": 2, "b": True})]


def reply_wrongly_with_no_list(_):
    return value(2)


def reply_wrongly_with_too_many(_):
    return [value(2), value(2)]


def reply_wrongly_with_a_tensor(_):
    return value(2).output_tensors()
