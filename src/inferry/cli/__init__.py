"""The `inferry` command."""
