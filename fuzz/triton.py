"""A Triton model's configuration, and the requests that use shared memory or ask for classes."""

import asyncio
import atexit
import json
import tempfile
from pathlib import Path

import msgspec

from fuzz.registry import target
from inferry.compat.triton import config_message, configuration, layout
from inferry.compat.triton.ensemble_graph import EnsembleGraph
from inferry.compat.triton.middleware import TritonMiddleware
from inferry.compat.triton.shared_memory import Region, Regions
from inferry.core.errors import LoadError
from inferry.core.request import Response
from inferry.core.settings import ModelSpec
from inferry.core.signature import Description, Field, Signature
from inferry.protocols.v2 import http_codec
from inferry.repository import discovery
from inferry.repository.layouts import Override
from inferry.routing.access import Access
from inferry.routing.middleware import RequestHeaders
from inferry.wire import inference_grpc, protobuf

_scratch = tempfile.TemporaryDirectory()
atexit.register(_scratch.cleanup)
_PLACE = Path(_scratch.name)
for _name in ("model.py", "model.onnx", "labels.txt"):
    (_PLACE / _name).write_text("cat\ndog\n")

_TENSORS = b"""
max_batch_size: 4
input [{ name: "x" data_type: TYPE_FP32 dims: [-1, 2] reshape { shape: [-1, 1, 2] } optional: true }]
output { name: "y" data_type: TYPE_STRING dims: 1 label_filename: "labels.txt" }
"""
_CONFIGS = (
    _TENSORS
    + b"""backend: "python" instance_group [{ count: 2 kind: KIND_GPU gpus: 0 }]  # a comment
    dynamic_batching { preferred_batch_size: 2 priority_levels: 2 default_priority_level: 1
      priority_queue_policy { key: 2 value { max_queue_size: 1 } } max_queue_delay_microseconds: 100 }
    parameters { key: "k" value { string_value: "v" } } version_policy { specific { versions: 1 } }""",
    _TENSORS
    + b"""platform: "onnxruntime_onnx" sequence_batching { oldest { max_candidate_sequences: 2 } control_input [
      { name: "s" control { kind: CONTROL_SEQUENCE_START int32_false_true: [0, 1] } },
      { name: "c" control { kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_UINT64 } }] }""",
    _TENSORS
    + b"""platform: "ensemble" ensemble_scheduling { step [
      { model_name: "a" model_version: -1 input_map { key: "i" value: "x" } output_map { key: "o" value: "t" } },
      { model_name: "b" model_version: 1 input_map { key: "i" value: "t" } output_map { key: "o" value: "y" } }] }""",
)


def _load(override):
    """All that comes of a configuration before its model's own code runs."""
    (spec,) = discovery.read_versions("m", _PLACE, "", (), override)
    spec = msgspec.msgpack.decode(msgspec.msgpack.encode(spec), type=ModelSpec)  # As a worker gets it.
    description = configuration.describe(spec.config, spec, separate=True)
    json.dumps(description.config)
    config_message.to_message(description.config).SerializeToString()
    if steps := spec.dependencies:
        methods = ["generate" if name == "a" else "predict" for name, _ in steps]
        EnsembleGraph(
            spec.config, description.main, [Signature(each, (Field("i"),), (Field("o"),)) for each in methods]
        )


@target(*_CONFIGS, refusals=(LoadError,))
def config_pbtxt(data):
    (_PLACE / layout.CONFIG_FILE).write_bytes(data)
    _load(None)


@target(
    *(json.dumps(config_message.to_config(config_message.from_text(each.decode(), ""))).encode() for each in _CONFIGS),
    refusals=(LoadError,),
)
def config_override(data):
    _load(Override(data.decode(errors="replace")))


_SIGNATURE = Signature("predict", (Field("x"),), (Field("x", labels=("cat", "")),), max_rows=4)
_DESCRIPTION = Description("python", {"predict": _SIGNATURE})
_MEMORY = (_PLACE / "memory").open("w+b", buffering=0)
atexit.register(_MEMORY.close)
_REGION = Region("r", "/memory", 8, 32, _MEMORY.fileno())
_REGIONS = Regions(allowed=False)
_REGIONS._regions["r"] = _REGION
_MIDDLEWARE = TritonMiddleware(
    _REGIONS, {}, lambda size: memoryview(bytearray(size)), 4096, access=Access("", environment={})
)
_WINDOW = {"shared_memory_region": "r", "shared_memory_byte_size": 16, "shared_memory_offset": 4}
_INPUT = {"name": "x", "datatype": "FP32", "shape": [2, 2]}
_ASKED = (_WINDOW, {"classification": 2})


def _echo(request):
    """The answer of a model that returns its inputs. Nothing may be written beside the region."""
    _MEMORY.seek(0)
    _MEMORY.write(b"-" * 8 + bytes(32) + b"-" * 8)
    finish = _MIDDLEWARE.prepare(request, _DESCRIPTION, RequestHeaders("http", {}))
    response = Response("m", "1", request.id, request.inputs)
    try:
        return asyncio.run(finish(response)) if finish else response
    finally:
        after = (_PLACE / "memory").read_bytes()
        assert after[:8] == after[40:] == b"-" * 8


@target(
    *(
        json.dumps({"inputs": [_INPUT | given], "outputs": [{"name": "x", "parameters": asked}]}).encode()
        for given in ({"parameters": _WINDOW}, {"data": [1, 2, 4, 3]})
        for asked in _ASKED
    )
)
def http_extensions(data):
    request, binary = http_codec.decode_request(data, None)
    json.loads(http_codec.encode_response(_echo(request), binary)[0])


@target(
    *(
        protobuf.message_class("inference.ModelInferRequest")(
            inputs=[_INPUT | {"parameters": inference_grpc.to_parameters(_WINDOW)}],
            outputs=[{"name": "x", "parameters": inference_grpc.to_parameters(asked)}],
        ).SerializeToString(deterministic=True)
        for asked in _ASKED
    )
)
def grpc_extensions(data):
    parts = inference_grpc.encode_response(_echo(inference_grpc.decode_request(data)[2]))
    protobuf.message_class("inference.ModelInferResponse").FromString(b"".join(parts))
