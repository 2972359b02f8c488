"""The bodies that the JSON routes also take: a multipart form, a file as it is, and CSV."""

import asyncio
import re

from inferry.core.errors import InvalidInput, Unsupported, show
from inferry.core.request import Request
from inferry.core.signature import Signature
from inferry.core.tensors import Buffer
from inferry.net.exchange import Exchange
from inferry.wire import forms

_CSV_TYPES = re.compile(rb"\s*(text/csv|application/csv|text/tab-separated-values)\s*(;|$)", re.IGNORECASE)
#: Lines of text, the first of which is no JSON.
_LIKE_CSV = re.compile(rb"(?!(\xef\xbb\xbf|\xff\xfe|\xfe\xff)?[\s\0]*[{\[])[^\r\n]*[\r\n]+[^\r\n]")


def read_upload(exchange: Exchange, body: Buffer, signature: Signature) -> Request | None:
    """`None` if the body is to be read as JSON."""
    if not body or forms.is_json(body):
        return None
    query = exchange.target.partition(b"?")[2]
    return forms.upload(body, exchange.headers.get(b"content-type", b""), query, signature)


def is_csv(exchange: Exchange, body: Buffer) -> bool:
    """curl labels a file as a form unless told otherwise, so the body itself counts too."""
    labelled = _CSV_TYPES.match(exchange.headers.get(b"content-type", b""))
    return bool(_LIKE_CSV.match(body) or (labelled and not forms.is_json(body)))


async def read_csv(exchange: Exchange, body: Buffer, signature: Signature) -> Request:
    """On a thread, since a table may be large, and the first also has pyarrow imported."""

    def read() -> Request:
        try:
            from inferry.tables import body as table
        except ModuleNotFoundError:
            raise Unsupported(
                "the body is not JSON, and CSV needs pyarrow; run: pip install 'inferry[batch]'"
            ) from None
        try:
            return table.read(body, exchange.headers.get(b"content-type", b""), signature)
        except InvalidInput as error:
            raise InvalidInput(f"the body, read as CSV: {error}") from None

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
