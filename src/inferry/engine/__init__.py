"""Checks, queues and batches requests, and keeps each model's workers alive."""
