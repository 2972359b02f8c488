"""Inferry's own protocols. Each translates between its wire format and the engine's requests."""
