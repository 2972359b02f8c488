"""Decides which columns of a table make which inputs of a model."""

import dataclasses
import math
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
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
    return re.sub(r"[\s_]+", "_", unicodedata.normalize("NFKC", name)).strip("_").casefold()


class Expected(NamedTuple):
    """What a model leads one to expect of a table. It tells a header from a title, and from a first row of data."""

    #: The names that a header is likely to hold, folded.
    names: Collection[str]
    #: For a tabular model: how many cells a row has if there is no header, and the texts that such a row may hold.
    widths: Collection[int] = ()
    categories: frozenset[str] = frozenset()


class Names:
    """A table's column names. `written` are the same with the space around them, where the file has such space."""

    def __init__(self, names: Sequence[str], written: Sequence[str] = ()) -> None:
        self.names = names
        self.written = [*written[: len(names)], *names[len(written) :]]
        self._alike: dict[str, list[int]] = {}
        for index, name in enumerate(names):
            # A model that was trained on a saved DataFrame's index knows it by the name that pandas gives it.
            self._alike.setdefault(fold(name or f"Unnamed: {index}"), []).append(index)

    def find(self, name: str) -> int | None:
        alike = self._alike.get(fold(name), [])
        found = (
            [each for each in alike if self.written[each] == name]
            or [each for each in alike if self.names[each] == name]
            or alike
        )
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


def expected_of(signature: Signature, choices: Choices | None) -> Expected:
    chosen = choices or Choices()
    named = [chosen.sources.get(field.name, field.name) for field in signature.inputs]
    parts = [part for name in chosen.sources.values() for part in name.split(",")]
    names = set(map(fold, (*named, *parts, *chosen.kept, *chosen.ignored)))
    if not signature.tabular:
        return Expected(names)
    widths = {len(signature.inputs), sum(not field.unused for field in signature.inputs)}
    if signature.features and signature.features.shape:
        widths = widths - {1} | {signature.features.shape[1]}
    return Expected(names, widths, frozenset(text.strip() for field in signature.inputs for text in field.categories))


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
    if signature.open_inputs and not (signature.tabular and header == "none"):
        sources += [Source(open_column(names.names[index]), (names.require(names.names[index]),)) for index in rest]
    sources = sources or _by_place(signature, names, unkept or rest, header, advises=advises)
    given = {source.field.name for source in sources}
    needed = [each for each in signature.inputs if not (each.unused or (each.optional and sources))]
    absent = [each.name for each in needed if each.name not in given]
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
            spellings = [each for each in (names.written[index], names.names[index]) if each in known]
            is_anothers = spellings and spellings[0] != field.name
            sources += [] if is_anothers else [Source(field, (index,))]
    return sources


def _by_place(signature: Signature, names: Names, columns: list[int], header: Header, *, advises: bool) -> list[Source]:
    """Where no column has an input's name: one for each input if there is no header, or all for the only input."""
    positional = [field for field in signature.inputs if not field.unbatched]
    for fields in (positional, [field for field in positional if not field.unused]) if header == "none" else ():
        if len(columns) == len(fields):
            return [Source(field, (index,)) for field, index in zip(fields, columns, strict=True)]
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
