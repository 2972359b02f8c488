"""Maps the columns of a table to the keys of a record input, such as the fields of a pydantic model."""

import difflib
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import replace

from inferry.core.errors import InvalidInput, show
from inferry.core.record_inputs import key_fields, other_names, record_schema
from inferry.core.signature import Field, Signature
from inferry.tables.layout import Choices, Header, Names, Source, fold, map_columns

#: How alike two names must be to count as a misspelling. `rat` is one of `rate`, and `date` is not.
_MISSPELLING_RATIO = 0.8


class _Key(NamedTuple):
    """One key of a record input."""

    record: str
    field: Field
    #: The one of the key's names by which the table, or the user's choice of columns, knows it.
    name: str


def map_columns_and_keys(signature: Signature, names: Names, choices: Choices | None, header: Header) -> list[Source]:
    """Find the columns as `map_columns` does, except that a required record may have a column for each of its keys."""
    chosen = choices or Choices()
    ignored, kept = ({names.require(name) for name in each} for each in (chosen.ignored, chosen.kept))
    available = {index for index, name in enumerate(names.names) if name} - ignored
    keys = _keys_with_columns(signature, names, chosen, available - kept or available)
    if not keys:
        return map_columns(signature, names, choices, header)
    inputs: list[Field] = []
    for field in signature.inputs:
        inputs += [replace(key.field, name=key.name) for key in keys if key.record == field.name] or [field]
    open_record = _record_for_other_columns(signature, keys)
    flat = replace(signature, inputs=tuple(inputs), open_inputs=signature.open_inputs or bool(open_record))
    by_name, sources = {key.name: key for key in keys}, []
    for source in map_columns(flat, names, choices, header):
        if (key := by_name.pop(source.field.name, None)) is not None:
            sources.append(Source(key.field, source.columns, key.record))
        else:
            sources.append(source if source.field in inputs else source._replace(record=open_record))
    unused = (available - kept).difference(*(source.columns for source in sources))
    _reject_similar_columns(by_name.values(), [names.names[index] for index in sorted(unused)])
    return sources


def _keys_with_columns(signature: Signature, names: Names, choices: Choices, columns: set[int]) -> list[_Key]:
    """Return the keys of the records that are spread over `columns`. Any other record is JSON in one column."""

    def is_given(name: str) -> bool:
        return name in choices.sources or names.find(name) is not None

    # With no more columns than inputs, columns of unknown names may be the inputs themselves, by position.
    has_spare_columns = len(columns) > len(signature.inputs)
    keys: dict[str, list[_Key]] = {}
    for record in signature.inputs:
        own = [
            _Key(record.name, key, next(filter(is_given, (key.name, *other_names(record, key.name))), key.name))
            for key in key_fields(record)
        ]
        has_named_key = any(key.name in choices.sources or names.find(key.name) in columns for key in own)
        if own and (has_named_key or has_spare_columns) and not (record.optional or is_given(record.name)):
            keys[record.name] = own
    uses = Counter(each.name for field in signature.inputs for each in keys.get(field.name, [field]))
    # If two inputs have a name in common, a column of that name could mean either.
    return [key for own in keys.values() if all(uses[each.name] == 1 for each in own) for key in own]


def _record_for_other_columns(signature: Signature, keys: list[_Key]) -> str:
    """Return the name of a record that keeps the keys it does not declare, unless a DataFrame takes those columns."""
    records = {key.record for key in keys} if not signature.open_inputs else set()
    fields = (field for field in signature.inputs if field.name in records)
    return next((field.name for field in fields if record_schema(field).get("additionalProperties") is True), "")


def _reject_similar_columns(absent: Iterable[_Key], unused: list[str]) -> None:
    """A key with no column gets its default, which would be a wrong answer if an unused column was meant for it."""
    by_folded = {fold(name): name for name in unused}
    for key in absent:
        name = fold(key.name)
        parts = [each for each in by_folded if each.startswith((f"{name}.", f"{name}_"))]
        if key.field.kind == "json" and parts:
            column = show(by_folded[parts[0]])
            raise InvalidInput(
                f"column {column} seems to be a part of {show(key.name)}; give that as JSON in one column"
            )
        if similar := difflib.get_close_matches(name, by_folded, 1, _MISSPELLING_RATIO):
            column = show(by_folded[similar[0]])
            raise InvalidInput(f"there is no column {show(key.name)}, but there is {column}; rename or remove that one")
