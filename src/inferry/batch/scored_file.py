"""What the front and its helper processes exchange while the console scores a file."""

import dataclasses
from typing import Any, NamedTuple, Self

from inferry.core.errors import Error
from inferry.core.tensors import Array


@dataclasses.dataclass(frozen=True)
class InputRows:
    """The rows that could be read, which implement `client.scoring.Part`."""

    lines: Array
    values: dict[str, Any]

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, rows: slice) -> Self:
        return type(self)(self.lines[rows], {name: each[rows] for name, each in self.values.items()})

    def inputs(self) -> dict[str, Any]:
        return self.values


class ParsedFile(NamedTuple):
    """A file that has been read."""

    rows: InputRows
    #: By line, why a row could not be read.
    causes: dict[int, str]
    names: list[str]
    #: The pickle of the `Block` that has every row's cells. Only a helper process opens it.
    block: bytes
    #: Decisions about the file that the user may want to check.
    notes: list[str]


@dataclasses.dataclass
class Scores:
    """The model's results so far."""

    #: The lines of each part that was scored, with its outputs.
    parts: list[tuple[Array, dict[str, Array]]] = dataclasses.field(default_factory=list)
    #: By line, why the model has failed on a row.
    causes: dict[int, str] = dataclasses.field(default_factory=dict)

    def add(self, rows: InputRows, result: dict[str, Array] | Error) -> None:
        if isinstance(result, Error):
            self.causes[int(rows.lines[0])] = str(result)
        else:
            self.parts.append((rows.lines, result))
