"""What a source gives: rows that the model can be asked about, and rows that it cannot."""

import dataclasses
from typing import Any, NamedTuple, Self

import msgspec

from inferry.core.tensors import Array
from inferry.tables.columns import Values


class Reject(NamedTuple):
    #: Its line; or its number, in a file that has no lines.
    place: int
    cause: str
    #: The row as it came.
    text: str


@dataclasses.dataclass(frozen=True)
class Rows:
    """A `client.scoring.Part`. Each of its sequences has one entry a row."""

    places: Array
    values: dict[str, Values]
    #: The columns to carry over: Arrow arrays, NumPy arrays or lists.
    kept: dict[str, Any]
    #: An Arrow table, or a list of texts.
    originals: Any

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, rows: slice) -> Self:
        values, kept = ({name: each[rows] for name, each in part.items()} for part in (self.values, self.kept))
        return type(self)(self.places[rows], values, kept, self.originals[rows])

    def inputs(self) -> dict[str, Values]:
        return self.values

    def reject(self, cause: str) -> Reject:
        return Reject(int(self.places[0]), cause, text_of(self.originals, 0))


def text_of(originals: Any, row: int) -> str:
    if isinstance(originals, list):
        return str(originals[row])
    return msgspec.json.encode(originals[row : row + 1].to_pylist()[0], enc_hook=str).decode()
