"""The messages between the front and a worker: length-prefixed MessagePack on a Unix socket.

Either side may write at any time. One `Run` carries many batches, so the hop is paid once for all of
them. A tensor in shared memory travels as its place there. A large output goes ahead of its message as an
attachment, a frame of bare bytes, which saves three copies.
"""

import signal
import struct
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeAlias, TypeVar

import msgspec
import numpy as np
from msgspec.structs import replace

from inferry.core.settings import ModelSpec
from inferry.core.signature import Description
from inferry.core.tensors import LARGE, Buffer, RawTensor
from inferry.core.worker import Answer, Batch, Credit, Event, Failure, Input, Message, Reply

#: Tells a worker that no longer reads its channel to log its stacks and end.
HUNG_SIGNAL = signal.SIGUSR2

_M = TypeVar("_M")
_LENGTH = struct.Struct("<Q")
_PLACE = struct.Struct("<QQ")
#: Set in the length of an attachment.
_BARE = 1 << 63
_SHARED, _ATTACHED = 0, 1
_ENCODER = msgspec.msgpack.Encoder()


class Load(Message):
    spec: ModelSpec
    #: Whether what the model prints and logs is to be sent to the front.
    captures: bool = False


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


def frames(message: ToFront) -> list[Buffer]:
    """What is to be written for it, with nothing else in between."""
    if type(message) is Answers:
        for answer in message.answers:
            for tensor in answer.outputs.values() if answer.outputs else ():
                if len(tensor.data) >= LARGE:
                    return _with_attachments(message.answers)
    return [encode(message)]


def _with_attachments(answers: list[Answer]) -> list[Buffer]:
    parts: list[Buffer] = []

    def attach(tensor: RawTensor) -> RawTensor:
        if tensor.datatype == "BYTES" or len(tensor.data) < LARGE:
            return tensor
        parts.extend((_LENGTH.pack(_BARE | len(tensor.data)), tensor.data))
        return replace(tensor, data=msgspec.msgpack.Ext(_ATTACHED, b""))

    answers = [
        replace(answer, outputs=answer.outputs and {name: attach(each) for name, each in answer.outputs.items()})
        for answer in answers
    ]
    return [*parts, encode(Answers(answers))]


def reference(offset: int, size: int) -> msgspec.msgpack.Ext:
    """What stands in a message for bytes in shared memory."""
    return msgspec.msgpack.Ext(_SHARED, _PLACE.pack(offset, size))


class Reader(Generic[_M]):
    """Turns the bytes of one direction into messages of `kind`, however they are cut."""

    def __init__(self, kind: Any, shared: memoryview = memoryview(b"")) -> None:  # noqa: B008
        attachments: deque[memoryview] = deque()

        def resolve(code: int, place: memoryview) -> memoryview:
            if code == _ATTACHED:
                return attachments.popleft().toreadonly()
            offset, size = _PLACE.unpack(place)
            return shared[offset : offset + size]

        self._decode = msgspec.msgpack.Decoder(kind, ext_hook=resolve).decode
        self._attachments = attachments
        #: What is still to be filled of the last attachment.
        self._window: memoryview | None = None
        self._buffer = bytearray()

    def feed(self, data: Buffer) -> Iterable[_M]:
        size = len(data) - _LENGTH.size
        if size > 0 and not self._buffer and self._window is None and _LENGTH.unpack_from(data)[0] == size:
            return (self._decode(memoryview(data)[_LENGTH.size :]),)  # Most reads are one whole message.
        return self._reassemble(data)

    def _reassemble(self, data: Buffer) -> Iterator[_M]:
        buffer = self._buffer
        buffer += data if self._window is None else memoryview(data)[self._fill(self._window, data) :]
        while len(buffer) >= _LENGTH.size:
            if (size := _LENGTH.unpack_from(buffer)[0]) & _BARE:
                del buffer[: _LENGTH.size]
                self._attachments.append(np.empty(size ^ _BARE, np.uint8).data)
                del buffer[: self._fill(self._attachments[-1], buffer)]
                continue
            if len(buffer) < (end := _LENGTH.size + size):
                return
            with memoryview(buffer)[_LENGTH.size : end] as body:
                message = self._decode(body)
            del buffer[:end]
            yield message

    def _fill(self, window: memoryview, data: Buffer) -> int:
        """Returns how much of `data` it took."""
        size = min(len(window), len(data))
        window[:size] = memoryview(data)[:size]
        self._window = window[size:] or None
        return size
