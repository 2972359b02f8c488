"""Requests whose values are text and files: a multipart form, a raw body with a query, a command line."""

import email.message
import email.utils
import json
import re
from collections.abc import Iterable
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

from inferry.core.binding import bind, sole_input
from inferry.core.errors import InvalidInput, TooLarge, show
from inferry.core.media import MEDIA
from inferry.core.request import Request, is_control
from inferry.core.signature import Field, Signature
from inferry.core.tensors import Buffer
from inferry.wire.json import decode_any

MAX_PARTS = 1024
_MAX_PART_HEAD = 4096
#: With a byte-order mark or in UTF-16 too.
_JSON_OBJECT = re.compile(rb"(?:\xef\xbb\xbf|\xff\xfe|\xfe\xff)?[\s\0]*\{")


class Part(NamedTuple):
    """One part of a multipart form."""

    name: str
    data: bytes
    is_file: bool
    content_type: bytes


def is_json(body: Buffer) -> bool:
    """Clients label their bodies in any way, or not at all, so the first bytes decide."""
    return _JSON_OBJECT.match(body) is not None


def is_multipart(content_type: bytes) -> bool:
    return _media_type(content_type) == b"multipart/form-data"


def is_file_for_input(content_type: bytes, signature: Signature) -> bool:
    """Whether a body of this type, if it is neither JSON nor a form, is a file for the model's one input."""
    kind = sole.kind if (sole := sole_input(signature)) else None
    return kind in MEDIA or (kind == "bytes" and _media_type(content_type) == b"application/octet-stream")


def _media_type(content_type: bytes) -> bytes:
    return content_type.partition(b";")[0].strip().lower()


def upload(body: Buffer, content_type: bytes, query: bytes, signature: Signature) -> Request | None:
    """A multipart form, or a file for the model's one input with its options in the query. `None` if it is neither."""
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
    quoted = parse_qsl(query.decode("latin-1"), keep_blank_values=True, encoding="latin-1")  # A character a byte.
    return [(name.encode("latin-1").decode(errors="replace"), value.encode("latin-1")) for name, value in quoted]


def read_values(pairs: Iterable[tuple[str, bytes]], signature: Signature) -> tuple[dict[str, Any], dict[str, Any]]:
    """Inputs and parameters, each read as its declared type. A name that is repeated gives several rows."""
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
        whole = len(values) == 1 and isinstance(values[0], list) and (field is None or field.kind != "json")
        inputs[name] = values[0] if whole else values
    return inputs, parameters


def read_multipart(body: bytes, content_type: bytes) -> list[Part]:
    boundary = header_parameter(content_type, "boundary", "latin-1").encode("latin-1", "replace")
    if not boundary:
        raise InvalidInput("a multipart form needs a boundary in its Content-Type")
    pieces = (b"\r\n" + body).split(b"\r\n--" + boundary, MAX_PARTS + 1)[1:]
    parts: list[Part] = []
    for piece in pieces:
        if piece.startswith(b"--"):
            return parts
        if len(parts) == MAX_PARTS:
            raise TooLarge(f"the form has over {MAX_PARTS} parts")
        end = piece.find(b"\r\n\r\n", 0, _MAX_PART_HEAD)
        disposition = re.search(rb"\r\ncontent-disposition:([^\r\n]*)", piece[: max(end, 0)], re.IGNORECASE)
        if not disposition or not (name := header_parameter(disposition[1], "name", "utf-8")):
            raise InvalidInput(f"part {len(parts)} of the form has no Content-Disposition with a name")
        own_type = re.search(rb"\r\ncontent-type:([^\r\n]*)", piece[:end], re.IGNORECASE)
        is_file = bool(header_parameter(disposition[1], "filename", "utf-8"))
        parts.append(Part(name, piece[end + 4 :], is_file, own_type[1] if own_type else b""))
    raise InvalidInput("the multipart form is cut short: it has no closing boundary")


def header_parameter(header: bytes, name: str, encoding: str) -> str:
    message = email.message.Message()
    try:
        message["content-type"] = header[:_MAX_PART_HEAD].decode(encoding, "replace")
        return email.utils.collapse_rfc2231_value(message.get_param(name, ""))
    except (ValueError, TypeError):
        return ""


def _input_value(name: str, data: bytes, field: Field | None) -> Any:
    if field is not None and (field.kind == "bytes" or field.kind in MEDIA):
        # A browser sends a file that was not chosen as an empty one.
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
    """JSON, or else plain text, which the signature's check then takes or refuses."""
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
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InvalidInput(f"{show(name)}: expected UTF-8 text, got {show(data, 30)}") from None
