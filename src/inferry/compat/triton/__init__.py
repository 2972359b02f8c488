"""Triton Inference Server: its repository layout, Python backend, schedulers, routes and flags. See `plugin.py`."""
