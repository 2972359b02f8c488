"""The engine validates, queues and batches requests, and keeps each model's workers running. See `engine.py`."""
