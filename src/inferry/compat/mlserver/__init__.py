"""MLServer: its settings files, its custom model classes, and its content types."""
