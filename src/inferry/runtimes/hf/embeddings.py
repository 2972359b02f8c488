"""The tasks `feature-extraction` and `text-ranking`: chooses a model's encoder, and batches rows by their tokens."""

import functools
from collections.abc import Callable, Sequence
from typing import Annotated, Any, TypedDict

import numpy as np
from msgspec import Meta

from inferry.authoring.costs import group_by_cost
from inferry.authoring.markers import Tensor, batched
from inferry.authoring.model import Model
from inferry.core.errors import BadRow, InvalidInput, LoadError, show, suggest
from inferry.core.logs import logger
from inferry.core.settings import ModelSpec
from inferry.core.tensors import Array
from inferry.runtimes.base import Runtime, require, with_default_outputs
from inferry.runtimes.devices import device_of
from inferry.runtimes.hf import agreement
from inferry.runtimes.hf.encoders import Encoder, Row
from inferry.runtimes.hf.files import ModelFiles
from inferry.runtimes.hf.onnx_encoder import OnnxEncoder, onnx_file
from inferry.runtimes.hf.packing import group_for_packing
from inferry.runtimes.hf.settings import HubSettings
from inferry.runtimes.hf.tasks import RANKING
from inferry.runtimes.python import PythonRuntime

#: Counting the tokens of a longer text would take seconds.
_Text = Annotated[str, Meta(max_length=1_000_000)]
_Counts = Annotated[np.ndarray, Tensor("int64", (-1,))]
#: The most tokens in one call, with padding. On a CPU, each token is slower once the activations leave the cache.
_CPU_CALL_TOKENS, _GPU_CALL_TOKENS = 1024, 16_384


class Embeddings(TypedDict):
    """The vectors of some texts, and how many tokens each is made from."""

    output: Annotated[np.ndarray, Tensor("float32", (-1, -1))]
    token_count: _Counts


class Scores(TypedDict):
    """The scores of some pairs of texts, and how many tokens each is made from."""

    output: Annotated[np.ndarray, Tensor("float32", (-1,))]
    token_count: _Counts


class _EncoderModel(Model):
    """Cuts a batch into calls by its numbers of tokens, so that little of a call is padding."""

    _predict: Callable[..., Any]

    def __init__(self, encoder: Encoder, *, truncate: bool) -> None:
        """`truncate` becomes the default of that option."""
        self._encoder = encoder
        self.predict = functools.partial(self._predict, truncate=truncate)

    def _run(self, rows: Sequence[Row], prompt_name: str | None, truncate: bool) -> tuple[Array, Array]:
        encoder = self._encoder
        if prompt_name is not None and prompt_name not in encoder.prompts:
            known = [name for name, prompt in encoder.prompts.items() if prompt]
            advice = suggest(prompt_name, known) if known else "the model has no prompts, so put any prefix in the text"
            raise InvalidInput(f"option 'prompt_name': got {show(prompt_name)}; {advice}")
        counts = np.array(encoder.count_tokens(rows, prompt_name), np.int64)
        if not truncate and counts[longest := int(counts.argmax())] > encoder.limit:
            cause = f"expected at most {encoder.limit} tokens, got {counts[longest]}; set truncate to drop the rest"
            raise BadRow(cause, longest, len(rows))
        counts = counts.clip(max=encoder.limit)
        groups = self._groups(counts.tolist())
        results = np.concatenate([encoder.run([rows[row] for row in group], prompt_name) for group in groups])
        results = results[np.argsort(np.concatenate(groups))]
        if encoder.is_packing and len(rows) > 1:
            # An attention mask does not stop a NaN, so one text's NaN reaches the texts that it was packed with.
            for row in np.flatnonzero(~np.isfinite(results).reshape(len(rows), -1).all(axis=1)).tolist():
                [results[row]] = encoder.run([rows[row]], prompt_name)
        return results, counts

    def _groups(self, counts: list[int]) -> list[list[int]]:
        """Return the rows of each call."""
        if not self._encoder.can_batch:
            return [[row] for row in range(len(counts))]
        if self._encoder.is_packing:
            return group_for_packing(counts, _CPU_CALL_TOKENS, self._encoder.limit)
        return group_by_cost(counts, _CPU_CALL_TOKENS if self.device == "cpu" else _GPU_CALL_TOKENS)


class Embedder(_EncoderModel):
    """The `feature-extraction` task."""

    @batched(max_size=64)
    def _predict(self, text: list[_Text], prompt_name: str | None = None, truncate: bool = False) -> Embeddings:
        """The embedding of each text."""
        vectors, counts = self._run(text, prompt_name, truncate) if text else (np.empty((0, 0)), np.empty(0))
        return Embeddings(output=vectors, token_count=counts)


class Reranker(_EncoderModel):
    """The `text-ranking` task."""

    @batched(max_size=64)
    def _predict(self, query: list[_Text], document: list[_Text], truncate: bool = False) -> Scores:
        """How well each document answers its query. A higher score is better."""
        rows = list(zip(query, document, strict=True))
        scores, counts = self._run(rows, None, truncate) if rows else (np.empty(0), np.empty(0))
        return Scores(output=scores, token_count=counts)


def load(spec: ModelSpec, settings: HubSettings, files: ModelFiles, task: str) -> Runtime:
    ranks = task == RANKING
    if settings.pooling and (ranks or files.path("modules.json")):
        raise LoadError("the setting pooling is for an embedding model that has no modules.json")
    if not files.has_torch_weights and onnx_file(files) is not None:
        original = files if settings.pooling else _original_of(files)
        _require_known_modules(original, settings, ranks)
        encoder: Encoder = OnnxEncoder(spec, settings, files, original, ranks=ranks)
    else:
        require("torch", "hf")
        from inferry.runtimes.hf.torch_encoder import TorchEncoder

        _require_known_modules(files, settings, ranks)
        encoder = TorchEncoder(spec, settings, files, ranks=ranks)
        if spec.settings.accelerate is not False and settings.dtype is None and onnx_file(files) is not None:
            encoder = _onnx_if_it_agrees(encoder, spec, settings, files, ranks)
    is_on_cpu = device_of(spec) == "cpu"
    has_low_precision = not is_on_cpu or settings.dtype not in (None, "float32", "float64")
    encoder.can_batch = agreement.is_independent_of_batch(encoder, ranks=ranks, has_low_precision=has_low_precision)
    if not encoder.can_batch:
        logger.warning(
            "each text runs alone, which is slower, since the test texts did not give the same results in a batch"
        )
    elif spec.settings.accelerate is not False and is_on_cpu:
        _pack_if_it_agrees(encoder, ranks)
    runtime = PythonRuntime(spec, (Reranker if ranks else Embedder)(encoder, truncate=settings.truncate), files.source)
    runtime.description = with_default_outputs(runtime.description, ["output"])
    return runtime


def _original_of(files: ModelFiles) -> ModelFiles:
    """A repository of ONNX files often lacks the module list, and names the model that it was converted from."""
    base = files.card.get("base_model")
    base = base[0] if isinstance(base, list) and len(base) == 1 else base
    is_copy = isinstance(base, str) and base.count("/") == 1 and files.path("modules.json") is None
    return ModelFiles(str(base)) if is_copy else files


def _require_known_modules(files: ModelFiles, settings: HubSettings, ranks: bool) -> None:
    """A guess would give wrong vectors that look right."""
    name = "config.json" if ranks else "modules.json"
    try:
        is_known = files.path(name) is not None or (files.path("config.json") is not None and name not in files.unknown)
    except OSError:
        is_known = False
    if not is_known and not settings.pooling:
        advice = "" if ranks else ", or give the settings pooling and normalize"
        raise LoadError(
            f"cannot tell how to run it without the {name} of {files.source}; load it once with the hub{advice}"
        )


def _onnx_if_it_agrees(
    original: Encoder, spec: ModelSpec, settings: HubSettings, files: ModelFiles, ranks: bool
) -> Encoder:
    try:
        encoder = OnnxEncoder(spec, settings, files, files, ranks=ranks)
        agreement.Reference(original, ranks=ranks).check(encoder)
    except Exception as error:
        logger.info("it runs on PyTorch, and not on its ONNX file: %s", _first_line(error))
        return original
    logger.info("it runs on its ONNX file, which agrees with the original")
    return encoder


def _pack_if_it_agrees(encoder: Encoder, ranks: bool) -> None:
    try:
        encoder.require_packable()
        reference = agreement.Reference(encoder, ranks=ranks)
        encoder.start_packing()
        reference.check(encoder)
    except Exception as error:
        encoder.stop_packing()
        logger.info("its short texts are padded, and not packed: %s", _first_line(error))
    else:
        logger.info("its short texts are packed")


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0][:200]
