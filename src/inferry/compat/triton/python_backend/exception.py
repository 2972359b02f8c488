"""The exception of `pb_utils`."""


class TritonModelException(Exception):
    """Raised when a model misuses `pb_utils` or a call to the server fails. Models may also raise it."""

    def message(self) -> str:
        return str(self)
