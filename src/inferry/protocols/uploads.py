"""The bodies that the JSON routes also take: a multipart form, a file as it is, CSV and a workbook."""

import asyncio
import re

from inferry.core.errors import InvalidInput, Unsupported, show
from inferry.core.media import MEDIA
from inferry.core.request import Request
from inferry.core.signature import Signature
from inferry.core.tensors import Buffer
from inferry.net.exchange import Exchange
from inferry.wire import forms

_CSV_TYPES = re.compile(rb"\s*(text/csv|application/csv|text/tab-separated-values)\s*(;|$)", re.IGNORECASE)
_WORKBOOK = re.compile(rb"PK\x03\x04|\xd0\xcf\x11\xe0")
_NOT_JSON = rb"(?!(\xef\xbb\xbf|\xff\xfe|\xfe\xff)?[\s\0]*[{\[])"
#: A workbook, or lines of text of which the first is not JSON.
_LIKE_TABLE = re.compile(_WORKBOOK.pattern + rb"|" + _NOT_JSON + rb"[^\r\n]*[\r\n]+[^\r\n]")
_LIKE_ONE_ROW = re.compile(_NOT_JSON + rb"[^,;\t|]*[,;\t|]")


def read_upload(exchange: Exchange, body: Buffer, signature: Signature) -> Request | None:
    """`None` if the body is to be read as JSON."""
    if not body or forms.is_json(body):
        return None
    query = exchange.target.partition(b"?")[2]
    return forms.upload(body, exchange.headers.get(b"content-type", b""), query, signature)


def table_in(exchange: Exchange, body: Buffer, signature: Signature) -> tuple[Buffer, bytes] | None:
    """The CSV file or workbook that the body is, or that is the only part of its form, with its content type."""
    content_type = exchange.headers.get(b"content-type", b"")
    if not body or forms.is_json(body) or forms.is_file_for_input(content_type, signature):
        return None
    if forms.is_multipart(content_type):
        return _table_in_form(body, content_type, signature)
    # curl labels a file as a form unless told otherwise, so the body itself counts too.
    is_one_row = signature.tabular and _LIKE_ONE_ROW.match(body)
    return (body, content_type) if _CSV_TYPES.match(content_type) or _LIKE_TABLE.match(body) or is_one_row else None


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


async def read_table(body: Buffer, content_type: bytes, signature: Signature) -> Request:
    """On a thread, since a table may be large, and the first also has pyarrow imported."""

    def read() -> Request:
        try:
            from inferry.tables import body as table
        except ModuleNotFoundError:
            raise Unsupported(
                "the body is not JSON, and CSV needs pyarrow; run: pip install 'inferry[batch]'"
            ) from None
        try:
            return table.read(body, content_type, signature)
        except InvalidInput as error:
            kind = "a workbook" if _WORKBOOK.match(body) else "CSV"
            raise InvalidInput(f"the body, read as {kind}: {error}") from None

    return await asyncio.to_thread(read)


def with_query_options(exchange: Exchange, request: Request, signature: Signature) -> Request:
    """Options may be in the query beside JSON too. Its other keys are for proxies, and are left alone."""
    if signature.options and (query := exchange.target.partition(b"?")[2]):
        names = {option.name for option in signature.options}
        options = forms.read_values([pair for pair in forms.read_query(query) if pair[0] in names], signature)[1]
        if twice := options.keys() & (request.parameters or {}).keys():
            raise InvalidInput(f"option {show(min(twice))}: expected it once, got it in the query and in the body")
        request.parameters = {**(request.parameters or {}), **options}
    return request
