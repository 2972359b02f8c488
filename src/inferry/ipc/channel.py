"""The messages between the front and a worker: length-prefixed MessagePack on a Unix socket.

Either side may write at any time. One `Run` carries many batches, so they share the cost of one message. A tensor
in shared memory is sent as its offset and size. Any other large tensor is sent ahead of its message as an
attachment: a frame of raw bytes, which the front neither copies nor decodes.
"""

import functools
import signal
import struct
from collections import deque
from collections.abc import Iterator
from typing import Any, Generic, TypeAlias, TypeVar

import msgspec
import numpy as np
from msgspec.structs import replace

from inferry.core.failure import Failure
from inferry.core.settings import ModelSpec
from inferry.core.signature import Description
from inferry.core.tensors import Buffer, PackedStrings, RawTensor, packed
from inferry.ipc.messages import (
    AnyBatch,
    Chunk,
    Credit,
    Event,
    JoinedResults,
    Message,
    NestedCall,
    NestedCallReply,
    StreamInput,
    WorkResult,
)

#: This signal tells a worker that no longer reads its channel to log its stacks and exit.
HUNG_SIGNAL = signal.SIGUSR2

_M = TypeVar("_M")
_LENGTH = struct.Struct("<Q")
_OFFSET_AND_SIZE = struct.Struct("<QQ")
#: This bit is set in the length prefix of an attachment.
_ATTACHMENT_BIT = 1 << 63
_SHARED, _ATTACHED, _STRINGS = range(3)
#: In a message of at least the first size, the tensors of at least the second size are sent as attachments.
_LARGE_MESSAGE, _SMALL_TENSOR = 1 << 20, 32 * 1024
_ENCODER = msgspec.msgpack.Encoder()


class Load(Message):
    """The first message about a model version, which tells the worker to load it."""

    spec: ModelSpec
    #: Whether the worker sends what the model prints and logs to the front.
    captures: bool = False


class Run(Message):
    """Batches for the worker to run."""

    batches: list[AnyBatch]


class Cancel(Message):
    """Cancels a work item."""

    id: int


class Stop(Message):
    """Tells the worker to close the model once it has finished its work. A worker with no other model exits."""


class Loaded(Message):
    """The worker has loaded its model."""

    description: Description


class LoadFailed(Message):
    """The worker could not load the model."""

    failure: Failure


class Select(Message):
    """In a shared worker's channel, the following messages in this direction concern the model in this slot."""

    slot: int


class Unloaded(Message):
    """A shared worker has closed the model, and sends nothing more about it."""

    #: Whether the model was never loaded, because it has code of its own and so needs a worker of its own.
    has_user_code: bool = False


class WorkResults(Message):
    """The results of work items that have ended."""

    results: list[WorkResult]


ToWorker: TypeAlias = Load | Run | Cancel | Stop | StreamInput | Credit | NestedCallReply | Select
ToFront: TypeAlias = Loaded | LoadFailed | WorkResults | JoinedResults | Event
#: A shared worker sends these in addition.
FromSharedWorker: TypeAlias = ToFront | Select | Unloaded


class Attachment:
    """A placeholder in a message for a tensor's bytes, which are sent without a copy."""

    def __init__(self, data: Buffer) -> None:
        self.data = data


def frames(message: Message) -> list[Buffer]:
    """Encode a message as buffers, which must be written in order with nothing in between."""
    if type(message) is WorkResults:
        for result in message.results:
            for tensor in result.outputs.values() if result.outputs else ():
                if len(tensor.data) >= _LARGE_MESSAGE:
                    return _with_attachments(_detach_large_tensors(message))
    try:
        frame = _encode_frame(_ENCODER, message)
    except TypeError:  # The message holds attachments or packed strings.
        return _with_attachments(message)
    if len(frame) >= _LARGE_MESSAGE and isinstance(message, WorkResults | Chunk | NestedCall):
        return _with_attachments(_detach_large_tensors(message))
    return [frame]


@functools.lru_cache(maxsize=4096)
def select_frame(slot: int) -> bytes:
    """With traffic over many models, a `Select` comes before almost every message."""
    return bytes(_encode_frame(_ENCODER, Select(slot)))


def _encode_frame(encoder: msgspec.msgpack.Encoder, message: Message) -> bytearray:
    frame = bytearray()
    encoder.encode_into(message, frame, _LENGTH.size)
    _LENGTH.pack_into(frame, 0, len(frame) - _LENGTH.size)
    return frame


def _detach_large_tensors(message: WorkResults | Chunk | NestedCall) -> Message:
    def detach(tensor: RawTensor) -> RawTensor:
        if tensor.datatype == "BYTES":
            return packed(tensor)
        return tensor if len(tensor.data) < _SMALL_TENSOR else replace(tensor, data=Attachment(tensor.data))

    def detach_all(tensors: Any) -> Any:
        return tensors and {name: detach(tensor) for name, tensor in tensors.items()}

    if isinstance(message, WorkResults):
        return WorkResults([replace(result, outputs=detach_all(result.outputs)) for result in message.results])
    if isinstance(message, Chunk):
        return replace(message, outputs=detach_all(message.outputs))
    request = message.request and replace(message.request, inputs=detach_all(message.request.inputs))
    return replace(message, request=request)


def _with_attachments(message: Message) -> list[Buffer]:
    parts: list[Buffer] = []

    def attach(value: object) -> msgspec.msgpack.Ext:
        if isinstance(value, PackedStrings):
            data, placeholder = value.encoded, msgspec.msgpack.Ext(_STRINGS, _LENGTH.pack(len(value)))
        elif isinstance(value, Attachment):
            data, placeholder = value.data, msgspec.msgpack.Ext(_ATTACHED, b"")
        else:
            raise TypeError(f"a value of type {type(value).__name__} cannot be sent to the server")
        parts.extend((_LENGTH.pack(_ATTACHMENT_BIT | len(data)), data))
        return placeholder

    frame = _encode_frame(msgspec.msgpack.Encoder(enc_hook=attach), message)
    return [*parts, frame]


def reference(offset: int, size: int) -> msgspec.msgpack.Ext:
    """Return the placeholder in a message for bytes in shared memory."""
    return msgspec.msgpack.Ext(_SHARED, _OFFSET_AND_SIZE.pack(offset, size))


class Reader(Generic[_M]):
    """Decodes the bytes of one direction into messages of type `kind`, however the bytes are split into reads."""

    def __init__(self, kind: Any, shared: memoryview = memoryview(b"")) -> None:  # noqa: B008
        attachments: deque[memoryview] = deque()

        def resolve(code: int, placeholder: memoryview) -> memoryview | PackedStrings:
            if code == _STRINGS:
                return PackedStrings(attachments.popleft(), *_LENGTH.unpack(placeholder))
            if code == _ATTACHED:
                return attachments.popleft().toreadonly()
            offset, size = _OFFSET_AND_SIZE.unpack(placeholder)
            return shared[offset : offset + size]

        self._decode = msgspec.msgpack.Decoder(kind, ext_hook=resolve).decode
        self._attachments = attachments
        #: The part of the last attachment that has not arrived yet.
        self._unfilled: memoryview | None = None
        self._buffer = bytearray()

    def feed(self, data: Buffer) -> Iterator[_M]:
        view, start, stop = memoryview(data), 0, len(data)
        if not self._buffer and self._unfilled is None:
            # Most reads hold only whole messages, which are decoded where they lie.
            while (body := start + _LENGTH.size) < stop and (end := body + _LENGTH.unpack_from(view, start)[0]) <= stop:
                yield self._decode(view[body:end])
                start = end
        if start < stop:
            yield from self._reassemble(view[start:])

    def _reassemble(self, data: Buffer) -> Iterator[_M]:
        buffer = self._buffer
        buffer += data if self._unfilled is None else memoryview(data)[self._fill(self._unfilled, data) :]
        while len(buffer) >= _LENGTH.size:
            if (size := _LENGTH.unpack_from(buffer)[0]) & _ATTACHMENT_BIT:
                del buffer[: _LENGTH.size]
                self._attachments.append(np.empty(size ^ _ATTACHMENT_BIT, np.uint8).data)
                del buffer[: self._fill(self._attachments[-1], buffer)]
                continue
            if len(buffer) < (end := _LENGTH.size + size):
                return
            with memoryview(buffer)[_LENGTH.size : end] as body:
                message = self._decode(body)
            del buffer[:end]
            yield message

    def _fill(self, unfilled: memoryview, data: Buffer) -> int:
        """Copy `data` into an attachment, and return the number of bytes that were used."""
        size = min(len(unfilled), len(data))
        unfilled[:size] = memoryview(data)[:size]
        self._unfilled = unfilled[size:] or None
        return size
