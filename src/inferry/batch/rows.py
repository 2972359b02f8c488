"""The types that a source yields: rows to send to the model, and rejected rows."""

import dataclasses
from typing import Any, NamedTuple, Self

import msgspec

from inferry.core.tensors import Array
from inferry.tables.columns import Values


class Reject(NamedTuple):
    """A row that could not be read or scored."""

    #: The row's line number, or its row number in a file that has no lines.
    place: int
    cause: str
    #: The row as it was written in the input.
    text: str


@dataclasses.dataclass(frozen=True)
class Rows:
    """A chunk of rows, which implements `client.scoring.Part`. Each sequence has one entry for each row."""

    places: Array
    values: dict[str, Values]
    #: The columns to copy to the output, as Arrow arrays, NumPy arrays or lists.
    kept: dict[str, Any]
    #: The input rows for the rejects file, as an Arrow table or a list of strings.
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
