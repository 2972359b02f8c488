"""Turns the bytes of users' files into text.

A UTF-8 or UTF-16 byte-order mark overrides the given encoding. Windows tools write both: PowerShell's `>` saves UTF-16.
"""

import codecs
from typing import Any

import webencodings

from inferry.core.tensors import Buffer

_SNIFF_BYTES = 16 * 1024


def make_decoder(encoding: str = "utf-8", errors: str = "strict") -> Any:
    """Return an incremental decoder. Raises `LookupError` or `ValueError` if `encoding` is not a Python text codec."""
    "".encode(encoding)  # This rejects codecs such as zlib, which do not produce text.
    codec = codecs.lookup(encoding)
    return webencodings.IncrementalDecoder(webencodings.Encoding(encoding, codec), errors)


def to_text(raw: bytes, errors: str = "strict") -> str:
    text: str = make_decoder(errors=errors).decode(raw, final=True)
    return text


def decode(raw: bytes) -> str:
    """Return a file's text, with bad bytes replaced and every line ending as a line feed."""
    return to_text(raw, "replace").replace("\r\n", "\n").replace("\r", "\n")


def first_character(raw: Buffer) -> str:
    """Return the first character that is not white space or NUL, or "" if there is none near the start."""
    return to_text(bytes(raw[:_SNIFF_BYTES]), "replace").lstrip(" \t\n\r\f\v\0")[:1]
