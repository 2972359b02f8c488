"""Caches for the cases that `functools.lru_cache` does not fit."""

import functools
import weakref
from collections.abc import Callable
from typing import TypeVar

_K = TypeVar("_K")
_V = TypeVar("_V")


def remember(memo: dict[_K, _V], key: _K, value: _V, limit: int = 1024) -> None:
    """Add an entry. A full cache is cleared first, so that reading it stays a plain dict lookup."""
    if len(memo) >= limit:
        memo.clear()
    memo[key] = value


def per_object(function: Callable[[_K], _V]) -> Callable[[_K], _V]:
    """Keep the result for as long as the argument exists. The argument need not be hashable.

    The result must not refer to the argument, which would keep both for ever.
    """
    results: dict[int, _V] = {}

    @functools.wraps(function)
    def cached(argument: _K) -> _V:
        try:
            return results[id(argument)]
        except KeyError:
            result = results[id(argument)] = function(argument)
            weakref.finalize(argument, results.pop, id(argument), None)
            return result

    return cached
