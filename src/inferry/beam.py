"""Inferry's models in Apache Beam pipelines: handlers for `RunInference`, and a transform that extends it.

A handler is pickled, so it holds only settings. The object that a handler loads may live in another process, behind a
proxy that forwards only method calls, so all the work with a model is in `_Model.score`.
"""

import contextlib
import functools
import os
import threading
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from inferry.client.client import Client
from inferry.client.handle import ModelHandle
from inferry.client.scoring import Result, Scorer
from inferry.core.binding import sole_input
from inferry.core.errors import Error, InvalidInput, name_of, show, suggest
from inferry.core.settings import API_KEY_VARIABLE
from inferry.core.signature import Signature
from inferry.storage.urls import redact
from inferry.wire.instances import columns_of

try:
    import apache_beam as beam
    from apache_beam.ml.inference.base import ModelHandler, PredictionResult, RunInference
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("inferry.beam needs Apache Beam; run: pip install 'inferry[beam]'") from error

__all__ = ["FailedElement", "InferryModelHandler", "InferryRemoteModelHandler", "RunInferry"]

#: A function that returns the server or client to close later, and the model's handle.
_Open: TypeAlias = Callable[[], tuple[Any, ModelHandle]]
_ARGUMENTS = ("input_tensor_name", "output_tensor_name", "parameters")
#: These keys travel in `inference_args`, which is what Beam's own wrappers pass on to the handler.
_DEAD_LETTER, _STEP = "_inferry_dead_letter", "_inferry_step"


class FailedElement(NamedTuple):
    """An element that the model rejected or failed on, independently of the other elements."""

    example: Any
    #: The name of the error's class, such as `InvalidInput`.
    error: str
    message: str


class _Handler(ModelHandler):
    """The base of the embedded and the remote model handler."""

    _path = ""

    def __init__(
        self,
        model_name: str,
        input_tensor_name: str | None,
        output_tensor_name: str | Sequence[str] | None,
        parse_output_fn: Callable[[dict[str, Any], Any], Any] | None,
        options: dict[str, Any],
    ) -> None:
        known = [*ModelHandler.__init__.__kwdefaults__, "env_vars"]
        for name in options.keys() - {*known}:  # Beam would ignore an unknown argument.
            raise TypeError(f"unexpected argument {name!r}; {suggest(name, known)}")
        super().__init__(**options)
        self._name = model_name
        tensor_names = {"input_tensor_name": input_tensor_name, "output_tensor_name": output_tensor_name}
        self._arguments: dict[str, Any] = tensor_names
        self._parse = parse_output_fn
        #: This id is the same in every pickled copy of the handler.
        self._identity = uuid.uuid4().hex

    def load_model(self) -> "_Model":
        model = _Model(self._opener())
        try:
            model.score([], **self._arguments)  # This makes a wrong tensor name fail at load time.
        except BaseException:
            model.close()
            raise
        _REGISTRY.use(self._identity, self._path, model, None)
        return model

    def run_inference(
        self, batch: Sequence[Any], model: "_Model", inference_args: Mapping[str, Any] | None = None
    ) -> list[Any]:
        arguments = {**self._arguments, **(inference_args or {})}
        _REGISTRY.use(self._identity, self._path, model, arguments.pop(_STEP, ""))
        keeps_going = arguments.pop(_DEAD_LETTER, False)
        model_id, parts = model.score(list(batch), **arguments, keeps_going=keeps_going)
        model_id, wanted = redact(self._path) or model_id, arguments["output_tensor_name"]
        results: list[Any] = []
        for count, result in parts:
            examples = batch[len(results) : len(results) + count]
            if isinstance(result, Error):
                results.append(FailedElement(examples[0], name_of(result), str(result)))
                continue
            rows = _rows(result, count)
            if self._parse is not None:
                wanted = next(iter(result), None) if wanted is None and len(result) == 1 else wanted
                rows = [self._parse(row, wanted) for row in rows]
            results += [PredictionResult(example, row, model_id) for example, row in zip(examples, rows, strict=True)]
        return results

    def validate_inference_args(self, inference_args: Mapping[str, Any] | None) -> None:
        for name in (inference_args or {}).keys() - {*_ARGUMENTS, _DEAD_LETTER, _STEP}:
            raise ValueError(f"unknown inference argument {name!r}; {suggest(name, _ARGUMENTS)}")

    def update_model_path(self, model_path: str | None = None) -> None:
        self._path = model_path or self._path

    def get_num_bytes(self, batch: Sequence[Any]) -> int:
        """Estimate a batch's size from a few elements. Beam's own method pickles the whole batch."""
        sample = batch[:: len(batch) // 8 + 1]
        return sum(map(_size, sample)) * len(batch) // max(len(sample), 1)

    def get_metrics_namespace(self) -> str:
        return "BeamML_Inferry"

    def _opener(self) -> _Open:
        raise NotImplementedError


class InferryModelHandler(_Handler):
    """Runs one model of a repository, native or Triton's, in an embedded server. An element is one row.

    A result's `inference` maps output names to the row's values, or is `parse_output_fn(outputs, output_name)`.
    `inference_args` may hold the two tensor names, and the model's options under `parameters`. A model update's
    `model_id` is the path or URL of another repository, or of one model. Other keywords go to Beam's `ModelHandler`.
    """

    def __init__(
        self,
        model_repository: str | os.PathLike[str],
        model_name: str,
        *,
        model_version: str | int = "",
        input_tensor_name: str | None = None,
        output_tensor_name: str | Sequence[str] | None = None,
        parse_output_fn: Callable[[dict[str, Any], Any], Any] | None = None,
        device: str | None = None,
        allow_url_hosts: Sequence[str] = (),
        **options: Any,
    ) -> None:
        super().__init__(model_name, input_tensor_name, output_tensor_name, parse_output_fn, options)
        self._repository, self._version = os.fspath(model_repository), str(model_version)
        self._device, self._url_hosts = device, tuple(allow_url_hosts)

    def _opener(self) -> _Open:
        from inferry.server import open_model

        version = "" if self._path else self._version
        path, settings = self._path or self._repository, (self._device, self._url_hosts)
        return functools.partial(open_model, path, self._name, version, *settings, renamed=bool(self._path))


class InferryRemoteModelHandler(_Handler):
    """`InferryModelHandler` for a model on a running server. A model update's `model_id` is `NAME` or `NAME/VERSION`.

    `client_args` go to `inferry.Client`. With no `api_key` among them, each worker reads `INFERRY_API_KEY`.
    """

    def __init__(
        self,
        url: str,
        model_name: str,
        *,
        model_version: str | int = "",
        input_tensor_name: str | None = None,
        output_tensor_name: str | Sequence[str] | None = None,
        parse_output_fn: Callable[[dict[str, Any], Any], Any] | None = None,
        client_args: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(model_name, input_tensor_name, output_tensor_name, parse_output_fn, options)
        self._url, self._version, self._client_args = url, str(model_version), dict(client_args or {})

    def _opener(self) -> _Open:
        name, _, version = self._path.partition("/") if self._path else (self._name, "", self._version)
        return functools.partial(_connect, self._url, name, version, self._client_args)


class RunInferry(beam.PTransform):
    """`RunInference`, with its arguments, that also stops the models' workers when Beam tears the step down."""

    def __init__(self, model_handler: Any, inference_args: Mapping[str, Any] | None = None, **options: Any) -> None:
        super().__init__()
        self._handler, self._arguments, self._options = model_handler, dict(inference_args or {}), options

    def with_dead_letter(self) -> Self:
        """Produce `(results, failed)`. Each `FailedElement` failed independently, and keeps its key if it has one."""
        if list(self._handler.get_postprocess_fns()):
            raise ValueError("a dead letter cannot pass a postprocess function; apply that to the results afterwards")
        self._arguments[_DEAD_LETTER] = True
        return self

    def expand(self, elements: Any) -> Any:
        step = uuid.uuid4().hex
        arguments = {**self._arguments, _STEP: step}
        results = elements | RunInference(self._handler, inference_args=arguments, **self._options)
        if _DEAD_LETTER not in self._arguments:
            return results | "Release" >> beam.ParDo(_Release(step))
        both = results | "Release" >> beam.ParDo(_Release(step)).with_outputs("failed", main="results")
        return both.results, both.failed


class _Release(beam.DoFn):
    """Closes a step's models. Beam fuses it with the step before, so it is set up and torn down beside the models."""

    def __init__(self, step: str) -> None:
        self._step, self._holds = step, False

    def setup(self) -> None:
        _REGISTRY.hold(self._step)
        self._holds = True

    def process(self, result: Any) -> Iterator[Any]:
        failed = type(result) is FailedElement or (type(result) is tuple and FailedElement in map(type, result))
        yield beam.pvalue.TaggedOutput("failed", result) if failed else result

    def teardown(self) -> None:
        if self._holds:
            self._holds = False
            _REGISTRY.release(self._step)


class _Registry:
    """The models that this process has used. Beam never closes a model, neither at its end nor at a model update."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        #: Each model has the `RunInferry` step that last ran it: empty for Beam's own step, or `None` before any run.
        self._models: dict[tuple[str, str, int], tuple[_Model, str | None]] = {}
        #: Holders are counted per step, since Beam does not tear down a step whose stage failed during setup.
        self._holders: Counter[str] = Counter()

    def use(self, handler: str, path: str, model: "_Model", step: str | None) -> None:
        with self._lock:
            outdated = [key for key in self._models if key[0] == handler and key[1] != path]
            unused = [self._models.pop(key)[0] for key in outdated]
            self._models[handler, path, id(model)] = (model, step)
        _close(unused)

    def hold(self, step: str) -> None:
        with self._lock:
            self._holders[step] += 1

    def release(self, step: str) -> None:
        with self._lock:
            self._holders -= Counter([step])
            own = [key for key, (_, user) in self._models.items() if user in (step, None)]
            unused = [] if self._holders[step] else [self._models.pop(key)[0] for key in own]
        _close(unused)


_REGISTRY = _Registry()


def _close(models: Iterable["_Model"]) -> None:
    for model in models:
        with contextlib.suppress(OSError, EOFError):  # The process behind a proxy has exited, as have its workers.
            model.close()


class _Model:
    """A loaded model, which threads share. Beam may reuse it after it was closed, so the next call reopens it."""

    def __init__(self, opener: _Open) -> None:
        self._opener = opener
        self._changed = threading.Condition()
        self._calls = 0
        self._opened: tuple[Any, ModelHandle] | None = None
        self._scorers: dict[str, Scorer] = {}

    def score(
        self,
        elements: list[Any],
        input_tensor_name: str | None,
        output_tensor_name: str | Sequence[str] | None,
        parameters: Mapping[str, Any] | None = None,
        *,
        keeps_going: bool = False,
    ) -> tuple[str, list[tuple[int, Result]]]:
        """Return the model's name and version, and the length and result of each run of elements."""
        outputs = [output_tensor_name] if isinstance(output_tensor_name, str) else list(output_tensor_name or ())
        with self._changed:
            self._opened = self._opened or self._opener()
            handle = self._opened[1]
            if (key := repr((outputs, parameters, keeps_going))) not in self._scorers:
                scorer = Scorer(handle, outputs, parameters)
                batch_size = scorer.signature.max_rows or scorer.signature.max_batch_size
                # A failed request to an unrepeatable model cannot be split, but only a dead letter needs splitting.
                if scorer.sends_rows_singly and batch_size and not keeps_going:
                    scorer = Scorer(handle, outputs, parameters, batch_size)
                self._scorers[key] = scorer
            scorer = self._scorers[key]
            self._calls += 1
        try:
            _check_input(handle.name, scorer.signature, input_tensor_name)
            parts = []
            for part, result in scorer.run([_Elements(elements, scorer.signature, input_tensor_name)]):
                if isinstance(result, Error) and not keeps_going:
                    raise result
                parts.append((len(part), result))
            return f"{handle.name}/{handle.config.version}", parts
        finally:
            with self._changed:
                self._calls -= 1
                self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._calls)
            opened, self._opened, self._scorers = self._opened, None, {}
        if opened is not None:
            opened[0].close()


class _Elements:
    """A batch of Beam elements, as a `client.scoring.Part`."""

    def __init__(self, elements: list[Any], signature: Signature, name: str | None) -> None:
        self._elements, self._signature, self._name = elements, signature, name

    def __len__(self) -> int:
        return len(self._elements)

    def __getitem__(self, rows: slice) -> Self:
        return type(self)(self._elements[rows], self._signature, self._name)

    def inputs(self) -> dict[str, Any]:
        elements, sole = self._elements, sole_input(self._signature)
        if (name := self._name or (sole and sole.name)) and {*map(type, elements)} == {np.ndarray}:
            return {name: _stacked(elements)}
        rows = list(map(_to_builtin, elements))
        if self._name and not isinstance(rows[0], dict):
            return {self._name: rows}
        is_named = isinstance(rows[0], dict) and not (sole and sole.kind == "json")
        if is_named and any(not isinstance(row, dict) or row.keys() != rows[0].keys() for row in rows):
            raise InvalidInput("the elements differ in their keys")  # An element could otherwise get another's inputs.
        try:
            columns = columns_of(rows, self._signature)
        except InvalidInput as error:
            raise InvalidInput(str(error).removeprefix("instance 0: ").replace("instance", "element")) from None
        return {name: _stacked(each) if {*map(type, each)} == {np.ndarray} else each for name, each in columns.items()}


def _stacked(arrays: list[Any]) -> Any:
    """Stack arrays. Mixed shapes or datatypes are rejected, so the scorer splits them into separate requests."""
    if len({(each.shape, each.dtype.kind) for each in arrays}) > 1:
        raise InvalidInput("the elements differ in shape")
    return np.array(arrays)


def _to_builtin(element: Any) -> Any:
    if hasattr(element, "_asdict"):  # The element is a NamedTuple or a `beam.Row`.
        return dict(element._asdict())
    if isinstance(element, Mapping):
        return dict(element)
    if hasattr(element, "to_dict") and hasattr(element, "index"):  # The element is a row of a DataFrame.
        return element.to_dict() if all(isinstance(key, str) for key in element.index) else element.tolist()
    return list(element) if isinstance(element, tuple) else element


def _check_input(model: str, signature: Signature, name: str | None) -> None:
    known = [field.name for field in signature.all_inputs]
    if not (name is None or name in known or signature.features or signature.open_inputs):
        listed = ", ".join(map(show, known))
        raise InvalidInput(f"model {show(model)} has no input {show(name)}; its inputs are {listed}")


def _rows(outputs: dict[str, Any], count: int) -> list[Any]:
    """Split outputs into rows. Scalars become Python's own types, which Beam encodes far faster than NumPy's."""
    columns = {name: array.tolist() if array.ndim == 1 else list(array) for name, array in outputs.items()}
    if len(columns) == 1:
        [(name, values)] = columns.items()
        return [{name: value} for value in values]
    return [{name: values[row] for name, values in columns.items()} for row in range(count)]


def _size(element: Any) -> int:
    if isinstance(element, Mapping | list | tuple):
        return sum(map(_size, element.values() if isinstance(element, Mapping) else element))
    return len(element) if isinstance(element, str | bytes) else int(getattr(element, "nbytes", 8))


def _connect(url: str, name: str, version: str, arguments: dict[str, Any]) -> tuple[Client, ModelHandle]:
    client = Client(url, **{"api_key": os.environ.get(API_KEY_VARIABLE) or None, **arguments})
    try:
        return client, client.model(name, version=version)
    except BaseException:
        client.close()
        raise
