"""Chooses the tokens of one request, with its own settings and its own random numbers."""

import functools
from typing import Any

import torch
import transformers

#: Below this temperature, dividing the logits by it may overflow, and sampling is the same as taking the likeliest.
_MIN_TEMPERATURE = 1e-4
#: This is what transformers uses if a model names no `top_k`.
_DEFAULT_TOP_K = 50


class Sampler(transformers.LogitsProcessor):
    """Draws a token as `generate` does, and leaves only that token with a finite score, so that greedy search takes it.

    Requests that sample can thus share a batch with others, and a seed gives the same text in any batch.
    """

    def __init__(
        self, config: Any, temperature: float, top_p: float, top_k: int, seed: int | None, device: Any
    ) -> None:
        self._warpers: list[Any] = [transformers.TemperatureLogitsWarper(temperature)]
        self._warpers += [transformers.TopHLogitsWarper(config.top_h)] if getattr(config, "top_h", None) else []
        self._warpers += [transformers.TopKLogitsWarper(top_k)] if top_k else []
        self._warpers += [transformers.TopPLogitsWarper(top_p)] if top_p < 1 else []
        self._warpers += [transformers.MinPLogitsWarper(config.min_p)] if config.min_p else []
        for fraction, warper in (
            (config.typical_p, transformers.TypicalLogitsWarper),
            (config.epsilon_cutoff, transformers.EpsilonLogitsWarper),
            (config.eta_cutoff, functools.partial(transformers.EtaLogitsWarper, device=device)),
        ):
            self._warpers += [warper(fraction)] if 0 < (fraction or 0) < 1 else []
        self._generator = torch.Generator(device)
        if seed is None:
            self._generator.seed()
        else:
            self._generator.manual_seed(seed)

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        for warper in self._warpers:
            scores = warper(input_ids, scores)
        token = torch.multinomial(scores.softmax(dim=-1), 1, generator=self._generator)
        return torch.full_like(scores, -torch.inf).scatter_(1, token, 0)


def default_top_k(model: Any) -> int:
    return int(_DEFAULT_TOP_K if model.generation_config.top_k is None else model.generation_config.top_k)


def default_top_p(model: Any) -> float:
    return float(1 if model.generation_config.top_p is None else model.generation_config.top_p)


def sampler_for(model: Any, temperature: float, top_p: float, top_k: int, seed: int | None) -> Sampler | None:
    """Return `None` for greedy search."""
    is_greedy = temperature < _MIN_TEMPERATURE
    return None if is_greedy else Sampler(model.generation_config, temperature, top_p, top_k, seed, model.device)


def penalties_of(config: Any) -> list[Any]:
    """Return the processors of a generation config that depend on the earlier tokens."""
    penalties: list[Any] = []
    if config.repetition_penalty not in (None, 1):
        penalties.append(transformers.RepetitionPenaltyLogitsProcessor(config.repetition_penalty))
    if config.no_repeat_ngram_size:
        penalties.append(transformers.NoRepeatNGramLogitsProcessor(config.no_repeat_ngram_size))
    return penalties
