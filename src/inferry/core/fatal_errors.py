"""Recognises the errors after which a process cannot be trusted to run its model again."""

import errno
import re

from inferry.core.errors import Error, InvalidInput

#: Native libraries have no classes for these errors. After each of them, CUDA refuses every later call of the process.
#: Running out of GPU memory is not among them, since a smaller batch may then succeed.
_BROKEN_CUDA_CONTEXT = re.compile(
    r"device-side assert|illegal memory access|illegal instruction was|misaligned address|unspecified launch failure"
    r"|launch timed out|uncorrectable (ECC|NVLink)|hardware stack error|invalid program counter"
    r"|CUDA_ERROR_(ILLEGAL|MISALIGNED|LAUNCH_FAILED|LAUNCH_TIMEOUT|ASSERT|ECC)|cudaError(Illegal|Misaligned|Assert)"
    r"|CU(BLAS|DNN)_STATUS_EXECUTION_FAILED|CUDA error: unknown error"
)
_OUT_OF_MEMORY = re.compile(r"DefaultCPUAllocator: (can't allocate|not enough) memory|std::bad_alloc")
_NATIVE_PACKAGES = frozenset({"onnxruntime", "tensorflow", "cupy", "cupy_backends", "numba", "pycuda", "xgboost"})
_MAX_CHAINED_ERRORS = 16


def fatal_cause(error: BaseException) -> str | None:
    """Return why the process cannot continue, as a phrase that follows "the worker", or `None` if it can."""
    if isinstance(error, InvalidInput):  # The model has handled the underlying error.
        return None
    current: BaseException | None = error
    for _ in range(_MAX_CHAINED_ERRORS):
        if current is None:
            break
        if isinstance(current, BaseExceptionGroup):
            return next(filter(None, map(fatal_cause, current.exceptions)), None)
        if not isinstance(current, Error) and (cause := _direct_cause(current)):
            return cause
        current = current.__cause__ or current.__context__
    return None


def _direct_cause(error: BaseException) -> str | None:
    if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM):
        kind = "MemoryError" if isinstance(error, MemoryError) else "OSError"
        return f"ran out of memory ({kind}{f': {error}'[:200] if str(error) else ''})"
    # The text of any other kind of error, such as a `ValueError`, may come from a client.
    if not isinstance(error, RuntimeError) and type(error).__module__.partition(".")[0] not in _NATIVE_PACKAGES:
        return None
    for line in str(error).splitlines():
        if _BROKEN_CUDA_CONTEXT.search(line):
            return f"lost its CUDA context ({line.strip()[:300]})"
        if _OUT_OF_MEMORY.search(line):
            return f"ran out of memory ({line.strip()[:300]})"
    return None
