"""URLs of object storage, requirements, the keys file and the prediction log."""

import tempfile
from pathlib import Path

from fuzz.registry import target
from inferry.batch.replay import Replay
from inferry.core import requirements
from inferry.core.signature import Field, Signature
from inferry.routing.keys_file import KeysFile
from inferry.storage import urls
from inferry.tables.layout import Choices

_LINE = (
    b'{"time":"2027-01-31T12:00:00Z","id":"a","model":"m","version":"1","row":%d,"inputs":{"x":[0.5,null],'
    b'"file":{"b64":"aGk="}},"outputs":{"y":1},"options":{"k":2},"datatypes":{"x":"FP32"}}\n'
)


def _read_as_file(data, read):
    with tempfile.TemporaryDirectory() as scratch:
        (path := Path(scratch, "file")).write_bytes(data)
        return read(path)


@target(
    b"s3://bucket/models/a.onnx",
    b"as://account/container/m",
    b"https://example.com/a%20b.pkl?sig=x",
    b"s3://http://host:9000/b/m",
)
def storage_url(data):
    text = data.decode(errors="replace")
    urls.redact(text)
    if urls.is_url(text):
        assert ".." not in urls.parse_url(text).key.split("/")


@target(b"numpy>=1.2 ; os_name != '' # why\n-r file\n--index-url https://a:b@example.com\npandas==2.* \\\n --hash=x\n")
def requirements_file(data):
    _read_as_file(data, requirements.read)


@target(b'[a]\nkey = ["x", "y"]\nmodels = ["m-*", "[!b]?"]\nrequests_per_second = 2.5\n')
def keys_file(data):
    _read_as_file(data, KeysFile)


@target(_LINE % 0 + _LINE % 1 + _LINE % 0)
def prediction_log(data):
    """Every line is either replayed or rejected."""
    signature = Signature("predict", (Field("x"), Field("file", "bytes")), ())
    chunks = _read_as_file(data, lambda path: list(Replay([path], signature, Choices()).chunks()))
    assert sum(len(rows) + len(rejects) for rows, rejects in chunks) == data.count(b"\n") + (data[-1:] not in b"\n")
