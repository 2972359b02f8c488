"""Tries a made-up row at load, so that a model that can never predict does not report ready.

A failure has one of four causes. The model rejects the made-up values, though it may accept a real row. A column that
the model does not record is absent. The type of a column was guessed wrongly. Or the model is broken, and fails on
every row. The probe corrects the second and the third cause, and only the fourth fails the load.
"""

import dataclasses
import re
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from inferry.core.errors import InvalidInput, show
from inferry.core.tensors import elements
from inferry.runtimes.tabular.columns import Column, ColumnType
from inferry.runtimes.tabular.estimators import MODEL_LIBRARIES, is_a, library_of, parts
from inferry.runtimes.tabular.layout import Layout, Rows
from inferry.runtimes.tabular.refusals import is_about_types

#: The numbers that are tried in turn for a model that rejects the first made-up row.
_NUMBERS = (None, 30, 0.5)
_TEXT, _DATE = "a", "2025-01-31"
#: The types that are tried in turn for a column that the user's code cannot read as a number.
_NEXT_GUESS: dict[ColumnType | None, ColumnType] = {None: "str", "str": "datetime"}
_MAX_CORRECTIONS = 200
#: The functions in which scikit-learn compares a table's columns with those that it was fitted on.
_COLUMN_CHECKS = ("_check_n_features", "_check_feature_names")


class Probe(NamedTuple):
    """The outcome of trying made-up rows with one layout."""

    layout: Layout
    #: A row that the model has accepted, if there is one.
    row: Rows | None = None
    #: The error that the model raised, if it accepted no row.
    error: Exception | None = None
    #: Whether the error shows that the model fails on every row.
    is_broken: bool = False


def probe(estimator: Any, method: str, layouts: Sequence[Layout]) -> Probe:
    """Return the first layout that works, or else one with which the model only rejects the row, or else the first."""
    failures = []
    with warnings.catch_warnings(action="ignore"):
        for layout in (variant for each in layouts for variant in _variants(each, estimator)):
            found = _Search(getattr(estimator, method), layout).run()
            if found.error is None:
                return found
            failures.append(found)
    return next((each for each in failures if not each.is_broken), failures[0])


def made_up_row(layout: Layout, number: float | None = None) -> Rows:
    if not layout.columns and layout.container == "array":
        return np.full((1, layout.width if layout.width > 0 else layout.likely_width), number or 1, float)
    return {column.name: _made_up_cell(column, number) for column in layout.columns} or {"a": np.ones(1)}


def _made_up_cell(column: Column, number: float | None) -> Any:
    value = column.categories[0] if column.categories else column.example
    if column.type == "datetime":
        value = value.isoformat() if hasattr(value, "isoformat") else _DATE
    elif column.objects:
        value = str(value)
    elif column.type in ("str", "text"):
        value = value if isinstance(value, str) else _TEXT
    elif not column.categories:
        value = number or (1 if value is None else value)
    if isinstance(value, str):
        return elements([value], (1,))
    return np.array([value], {"float": float, "int": int, "bool": bool}.get(column.type or ""))


def _variants(layout: Layout, estimator: Any) -> Iterator[Layout]:
    """Yield the layout, and the variants that the fitted steps cannot distinguish from it."""
    containers = [layout]
    if layout.container == "pandas" and "polars" in sys.modules:
        configs = [getattr(part, "__dict__", {}).get("_sklearn_output_config", {}) for part in parts(estimator)]
        prefers_polars = any("polars" in config.values() for config in configs)
        containers.insert(0 if prefers_polars else 1, dataclasses.replace(layout, container="polars"))
    yield from containers
    if any(column.dtype_is_guess for column in layout.columns):
        yield dataclasses.replace(layout, columns=[_with_other_dtype(column) for column in layout.columns])
    yield dataclasses.replace(layout, precision=np.float32)


def _with_other_dtype(column: Column) -> Column:
    if not column.dtype_is_guess:
        return column
    # Code that needs the dtype may use the codes, and an unknown category has none.
    return dataclasses.replace(column, as_category=not column.as_category, closed=bool(column.categories))


class _Search:
    """Corrects one layout until the model accepts a row, or until no correction is left to try."""

    def __init__(self, method: Any, layout: Layout) -> None:
        self._method = method
        self._layout = dataclasses.replace(layout, columns=[dataclasses.replace(each) for each in layout.columns])
        #: The columns whose types are guesses.
        self._guessed: set[str] = set()

    def run(self) -> Probe:
        error = self._try(self._layout)
        for _ in range(_MAX_CORRECTIONS):
            if error is None or not (self._add_absent_columns(error) or self._guess_again(error)):
                break
            error = self._try(self._layout)
        if error is not None and self._is_broken(error):
            return Probe(self._without_guesses("str", "datetime"), None, error, is_broken=True)
        for number in _NUMBERS:
            if (error is None and number is None) or (number and self._try(self._layout, number) is None):
                self._drop_needless_columns(number)
                return Probe(self._without_guesses("str"), made_up_row(self._layout, number))
        if self._layout.is_open:  # Without a result, the columns that the first step computes cannot be identified.
            for column in self._layout.columns:
                column.optional = column.name in self._layout.order
        return Probe(self._without_guesses("str"), None, error)

    def _try(self, layout: Layout, number: float | None = None) -> Exception | None:
        try:
            self._method(layout.table_of(made_up_row(layout, number)))
        except Exception as error:
            return error
        return None

    def _add_absent_columns(self, error: Exception) -> bool:
        layout = self._layout
        if not layout.is_open or layout.container == "dicts":
            return False
        known = {column.name for column in layout.columns} | self._made_up_values()
        added = [Column(name, used=True) for name in _absent_columns(error) if name not in known]
        self._layout = dataclasses.replace(layout, columns=[*layout.columns, *added])
        return bool(added)

    def _guess_again(self, error: Exception) -> bool:
        """Give the next type to the columns of unknown type that the failing code was working on."""
        if not is_about_types(error):
            return False
        guessable = {
            column.name: column
            for column in self._layout.columns
            if column.type is None or (column.name in self._guessed and column.type in _NEXT_GUESS)
        }
        frames = _frames_of(error)
        suspects = _series_in(frames) & guessable.keys() or _names_in_line(error, frames) & guessable.keys()
        suspects = suspects or self._find_failing_column(error, list(guessable.values()))
        for name in suspects:
            column = guessable[name]
            column.type = _NEXT_GUESS["str" if column.field.categories else column.type]
        self._guessed |= suspects
        return bool(suspects)

    def _find_failing_column(self, error: Exception, columns: Sequence[Column]) -> set[str]:
        """Find the first untyped column that ends the error when it is text, for a traceback that names no column."""
        for column in [each for each in columns if each.type is None][:_MAX_CORRECTIONS]:
            column.type = "str"
            other, column.type = self._try(self._layout), None
            if other is None or (repr(other) != repr(error) and not isinstance(other, ValueError)):
                return {column.name}
        return set()

    def _drop_needless_columns(self, number: float | None) -> None:
        """A later step also names the columns that the first step computes. Clients need not send those."""
        for column in self._layout.columns if self._layout.is_open else ():
            others = [each for each in self._layout.columns if each is not column]
            without = dataclasses.replace(self._layout, columns=others)
            if column.name in self._layout.order and self._try(without, number) is None:
                self._layout = without

    def _without_guesses(self, *types: ColumnType) -> Layout:
        """Undo guesses of these types. Text is guessed only for the probe. A date stays, as no client can send one."""
        columns = [
            dataclasses.replace(column, type=None) if column.name in self._guessed and column.type in types else column
            for column in self._layout.columns
        ]
        return dataclasses.replace(self._layout, columns=columns)

    def _made_up_values(self) -> set[Any]:
        row = made_up_row(self._layout)
        return {cells.tolist()[0] for cells in row.values()} if isinstance(row, dict) else set()

    def _is_broken(self, error: Exception) -> bool:
        if not self._layout.has_user_code:
            is_column_check = any(each.f_code.co_name in _COLUMN_CHECKS for each in _frames_of(error))
            return not isinstance(error, ValueError) or is_column_check or is_a(error, "NotFittedError")
        if self._layout.container == "array" and self._layout.width < 0 and isinstance(error, IndexError):
            return False  # The made-up row is too short.
        if isinstance(error, LookupError) or is_a(error, "ColumnNotFoundError"):
            is_about_rows = self._layout.container == "array" and not _absent_columns(error)
            return is_about_rows or not self._made_up_values().issuperset(_absent_columns(error))
        rejects = isinstance(error, ValueError | AssertionError | ArithmeticError | InvalidInput)
        is_user_defined = library_of(error) not in ("builtins", *MODEL_LIBRARIES)
        return is_a(error, "NotFittedError") or not (rejects or is_user_defined)


def describe_failure(found: Probe) -> str:
    assert found.error is not None
    first_line = str(found.error).strip().partition("\n")[0][:300]
    return f"{type(found.error).__name__}: {first_line}"


def advice_for(found: Probe) -> str:
    if isinstance(found.error, NameError | ImportError):
        return "Move the model's own code, with its imports, into a module beside the file, and save the model again."
    untyped = [show(column.name) for column in found.layout.columns if column.used and column.type is None]
    listed = ", ".join(untyped[:8]) + ", ..." * (len(untyped) > 8)
    types = f"Give the types of {listed} under [columns] in inferry.toml. " if untyped else ""
    return f"{types}If the model needs a real row, give one under [[warmup]]."


def _absent_columns(error: Exception) -> list[str]:
    """Return the names of the columns that a data frame was asked for and did not have."""
    if isinstance(error, AttributeError):
        return [error.name] if error.name and is_a(error.obj, "DataFrame") and not _is_called(error) else []
    if is_a(error, "ColumnNotFoundError"):
        return re.findall(r'^[^"]*"([^"]+)"', str(error))
    if not (isinstance(error, KeyError) and error.args and isinstance(key := error.args[0], str)):
        return []
    # For several columns, pandas puts a sentence in the place of the key.
    listed = re.search(r"\[('[^\]]*')\]", key)
    return re.findall(r"'([^']*)'", listed[1]) if listed else [key]


def _is_called(error: AttributeError) -> bool:
    """Return whether the absent attribute is a method, such as a polars method on a pandas frame, and not a column."""
    return any(f".{error.name}(" in (each.line or "") for each in traceback.extract_tb(error.__traceback__))


def _frames_of(error: Exception) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__)]


def _series_in(frames: Sequence[FrameType]) -> set[str]:
    """Return the names of the columns that pandas was working on."""
    inside = [frame for frame in frames if frame.f_globals.get("__name__", "").startswith("pandas.")]
    return {str(each.name) for frame in inside for each in frame.f_locals.values() if is_a(each, "Series")}


def _names_in_line(error: Exception, frames: Sequence[FrameType]) -> set[str]:
    """Return the words and the quoted texts in the last line of the user's code that ran."""
    lines = [each.line or "" for each in traceback.extract_tb(error.__traceback__)]
    libraries = (*MODEL_LIBRARIES, "pandas", "polars", "numpy")
    packages = [frame.f_globals.get("__name__", "").partition(".")[0] for frame in frames]
    user_lines = [line for package, line in zip(packages, lines, strict=True) if package not in libraries]
    last_line = user_lines[-1] if user_lines else ""
    return {word for match in re.findall(r"""["']([^"']+)["']|(\w+)""", last_line) for word in match}
