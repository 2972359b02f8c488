"""The server's logger. A record about a model has the attribute `model`, and one about a request `request_id`."""

import logging

from inferry.core.errors import show

logger = logging.getLogger("inferry")


class Named:
    """A model's name as an argument of a message. It is shown in quotes, and becomes the record's `model`."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __str__(self) -> str:
        return show(self.name)


def _tag(record: logging.LogRecord) -> bool:
    if isinstance(record.args, tuple) and record.args and isinstance(record.args[0], Named):
        record.model = record.args[0].name
    return True


logger.addFilter(_tag)
