"""The Python client, and the model handles that it shares with the embedded server and with nested calls."""
