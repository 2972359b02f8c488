"""Compatibility with other systems, one package each. The rest of Inferry reaches them only through registries."""
