"""Reads requests whose values are text and files: a multipart form, a raw body with a query, or a command line."""

import email.message
import email.utils
import json
import logging
from collections.abc import Iterable
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

from inferry.core.binding import bind, sole_input
from inferry.core.errors import InvalidInput, TooLarge, show
from inferry.core.media import MEDIA
from inferry.core.request import Request, is_control
from inferry.core.signature import Field, Signature
from inferry.core.tensors import Buffer
from inferry.core.text import first_character, to_text
from inferry.wire.json import decode_any

MAX_PARTS = 1024
#: These two limits are on the headers of one part.
_MAX_HEADER_BYTES = 4096
_MAX_HEADERS = 8

# The parser logs a warning for each malformed form, which would let a client flood standard error.
logging.getLogger("python_multipart").addHandler(logging.NullHandler())


class Part(NamedTuple):
    """One part of a multipart form."""

    name: str
    data: bytes
    is_file: bool
    content_type: bytes


_BINARY_TYPES = (b"application/octet-stream", b"application/pdf", b"image/", b"audio/", b"video/")


def is_json(body: Buffer) -> bool:
    """Return whether a body starts as a JSON object. Clients often send a wrong content type, or none."""
    return body[:1] == b"{" or first_character(body) == "{"


def is_multipart(content_type: bytes) -> bool:
    return _media_type(content_type) == b"multipart/form-data"


def is_file_for_input(content_type: bytes, signature: Signature) -> bool:
    """Return whether a body of this type, if it is neither JSON nor a form, is a file for the model's only input."""
    kind = sole.kind if (sole := sole_input(signature)) else None
    return kind in MEDIA or (kind == "bytes" and _media_type(content_type).startswith(_BINARY_TYPES))


def _media_type(content_type: bytes) -> bytes:
    return content_type.partition(b";")[0].strip().lower()


def upload(body: Buffer, content_type: bytes, query: bytes, signature: Signature) -> Request | None:
    """Read a multipart form, or a file for the model's only input, with the query. Return `None` for other bodies."""
    pairs = read_query(query)
    if is_multipart(content_type):
        pairs += [(part.name, part.data) for part in read_multipart(bytes(body), content_type)]
    elif (sole := sole_input(signature)) and is_file_for_input(content_type, signature):
        pairs.append((sole.name, bytes(body)))
    else:
        return None
    inputs, parameters = read_values(pairs, signature)
    return Request(bind(signature, inputs), parameters)


def read_query(query: bytes) -> list[tuple[str, bytes]]:
    quoted = parse_qsl(query.decode("latin-1"), keep_blank_values=True, encoding="latin-1")  # Keep the raw bytes.
    return [(name.encode("latin-1").decode(errors="replace"), value.encode("latin-1")) for name, value in quoted]


def read_values(pairs: Iterable[tuple[str, bytes]], signature: Signature) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the inputs and the parameters, each read as its declared type. A repeated name gives several rows."""
    fields = {field.name: field for field in signature.all_inputs}
    options = {option.name: option.type for option in signature.options}
    rows: dict[str, list[Any]] = {}
    parameters: dict[str, Any] = {}
    for name, data in pairs:
        if name in fields or not (name in options or is_control(name)):
            rows.setdefault(name, []).append(_input_value(name, data, fields.get(name)))
        elif name in parameters:
            raise InvalidInput(f"option {show(name)}: expected it once, got it twice")
        elif options.get(name) == "bytes":
            parameters[name] = data
        else:
            parameters[name] = _text(name, data) if options.get(name) == "str" else literal(name, data)
    inputs: dict[str, Any] = {}
    for name, values in rows.items():
        field = fields.get(name)
        is_all_rows = len(values) == 1 and isinstance(values[0], list) and (field is None or field.kind != "json")
        inputs[name] = values[0] if is_all_rows else values
    return inputs, parameters


def read_multipart(body: bytes, content_type: bytes) -> list[Part]:
    from python_multipart.multipart import MultipartParser, MultipartState

    boundary = header_parameter(content_type, "boundary", "latin-1").encode("latin-1", "replace")
    if not boundary:
        raise InvalidInput("a multipart form needs a boundary in its Content-Type")
    parts: list[Part] = []
    # The parser gets the whole body in one write, so each header name and value arrives in one piece.
    header_names: list[slice] = []
    headers: dict[bytes, bytes] = {}
    chunks: list[bytes] = []

    def on_header_field(_: bytes, start: int, end: int) -> None:
        header_names.append(slice(start, end))
        if end - header_names[0].start > _MAX_HEADER_BYTES:
            raise ValueError(f"its headers are over {_MAX_HEADER_BYTES} bytes")

    def on_part_end() -> None:
        if len(parts) == MAX_PARTS:
            raise TooLarge(f"the form has over {MAX_PARTS} parts")
        disposition = headers.get(b"content-disposition", b"")
        if not (name := header_parameter(disposition, "name", "utf-8")):
            raise InvalidInput(f"part {len(parts)} of the form has no Content-Disposition with a name")
        is_file = bool(header_parameter(disposition, "filename", "utf-8"))
        parts.append(Part(name, b"".join(chunks), is_file, headers.get(b"content-type", b"")))
        for collected in header_names, headers, chunks:
            collected.clear()

    callbacks: Any = {
        "on_header_field": on_header_field,
        "on_header_value": lambda data, start, end: headers.setdefault(body[header_names[-1]].lower(), data[start:end]),
        "on_part_data": lambda data, start, end: chunks.append(data[start:end]),
        "on_part_end": on_part_end,
    }
    try:
        parser = MultipartParser(boundary, callbacks, max_header_count=_MAX_HEADERS)
        parser.write(body)
    except ValueError as error:
        problem = f"is malformed ({error}), or has no Content-Disposition with a name"
        raise InvalidInput(f"part {len(parts)} of the form {problem}") from None
    if parser.state != MultipartState.END:
        raise InvalidInput("the multipart form is cut short: it has no closing boundary")
    return parts


def header_parameter(header: bytes, name: str, encoding: str) -> str:
    """Return a header's parameter, or "". Unlike python-multipart, `email` also reads the `name*=` form."""
    message = email.message.Message()
    try:
        message["content-type"] = header[:_MAX_HEADER_BYTES].decode(encoding, "replace")
        return email.utils.collapse_rfc2231_value(message.get_param(name, ""))
    except (ValueError, TypeError):
        return ""


def _input_value(name: str, data: bytes, field: Field | None) -> Any:
    if field is not None and (field.kind == "bytes" or field.kind in MEDIA):
        # A browser sends an empty file for a field in which no file was chosen.
        return None if not data and field.nullable and field.kind in MEDIA else data
    if field is None or (field.kind == "tensor" and field.datatype == "BYTES"):
        try:
            data.decode()
        except UnicodeDecodeError:
            return data
    if field is not None and field.datatype == "BYTES" and field.kind != "json":
        return _text(name, data)
    return None if not data and (field is None or field.nullable) else literal(name, data)


def literal(name: str, data: bytes) -> Any:
    """Read a value as JSON, or else as plain text. Validation against the signature comes later."""
    text = _text(name, data)
    if text.lstrip().startswith(("[", "{")):
        try:
            return decode_any(text.encode())
        except InvalidInput as error:
            raise InvalidInput(f"{show(name)}: {error}") from None
    try:
        value = json.loads(text.lower() if text.lower() in ("true", "false") else text)
    except ValueError:
        return text
    return decode_any(text.encode()) if isinstance(value, str) else value


def _text(name: str, data: bytes) -> str:
    try:
        return to_text(data)
    except UnicodeDecodeError:
        raise InvalidInput(f"{show(name)}: expected UTF-8 text, got {show(data, 30)}") from None
