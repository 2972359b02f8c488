"""The model handle that Python callers use."""
