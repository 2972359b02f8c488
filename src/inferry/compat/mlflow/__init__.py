"""MLflow: its model folders, its registry, and the routes of its scoring server."""
