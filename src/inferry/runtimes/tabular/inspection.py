"""Works out a model's columns, their types and their categories by following the input through its fitted steps.

An estimator records the names of its columns, but not their types. A type follows from the first step that consumes
the column: an encoder has categories, a scaler needs numbers, a vectoriser needs text. The user's own code may change a
column in any way, so what later steps know about a column of the same name is only a hint.
"""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from inferry.core.errors import LoadError, show, suggest
from inferry.core.settings import DeclaredColumn
from inferry.runtimes.tabular import catboost, estimators, lightgbm, xgboost
from inferry.runtimes.tabular.columns import Column, ColumnType, is_missing, type_of
from inferry.runtimes.tabular.estimators import is_a, is_identity, is_user_code, sklearn_class
from inferry.runtimes.tabular.layout import Layout


def layouts_of(estimator: Any, declared: Mapping[str, DeclaredColumn]) -> list[Layout]:
    """Return the layouts that the model may take, the likeliest first. Only user code makes more than one possible."""
    leading = list(_leading_steps(estimator))
    behind_user_code = False
    for step in leading:
        if names := _names_of(step):
            layout = _table_layout(estimator, names, declared, is_open=behind_user_code)
            layouts = [dataclasses.replace(layout, underscored=lightgbm.is_model(step))]
            break
        behind_user_code = behind_user_code or (is_user_code(step) and not is_a(step, "Pipeline"))
    else:
        layouts = _unnamed_layouts(estimator, leading[-1], declared, behind_user_code=behind_user_code)
    has_user_code = not estimators.rows_are_independent(estimator)
    return [dataclasses.replace(layout, has_user_code=has_user_code) for layout in layouts]


def columns_of(steps: Sequence[Any], names: Sequence[str], declared: Mapping[str, DeclaredColumn]) -> list[Column]:
    """Return what the steps, applied in turn, record about each column of a table with these column names."""
    for name in declared.keys() - set(names):
        raise LoadError(f"[columns]: the model has no column {show(name)}; {suggest(name, names)}")
    columns = {name: Column(name) for name in names}
    visitor = _StepVisitor(columns, declared)
    visitor.mark_used(visitor.visit_all(steps, _Trace(list(columns.values()))))
    for name, column in columns.items():
        if column.type == "float" and name in visitor.read_by_user_code:
            column.type = None  # User code may treat integers differently, as `astype(str)` does.
        if name in declared:
            column.declare(declared[name])
    return list(columns.values())


def _table_layout(
    estimator: Any, names: Sequence[str], declared: Mapping[str, DeclaredColumn], *, is_open: bool
) -> Layout:
    if not is_open:
        return Layout("pandas", columns_of([estimator], names, declared))
    columns = columns_of([estimator], list(dict.fromkeys((*declared, *names))), declared)
    return Layout("pandas", columns, is_open=True, order=names)


def _unnamed_layouts(
    estimator: Any, reader: Any, declared: Mapping[str, DeclaredColumn], *, behind_user_code: bool
) -> list[Layout]:
    """Return the layouts of a model with no column names. `reader` is the first library step, or else the last step."""
    if is_a(reader, "_VectorizerMixin"):
        layout = Layout("texts", [Column(next(iter(declared), "text"), "text", missing="", used=True)])
    elif is_a(reader, "DictVectorizer"):
        layout = Layout("dicts", _dict_columns(reader, declared))
    elif is_a(reader, "FeatureHasher"):
        layout = Layout("dicts", is_open=True)
    else:
        layout = _array_layout(estimator, _width_of(reader), {} if behind_user_code else declared)
    if not behind_user_code:
        return [layout]
    if not layout.columns:
        layout = dataclasses.replace(layout, width=-1, likely_width=max(layout.width, 1))
    table = _table_layout(estimator, (), declared, is_open=True)
    return [table, layout] if declared else [layout, table]


def _array_layout(estimator: Any, width: int, declared: Mapping[str, DeclaredColumn]) -> Layout:
    """Return an array's layout. If it held text, its columns are named by position, unless `[columns]` names all."""
    names = list(declared) if len(declared) == width else [f"x{index}" for index in range(width)]
    columns = columns_of([estimator], names, declared)
    has_text = any(column.field.datatype == "BYTES" or column.field.categories for column in columns)
    return Layout("array", columns if has_text or declared else (), width)


def _dict_columns(vectorizer: Any, declared: Mapping[str, DeclaredColumn]) -> list[Column]:
    """A `DictVectorizer` names a feature `key` for a number, and `key=value` for each text."""
    columns: dict[str, Column] = {}
    texts: dict[str, list[str]] = {}
    for feature in map(str, vectorizer.feature_names_):
        name, separator, value = (feature, "", "") if feature in declared else feature.partition(vectorizer.separator)
        columns.setdefault(name, Column(name, "float", used=True, optional=True))
        if separator:
            texts.setdefault(name, []).append(value)
    for name, values in texts.items():
        columns[name].type, columns[name].categories = "str", tuple(values)
    for name, entry in declared.items():
        columns.setdefault(name, Column(name, used=True, optional=True)).declare(entry)
    return list(columns.values())


def _leading_steps(step: Any) -> Iterator[Any]:
    """Yield the steps that see the model's input, outermost first, up to the first step that is not user code."""
    if is_identity(step):
        return
    yield step
    if is_a(step, "Pipeline"):
        inner = [each for _, each in step.steps]
    elif is_a(step, "FeatureUnion"):
        inner = [each for _, each in step.transformer_list if each != "drop"]
    else:
        inner = _held_estimators(step) if is_user_code(step) else estimators.wrapped_by(step)
    for each in inner:
        found = list(_leading_steps(each))
        yield from found
        if found and not is_user_code(found[-1]):
            return


def _held_estimators(step: Any) -> list[Any]:
    """Return the fitted estimators among the attributes of a user-defined object."""
    held = [each for each in getattr(step, "__dict__", {}).values() if not isinstance(each, type)]
    return [each for each in held if hasattr(each, "fit") and _is_fitted(each)]


def _is_fitted(step: Any) -> bool:
    if is_a(step, "Pipeline"):
        return _is_fitted(step.steps[-1][1])
    return _width_of(step) > 0 or hasattr(step, "vocabulary_")


def _names_of(step: Any) -> list[str]:
    if is_a(step, "Pipeline", "FeatureUnion") or estimators.wrapped_by(step):
        return []  # These steps repeat the names of an inner step, which records more about the columns.
    for library in (xgboost, lightgbm, catboost):
        if library.is_model(step):
            return list(library.names_of(step))
    return [str(name) for name in getattr(step, "feature_names_in_", ())]


def _width_of(step: Any) -> int:
    return len(step.feature_names_ or ()) if catboost.is_model(step) else int(getattr(step, "n_features_in_", -1))


class _Trace(NamedTuple):
    """The table that passes between two steps of the model."""

    #: For each column of the table, the input column that it still equals, or `None` for a computed column.
    columns: Sequence[Column | None]
    #: This is false once user code has run, after which the columns may share only their names with input columns.
    is_certain: bool = True
    #: This is false directly after user code, which may also have added, dropped or moved columns.
    is_aligned: bool = True


class _StepVisitor:
    """Visits the steps in the order in which they run, and records on each `Column` what a step knows about it."""

    def __init__(self, columns: Mapping[str, Column], declared: Mapping[str, DeclaredColumn]) -> None:
        self._columns = columns
        self._declared = declared
        self.read_by_user_code: set[str] = set()

    def visit_all(self, steps: Sequence[Any], trace: _Trace) -> _Trace:
        for step in steps:
            trace = self._visit(step, trace)
        return trace

    def mark_used(self, trace: _Trace) -> None:
        for column in filter(None, trace.columns):
            column.used = True

    def _visit(self, step: Any, trace: _Trace) -> _Trace:
        """Return the step's output."""
        if is_identity(step):
            return trace
        if is_a(step, "Pipeline"):
            return self.visit_all([each for _, each in step.steps], trace)
        if sklearn_class(step) == "FeatureUnion":
            return self._visit_each([each for _, each in step.transformer_list if each != "drop"], trace)
        if wrapped := estimators.wrapped_by(step):
            return self._visit_each(wrapped, trace)
        if is_user_code(step):
            return self._visit_user_code(step, trace)
        trace = self._aligned(step, trace)
        if not any(trace.columns):
            return _Trace((), trace.is_certain)
        if sklearn_class(step) == "ColumnTransformer":
            return self._visit_branches(step, trace)
        if is_a(step, "BaseHistGradientBoosting") and getattr(step, "_preprocessor", None) is not None:
            return self._visit_branches(step._preprocessor, trace)
        self.mark_used(trace)
        if sklearn_class(step) == "SimpleImputer":
            return self._visit_imputer(step, trace)
        self._consume(step, trace)
        return _Trace((), trace.is_certain)

    def _visit_each(self, steps: Sequence[Any], trace: _Trace) -> _Trace:
        outputs = [self._visit(step, trace) for step in steps]
        for output in outputs:
            self.mark_used(output)
        return outputs[0] if len(outputs) == 1 else _Trace((), trace.is_certain)

    def _visit_user_code(self, step: Any, trace: _Trace) -> _Trace:
        self.mark_used(trace)
        self.read_by_user_code.update(column.name for column in trace.columns if column)
        changed = _Trace(trace.columns, is_certain=False, is_aligned=False)
        for held in _held_estimators(step):
            self._visit(held, changed)
        return changed

    def _aligned(self, step: Any, trace: _Trace) -> _Trace:
        if trace.is_aligned:
            return trace
        if names := _names_of(step):
            by_name = {column.name: column for column in trace.columns if column}
            by_name |= {name.replace(" ", "_"): each for name, each in by_name.items() if lightgbm.is_model(step)}
            return _Trace([by_name.get(name) for name in names], is_certain=False)
        same_width = _width_of(step) == len(trace.columns) or is_a(step, "_VectorizerMixin")
        return _Trace(trace.columns if same_width else (), is_certain=False)

    def _visit_branches(self, transformer: Any, trace: _Trace) -> _Trace:
        if len(trace.columns) != transformer.n_features_in_:
            return _Trace((), trace.is_certain)
        output: list[Column | None] = []
        for name, step, indices in estimators.branches_of(transformer):
            result = self._visit(step, trace._replace(columns=[trace.columns[index] for index in indices]))
            span = transformer.output_indices_[name]
            kept = result.is_certain == trace.is_certain and result.is_aligned
            if kept and len(result.columns) == span.stop - span.start:
                output += result.columns
            else:
                output += [None] * (span.stop - span.start)
        return trace._replace(columns=output)

    def _visit_imputer(self, imputer: Any, trace: _Trace) -> _Trace:
        """An imputer only fills missing cells, so the next step still sees the input columns."""
        output = []
        for column, fill in zip(trace.columns, imputer.statistics_.tolist(), strict=False):
            if column is not None and trace.is_certain:
                if is_missing(imputer.missing_values) and imputer.statistics_.dtype == object:
                    column.missing = math.nan if isinstance(imputer.missing_values, float) else imputer.missing_values
                if isinstance(imputer.missing_values, str):  # The marker must reach the imputer as that exact text.
                    column.learn_categories([imputer.missing_values])
                if imputer.statistics_.dtype != object:
                    self._set_type(column, "float", provisional=True)
                elif imputer.strategy == "most_frequent" and not is_missing(fill):
                    self._set_type(column, type_of([fill]), provisional=True)
                if not is_missing(fill) and imputer.strategy != "constant":
                    column.example = fill
            if not is_missing(fill) or getattr(imputer, "keep_empty_features", False):
                output.append(column)
        indicators = len(imputer.indicator_.features_) if imputer.add_indicator else 0
        return trace._replace(columns=[*output, *[None] * indicators])

    def _consume(self, step: Any, trace: _Trace) -> None:
        """Record what a step that computes new values from its input knows about that input."""
        columns = {index: column for index, column in enumerate(trace.columns) if column}
        if is_a(step, "_VectorizerMixin"):
            for column in columns.values():
                column.type, column.missing = "text", ""
        elif is_a(step, "_BaseEncoder"):
            for index, column in columns.items():
                self._learn_categories(column, step.categories_[index], trace)
        elif catboost.is_model(step):
            for index, column in columns.items():
                if trace.is_certain:
                    self._set_type(column, catboost.type_of_feature(step, index))
        elif not is_a(step, "MissingIndicator"):
            categories = self._booster_categories(step, columns)
            means = getattr(step, "mean_", None) if sklearn_class(step) == "StandardScaler" else None
            for index, column in columns.items():
                if index in categories:
                    column.categories = ()
                    self._learn_categories(column, categories[index], trace)
                    column.as_category, column.dtype_is_guess = True, not trace.is_certain
                    column.closed = trace.is_certain and xgboost.is_model(step)
                elif trace.is_certain:
                    self._set_type(column, "float", provisional=True)
                if means is not None and column.example is None and math.isfinite(means[index]):
                    column.example = float(means[index])

    def _booster_categories(self, step: Any, columns: Mapping[int, Column]) -> Mapping[int, Sequence[Any]]:
        """Return, by position, the categories of the columns that a booster got with pandas' `category` dtype."""
        for library in (xgboost, lightgbm):
            if library.is_model(step):
                names = {index: column.name for index, column in columns.items()}
                return dict(library.categories_of(step, names, self._declared))
        return {}

    def _learn_categories(self, column: Column, categories: Sequence[Any], trace: _Trace) -> None:
        column.learn_categories(categories)
        kind = type_of(column.categories)
        if trace.is_certain:
            self._set_type(column, kind)
            if any(value is None for value in categories) and not any(value != value for value in categories):
                column.missing = None
        elif kind == "datetime":
            column.type = kind  # Code that parses dates also takes dates, and an encoder would ignore their text.
        elif kind is None:
            column.categories = ()

    def _set_type(self, column: Column, kind: ColumnType | None, *, provisional: bool = False) -> None:
        """A provisional type, such as that of a step that takes any number, never replaces a known type."""
        if column.type != "text" and not (provisional and column.type):
            column.type = kind
