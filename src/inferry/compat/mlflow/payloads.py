"""Parses the JSON forms of `/invocations` into a table or an array, without regard to any model."""

from typing import Any, NamedTuple

from inferry.core.errors import InvalidInput, TooLarge, show
from inferry.core.request import check_name_count
from inferry.core.tensors import Buffer
from inferry.wire.json import MAX_VALUES, decode_any

_FORMS = ("dataframe_split", "dataframe_records", "instances", "inputs")


class Table(NamedTuple):
    """Columns or tensors, by name or by position."""

    #: This is `None` if the columns have no names.
    names: list[str] | None
    columns: list[Any]
    #: Whether MLflow would pass a DataFrame to the model, and not a dict of arrays.
    is_frame: bool = True
    #: The rows, if the client has sent them as objects. Unlike the columns, they tell an absent key from a null.
    objects: list[dict[str, Any]] | None = None

    @property
    def rows(self) -> list[list[Any]]:
        if len(set(map(len, self.columns))) > 1:
            raise InvalidInput("expected the same number of values for each input")
        columns = [each if isinstance(each, list) else each.tolist() for each in self.columns]
        return [list(row) for row in zip(*columns, strict=True)]


class Payload(NamedTuple):
    """A request's data, which is a `Table` or nested lists, and its params."""

    data: Any
    params: Any = None


def parse(body: Buffer) -> Payload:
    message = decode_any(body)
    forms = [form for form in _FORMS if form in message] if isinstance(message, dict) else []
    if len(forms) != 1:
        got = " and ".join(forms) or ("none" if isinstance(message, dict) else show(message))
        raise InvalidInput(f"expected a JSON object with exactly one of {', '.join(_FORMS)}; got {got}")
    [form] = forms
    try:
        return Payload(_read(form, message[form]), message.get("params"))
    except InvalidInput as error:
        raise InvalidInput(f"{form}: {error}") from None


def table_of_rows(rows: Any, names: list[str] | None = None) -> Table:
    """Read a list of objects, of lists or of single values, as `pandas.DataFrame` does."""
    if not isinstance(rows, list):
        raise InvalidInput(f"expected a list of rows, got {show(rows)}")
    if not rows:
        raise InvalidInput("expected at least one row, got none")
    kind = type(rows[0]) if isinstance(rows[0], dict | list) else None
    for index, row in enumerate(rows):
        if (type(row) if isinstance(row, dict | list) else None) is not kind:
            raise InvalidInput(f"row {index}: expected the same form as row 0, got {show(row)}")
    if kind is dict:
        names = list({key: None for row in rows for key in row}) if names is None else names
        check_name_count(len(names))
        if len(rows) * len(names) > MAX_VALUES:
            raise TooLarge(f"{len(rows)} rows with {len(names)} different keys make over {MAX_VALUES} values")
        return Table(names, [[row.get(name) for row in rows] for name in names], objects=rows)
    rows = rows if kind is list else [[value] for value in rows]
    check_name_count(width := len(rows[0] if names is None else names))
    for index, row in enumerate(rows):
        if len(row) != width:
            raise InvalidInput(f"row {index}: expected {width} values, got {len(row)}")
    return Table(names, [list(column) for column in zip(*rows, strict=True)])


def _read(form: str, data: Any) -> Any:
    if form == "dataframe_split":
        return _read_split(data)
    if form == "dataframe_records":
        return table_of_rows(data)
    if isinstance(data, dict):
        check_name_count(len(data))
        return Table(list(data), [each if isinstance(each, list) else [each] for each in data.values()], False)
    if isinstance(data, list) and data and isinstance(data[0], dict):
        return table_of_rows(data)._replace(is_frame=False)
    if data == []:
        raise InvalidInput("expected at least one row, got none")
    return data if isinstance(data, list) else [data]


def _read_split(data: Any) -> Table:
    if not isinstance(data, dict) or "data" not in data or data.keys() - {"data", "columns", "index"}:
        raise InvalidInput('expected an object with "data", and optionally "columns" and "index"')
    labels, index = data.get("columns"), data.get("index")
    if labels is not None and not (isinstance(labels, list) and all(isinstance(each, str | int) for each in labels)):
        raise InvalidInput(f"expected a list of names as columns, got {show(labels)}")
    names = None if labels is None else list(map(str, labels))
    if names is not None and len(set(names)) < len(names):
        raise InvalidInput("expected columns with different names")
    table = table_of_rows(data["data"], names)
    if index is not None and not (isinstance(index, list) and len(index) == len(data["data"])):
        raise InvalidInput(f"expected an index with one label for each of the {len(data['data'])} rows")
    return table
