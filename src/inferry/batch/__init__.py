"""Scores a file, for `inferry batch`. It needs the `batch` extra."""
