"""Runs an embedding model's or a cross-encoder's ONNX file, with no PyTorch."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from inferry.core.errors import LoadError, show
from inferry.core.settings import ModelSpec
from inferry.core.tensors import Array
from inferry.runtimes.base import require
from inferry.runtimes.hf.encoders import Encoder, Row
from inferry.runtimes.hf.files import ModelFiles
from inferry.runtimes.hf.onnx_packing import ATTENTION_BIAS, POSITIONS, graph_for_packing
from inferry.runtimes.hf.packing import Packing, require_packable_type
from inferry.runtimes.hf.settings import HubSettings
from inferry.runtimes.hf.torch_models import NO_LIMIT
from inferry.runtimes.onnx_session import create_session

_FILES = ("onnx/model.onnx", "model.onnx")
_POOLING_FLAGS = {
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_cls_token": "cls",
    "pooling_mode_lasttoken": "lasttoken",
}
#: These kinds of model number their positions from after the padding id.
_OFFSET_MODELS = ("roberta", "xlm-roberta", "xlm-roberta-xl", "camembert", "mpnet")


class _Recipe(NamedTuple):
    """What sentence-transformers does around the graph."""

    pooling: str = "mean"
    normalizes: bool = False
    limit: int | None = None
    lowers_case: bool = False
    dimensions: int | None = None


def onnx_file(files: ModelFiles) -> Path | None:
    """Return the unquantised graph. The result of a dynamically quantised one depends on its batch."""
    for name in _FILES:
        if (path := files.path(name)) is not None:
            files.path(f"{name}_data")  # A large graph keeps its weights in this file.
            return path
    return None


class OnnxEncoder(Encoder):
    """The graph gives token vectors, which are pooled, or with `ranks` a score.

    `original` is the repository whose files say how. Raises `LoadError` if it has a module that is not supported here.
    """

    def __init__(
        self, spec: ModelSpec, settings: HubSettings, files: ModelFiles, original: ModelFiles, *, ranks: bool
    ) -> None:
        graph, tokenizer_file = onnx_file(files), files.path("tokenizer.json")
        if graph is None or tokenizer_file is None:
            raise LoadError(f"it has no {' or '.join(_FILES) if graph is None else 'tokenizer.json'}")
        self._recipe = recipe = _Recipe() if ranks else _recipe_of(original, settings)
        self._activation = _activation_of(original) if ranks else None
        config, saved = files.json("config.json"), original.json("config_sentence_transformers.json")
        limit = min(
            recipe.limit or files.json("tokenizer_config.json").get("model_max_length", NO_LIMIT), _max_tokens(config)
        )
        tokenizer = require("tokenizers", "hf-onnx").Tokenizer.from_file(str(tokenizer_file))
        prompts = {"query": "", "document": ""} | (saved.get("prompts") or {})
        super().__init__(tokenizer, int(limit), prompts, saved.get("default_prompt_name"))
        self._padding = type(tokenizer).from_str(self.tokenizer.to_str())
        self._padding.enable_padding(pad_id=config.get("pad_token_id") or 0)
        self._padding.enable_truncation(self.limit)
        self._config, self._spec = config, replace(spec, file=str(graph))
        self._open_session(self._spec)
        self._inputs = [node.name for node in self._session.get_inputs()]
        for name in {*self._inputs} - {"input_ids", "attention_mask", "token_type_ids", "position_ids"}:
            raise LoadError(f"its graph has the input {show(name)}, which is not one of a text encoder")
        self._output = self._session.get_outputs()[0].name

    def run(self, rows: Sequence[Row], prompt_name: str | None) -> Array:
        encodings = self._padding.encode_batch_fast(self._with_prompt(rows, prompt_name))
        ids = np.array([each.ids for each in encodings], np.int64)
        mask = np.array([each.attention_mask for each in encodings], np.int64)
        feeds = {
            "input_ids": ids,
            "token_type_ids": np.array([each.type_ids for each in encodings], np.int64),
            "position_ids": _position_ids(self._config, ids),
            "attention_mask": mask,
        }
        given = {name: feeds[name] for name in self._inputs}
        if self.is_packing:
            packing = Packing(mask, self.limit)
            given = {name: packing.pack(each) for name, each in (given | {POSITIONS: feeds["position_ids"]}).items()}
            values: Array = packing.unpack(self._call(given | {ATTENTION_BIAS: packing.attention_bias()}))
        else:
            values = self._call(given)
        if self._activation is None:
            return self._pool(values, mask)
        return values[:, 0] if self._activation == "Identity" else np.exp(-np.logaddexp(0, -values[:, 0]))

    def require_packable(self) -> None:
        if self._activation is not None:
            raise LoadError("a reranker's ONNX graph can score only one pair of texts in each row")
        require_packable_type(self._config.get("model_type"))

    def start_packing(self) -> None:
        edited = graph_for_packing(self._spec.file)
        self.is_packing = True  # If the next line fails, `stop_packing` must open the original graph again.
        self._open_session(replace(self._spec, file=str(Path(self._spec.file).resolve())), edited)

    def stop_packing(self) -> None:
        if self.is_packing:
            self._open_session(self._spec)
            self.is_packing = False

    def _open_session(self, spec: ModelSpec, edited: bytes | None = None) -> None:
        self._session: Any = None  # The weights of an earlier session are freed first.
        self._session = create_session(require("onnxruntime", "hf-onnx"), spec, edited)

    def _call(self, feeds: dict[str, Array]) -> Array:
        return np.asarray(self._session.run([self._output], feeds)[0], np.float32)

    def _with_prompt(self, rows: Sequence[Row], prompt_name: str | None) -> list[Row]:
        texts = super()._with_prompt(rows, prompt_name)
        return [str(text).lower() for text in texts] if self._recipe.lowers_case else texts

    def _pool(self, tokens: Array, mask: Array) -> Array:
        recipe, counts = self._recipe, mask.sum(axis=1)
        if recipe.pooling == "mean":
            vectors = (mask[:, None].astype(np.float32) @ tokens)[:, 0] / counts[:, None].clip(1).astype(np.float32)
        else:
            vectors = tokens[np.arange(len(tokens)), 0 if recipe.pooling == "cls" else counts - 1]
        if recipe.normalizes:
            vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
        return np.asarray(vectors[:, : recipe.dimensions])


def _recipe_of(files: ModelFiles, settings: HubSettings) -> _Recipe:
    if not (modules := files.json("modules.json")):
        return _Recipe(settings.pooling or "mean", settings.normalize)
    kinds = [module["type"].rpartition(".")[2] for module in modules]
    is_own = all(module["type"].startswith("sentence_transformers.") for module in modules)
    if not is_own or kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise LoadError(f"its modules are {', '.join(kinds)}, which need the PyTorch weights")
    pooling, saved = files.json(f"{modules[1]['path']}/config.json"), files.json("config_sentence_transformers.json")
    modes = [
        _POOLING_FLAGS.get(key, key) for key, is_on in pooling.items() if key.startswith("pooling_mode_") and is_on
    ]
    mode = pooling.get("pooling_mode") or (modes[0] if len(modes) == 1 else modes)
    excludes_prompt = not pooling.get("include_prompt", True) and any((saved.get("prompts") or {}).values())
    if mode not in _POOLING_FLAGS.values() or excludes_prompt:
        raise LoadError("its kind of pooling needs the PyTorch weights")
    transformer = files.json("sentence_bert_config.json")
    normalizes = "Normalize" in kinds or settings.normalize
    lowers_case = bool(transformer.get("do_lower_case"))
    return _Recipe(str(mode), normalizes, transformer.get("max_seq_length"), lowers_case, saved.get("truncate_dim"))


def _activation_of(files: ModelFiles) -> str:
    config = files.json("config.json")
    name = (
        files.json("config_sentence_transformers.json").get("activation_fn")
        or config.get("sentence_transformers", {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
        or "Sigmoid"
    ).rpartition(".")[2]
    if name not in ("Identity", "Sigmoid") or len(config.get("id2label", "ab")) != 1:
        raise LoadError("only one score, as it is or through a sigmoid, can be read from an ONNX file")
    return str(name)


def _position_ids(config: dict[str, Any], ids: Array) -> Array:
    if config.get("model_type") not in _OFFSET_MODELS:
        return np.tile(np.arange(ids.shape[1]), (len(ids), 1))
    padding_id = config.get("pad_token_id", 1)
    return np.where(ids == padding_id, 0, np.cumsum(ids != padding_id, axis=1)) + int(padding_id)


def _max_tokens(config: dict[str, Any]) -> int:
    offset = config.get("pad_token_id", 1) + 1 if config.get("model_type") in _OFFSET_MODELS else 0
    return int(config.get("max_position_embeddings", NO_LIMIT) - offset)
