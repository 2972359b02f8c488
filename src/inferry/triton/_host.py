"""What `pb_utils` asks of the worker that it runs in. In a unit test there is none."""

from pathlib import Path
from typing import Any, Protocol

from inferry.core.link import Link
from inferry.core.worker import Answer, Chunk, Log, Measured, Reply


class Host(Protocol):
    def link(self, name: str, version: str, *, blocking: bool) -> Link: ...

    async def ask(self, verb: Any, *, blocking: bool, **fields: Any) -> Reply: ...

    def tell(self, event: Log | Measured) -> None: ...


class Desk(Protocol):
    """Takes the answers that do not come back from `execute`. Any thread may use it."""

    def send(self, chunk: Chunk) -> None: ...

    def end(self, answers: list[Answer]) -> None: ...

    def is_cancelled(self, work_id: int) -> bool: ...


current: Host | None = None
directory = Path()
