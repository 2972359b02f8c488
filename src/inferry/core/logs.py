"""The server's logger. A record about a model has the attribute `model`, and one about a request has `request_id`."""

import logging

from inferry.core.errors import show

logger = logging.getLogger("inferry")


class Named:
    """A model's name as the first argument of a log message. It is shown in quotes, and sets the record's `model`."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __str__(self) -> str:
        return show(self.name)


def _set_model_attribute(record: logging.LogRecord) -> bool:
    if isinstance(record.args, tuple) and record.args and isinstance(record.args[0], Named):
        record.model = record.args[0].name
    return True


logger.addFilter(_set_model_attribute)
