"""A request's way into the engine: validation, media downloads and admission to a queue."""
