"""One method of a Python model: its signature, and the way to call it with tensors."""

import functools
import inspect
import typing
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from inferry.authoring.hints import HintError, read_docstring, unwrap
from inferry.authoring.markers import BATCH_SIZE_ATTRIBUTE
from inferry.authoring.parameters import Input, OptionParameter, Tensors, read_parameter
from inferry.authoring.results import Outputs, Results
from inferry.core.errors import LoadError
from inferry.core.signature import Signature


class Method:
    """Wraps a function or bound method. `resolve` turns what it returns into a value, by awaiting it."""

    def __init__(self, name: str, function: Callable[..., Any], resolve: Callable[[Any], Any]) -> None:
        self._function = function
        self._resolve = resolve
        inner = function.func if isinstance(function, functools.partial) else function
        batch_size: int = getattr(function, BATCH_SIZE_ATTRIBUTE, getattr(inner, BATCH_SIZE_ATTRIBUTE, 0))
        self._batched = batch_size > 0
        self._inputs: list[Input] = []
        self._options: dict[str, OptionParameter] = {}
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise LoadError(f"{name} must return its result, not yield it")
        summary, descriptions = read_docstring(inner)
        subject = "its type hints"
        try:
            hinted = inner if inspect.isroutine(inner) else type(inner).__call__
            hints = typing.get_type_hints(hinted, include_extras=True)
            for key, parameter in inspect.signature(function).parameters.items():
                subject = f"parameter {key!r}"
                hint = unwrap(hints[key]) if key in hints else None
                found = read_parameter(parameter, hint, descriptions.get(key, ""), batched=self._batched)
                if isinstance(found, Input):
                    self._inputs.append(found)
                else:
                    self._options[key] = found
            subject = "its result"
            self._by_row = any(found.by_row for found in self._inputs)
            hint = unwrap(hints["return"]) if "return" in hints else None
            self._results = Results(hint, batched=self._batched, by_row=self._by_row)
        except (HintError, NameError, AttributeError, TypeError, ValueError) as error:
            raise LoadError(f"{name} cannot be served because of {subject}: {error}") from None
        fields = tuple(field for found in self._inputs for field in found.fields)
        self._declared = {field.name for field in fields}
        self.signature = Signature(
            name,
            fields,
            tuple(self._results.fields.values()),
            tuple(found.option for found in self._options.values()),
            batch_size,
            open_inputs=any(not found.fields for found in self._inputs),
            open_outputs=not self._results.fields,
            description=summary,
        )
        self._refuse_ambiguity()
        self.validating = [found for found in self._inputs if found.validates]

    def check(self, tensors: Tensors) -> None:
        """Validate one request's structured values, before it joins a batch."""
        for found in self.validating:
            if found.name in tensors:
                found.read(tensors)

    def call(self, tensors: Tensors, options: Mapping[str, Any], rows: int) -> Outputs:
        arguments = {key: self._options[key].convert(value) for key, value in options.items()}
        by_row: dict[str, Any] = {}
        for found in self._inputs:
            given = tensors
            if not found.fields:
                given = {key: tensor for key, tensor in tensors.items() if key not in self._declared}
            if found.optional and not (found.fields[0].name in tensors if found.fields else given):
                continue
            (by_row if found.by_row else arguments)[found.name] = found.read(given)
        if self._batched:
            return self._results.of_batch(self._resolve(self._function(**arguments, **by_row)))
        if not self._by_row:
            return self._results.of_call(self._resolve(self._function(**arguments)))
        calls = [{key: values[row] for key, values in by_row.items()} for row in range(rows if by_row else 1)]
        return self._results.of_rows([self._resolve(self._function(**arguments, **row)) for row in calls])

    def _refuse_ambiguity(self) -> None:
        method = self.signature.method
        names = Counter([*(field.name for field in self.signature.inputs), *self._options])
        if twice := [name for name, count in names.items() if count > 1]:
            raise LoadError(f"{method} has two inputs or columns named {twice[0]!r}")
        if len(tables := [found.name for found in self._inputs if not found.fields]) > 1:
            raise LoadError(f"{method} takes the tables {tables}; declare their columns with inferry.Columns")
        if self._batched and all(found.optional for found in self._inputs):
            raise LoadError(f"{method} is @batched, and so needs a required input to count rows by")
