"""The exception of `pb_utils`."""


class TritonModelException(Exception):
    def message(self) -> str:
        return str(self)
