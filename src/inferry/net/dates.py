"""The `Date` header of responses."""

import functools
import time
from email.utils import formatdate


def date_header() -> tuple[bytes, bytes]:
    return date_header_at(int(time.time()))


@functools.lru_cache(maxsize=1)
def date_header_at(second: int) -> tuple[bytes, bytes]:
    """The cache formats the date once a second, however many responses carry it."""
    return b"date", formatdate(second, usegmt=True).encode()
