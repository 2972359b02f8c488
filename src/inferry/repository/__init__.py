"""Finds models on disk, reads their settings, and imports and exports them as bundles."""
