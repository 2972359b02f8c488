"""A bounded cache for cases that `functools.lru_cache` does not fit, because only some results may be cached."""

from typing import TypeVar

_K = TypeVar("_K")
_V = TypeVar("_V")


def remember(memo: dict[_K, _V], key: _K, value: _V, limit: int = 1024) -> None:
    """Add an entry. A full cache is cleared first, so that reading it stays a plain dict lookup."""
    if len(memo) >= limit:
        memo.clear()
    memo[key] = value
