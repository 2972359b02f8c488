"""What the holder of a named key may do: which models it may see and call, and how often."""

import fnmatch
import re
import time
from collections.abc import Iterable, Sequence

from inferry.core.errors import RateLimited, Unauthenticated, show, unknown_model


class Team:
    """The rights of one named key. They are changed in place, so that a change also reaches open streams."""

    def __init__(self, name: str, patterns: Sequence[str], requests_per_second: float | None = None) -> None:
        self.name = name
        self.is_revoked = False
        #: The rate limit is a token bucket, which holds one second's requests.
        self._tokens, self._refilled_at = 0.0, -float("inf")
        self.change(patterns, requests_per_second)

    def change(self, patterns: Sequence[str], requests_per_second: float | None) -> None:
        self._matches = re.compile("|".join(map(fnmatch.translate, patterns)) or "(?!)").match
        self._rate = requests_per_second

    def may_see(self, model: str) -> bool:
        return not self.is_revoked and self._matches(model) is not None

    def visible(self, models: Iterable[str]) -> list[str]:
        return list(filter(self.may_see, models))

    def require(self, model: str) -> None:
        """Another team's model gets the same error as one that does not exist."""
        if not self.may_see(model):
            raise Unauthenticated("the key has been revoked") if self.is_revoked else unknown_model(model)

    def admit(self, model: str) -> None:
        """Check a request that runs the model, and count it against the rate limit."""
        self.require(model)
        if (rate := self._rate) is None:
            return
        now = time.monotonic()
        self._tokens, self._refilled_at = min(self._tokens + (now - self._refilled_at) * rate, max(rate, 1)), now
        if self._tokens < 1:
            message = f"the key {show(self.name)} is over its limit of {rate:g} requests a second"
            raise RateLimited(message, (1 - self._tokens) / rate)
        self._tokens -= 1


#: The rights of the API key and the admin key, and of every client if the server needs no key.
EVERYONE = Team("", ["*"])
