"""The messages between the front and a worker: length-prefixed MessagePack on a Unix socket.

Either side may write at any time. One `Run` carries many batches, so the hop is paid once for all of
them. A tensor in shared memory travels as its place there.
"""

import struct
from collections.abc import Iterator
from typing import Generic, TypeAlias, TypeVar

import msgspec

from inferry.core.settings import ModelSpec
from inferry.core.signature import Description
from inferry.core.tensors import Buffer
from inferry.core.worker import Answer, Batch, Credit, Event, Failure, Input, Message, Reply

_M = TypeVar("_M")
_LENGTH = struct.Struct("<Q")
_PLACE = struct.Struct("<QQ")
_ENCODER = msgspec.msgpack.Encoder()


class Load(Message):
    spec: ModelSpec


class Run(Message):
    batches: list[Batch]


class Cancel(Message):
    id: int


class Stop(Message):
    pass


class Loaded(Message):
    description: Description


class LoadFailed(Message):
    failure: Failure


class Answers(Message):
    answers: list[Answer]


ToWorker: TypeAlias = Load | Run | Cancel | Stop | Input | Credit | Reply
ToFront: TypeAlias = Loaded | LoadFailed | Answers | Event


def encode(message: ToWorker | ToFront) -> bytearray:
    frame = bytearray()
    _ENCODER.encode_into(message, frame, _LENGTH.size)
    _LENGTH.pack_into(frame, 0, len(frame) - _LENGTH.size)
    return frame


def reference(offset: int, size: int) -> msgspec.msgpack.Ext:
    """What stands in a message for bytes in shared memory."""
    return msgspec.msgpack.Ext(0, _PLACE.pack(offset, size))


def dereference(memory: memoryview, place: Buffer) -> memoryview:
    offset, size = _PLACE.unpack(place)
    return memory[offset : offset + size]


class Reader(Generic[_M]):
    """Turns the bytes of one direction into messages, however they are cut."""

    def __init__(self, decoder: msgspec.msgpack.Decoder[_M]) -> None:
        self._decode = decoder.decode
        self._buffer = bytearray()

    def feed(self, data: Buffer) -> Iterator[_M]:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(buffer)[0]
            if len(buffer) < end:
                return
            with memoryview(buffer)[_LENGTH.size : end] as body:
                message = self._decode(body)
            del buffer[:end]
            yield message
