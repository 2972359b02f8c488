"""Generates tokens with `model.generate`, which every model supports. `continuous` is faster where it works."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
import transformers

from inferry.runtimes.hf.sampling import Sampler, penalties_of

#: The most calls of `generate` that run at once. They share the device, so more would only make each one slower.
_MAX_CALLS = 8


class Job(NamedTuple):
    """One text to generate."""

    prompt: list[int]
    max_tokens: int
    sampler: Sampler | None


class Decoder:
    """Runs each call on a thread, once the keys and values that the call may need fit within `cache_tokens`."""

    #: The most rows that `complete` should be given. With 0, requests need no batching to be fast.
    batch_size = 8

    def __init__(self, model: Any, cache_tokens: int) -> None:
        self._model, self._cache_tokens = model, cache_tokens
        eos = model.generation_config.eos_token_id
        self.eos_tokens: list[int] = [] if eos is None else [eos] if isinstance(eos, int) else list(eos)
        self._is_seq2seq: bool = model.config.is_encoder_decoder
        self._runs_singly = _rescales_positions(model.config, cache_tokens)
        #: This is called, on any thread, after each step of the model.
        self.on_step: Callable[[], None] = lambda: None
        self._threads = ThreadPoolExecutor(1 if self._runs_singly else _MAX_CALLS, "inferry-generate")
        self._reserved = 0
        self._turn, self._released = asyncio.Lock(), asyncio.Event()

    async def stream(self, job: Job) -> AsyncGenerator[int, None]:
        """Yield each new token. The model does not wait for the reader, and stops when the generator is closed."""
        loop, tokens = asyncio.get_running_loop(), asyncio.Queue[int | None]()

        def on_step(sequences: Any) -> None:
            if self._beams(job) == 1:  # Beam search may revise its earlier tokens.
                loop.call_soon_threadsafe(tokens.put_nowait, int(sequences[0, -1]))

        call = asyncio.create_task(self._call([job], on_step))
        call.add_done_callback(lambda _: tokens.put_nowait(None))
        try:
            sent = 0
            while (token := await tokens.get()) is not None:
                sent += 1
                yield token
            for token in call.result()[0][sent:]:
                yield token
        finally:
            call.cancel()

    async def complete(self, jobs: Sequence[Job]) -> list[list[int]]:
        """Return the new tokens of each job. Greedy jobs share one call, unless a penalty would count their padding."""
        is_penalised = not self._is_seq2seq and penalties_of(self._model.generation_config)
        is_alike = all(job.sampler is None and job.max_tokens == jobs[0].max_tokens for job in jobs)
        may_share = is_alike and not is_penalised and not self._runs_singly
        if jobs and may_share and self._tokens_of(jobs) <= self._cache_tokens:
            return await self._call(jobs, lambda _: None)
        return [(await self._call([job], lambda _: None))[0] for job in jobs]

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def _call(self, jobs: Sequence[Job], on_step: Callable[[Any], None]) -> list[list[int]]:
        is_cancelled = threading.Event()

        def should_stop(sequences: Any, scores: Any, **_: Any) -> Any:
            self.on_step()
            on_step(sequences)
            return torch.full(sequences.shape[:1], is_cancelled.is_set(), device=sequences.device)

        async with self._reserving(min(self._tokens_of(jobs), self._cache_tokens)):
            try:
                return await asyncio.wrap_future(self._threads.submit(self._generate, jobs, should_stop))
            finally:
                is_cancelled.set()

    @contextlib.asynccontextmanager
    async def _reserving(self, tokens: int) -> AsyncIterator[None]:
        async with self._turn:  # Calls are admitted in order, so that small ones cannot starve a large one.
            while self._reserved + tokens > self._cache_tokens:
                self._released.clear()
                await self._released.wait()
            self._reserved += tokens
        try:
            yield
        finally:
            self._reserved -= tokens
            self._released.set()

    def _tokens_of(self, jobs: Sequence[Job]) -> int:
        return len(jobs) * self._beams(jobs[0]) * max(len(job.prompt) + job.max_tokens for job in jobs)

    def _beams(self, job: Job) -> int:
        """Return the number of beams that the model names, or 1 for a job that samples."""
        return (job.sampler is None and self._model.generation_config.num_beams) or 1

    def _generate(self, jobs: Sequence[Job], should_stop: Any) -> list[list[int]]:
        model, first, width = self._model, jobs[0], max(len(job.prompt) for job in jobs)
        pad = next(each for each in (model.generation_config.pad_token_id, *self.eos_tokens, 0) if each is not None)
        ids, mask = torch.full((len(jobs), width), pad), torch.zeros((len(jobs), width), dtype=torch.long)
        for row, job in enumerate(jobs):
            place = slice(len(job.prompt)) if self._is_seq2seq else slice(width - len(job.prompt), width)
            ids[row, place], mask[row, place] = torch.tensor(job.prompt), 1
        sequences = model.generate(
            input_ids=ids.to(model.device),
            attention_mask=mask.to(model.device),
            max_new_tokens=first.max_tokens,
            max_length=None,
            do_sample=False,
            num_beams=self._beams(first),
            num_return_sequences=1,
            return_dict_in_generate=False,
            pad_token_id=pad,
            logits_processor=transformers.LogitsProcessorList([first.sampler] if first.sampler else []),
            stopping_criteria=transformers.StoppingCriteriaList([should_stop]),
        )
        return [self._until_end(row) for row in sequences[:, 1 if self._is_seq2seq else width :].tolist()]

    def _until_end(self, tokens: list[int]) -> list[int]:
        return tokens[: next((index + 1 for index, token in enumerate(tokens) if token in self.eos_tokens), None)]


def _rescales_positions(config: Any, cache_tokens: int) -> bool:
    """LongRoPE changes the whole model's rotary frequencies while any sequence is longer than its threshold."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return rope.get("rope_type") == "longrope" and cache_tokens > rope.get("original_max_position_embeddings", 0)
