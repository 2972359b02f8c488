"""Quick estimates of whether a message is too costly to decode or encode on the event loop.

Each limit keeps the slowest form of a message within about 50 ms.
"""

import numpy as np

from inferry.core.request import Response
from inferry.core.tensors import Buffer, PackedStrings, byte_size
from inferry.wire.protobuf import extract_field

#: No body of up to this size is costly.
SMALL_BYTES = 128 * 1024
_MAX_TEXT_BYTES = 4 << 20
_MAX_VALUES = 60_000
#: In the raw form, strings have to be split one by one.
_MAX_RAW_STRING_BYTES = 512 * 1024
_RAW_INPUTS_FIELD = 7


def is_costly_text(body: Buffer) -> bool:
    """The cost of JSON or a form depends on its number of values. A photo, even as base64, has few."""
    if len(body) <= SMALL_BYTES:
        return False
    octets = np.frombuffer(body, np.uint8)
    return len(body) > _MAX_TEXT_BYTES or sum(int(np.count_nonzero(octets == mark)) for mark in b",[{") > _MAX_VALUES


def is_costly_tensors(body: Buffer, json_size: int | None) -> bool:
    """Judge a `/v2` request over HTTP. Binary numbers of any size are cheap, since they are not copied."""
    if json_size is None or len(body) <= SMALL_BYTES:
        return is_costly_text(body)
    header = memoryview(body)[:json_size]
    return is_costly_text(header) or (len(body) > _MAX_RAW_STRING_BYTES and b"BYTES" in bytes(header))


def is_costly_grpc(data: Buffer) -> bool:
    """Judge an encoded `ModelInferRequest`."""
    if len(data) <= SMALL_BYTES:
        return False
    fields, _ = extract_field(data, _RAW_INPUTS_FIELD, most_kept=SMALL_BYTES)
    return len(fields) > SMALL_BYTES or (len(data) > _MAX_RAW_STRING_BYTES and b"BYTES" in bytes(fields))


def size_of(response: Response) -> int:
    return sum(map(byte_size, response.outputs.values()))


def is_costly_as_json(response: Response) -> bool:
    size = 0
    for tensor in response.outputs.values():
        size += byte_size(tensor) >> 4 if tensor.datatype == "BYTES" else len(tensor.data)
    return size > 2 * SMALL_BYTES


def is_costly_as_raw(response: Response) -> bool:
    for tensor in response.outputs.values():
        if type(tensor.data) is PackedStrings or (tensor.missing and len(tensor.data) > _MAX_TEXT_BYTES):
            return True
    return False
