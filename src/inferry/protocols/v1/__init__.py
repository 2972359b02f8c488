"""The `/v1/models` routes, which take rows as plain JSON, forms, files or tables."""
