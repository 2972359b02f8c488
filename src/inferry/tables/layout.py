"""Maps the columns of a table to the inputs of a model."""

import dataclasses
import math
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

from inferry.core.binding import sole_input
from inferry.core.errors import ErrorTag, InvalidInput, show, suggest
from inferry.core.record_inputs import key_fields, other_names
from inferry.core.signature import Field, Signature, open_column

#: The first row has expected names ("named"), only looks like a header ("guessed"), or is data ("none").
Header: TypeAlias = Literal["named", "guessed", "none"]


class Source(NamedTuple):
    """An input of the model, or one key of an input that is a record, and the columns that supply it."""

    field: Field
    #: The indices of the columns. Several columns are stacked to form the rows of one tensor.
    columns: tuple[int, ...]
    #: If `field` describes a key, this is the name of the record input.
    record: str = ""


@dataclasses.dataclass(frozen=True)
class Choices:
    """The columns that the user has chosen, by name, to use as inputs, to keep or to ignore."""

    #: This maps an input to its column, or to several columns separated by commas.
    sources: Mapping[str, str] = dataclasses.field(default_factory=dict)
    kept: Sequence[str] = ()
    ignored: Sequence[str] = ()


def fold(name: str) -> str:
    """Normalise a name, so that letter case and the spacing between words do not matter."""
    return re.sub(r"[\s_]+", "_", unicodedata.normalize("NFKC", name)).strip("_").casefold()


class Expected(NamedTuple):
    """What the model expects of a table. This distinguishes a header from a title and from a first row of data."""

    #: The names that a header is likely to hold, normalised by `fold`.
    names: Collection[str]
    #: A tabular model also gives the possible widths of a table with no header, and the categories in its rows.
    widths: Collection[int] = ()
    categories: frozenset[str] = frozenset()


class Names:
    """A table's column names. `written` has the same names with any surrounding spaces that the file has."""

    def __init__(self, names: Sequence[str], written: Sequence[str] = ()) -> None:
        self.names = names
        self.written = [*written[: len(names)], *names[len(written) :]]
        self._by_folded: dict[str, list[int]] = {}
        for index, name in enumerate(names):
            # A model that was trained on a saved DataFrame's index knows it by the name that pandas gives it.
            self._by_folded.setdefault(fold(name or f"Unnamed: {index}"), []).append(index)

    def find(self, name: str) -> int | None:
        candidates = self._by_folded.get(fold(name), [])
        exact = [each for each in candidates if self.written[each] == name]
        found = exact or [each for each in candidates if self.names[each] == name] or candidates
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
    for field in signature.inputs:
        named += [name for key in key_fields(field) for name in (key.name, *other_names(field, key.name))]
    parts = [part for name in chosen.sources.values() for part in name.split(",")]
    names = set(map(fold, (*named, *parts, *chosen.kept, *chosen.ignored)))
    if not signature.tabular:
        return Expected(names)
    widths = {len(signature.inputs), sum(not field.unused for field in signature.inputs)}
    if signature.features and signature.features.shape:
        widths = widths - {1} | {signature.features.shape[1]}
    return Expected(names, widths, frozenset(text.strip() for field in signature.inputs for text in field.categories))


def map_columns(signature: Signature, names: Names, choices: Choices | None, header: Header = "named") -> list[Source]:
    """Find each input's columns. `choices` is `None` if the user cannot choose any, so errors suggest no flags."""
    chosen, advise = choices or Choices(), choices is not None
    ignored, kept = ({names.require(name) for name in each} for each in (chosen.ignored, chosen.kept))
    sources = _by_name(signature, names, chosen.sources, ignored)
    taken = ignored.union(*(source.columns for source in sources))
    rest = [index for index, name in enumerate(names.names) if name and index not in taken]
    unkept = [index for index in rest if index not in kept]
    for option in signature.options:
        if names.find(option.name) in unkept:
            advice = (
                f"give --set {option.name}=VALUE, and --ignore the column"
                if advise
                else "remove it, and set the option in the request"
            )
            raise InvalidInput(f"column {show(option.name)} is an option, with one value for all rows; {advice}")
    if signature.open_inputs and not (signature.tabular and header == "none"):
        sources += [Source(open_column(names.names[index]), (names.require(names.names[index]),)) for index in rest]
    sources = sources or _by_position(signature, names, unkept or rest, header, advise)
    given = {source.field.name for source in sources}
    used = [each for each in signature.inputs if not each.unused]
    # A model whose inputs are all optional still needs one of them.
    needed = [each for each in used if not each.optional] or ([] if sources else used)
    missing = [each.name for each in needed if each.name not in given]
    if missing:
        more = f" (nor {len(missing) - 1} more that the model needs)" * (len(missing) > 1)
        advice = f"; --column {missing[0]}=COLUMN names another" * advise
        listed = names.listed(index for index, name in enumerate(names.names) if name)
        problem = f"there is no column {show(missing[0])}{more}; the columns are {listed}{advice}"
        raise InvalidInput(problem).tagged(ErrorTag.SIGNATURE)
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
            parts = [column] if field.one_per_row or names.find(column) is not None else column.split(",")
            sources.append(Source(field, tuple(map(names.require, parts))))
        elif (index := names.find(field.name)) is not None and index not in ignored:
            spellings = [each for each in (names.written[index], names.names[index]) if each in known]
            is_for_other_input = spellings and spellings[0] != field.name
            sources += [] if is_for_other_input else [Source(field, (index,))]
    return sources


def _by_position(signature: Signature, names: Names, columns: list[int], header: Header, advise: bool) -> list[Source]:
    """Match by position: one column for each input if there is no header, or else all columns for the sole input."""
    positional = [field for field in signature.inputs if not field.unbatched]
    for fields in (positional, [field for field in positional if not field.unused]) if header == "none" else ():
        if len(columns) == len(fields):
            return [Source(field, (index,)) for field, index in zip(fields, columns, strict=True)]
    field = sole_input(signature)
    is_named = field is not None and all(field.name != each.name for each in signature.inputs)
    if field is None or is_named or not columns or (field.one_per_row and len(columns) > 1):
        return []
    if field.datatype == "BYTES" and header == "guessed":
        first = names.names[columns[0]]
        advice = f", or give --column {field.name}=COLUMN" * advise
        raise InvalidInput(f"{show(first)} may be a header or a row; head the column with {show(field.name)}{advice}")
    trailing = field.shape and (field.shape[1:] or field.shape)
    # A single column is always accepted, because its cells may hold lists.
    if trailing and -1 not in trailing and len(columns) not in (1, width := math.prod(trailing)):
        advice = f"; name them with --column {field.name}=A,B,..., or the others with --keep or --ignore" * advise
        listed = names.listed(columns)
        raise InvalidInput(f"the model takes {width} values a row, got {len(columns)}: {listed}{advice}")
    return [Source(field, tuple(columns))]
