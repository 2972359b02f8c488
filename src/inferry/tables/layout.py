"""Decides which columns of a table make which inputs of a model."""

import dataclasses
import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from inferry.core.binding import sole_input
from inferry.core.errors import InvalidInput, show, suggest
from inferry.core.signature import Field, Signature, open_column


class Source(NamedTuple):
    field: Field
    #: By their place in the table. Several are side by side, as the values of one row of a tensor.
    columns: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Choices:
    """What a user has said of a table's columns, by name."""

    #: By input, the column to take it from.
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


def expected_names(signature: Signature, choices: Choices | None) -> set[str]:
    """Folded. They tell a header from a title above it."""
    chosen = choices or Choices()
    named = (chosen.sources.get(field.name, field.name) for field in signature.inputs)
    return set(map(fold, (*named, *chosen.kept, *chosen.ignored)))


def lay_out(signature: Signature, names: Names, choices: Choices | None, *, headed: bool = True) -> list[Source]:
    """`choices` is `None` where a user can make none, and no error is to advise one."""
    chosen = choices or Choices()
    fields = {field.name: field for field in signature.inputs}
    for name in chosen.sources.keys() - fields.keys():
        raise InvalidInput(f"--column: the model has no input {show(name)}; {suggest(name, fields)}")
    ignored, kept = ({names.require(name) for name in each} for each in (chosen.ignored, chosen.kept))
    found = {
        name: names.require(chosen.sources[name]) if name in chosen.sources else names.find(name) for name in fields
    }
    sources = [Source(fields[name], (index,)) for name, index in found.items() if index is not None]
    sources = [source for source in sources if source.columns[0] not in ignored]
    used = {source.columns[0] for source in sources}
    rest = [index for index, name in enumerate(names.names) if name and index not in ignored | used]
    for option in signature.options:
        if (index := names.find(option.name)) in rest and index not in kept:
            advice = f"give --set {option.name}=VALUE, and --ignore the column" if choices else "put it in the query"
            raise InvalidInput(f"column {show(option.name)} is an option, with one value for all rows; {advice}")
    if signature.open_inputs:
        sources += [Source(open_column(names.names[index]), (names.require(names.names[index]),)) for index in rest]
    given = {source.field.name for source in sources}
    if sources and not (absent := [name for name in fields if name not in given and not fields[name].optional]):
        return sources
    sole = sole_input(signature)
    unkept = [index for index in rest if index not in kept]
    if not sources and sole is not None and (sole.name in fields or not headed):
        return [_unnamed(sole, unkept or rest, rest, names, advises=choices is not None)]
    if not (headed or sources) and len(unkept) == len(fields):
        return [Source(field, (index,)) for field, index in zip(fields.values(), unkept, strict=True)]
    absent = [name for name in fields if name not in given and not fields[name].optional] or list(fields) or ["any"]
    more = f" (nor {len(absent) - 1} more that the model needs)" * (len(absent) > 1)
    advice = f"; --column {absent[0]}=COLUMN names another" * (choices is not None)
    raise InvalidInput(f"there is no column {show(absent[0])}{more}; the columns are {_listed(names, rest)}{advice}")


def _unnamed(field: Field, unkept: list[int], rest: list[int], names: Names, *, advises: bool) -> Source:
    """The columns of a model's only input, none of which has its name."""
    trailing = field.shape and (field.shape[1:] or field.shape)
    width = 1 if field.one_a_row else None if not trailing or -1 in trailing else math.prod(trailing)
    for columns in (unkept, rest):
        if columns and (width in (None, len(columns)) or (len(columns) == 1 and len(rest) != width)):
            return Source(field, tuple(columns))
    if width == 1:
        advice = f"; choose one with --column {field.name}=COLUMN" * advises
        raise InvalidInput(f"there is no column {show(field.name)}; the columns are {_listed(names, rest)}{advice}")
    advice = "; name those that are not its input with --keep or --ignore" * (advises and len(unkept) > (width or 0))
    raise InvalidInput(f"the model takes {width} values a row, got {len(unkept)}: {_listed(names, unkept)}{advice}")


def _listed(names: Names, columns: Sequence[int]) -> str:
    shown = [show(names.names[index]) for index in columns]
    return ", ".join(shown if len(shown) <= 12 else [*shown[:8], "...", *shown[-3:]]) or "none"
