"""The response cache, which all the models that ask for it share."""

import hashlib
from collections import OrderedDict

import msgspec

from inferry.core.request import Response
from inferry.core.tensors import RawTensor, byte_size, for_msgpack
from inferry.engine.requests.validation import RequestInfo

#: About what an entry takes besides its tensors.
_OVERHEAD = 512


class ResponseCache:
    """What was used longest ago goes first."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._size = 0
        self._entries: OrderedDict[bytes, tuple[Response, int]] = OrderedDict()

    @staticmethod
    def key(namespace: bytes, inputs: dict[str, RawTensor], info: RequestInfo) -> bytes:
        outline = [(name, tensor.datatype, tensor.shape) for name, tensor in inputs.items()]
        digest = hashlib.sha256(
            namespace + msgspec.msgpack.encode([outline, info.outputs, sorted(info.options.items())])
        )
        for tensor in inputs.values():
            digest.update(
                msgspec.msgpack.encode(for_msgpack(tensor.data)) if tensor.datatype == "BYTES" else tensor.data
            )
        return digest.digest()

    def get(self, key: bytes) -> Response | None:
        if key not in self._entries:
            return None
        self._entries.move_to_end(key)
        return self._entries[key][0]

    def put(self, key: bytes, response: Response) -> None:
        size = _OVERHEAD + sum(map(byte_size, response.outputs.values()))
        if key not in self._entries and size <= self._capacity:
            self._entries[key] = (response, size)
            self._size += size
            while self._size > self._capacity:
                self._size -= self._entries.popitem(last=False)[1][1]
