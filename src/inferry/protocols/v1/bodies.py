"""Turns the body of a JSON route into a request. The body may be JSON, a form, a raw file, CSV or a workbook.

These functions do no I/O, so that a helper process can run them.
"""

import re
from typing import NamedTuple

from inferry.core.errors import ErrorTag, InvalidInput, Unsupported, show
from inferry.core.media import MEDIA
from inferry.core.request import Request
from inferry.core.signature import Description, Signature
from inferry.core.tensors import Buffer
from inferry.core.text import first_character
from inferry.protocols.v2 import generate_codec
from inferry.wire import forms, instances, json_arrays

_CSV_TYPES = re.compile(rb"\s*(text/csv|application/csv|text/tab-separated-values)\s*(;|$)", re.IGNORECASE)
_WORKBOOK = re.compile(rb"PK\x03\x04|\xd0\xcf\x11\xe0")
_TWO_LINES = re.compile(rb"[^\r\n]*[\r\n]+[^\r\n]")
_DELIMITER = re.compile(rb"[,;\t|]")


class Envelope(NamedTuple):
    """The parts of an HTTP request that decide how its body is read."""

    content_type: bytes
    #: The path with its query.
    target: bytes


def for_predict(body: Buffer, envelope: Envelope, description: Description) -> Request:
    signature = description.choose(None, streamed=False)
    if body[:1] != b"{":
        if (table := table_in(envelope, body, signature)) is not None:
            return _with_query_options(envelope, read_table(*table, signature), signature)
        if (request := _read_upload(envelope, body, signature)) is not None:
            return request
    if len(body) > json_arrays.LARGE and (request := instances.decode_large(body, description)) is not None:
        return _with_query_options(envelope, request, description.choose(request.parameters, streamed=False))
    message = instances.decode(body)
    signature = instances.choose_signature(message, description)
    return _with_query_options(envelope, instances.to_request(message, signature), signature)


def for_generate(body: Buffer, envelope: Envelope, description: Description, signature: Signature) -> Request:
    """Read the body of a generate route. `signature` is the method to call if the body names none."""
    request = _read_upload(envelope, body, signature)
    if request is None:
        keys = generate_codec.decode(body)
        if "method" in keys and all(field.name != "method" for field in signature.all_inputs):
            signature = description.choose(keys, streamed=True)
        request = _with_query_options(envelope, generate_codec.to_request(keys, signature), signature)
    request.parameters = {"method": signature.name, **(request.parameters or {})}
    return request


def _read_upload(envelope: Envelope, body: Buffer, signature: Signature) -> Request | None:
    """Read a form or a raw file. Return `None` if the body is to be read as JSON."""
    if not body or forms.is_json(body):
        return None
    return forms.upload(body, envelope.content_type, envelope.target.partition(b"?")[2], signature)


def table_in(envelope: Envelope, body: Buffer, signature: Signature) -> tuple[Buffer, bytes] | None:
    """Return the CSV file or workbook, with its content type, if it is the body or the only part of a form."""
    content_type = envelope.content_type
    if not body or forms.is_json(body) or forms.is_file_for_input(content_type, signature):
        return None
    if forms.is_multipart(content_type):
        return _table_in_form(body, content_type, signature)
    # curl labels a file as a form unless told otherwise, so the content of the body is examined too.
    is_table = _CSV_TYPES.match(content_type) or _WORKBOOK.match(body) or _looks_like_csv(body, signature)
    return (body, content_type) if is_table else None


def _looks_like_csv(body: Buffer, signature: Signature) -> bool:
    """Return whether the body is not JSON and has several lines or, for a tabular model, a delimiter."""
    if first_character(body) in ("{", "["):
        return False
    return bool(_TWO_LINES.match(body) or (signature.tabular and _DELIMITER.search(body)))


def _table_in_form(body: Buffer, content_type: bytes, signature: Signature) -> tuple[Buffer, bytes] | None:
    if any(
        field.kind in (*MEDIA, "bytes") or (field.kind, field.datatype) == ("tensor", "BYTES")
        for field in signature.inputs
    ):
        return None  # The file is one of the model's inputs.
    parts = forms.read_multipart(bytes(body), content_type)
    if (
        len(parts) != 1
        or not parts[0].is_file
        or [parts[0].name] == [field.name for field in signature.inputs if not field.optional]
    ):
        return None
    return parts[0].data, parts[0].content_type


def read_table(body: Buffer, content_type: bytes, signature: Signature) -> Request:
    try:
        from inferry.tables import body as table
    except ModuleNotFoundError:
        raise Unsupported("the body is not JSON, and CSV needs pyarrow; run: pip install 'inferry[batch]'") from None
    try:
        return table.read(body, content_type, signature)
    except InvalidInput as error:
        kind = "a workbook" if _WORKBOOK.match(body) else "CSV"
        raise InvalidInput(f"the body, read as {kind}: {error}").tagged(error.tags & ErrorTag.SIGNATURE) from None


def _with_query_options(envelope: Envelope, request: Request, signature: Signature) -> Request:
    """Add the options that the query gives. The query's other keys are for proxies, and are ignored."""
    if reads_query(signature) and (query := envelope.target.partition(b"?")[2]):
        names, pairs = {option.name for option in signature.options}, forms.read_query(query)
        for name in {name for name, _ in pairs} & _inputs_with_defaults(signature):
            raise InvalidInput(
                f"{show(name)} is an input, and not an option, so give it in the body and not in the query"
            )
        options = forms.read_values([pair for pair in pairs if pair[0] in names], signature)[1]
        if twice := options.keys() & (request.parameters or {}).keys():
            raise InvalidInput(f"option {show(min(twice))}: expected it once, got it in the query and in the body")
        request.parameters = {**(request.parameters or {}), **options}
    return request


def reads_query(signature: Signature) -> bool:
    return bool(signature.options or _inputs_with_defaults(signature))


def _inputs_with_defaults(signature: Signature) -> set[str]:
    return {field.name for field in signature.inputs if field.optional and not field.unused}
