"""Queues, batching, dispatch to workers, and recovery from a worker's crash."""
