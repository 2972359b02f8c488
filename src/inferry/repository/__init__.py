"""Models on disk: finding them and reading their settings."""
