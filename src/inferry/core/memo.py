"""A bounded store for what repeats, where `functools.lru_cache` does not fit: not every result may be kept."""

from typing import TypeVar

_K = TypeVar("_K")
_V = TypeVar("_V")


def remember(memo: dict[_K, _V], key: _K, value: _V, limit: int = 1024) -> None:
    """A full one starts afresh, so that reading it stays a plain dict's lookup."""
    if len(memo) >= limit:
        memo.clear()
    memo[key] = value
