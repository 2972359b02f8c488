"""The format of the prediction log, which the server writes and `inferry batch` reads."""

import datetime
import os
import re
from typing import Any

import msgspec

FILE_NAME = re.compile(r"predictions-\d{8}T\d{12}Z-\d+\.jsonl")


class LoggedRow(msgspec.Struct, omit_defaults=True):
    """One line of the log."""

    time: datetime.datetime
    id: str
    model: str
    version: str
    #: The row's position in its request, or `None` if the line is a whole request whose tensors share no first axis.
    row: int | None
    inputs: dict[str, Any]
    outputs: dict[str, Any]
    options: dict[str, Any] = {}
    #: The datatypes of the inputs whose values do not show them, such as FP32.
    datatypes: dict[str, str] = {}


def file_name() -> str:
    """Return the name for a new file. Names sort by time."""
    return f"predictions-{datetime.datetime.now(datetime.UTC):%Y%m%dT%H%M%S%f}Z-{os.getpid()}.jsonl"
