"""The interface of a model that turns each text, or pair of texts, into numbers. It runs on PyTorch or ONNX Runtime."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from inferry.core.tensors import Array

#: One text to embed, or a query and a document to score.
Row: TypeAlias = str | tuple[str, str]


class Encoder(abc.ABC):
    """`tokenizer` is one of the `tokenizers` library, and is copied."""

    def __init__(self, tokenizer: Any, limit: int, prompts: Mapping[str, str], default_prompt: str | None) -> None:
        self.tokenizer = type(tokenizer).from_str(tokenizer.to_str())
        self.tokenizer.no_padding()
        self.tokenizer.no_truncation()
        #: The most tokens in a row. `run` truncates a longer row.
        self.limit = limit
        #: By name, a text that goes before each row, and the name of the one that does so unless another is asked for.
        self.prompts, self.default_prompt = prompts, default_prompt
        #: Whether a row's result is the same in any call. If it is not, each row must have a call of its own.
        self.can_batch = True
        #: Whether `run` lets short texts share a row of the model's input.
        self.is_packing = False

    def count_tokens(self, rows: Sequence[Row], prompt_name: str | None) -> list[int]:
        return list(map(len, self.tokenizer.encode_batch_fast(self._with_prompt(rows, prompt_name))))

    @abc.abstractmethod
    def run(self, rows: Sequence[Row], prompt_name: str | None) -> Array:
        """Return a float32 vector or score for each row, from one call of the model."""

    @abc.abstractmethod
    def require_packable(self) -> None:
        """Raise `LoadError` if the model is of a kind that cannot run packed texts."""

    @abc.abstractmethod
    def start_packing(self) -> None:
        """Make `run` pack its texts. The caller must check its results afterwards."""

    @abc.abstractmethod
    def stop_packing(self) -> None:
        """Undo `start_packing`, even if that has failed."""

    def _with_prompt(self, rows: Sequence[Row], prompt_name: str | None) -> list[Row]:
        prompt = self.prompts.get(prompt_name or self.default_prompt or "") or ""
        return [prompt + row if isinstance(row, str) else (prompt + row[0], row[1]) for row in rows]
