"""One module a model format: load it, describe it, run it. Imported only inside workers."""
