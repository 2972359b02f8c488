"""Keeps a process that the model has forked from acting as the worker, whose code is still on its stack."""

import os
import socket
import sys
import traceback
from typing import NoReturn

#: Whether this process was forked from a worker.
in_child = False


def close_channel_after_fork(channel: socket.socket) -> None:
    def after_fork() -> None:
        global in_child  # noqa: PLW0603
        if not in_child:
            in_child = True
            os.close(channel.detach())

    os.register_at_fork(after_in_child=after_fork)


def exit_child(error: BaseException | None = None) -> NoReturn:
    """End the forked process as Python would if the model's code were its whole program."""
    status = 0
    if isinstance(error, SystemExit):
        status = error.code if isinstance(error.code, int) else int(error.code is not None)
        if not isinstance(error.code, int | None):
            print(error.code, file=sys.stderr)
    elif error is not None:
        status = 1
        traceback.print_exception(error)
    os._exit(status & 0xFF)
