"""Generates tokens with transformers' continuous batching, in which every running request shares each step."""

import asyncio
import contextlib
import itertools
import math
from collections.abc import AsyncGenerator, Sequence
from typing import Any, NamedTuple

import torch
import transformers
from transformers.generation.continuous_batching import cb_logits_processors

from inferry.core.errors import LoadError
from inferry.core.logs import logger
from inferry.runtimes.hf.decoding import Decoder, Job
from inferry.runtimes.hf.sampling import Sampler, penalties_of

_PAGE_TOKENS = 256
#: A long prompt is read in steps of this many tokens, between which the running requests get their next tokens.
_CPU_STEP_TOKENS, _GPU_STEP_TOKENS = 256, 2048
#: The keys of a generation config that `sampling` applies, that each request overrides, or that change no token.
_SUPPORTED_CONFIG = {
    "repetition_penalty",
    "no_repeat_ngram_size",
    "top_k",
    "top_h",
    "min_p",
    "typical_p",
    "epsilon_cutoff",
    "eta_cutoff",
    "do_sample",
    "temperature",
    "top_p",
    "max_length",
    "max_new_tokens",
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
    "use_cache",
    "_from_model_config",
    "transformers_version",
    "cache_implementation",
    "output_attentions",
    "output_hidden_states",
}
_PROBE_PROMPTS, _PROBE_TOKENS = ([5, 7, 3, 9, 4, 8, 6], [8, 3]), 3


class _PerRequestSampling(cb_logits_processors.ContinuousBatchingLogitsProcessor):
    """Applies each request's sampler to its row. The manager's own sampling and seed would apply to all of them."""

    def __init__(self, penalties: list[Any]) -> None:
        self.supported_kwargs: dict[str, type] = {}
        self.ignored_kwargs = ()
        self.samplers: dict[str, Sampler] = {}
        self._penalties = penalties
        self._states: list[Any] = []

    def fill_defaults(self, int32_tensor: Any) -> None:
        int32_tensor.zero_()

    def prepare_tensor_args(self, requests_with_new_token: list[Any]) -> Any:
        self._states = [request.state for request in requests_with_new_token]
        return torch.zeros(len(self._states), dtype=torch.int32)

    def __call__(self, scores: Any, tensor_arg: Any) -> Any:
        for row, state in enumerate(self._states):
            sampler = self.samplers.get(state.request_id)
            tokens = (
                torch.tensor([state.initial_tokens + state.generated_tokens], device=scores.device)
                if self._penalties
                else None
            )
            for processor in (*self._penalties, *([sampler] if sampler else ())):
                scores[row : row + 1] = processor(tokens, scores[row : row + 1])
        return scores


class ContinuousDecoder(Decoder):
    """The manager keeps requests waiting while its cache is full.

    An error in a step, such as running out of memory, ends the manager and all of its requests. Each of those then
    continues alone on `generate`, so that only the request at fault fails. The next request starts a new manager.
    """

    batch_size = 0

    def __init__(self, model: Any, cache_tokens: int) -> None:
        """Raises `LoadError` for a model that is known not to work. `verify` finds the others."""
        super().__init__(model, cache_tokens)
        if unsupported := model.generation_config.to_diff_dict().keys() - _SUPPORTED_CONFIG:
            raise LoadError(f"its generation config sets {min(unsupported)}")
        if self._runs_singly:
            raise LoadError("a long text would change the others' positions; lower cache_tokens to its short context")
        # The manager would replace any other kind of attention with one that `generate` cannot use.
        if model.config.is_encoder_decoder or model.config._attn_implementation != "sdpa":
            raise LoadError("its architecture does not support that")
        self._sampling = _PerRequestSampling(penalties_of(model.generation_config))
        self._request_ids = map(str, itertools.count())
        self._manager = self._start()

    async def verify(self) -> None:
        """Raise an error unless the manager chooses tokens that the model's own forward pass finds the likeliest."""
        jobs = [Job(prompt, _PROBE_TOKENS, None) for prompt in _PROBE_PROMPTS]
        for job, tokens in zip(jobs, await asyncio.gather(*(_collect(self._stream(job)) for job in jobs)), strict=True):
            with torch.inference_mode():
                sequence = torch.tensor([job.prompt + tokens], device=self._model.device)
                logits = self._model(sequence).logits[0].float()
                for position, token in enumerate(tokens, len(job.prompt)):
                    scores = logits[position - 1 : position]
                    for penalty in penalties_of(self._model.generation_config):
                        scores = penalty(sequence[:, :position], scores)
                    rounding = 32 * torch.finfo(self._model.dtype).eps * max(float(scores.max().abs()), 1)
                    if scores[0, token] < scores.max() - max(rounding, 1e-3):
                        raise LoadError("its tokens differ from those of generate")

    async def stream(self, job: Job) -> AsyncGenerator[int, None]:
        tokens: list[int] = []
        try:
            async with contextlib.aclosing(self._stream(job)) as batched:
                async for token in batched:
                    tokens.append(token)
                    yield token
            return
        except _ManagerError as error:
            logger.warning("a request continues alone, since its batch has failed: %s", error)
        rest = Job(job.prompt + tokens, job.max_tokens - len(tokens), job.sampler)
        async with contextlib.aclosing(super().stream(rest)) as alone:
            async for token in alone:
                yield token

    async def complete(self, jobs: Sequence[Job]) -> list[list[int]]:
        tasks = [asyncio.create_task(_collect(self.stream(job))) for job in jobs]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    def close(self) -> None:
        self._manager.stop(hard_stop=True)
        super().close()

    async def _stream(self, job: Job) -> AsyncGenerator[int, None]:
        if not self._manager.is_running():
            self._manager = self._start()
        manager, request_id, updates = self._manager, next(self._request_ids), asyncio.Queue[Any]()
        while manager.get_result(timeout=0) is not None:  # These are late tokens of cancelled requests.
            pass
        if job.sampler is not None:
            self._sampling.samplers[request_id] = job.sampler
        manager.register_result_handler(request_id, lambda output: updates.put_nowait(_Update.of(output)))
        try:
            options = {"max_new_tokens": job.max_tokens, "eos_token_id": self.eos_tokens or -1, "streaming": True}
            if manager.add_request(job.prompt, request_id, **options) is None:
                raise _ManagerError("the batch is stopping")
            while True:
                update = await updates.get()
                if update.error is not None:
                    raise _ManagerError(update.error)
                self.on_step()
                yield update.token
                if update.is_last:
                    return
        finally:
            manager.cancel_request(request_id)
            manager.output_router.result_handlers.pop(request_id, None)
            self._sampling.samplers.pop(request_id, None)

    def _start(self) -> Any:
        settings = transformers.ContinuousBatchingConfig(
            page_size=_PAGE_TOKENS,
            num_blocks=math.ceil(self._cache_tokens / _PAGE_TOKENS),
            max_batch_tokens=_CPU_STEP_TOKENS if self._model.device.type == "cpu" else _GPU_STEP_TOKENS,
            per_request_processors=True,
            drop_unsupported_processors=False,
            # A sampler is Python code that must see each step's own requests, so steps cannot be replayed or overlap.
            use_cuda_graph=False,
            use_async_batching=False,
            auto_switch_to_flash=False,
        )
        greedy = transformers.GenerationConfig(do_sample=False, eos_token_id=self.eos_tokens or -1)
        with torch.inference_mode():
            manager = self._model.init_continuous_batching(greedy, settings)
            processors = transformers.LogitsProcessorList([self._sampling])
            manager.logit_processor = cb_logits_processors.ContinuousBatchingLogitsProcessorList(
                processors, True, False
            )
            manager.logit_processor.tensors_required = 1
            manager.start()
        return manager


class _Update(NamedTuple):
    """What one step has given a request. The manager's own report repeats all of the earlier tokens."""

    token: int
    is_last: bool
    error: str | None

    @classmethod
    def of(cls, output: Any) -> "_Update":
        return cls((output.generated_tokens or [0])[-1], output.is_finished(), output.error)


class _ManagerError(Exception):
    """The manager has failed a request."""


async def _collect(tokens: AsyncGenerator[int, None]) -> list[int]:
    async with contextlib.aclosing(tokens):
        return [token async for token in tokens]
