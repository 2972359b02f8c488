"""The messages between the front and a worker: length-prefixed MessagePack on a Unix socket.

Either side may write at any time. One `Run` carries many batches, so the hop is paid once for all of
them. A tensor in shared memory travels as its place there. Any other large tensor goes ahead of its message
as an attachment, a frame of bare bytes, which the front neither copies nor decodes.
"""

import signal
import struct
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeAlias, TypeVar

import msgspec
import numpy as np
from msgspec.structs import replace

from inferry.core.failure import Failure
from inferry.core.settings import ModelSpec
from inferry.core.signature import Description
from inferry.core.tensors import Buffer, PackedStrings, RawTensor, packed
from inferry.ipc.messages import (
    Batch,
    Chunk,
    Credit,
    Event,
    Message,
    NestedCall,
    NestedCallReply,
    StreamInput,
    WorkResult,
)

#: Tells a worker that no longer reads its channel to log its stacks and end.
HUNG_SIGNAL = signal.SIGUSR2

_M = TypeVar("_M")
_LENGTH = struct.Struct("<Q")
_PLACE = struct.Struct("<QQ")
#: Set in the length of an attachment.
_BARE = 1 << 63
_SHARED, _ATTACHED, _STRINGS = range(3)
#: The tensors of a message of this size go as attachments, apart from the small ones.
_LARGE_MESSAGE, _SMALL_TENSOR = 1 << 20, 32 * 1024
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


class WorkResults(Message):
    results: list[WorkResult]


ToWorker: TypeAlias = Load | Run | Cancel | Stop | StreamInput | Credit | NestedCallReply
ToFront: TypeAlias = Loaded | LoadFailed | WorkResults | Event


class Attachment:
    """Stands in a message for a tensor's bytes, which are to be sent without a copy."""

    def __init__(self, data: Buffer) -> None:
        self.data = data


def frames(message: ToWorker | ToFront) -> list[Buffer]:
    """What is to be written for it, with nothing else in between."""
    if type(message) is WorkResults:
        for result in message.results:
            for tensor in result.outputs.values() if result.outputs else ():
                if len(tensor.data) >= _LARGE_MESSAGE:
                    return _with_attachments(_slimmed(message))
    try:
        frame = _framed(_ENCODER, message)
    except TypeError:  # It holds attachments or packed strings.
        return _with_attachments(message)
    if len(frame) >= _LARGE_MESSAGE and isinstance(message, WorkResults | Chunk | NestedCall):
        return _with_attachments(_slimmed(message))
    return [frame]


def _framed(encoder: msgspec.msgpack.Encoder, message: Message) -> bytearray:
    frame = bytearray()
    encoder.encode_into(message, frame, _LENGTH.size)
    _LENGTH.pack_into(frame, 0, len(frame) - _LENGTH.size)
    return frame


def _slimmed(message: WorkResults | Chunk | NestedCall) -> Message:
    def slim(tensor: RawTensor) -> RawTensor:
        if tensor.datatype == "BYTES":
            return packed(tensor)
        return tensor if len(tensor.data) < _SMALL_TENSOR else replace(tensor, data=Attachment(tensor.data))

    def slim_all(tensors: Any) -> Any:
        return tensors and {name: slim(tensor) for name, tensor in tensors.items()}

    if isinstance(message, WorkResults):
        return WorkResults([replace(result, outputs=slim_all(result.outputs)) for result in message.results])
    if isinstance(message, Chunk):
        return replace(message, outputs=slim_all(message.outputs))
    return replace(
        message, request=message.request and replace(message.request, inputs=slim_all(message.request.inputs))
    )


def _with_attachments(message: Message) -> list[Buffer]:
    parts: list[Buffer] = []

    def attach(value: object) -> msgspec.msgpack.Ext:
        if isinstance(value, PackedStrings):
            data, place = value.encoded, msgspec.msgpack.Ext(_STRINGS, _LENGTH.pack(len(value)))
        elif isinstance(value, Attachment):
            data, place = value.data, msgspec.msgpack.Ext(_ATTACHED, b"")
        else:
            raise TypeError(f"a value of type {type(value).__name__} cannot be sent to the server")
        parts.extend((_LENGTH.pack(_BARE | len(data)), data))
        return place

    frame = _framed(msgspec.msgpack.Encoder(enc_hook=attach), message)
    return [*parts, frame]


def reference(offset: int, size: int) -> msgspec.msgpack.Ext:
    """What stands in a message for bytes in shared memory."""
    return msgspec.msgpack.Ext(_SHARED, _PLACE.pack(offset, size))


class Reader(Generic[_M]):
    """Turns the bytes of one direction into messages of `kind`, however they are cut."""

    def __init__(self, kind: Any, shared: memoryview = memoryview(b"")) -> None:  # noqa: B008
        attachments: deque[memoryview] = deque()

        def resolve(code: int, place: memoryview) -> memoryview | PackedStrings:
            if code == _STRINGS:
                return PackedStrings(attachments.popleft(), *_LENGTH.unpack(place))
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
