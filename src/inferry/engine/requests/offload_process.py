"""A helper process of `Offload`, which calls each function that it receives on the socket in its first argument."""

import contextlib
import copyreg
import gc
import pickle
import signal
import socket
import sys
import traceback
from typing import Any

from inferry.core.errors import Error, TooLarge
from inferry.core.tensors import RawTensor, packed

#: Sending or receiving raises one of these errors when the other process has exited, or the stream has been closed.
DISCONNECT_ERRORS = (OSError, EOFError, ValueError, pickle.UnpicklingError)


def _reduce_view(view: memoryview) -> tuple[Any, ...]:
    return memoryview, (pickle.PickleBuffer(view.toreadonly()),)


def _reduce_tensor(tensor: RawTensor) -> tuple[Any, ...]:
    return RawTensor, (tensor.datatype, tensor.shape, packed(tensor).data, tensor.content, tensor.missing)


def send(stream: Any, value: object) -> None:
    pickler = pickle.Pickler(stream, protocol=5)
    pickler.dispatch_table = {**copyreg.dispatch_table, memoryview: _reduce_view, RawTensor: _reduce_tensor}
    pickler.dump(value)
    stream.flush()


def receive(stream: Any) -> Any:
    return pickle.load(stream)


def _outcome(function: Any, arguments: tuple[Any, ...]) -> tuple[Any, Exception | None]:
    try:
        return function(*arguments), None
    except Error as error:
        return None, error.with_traceback(None)
    except MemoryError:
        return None, TooLarge("the server has too little memory to convert this request")
    except Exception:
        return None, RuntimeError(f"a helper process has failed:\n{traceback.format_exc()}")


def main() -> None:
    # A service manager signals every process of a service, and the front may still be serving requests.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    gc.set_threshold(1_000_000)  # A parse makes millions of objects, none of them garbage.
    with socket.socket(fileno=int(sys.argv[1])) as connection, contextlib.suppress(*DISCONNECT_ERRORS):
        stream = connection.makefile("rwb")
        while True:
            send(stream, _outcome(*receive(stream)))


if __name__ == "__main__":
    main()
