"""One method of a Python model: its signature, and the way to call it with tensors."""

import functools
import inspect
import typing
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Generator, Iterator, Mapping
from types import CoroutineType
from typing import Any

from inferry.authoring import costs
from inferry.authoring.constraints import refuse_constraints
from inferry.authoring.fastapi_style import Arguments, result_of, with_body_marked
from inferry.authoring.hints import Hint, HintError, read_docstring, unwrap
from inferry.authoring.markers import BATCH_SIZE_ATTRIBUTE, BUDGET_ATTRIBUTE
from inferry.authoring.parameters import Input, OptionParameter, Tensors, read_parameter, read_streamed
from inferry.authoring.results import Outputs, Results
from inferry.authoring.snapshots import snapshot
from inferry.core.errors import LoadError, ModelError
from inferry.core.signature import Signature


class Method:
    """Wraps a function or bound method. `wait_for` runs the coroutine if a synchronous function returns one."""

    def __init__(self, name: str, function: Callable[..., Any], wait_for: Callable[[Any], Any]) -> None:
        self._wait_for = wait_for
        inner = function.func if isinstance(function, functools.partial) else function
        batch_size: int = getattr(function, BATCH_SIZE_ATTRIBUTE, getattr(inner, BATCH_SIZE_ATTRIBUTE, 0))
        self._batched = batch_size > 0
        budget = getattr(function, BUDGET_ATTRIBUTE, getattr(inner, BUDGET_ATTRIBUTE, None))
        self._budget = budget and costs.Budget(*budget).bound_to(getattr(inner, "__self__", None))
        self._inputs: list[Input] = []
        self._streamed: list[Input] = []
        self._options: dict[str, OptionParameter] = {}
        hinted = inner if inspect.isroutine(inner) else type(inner).__call__
        layers = (hinted, inspect.unwrap(hinted))  # A decorator may wrap a generator in a plain function.
        yields = any(inspect.isgeneratorfunction(each) or inspect.isasyncgenfunction(each) for each in layers)
        is_async = inspect.iscoroutinefunction(hinted) or any(map(inspect.isasyncgenfunction, layers))
        summary, descriptions = read_docstring(inner)
        subject, arguments = "its type hints", Arguments()
        try:
            hints = typing.get_type_hints(hinted, include_extras=True)
            for key, parameter in inspect.signature(function).parameters.items():
                subject = f"parameter {key!r}"
                if plain := arguments.plain(parameter, unwrap(hints[key]) if key in hints else None):
                    self._add_parameter(name, is_async, arguments.public_name(key), *plain, descriptions.get(key, ""))
            subject = "its result"
            self._by_row = any(found.by_row for found in (*self._inputs, *self._streamed))
            hint, dump_options = result_of(hinted, hints.get("return"))
            if hint is not None and hint.is_async_iterator:
                if yields and not is_async:
                    raise HintError("a plain def yields an Iterator; write async def for an AsyncIterator")
                is_async = True
            self._results = Results(
                _result_hint(name, hint, yields), batched=self._batched, by_row=self._by_row, dump_options=dump_options
            )
        except (HintError, NameError, AttributeError, TypeError, ValueError) as error:
            raise LoadError(f"{name} cannot be served because of {subject}: {error}") from None
        self._function = arguments.adapt(function)
        fields = with_body_marked(hinted, tuple(field for found in self._inputs for field in found.fields))
        self._unhinted = [found.name for found in self._inputs if found.name not in hints]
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
            streamed=self._streamed[0].fields[0] if self._streamed else None,
            is_async=is_async,
        )
        self._validate_signature()
        self.validating = [found for found in self._inputs if found.validates]

    def check(self, tensors: Tensors) -> None:
        """Validate one request's structured values and media, before it joins a batch."""
        for found in self.validating:
            if found.name in tensors:
                found.read(tensors)

    def call(self, tensors: Tensors, options: Mapping[str, Any], rows: int) -> Outputs | Coroutine[Any, Any, Outputs]:
        """Return outputs, or a coroutine if async. Each result is copied or converted before the model runs again."""
        calls = self._arguments_of_calls(tensors, options, rows)
        groups: list[list[int]] = []
        if self._budget is not None and rows:
            [batch] = calls
            inputs = {found.name: batch[found.name] for found in self._inputs if found.name in batch}
            groups = self._budget.groups(inputs, rows)
            calls = [batch | {name: costs.take(each, group) for name, each in inputs.items()} for group in groups]
        if self.signature.is_async:
            return self._call_async(calls, groups)
        results: list[Any] = []
        for arguments in calls:
            if results:
                results[-1] = snapshot(results[-1])
            try:
                result = self._function(**arguments)
            except AttributeError as error:
                if unhinted := [name for name in self._unhinted if arguments.get(name) is error.obj]:
                    error.args = (f"{error}; with no hint, {unhinted[0]} is an array: try `{unhinted[0]}: str`",)
                raise
            results.append(self._wait_for(result) if isinstance(result, CoroutineType) else result)
        return self._outputs(results, groups)

    def chunks(
        self, tensors: Tensors, options: Mapping[str, Any], source: Iterator[Tensors]
    ) -> Generator[Tensors, None, None]:
        [arguments] = self._arguments_of_calls(tensors, options, 1)
        for found in self._streamed:
            arguments[found.name] = (item for chunk in source for item in found.read(chunk))
        results = self._function(**arguments)
        if isinstance(results, str | bytes | Mapping) or not hasattr(results, "__iter__"):
            raise self._not_an_iterator_error(results)
        try:
            for result in results:
                yield self._results.of_chunk(result)
        finally:
            if hasattr(results, "close"):
                results.close()

    async def async_chunks(
        self, tensors: Tensors, options: Mapping[str, Any], source: AsyncIterator[Tensors]
    ) -> AsyncGenerator[Tensors, None]:
        [arguments] = self._arguments_of_calls(tensors, options, 1)
        for found in self._streamed:
            arguments[found.name] = (item async for chunk in source for item in found.read(chunk))
        results = self._function(**arguments)
        results = await results if isinstance(results, CoroutineType) else results
        if not hasattr(results, "__aiter__"):
            raise self._not_an_iterator_error(results)
        try:
            async for result in results:
                yield self._results.of_chunk(result)
        finally:
            if hasattr(results, "aclose"):
                await results.aclose()

    async def _call_async(self, calls: list[dict[str, Any]], groups: list[list[int]]) -> Outputs:
        results: list[Any] = []
        for arguments in calls:
            if results:
                results[-1] = snapshot(results[-1])
            results.append(await self._function(**arguments))
        return self._outputs(results, groups)

    def _arguments_of_calls(self, tensors: Tensors, options: Mapping[str, Any], rows: int) -> list[dict[str, Any]]:
        arguments = {key: self._options[key].convert(value) for key, value in options.items()} if options else {}
        by_row: dict[str, Any] = {}
        for found in self._inputs:
            given = tensors
            if not found.fields:
                given = {key: tensor for key, tensor in tensors.items() if key not in self._declared}
            if found.optional and not (found.fields[0].name in tensors if found.fields else given):
                continue
            (by_row if found.by_row and not self._batched else arguments)[found.name] = found.read(given)
        if not by_row:
            return [arguments]
        return [arguments | {key: values[row] for key, values in by_row.items()} for row in range(rows)]

    def _outputs(self, results: list[Any], groups: list[list[int]]) -> Outputs:
        if groups:
            return costs.in_order(groups, list(map(self._results.of_batch, results)))
        if self._batched:
            return self._results.of_batch(results[0])
        return self._results.of_rows(results) if self._by_row else self._results.of_call(results[0])

    def _not_an_iterator_error(self, result: object) -> ModelError:
        kind = "an async iterator" if self.signature.is_async else "an iterator"
        return ModelError(f"{self.signature.method} must yield or return {kind}, got {type(result).__name__}")

    def _add_parameter(
        self, method: str, is_async: bool, name: str, parameter: inspect.Parameter, hint: Hint | None, description: str
    ) -> None:
        if hint is not None and (item := hint.yielded) is not None:
            if method != "stream":
                raise HintError("only a method named stream reads from an iterator")
            if is_async and not hint.is_async_iterator:
                raise HintError("an async method gets an AsyncIterator, to read with async for")
            refuse_constraints(hint, "they are on the iterator; put them on its items")
            self._streamed.append(read_streamed(name, item, description))
        elif isinstance(found := read_parameter(name, parameter, hint, description, batched=self._batched), Input):
            self._inputs.append(found)
        else:
            self._options[name] = found

    def _validate_signature(self) -> None:
        method = self.signature.method
        names = Counter([*(field.name for field in self.signature.all_inputs), *self._options])
        if duplicates := [name for name, count in names.items() if count > 1]:
            raise LoadError(f"{method} has two inputs or columns named {duplicates[0]!r}")
        if len(tables := [found.name for found in self._inputs if not found.fields]) > 1:
            raise LoadError(f"{method} takes the tables {tables}; declare their columns with inferry.Columns")
        if self._batched and method != "predict":
            raise LoadError(f"{method} cannot be @batched: each of its calls is one caller's stream")
        if self._batched and all(found.optional for found in self._inputs):
            raise LoadError(f"{method} is @batched, and so needs a required input to count rows by")
        if method == "stream" and len(self._streamed) != 1:
            raise LoadError(f"stream needs one parameter hinted as Iterator[...], and has {len(self._streamed)}")


def _result_hint(method: str, hint: Hint | None, yields: bool) -> Hint | None:
    """Return the hint of `predict`'s result, or of one chunk of a stream."""
    chunk = None if hint is None else hint.yielded
    if method == "predict":
        if yields or chunk is not None:
            raise LoadError("predict must return its result, not yield it; name a method that streams generate")
        return hint
    if hint is not None and chunk is None:
        raise HintError(f"it streams, so write Iterator[{hint}] and yield; or, if it is a helper, rename it")
    return chunk
