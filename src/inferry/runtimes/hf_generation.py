"""Text generation with a transformers pipeline, either in batches or streamed token by token."""

import queue
import threading
from collections.abc import Callable, Iterator
from typing import Annotated, Any

from msgspec import Meta

from inferry.authoring.markers import batched
from inferry.authoring.model import Model
from inferry.core.errors import InvalidInput

_Count = Annotated[int, Meta(ge=1)]
_Temperature = Annotated[float, Meta(ge=0, le=100)]
_TopP = Annotated[float, Meta(gt=0, le=1)]


class TextGeneration(Model):
    """The `text-generation` task. With a chat template, the prompt becomes a user's message, unless `raw` is set."""

    def __init__(self, pipeline: Any) -> None:
        self._model, self._tokenizer = pipeline.model, pipeline.tokenizer
        self._tokenizer.padding_side = "left"
        if self._tokenizer.pad_token is None:
            self._tokenizer.pad_token = self._tokenizer.eos_token

    @batched(max_size=8)
    def predict(
        self,
        prompt: list[str],
        max_tokens: _Count = 64,
        temperature: _Temperature = 0,
        top_p: _TopP = 1,
        raw: bool = False,
    ) -> list[str]:
        """What follows each prompt. At temperature 0, the likeliest token is always taken."""
        if not prompt:
            return []
        arguments = self._arguments(prompt, max_tokens, temperature, top_p, raw)
        return [self._decode(row[arguments["input_ids"].shape[1] :]) for row in self._model.generate(**arguments)]

    def generate(
        self, prompt: str, max_tokens: _Count = 64, temperature: _Temperature = 0, top_p: _TopP = 1, raw: bool = False
    ) -> Iterator[str]:
        """What follows the prompt, a token at a time."""
        arguments = self._arguments([prompt], max_tokens, temperature, top_p, raw)
        tokens: list[int] = []
        sent = text = ""
        for step in _steps(lambda streamer: self._model.generate(**arguments, streamer=streamer)):
            tokens += step
            text = self._decode(tokens)
            if len(text) > len(sent) and not text.endswith("\ufffd"):  # U+FFFD marks an incomplete character.
                yield text[len(sent) :]
                sent = text
        if len(text) > len(sent):
            yield text[len(sent) :]

    def _arguments(self, prompts: list[str], max_tokens: int, temperature: float, top_p: float, raw: bool) -> Any:
        tokenizer = self._tokenizer
        chat = bool(tokenizer.chat_template) and not raw
        if chat:
            turns = [[{"role": "user", "content": prompt}] for prompt in prompts]
            prompts = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
        encoded = tokenizer(prompts, padding=True, add_special_tokens=not chat, return_tensors="pt", verbose=False)
        lengths = encoded["attention_mask"].sum(dim=1).tolist()
        limit = getattr(self._model.config, "max_position_embeddings", None)
        if not min(lengths):
            raise InvalidInput("input 'prompt': expected some text, got none")
        if limit and max(lengths) + max_tokens > limit:
            raise InvalidInput(
                f"expected at most {limit} tokens, got {max(lengths)} in the prompt and {max_tokens} to add"
            )
        sampling = {"temperature": float(temperature), "top_p": float(top_p)} if temperature else {}
        return {
            **{name: encoded[name].to(self._model.device) for name in ("input_ids", "attention_mask")},
            **{"max_new_tokens": max_tokens, "do_sample": bool(sampling), **sampling},
            **{"num_beams": 1, "pad_token_id": tokenizer.pad_token_id},
        }

    def _decode(self, tokens: Any) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False))


class _Abandoned(BaseException):
    """Stops the generation thread when the stream is closed."""


class _Streamer:
    """The streamer that transformers calls with each token. It queues the token, and blocks until more are wanted."""

    def __init__(self) -> None:
        self.steps: queue.SimpleQueue[list[int] | BaseException | None] = queue.SimpleQueue()
        self.should_continue: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._is_prompt = True

    def put(self, tokens: Any) -> None:
        if self._is_prompt:
            self._is_prompt = False
            return
        self.steps.put(tokens.flatten().tolist())
        if not self.should_continue.get():
            raise _Abandoned

    def end(self) -> None:
        pass


def _steps(generate: Callable[[_Streamer], object]) -> Iterator[list[int]]:
    """Turn transformers' generation loop into a generator. The loop runs on a thread, only while the generator runs."""
    streamer = _Streamer()

    def run() -> None:
        try:
            generate(streamer)
            streamer.steps.put(None)
        except BaseException as error:
            streamer.steps.put(error.with_traceback(None) if isinstance(error, _Abandoned) else error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    try:
        while (step := streamer.steps.get()) is not None:
            if isinstance(step, BaseException):
                raise step
            yield step
            streamer.should_continue.put(True)
    finally:
        streamer.should_continue.put(False)
        thread.join()
