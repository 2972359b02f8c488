"""Runs embedding models and cross-encoders through sentence-transformers, which applies their whole module list."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from inferry.core.errors import LoadError
from inferry.core.settings import ModelSpec
from inferry.core.tensors import Array
from inferry.runtimes.base import require
from inferry.runtimes.hf.encoders import Encoder, Row
from inferry.runtimes.hf.files import ModelFiles
from inferry.runtimes.hf.linear_layers import speed_up_linear_layers
from inferry.runtimes.hf.packing import Packing, require_packable_type
from inferry.runtimes.hf.settings import HubSettings
from inferry.runtimes.hf.torch_models import NO_LIMIT, dtype_for, token_limit
from inferry.runtimes.torch import torch_device


class TorchEncoder(Encoder):
    """A `SentenceTransformer`, or with `ranks` a `CrossEncoder`."""

    def __init__(self, spec: ModelSpec, settings: HubSettings, files: ModelFiles, *, ranks: bool) -> None:
        device = torch_device(spec, torch)
        library = require("sentence_transformers", "hf")
        self._ranks, self._normalizes = ranks, settings.normalize
        self._model = model = (library.CrossEncoder if ranks else library.SentenceTransformer)(
            files.source,
            revision=files.revision,
            device=device,
            trust_remote_code=False,
            model_kwargs={"dtype": dtype_for(device, settings)},
        )
        if spec.settings.accelerate is not False:
            speed_up_linear_layers(model)
        if ranks and model.num_labels != 1:
            raise LoadError(f"a ranking model gives one score, and this gives {model.num_labels}")
        if not ranks and files.path("modules.json") is None:
            model[1].pooling_mode = settings.pooling or "mean"
        limit = min(model.max_seq_length or NO_LIMIT, NO_LIMIT)
        if model.transformers_model is not None and (positions := token_limit(model.transformers_model)) < limit:
            model.max_seq_length = limit = positions
        tokenizer = getattr(model.tokenizer, "backend_tokenizer", model.tokenizer)
        if not hasattr(tokenizer, "to_str"):
            raise LoadError("its tokenizer is not one of the tokenizers library, so it needs a model.py")
        super().__init__(tokenizer, int(limit), model.prompts, model.default_prompt_name)
        # Some models wrap each row in a template, whose tokens count too.
        row: Row = ("a", "b") if ranks else "a"
        [bare] = super().count_tokens([row], None)
        wrapped = model.preprocess([row], prompt=self.prompts.get(self.default_prompt or ""))["input_ids"]
        self._template_tokens = max(wrapped.shape[-1] - bare, 0)

    def count_tokens(self, rows: Sequence[Row], prompt_name: str | None) -> list[int]:
        return [count + self._template_tokens for count in super().count_tokens(rows, prompt_name)]

    def run(self, rows: Sequence[Row], prompt_name: str | None) -> Array:
        options = {"prompt_name": prompt_name, "batch_size": len(rows), "show_progress_bar": False}
        if self._ranks:
            return np.asarray(self._model.predict(list(rows), **options), np.float32)
        # A model may have separate modules for queries and documents.
        methods = {"query": self._model.encode_query, "document": self._model.encode_document}
        encode = methods.get(prompt_name or "", self._model.encode)
        return np.asarray(encode(list(rows), normalize_embeddings=self._normalizes, **options), np.float32)

    def require_packable(self) -> None:
        if (model := getattr(self._model[0], "auto_model", None)) is None:
            raise LoadError(f"its first module is a {type(self._model[0]).__name__}, and not a Transformer")
        require_packable_type(model.config.model_type)
        if model.dtype != torch.float32:
            raise LoadError(f"its dtype is {model.dtype}, and not torch.float32")

    def start_packing(self) -> None:
        model = self._model[0].auto_model.base_model
        self._layers = getattr(model, "encoder", None) or model.transformer
        self._layers.forward = functools.partial(_run_packed, self._layers.forward, self.limit)
        self.is_packing = True

    def stop_packing(self) -> None:
        if self.is_packing:
            del self._layers.forward
            self.is_packing = False


def _run_packed(
    layers: Callable[..., Any], limit: int, hidden_states: Any, attention_mask: Any = None, **options: Any
) -> Any:
    """Run a model's stack of layers on packed rows. Its embeddings, pooling and head still see padded rows."""
    if attention_mask is not None:  # Transformers leaves it out when no text is padded.
        keys = attention_mask[:, 0, 0].numpy()
        packing = Packing(keys if keys.dtype == bool else keys == 0, limit)
        if packing.saves_tokens:
            bias = torch.from_numpy(packing.attention_bias())
            outputs = layers(packing.pack(hidden_states), attention_mask=bias, **options)
            outputs.last_hidden_state = packing.unpack(outputs.last_hidden_state)
            return outputs
    return layers(hidden_states, attention_mask=attention_mask, **options)
