"""Codecs between bytes and core types, with no I/O."""
