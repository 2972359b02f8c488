"""For models written on Triton's Python backend. With `install`, a unit test can import one and call it."""

import sys

from inferry.triton import pb_utils

__all__ = ["install", "pb_utils"]


def install() -> None:
    """Have `import triton_python_backend_utils` give `pb_utils`, as it does inside the server."""
    for name in ("triton_python_backend_utils", "c_python_backend_utils"):
        sys.modules[name] = pb_utils
