"""The FlatBuffers reader, from each of GraphPipe's four roots. What it accepts is written, and reads back the same."""

import numpy as np

from fuzz.registry import target
from inferry import graphpipe
from inferry.graphpipe import ErrorInfo, InferRequest, Metadata, TensorMetadata

_TENSORS = [np.eye(2, dtype="f4"), np.array([b"a", b""], object), np.array(7, "i2"), np.zeros((0, 3), "u8")]
_PORTS = [TensorMetadata("x", "f4", [None, 2], "rows"), TensorMetadata("y", None, [])]


def _round(read, write, data):
    written = write(read(data))
    try:
        assert write(read(written)) == written
    except Exception as error:
        raise AssertionError("what was written cannot be read") from error


@target(*map(graphpipe.serialize_tensor, _TENSORS))
def graphpipe_tensor(data):
    _round(graphpipe.deserialize_tensor, graphpipe.serialize_tensor, data)


@target(*map(graphpipe.serialize_request, [None, InferRequest(_TENSORS, [*"abcd"], ["y"], '{"k": 1}')]))
def graphpipe_request(data):
    _round(graphpipe.deserialize_request, graphpipe.serialize_request, data)


@target(graphpipe.serialize_infer_response(_TENSORS), graphpipe.serialize_infer_response([], [ErrorInfo("why", 400)]))
def graphpipe_response(data):
    _round(graphpipe.deserialize_infer_response, lambda read: graphpipe.serialize_infer_response(*read), data)


@target(graphpipe.serialize_metadata_response(Metadata("m", "1", "server", "about", _PORTS, _PORTS[:1])))
def graphpipe_metadata(data):
    _round(graphpipe.deserialize_metadata_response, graphpipe.serialize_metadata_response, data)
