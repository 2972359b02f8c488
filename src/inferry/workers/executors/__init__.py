"""Executors call a model's methods: in batches, concurrently on an event loop, or as streams."""
