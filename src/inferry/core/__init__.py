"""The types that every other package shares. This package imports no other part of Inferry."""
