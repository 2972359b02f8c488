"""The bodies that the JSON routes also take: a multipart form, and a file as it is."""

from inferry.core.errors import InvalidInput, show
from inferry.core.request import Request
from inferry.core.signature import Signature
from inferry.core.tensors import Buffer
from inferry.net.exchange import Exchange
from inferry.wire import forms


def read_upload(exchange: Exchange, body: Buffer, signature: Signature) -> Request | None:
    """`None` if the body is to be read as JSON."""
    if not body or forms.is_json(body):
        return None
    query = exchange.target.partition(b"?")[2]
    return forms.upload(body, exchange.headers.get(b"content-type", b""), query, signature)


def with_query_options(exchange: Exchange, request: Request, signature: Signature) -> Request:
    """Options may be in the query beside JSON too. Its other keys are for proxies, and are left alone."""
    if signature.options and (query := exchange.target.partition(b"?")[2]):
        names = {option.name for option in signature.options}
        options = forms.read_values([pair for pair in forms.read_query(query) if pair[0] in names], signature)[1]
        if twice := options.keys() & (request.parameters or {}).keys():
            raise InvalidInput(f"option {show(min(twice))}: expected it once, got it in the query and in the body")
        request.parameters = {**(request.parameters or {}), **options}
    return request
