"""The response cache, which is shared by all the models that enable it."""

import hashlib
from collections import OrderedDict
from collections.abc import Mapping

import msgspec

from inferry.core.request import Response
from inferry.core.tensors import RawTensor, byte_size, for_msgpack
from inferry.engine.requests.validation import RequestInfo

#: The approximate size of an entry without its tensors.
_ENTRY_OVERHEAD_BYTES = 512


class ResponseCache:
    """A cache of at most `capacity` bytes, which evicts the least recently used response first."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._size = 0
        self._entries: OrderedDict[bytes, tuple[Response, int]] = OrderedDict()

    @staticmethod
    def key(namespace: bytes, inputs: Mapping[str, RawTensor], info: RequestInfo) -> bytes:
        specs = [(name, tensor.datatype, tensor.shape) for name, tensor in inputs.items()]
        header = msgspec.msgpack.encode([specs, info.outputs, sorted(info.options.items())])
        digest = hashlib.sha256(namespace + header)
        for tensor in inputs.values():
            data = msgspec.msgpack.encode(for_msgpack(tensor.data)) if tensor.datatype == "BYTES" else tensor.data
            digest.update(data)
        return digest.digest()

    def get(self, key: bytes) -> Response | None:
        if key not in self._entries:
            return None
        self._entries.move_to_end(key)
        return self._entries[key][0]

    def put(self, key: bytes, response: Response) -> None:
        size = _ENTRY_OVERHEAD_BYTES + sum(map(byte_size, response.outputs.values()))
        if key not in self._entries and size <= self._capacity:
            self._entries[key] = (response, size)
            self._size += size
            while self._size > self._capacity:
                self._size -= self._entries.popitem(last=False)[1][1]
