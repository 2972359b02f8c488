"""The bodies that the JSON routes also take: a multipart form, and a file as it is."""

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
