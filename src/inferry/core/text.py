"""Users' text files."""

import codecs


def decode(raw: bytes) -> str:
    """A file's text, however it was saved. PowerShell's `>` writes UTF-16."""
    utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return raw.decode("utf-16" if utf16 else "utf-8-sig", "replace").replace("\r\n", "\n").replace("\r", "\n")
