"""Runs models that were written for Triton's Python backend. `inferry.triton.pb_utils` exports the API."""
