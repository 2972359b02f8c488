"""Decides which columns of a table make which inputs of a model."""

import dataclasses
import math
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

from inferry.core.binding import sole_input
from inferry.core.errors import InvalidInput, show, suggest
from inferry.core.signature import Field, Signature, open_column

#: A first row is a header for sure, since it names what is expected; or it only looks like one; or it is data.
Header: TypeAlias = Literal["named", "guessed", "none"]


class Source(NamedTuple):
    field: Field
    #: By their place in the table. Several are side by side, as the values of one row of a tensor.
    columns: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Choices:
    """What a user has said of a table's columns, by name."""

    #: By input, the column to take it from; or several, with commas between them.
    sources: Mapping[str, str] = dataclasses.field(default_factory=dict)
    kept: Sequence[str] = ()
    ignored: Sequence[str] = ()


def fold(name: str) -> str:
    """Names that differ only in letter case, or in the space between their words, are the same."""
    return re.sub(r"[\s_]+", "_", unicodedata.normalize("NFKC", name).strip()).casefold()


class Names:
    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self._alike: dict[str, list[int]] = {}
        for index, name in enumerate(names):
            self._alike.setdefault(fold(name), []).append(index)

    def find(self, name: str) -> int | None:
        alike = self._alike.get(fold(name), [])
        found = [index for index in alike if self.names[index] == name] or alike
        if len(found) > 1:
            raise InvalidInput(f"columns {found[0] + 1} and {found[1] + 1} are both named {show(name)}")
        return found[0] if found else None

    def require(self, name: str) -> int:
        if (index := self.find(name)) is None:
            raise InvalidInput(f"there is no column {show(name)}; {suggest(name, self.names)}")
        return index

    def listed(self, columns: Iterable[int]) -> str:
        shown = [show(self.names[index]) for index in columns]
        return ", ".join(shown if len(shown) <= 12 else [*shown[:8], "...", *shown[-3:]]) or "none"


def expected_names(signature: Signature, choices: Choices | None) -> set[str]:
    """Folded. They tell a header from a title above it."""
    chosen = choices or Choices()
    named = [chosen.sources.get(field.name, field.name) for field in signature.inputs]
    parts = [part for name in chosen.sources.values() for part in name.split(",")]
    return set(map(fold, (*named, *parts, *chosen.kept, *chosen.ignored)))


def lay_out(signature: Signature, names: Names, choices: Choices | None, header: Header = "named") -> list[Source]:
    """`choices` is `None` where a user can make none, and no error is to advise one."""
    chosen, advises = choices or Choices(), choices is not None
    ignored, kept = ({names.require(name) for name in each} for each in (chosen.ignored, chosen.kept))
    sources = _by_name(signature, names, chosen.sources, ignored)
    taken = ignored.union(*(source.columns for source in sources))
    rest = [index for index, name in enumerate(names.names) if name and index not in taken]
    unkept = [index for index in rest if index not in kept]
    for option in signature.options:
        if names.find(option.name) in unkept:
            advice = f"give --set {option.name}=VALUE, and --ignore the column" if advises else "put it in the query"
            raise InvalidInput(f"column {show(option.name)} is an option, with one value for all rows; {advice}")
    if signature.open_inputs:
        sources += [Source(open_column(names.names[index]), (names.require(names.names[index]),)) for index in rest]
    sources = sources or _by_place(signature, names, unkept or rest, header, advises=advises)
    given = {source.field.name for source in sources}
    absent = [each.name for each in signature.inputs if each.name not in given and not (each.optional and sources)]
    if absent:
        more = f" (nor {len(absent) - 1} more that the model needs)" * (len(absent) > 1)
        advice = f"; --column {absent[0]}=COLUMN names another" * advises
        listed = names.listed(index for index, name in enumerate(names.names) if name)
        raise InvalidInput(f"there is no column {show(absent[0])}{more}; the columns are {listed}{advice}")
    if not sources:
        raise InvalidInput("there is no column that the model takes")
    return sources


def _by_name(signature: Signature, names: Names, chosen: Mapping[str, str], ignored: set[int]) -> list[Source]:
    known = [field.name for field in signature.inputs]
    for name in sorted(chosen.keys() - {*known}):
        raise InvalidInput(f"--column: the model has no input {show(name)}; {suggest(name, known)}")
    sources = []
    for field in signature.inputs:
        if (column := chosen.get(field.name)) is not None:
            parts = [column] if field.one_a_row or names.find(column) is not None else column.split(",")
            sources.append(Source(field, tuple(map(names.require, parts))))
        elif (index := names.find(field.name)) is not None and index not in ignored:
            is_anothers = names.names[index] != field.name and names.names[index] in known
            sources += [] if is_anothers else [Source(field, (index,))]
    return sources


def _by_place(signature: Signature, names: Names, columns: list[int], header: Header, *, advises: bool) -> list[Source]:
    """Where no column has an input's name: one for each input if there is no header, or all for the only input."""
    positional = [field for field in signature.inputs if not field.unbatched]
    if header == "none" and len(columns) == len(positional):
        return [Source(field, (index,)) for field, index in zip(positional, columns, strict=True)]
    field = sole_input(signature)
    is_named = field is not None and all(field.name != each.name for each in signature.inputs)
    if field is None or is_named or not columns or (field.one_a_row and len(columns) > 1):
        return []
    if field.datatype == "BYTES" and header == "guessed":
        first = names.names[columns[0]]
        advice = f", or give --column {field.name}=COLUMN" * advises
        raise InvalidInput(f"{show(first)} may be a header or a row; head the column with {show(field.name)}{advice}")
    trailing = field.shape and (field.shape[1:] or field.shape)
    if trailing and -1 not in trailing and len(columns) not in (1, width := math.prod(trailing)):  # One may hold lists.
        advice = f"; name them with --column {field.name}=A,B,..., or the others with --keep or --ignore" * advises
        listed = names.listed(columns)
        raise InvalidInput(f"the model takes {width} values a row, got {len(columns)}: {listed}{advice}")
    return [Source(field, tuple(columns))]
