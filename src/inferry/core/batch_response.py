"""The outputs of a whole batch, from which the responses to its requests are cut."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any, TypeAlias

import msgspec
from msgspec.structs import replace

from inferry.core.request import Response
from inferry.core.tensors import RawTensor, Shape, byte_size, split_all

#: Encodes the response of every request in a batch, or returns `None` if each has to be encoded separately.
BatchEncoder: TypeAlias = Callable[["BatchResponse"], Sequence[bytes] | None]

#: Encoding more than this in one step would hold up the event loop.
_MAX_ENCODED_BYTES = 256 * 1024


class BatchResponse(msgspec.Struct, gc=False):
    """One tensor for each output. With several requests, the first axis of each holds their rows in order."""

    model: str
    version: str
    outputs: dict[str, RawTensor]
    #: By the position of each request, the id that its client gave it, and its number of rows.
    request_ids: list[str]
    rows: list[int]
    _encoded: dict[BatchEncoder, Sequence[bytes]] = {}
    _separated: list[dict[str, RawTensor]] | None = None

    def shapes(self, tensor: RawTensor) -> list[Shape]:
        """Return the shape of each request's part of an output."""
        if len(self.rows) == 1:
            return [tensor.shape]
        row_shape = tensor.shape[1:]
        shapes = {rows: (rows, *row_shape) for rows in set(self.rows)}
        return list(map(shapes.__getitem__, self.rows))

    def cut(self, items: Sequence[Any]) -> list[Any]:
        """Return each request's part of a flat sequence that has the same number of items for every row."""
        if len(self.rows) == 1:
            return [items]
        width = len(items) // sum(self.rows)
        ends = accumulate(map(width.__mul__, self.rows), initial=0)
        return [items[start:stop] for start, stop in pairwise(ends)]

    def encode(self, encoder: BatchEncoder, position: int) -> bytes | None:
        """Return one request's encoded response, or `None` if it has to be encoded separately.

        The first request of the batch to get here encodes the responses of all, and the others pick up their own.
        """
        if (encoded := self._encoded.get(encoder)) is None:
            is_small = sum(map(byte_size, self.outputs.values())) <= _MAX_ENCODED_BYTES
            encoded = self._encoded[encoder] = (is_small and encoder(self)) or ()
        return encoded[position] if encoded else None

    def response_to(self, position: int) -> Response:
        """Return one request's response. Its outputs are copies, so keeping them does not keep the batch in memory."""
        outputs = self.outputs
        if len(self.rows) > 1:
            self._separated = self._separated or split_all(outputs, self.rows)
            outputs = {name: _own_copy(tensor) for name, tensor in self._separated[position].items()}
        return Response(self.model, self.version, self.request_ids[position], outputs)


def _own_copy(tensor: RawTensor) -> RawTensor:
    return tensor if tensor.datatype == "BYTES" else replace(tensor, data=bytes(tensor.data))
