"""Models and their versions over time: loading, warm-up, swaps, probation and rollback."""
