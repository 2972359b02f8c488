"""The API for models written for Triton's Python backend. After `install`, a unit test can import such a model."""

import sys

from inferry.triton import pb_utils

__all__ = ["install", "pb_utils"]


def install() -> None:
    """Make `import triton_python_backend_utils` import `pb_utils`, as it does inside the server."""
    for name in ("triton_python_backend_utils", "c_python_backend_utils"):
        sys.modules[name] = pb_utils
