"""Parses the URLs of object storage. A URL may hold credentials, so only its redacted form is ever shown."""

import dataclasses
import re
from typing import Literal, Self
from urllib.parse import unquote

from inferry.core.errors import LoadError

_URL = re.compile(r"(?P<scheme>[a-z][a-z0-9]*)://(?P<rest>[^?]*)(?:\?(?P<query>.*))?", re.IGNORECASE | re.DOTALL)
_BUCKET = r"(?P<bucket>[\w.-]+)"
_KEY = r"(?:/(?P<key>.*))?"
_AZURE_HOST = r"(?P<account>\w+)\.(?:blob|dfs)\.core\.windows\.net"
_HOST = r"(?:[\w.-]+|\[[0-9a-fA-F:]+\])"
_LOOPBACK = r"(?:localhost|127(?:\.\d+){3}|\[::1\])"
_USER = r"(?:(?P<user>[^/]*)@)?"

Provider = Literal["s3", "gcs", "azure", "http"]

#: Each form is the schemes, the provider, and a pattern for the text between `://` and the query. The first match wins.
_FORMS: tuple[tuple[str, Provider, str], ...] = (
    ("s3 s3a", "s3", rf"(?P<endpoint>https?://{_HOST}(?::\d+)?|{_HOST}:\d+)/{_BUCKET}{_KEY}"),
    ("s3 s3a", "s3", _BUCKET + _KEY),
    ("gs", "gcs", _BUCKET + _KEY),
    ("az abfs abfss", "azure", rf"{_BUCKET}(?:@{_AZURE_HOST})?{_KEY}"),
    ("as", "azure", rf"(?P<account>\w+)(?:\.blob\.core\.windows\.net)?/{_BUCKET}{_KEY}"),
    ("https", "azure", rf"{_AZURE_HOST}/{_BUCKET}{_KEY}"),
    ("https", "http", rf"{_USER}{_HOST}(?::\d+)?/(?P<key>.*[^/])"),
    ("http", "http", rf"{_USER}{_LOOPBACK}(?::\d+)?/(?P<key>.*[^/])"),
)
_EXPECTED = {
    "s3": "s3://BUCKET/PATH or s3://HOST:PORT/BUCKET/PATH",
    "gs": "gs://BUCKET/PATH",
    "az": "az://CONTAINER/PATH",
    "as": "as://ACCOUNT/CONTAINER/PATH",
    **dict.fromkeys(("abfs", "abfss"), "abfss://CONTAINER@ACCOUNT.dfs.core.windows.net/PATH"),
    "https": "the URL of one file, such as https://HOST/model.onnx",
    "http": "https://, since http:// can be altered on the way and is accepted only for a file on localhost",
}


@dataclasses.dataclass(frozen=True)
class StorageUrl:
    """An object or a prefix in a bucket, or one file on a web server. `str` and `repr` show no credentials."""

    provider: Provider
    #: The URL up to the key, without credentials and without a final slash.
    base: str
    key: str
    bucket: str = ""
    account: str = ""
    endpoint: str = ""
    #: The text of the URL that follows the base, as it was given. Only a web server needs it.
    raw_path: str = ""
    query: str = dataclasses.field(default="", repr=False)
    user: str = dataclasses.field(default="", repr=False)

    def __str__(self) -> str:
        return f"{self.base}/{self.key}".removesuffix("/")

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2] or self.bucket

    @property
    def parent(self) -> Self:
        return dataclasses.replace(self, key=self.key.rpartition("/")[0])

    def __truediv__(self, path: str) -> Self:
        return dataclasses.replace(self, key=f"{self.key}/{path}".strip("/"))


def is_url(path: object) -> bool:
    return (
        isinstance(path, str) and _URL.fullmatch(path) is not None and not path.startswith(("hf:", "models:", "runs:"))
    )


def redact(path: str) -> str:
    """Return a URL without its query, user and password. Any other path is returned as it is."""
    if not is_url(path):
        return path
    try:
        return str(parse_url(path))
    except LoadError:
        return _redact_malformed(path)


def parse_url(text: str) -> StorageUrl:
    """Raises `LoadError` if the text is not a URL of a supported form."""
    shown = _redact_malformed(text)
    if url := _URL.fullmatch(text):
        for schemes, provider, pattern in _FORMS:
            if url["scheme"].lower() in schemes.split() and (match := re.fullmatch(pattern, url["rest"], re.DOTALL)):
                return _from_match(url["scheme"].lower(), provider, match, url["query"] or "", shown)
    expected = _EXPECTED.get(text.partition(":")[0].lower(), "s3://, gs://, az://, abfss://, as:// or https://")
    advice = "; credentials belong in the environment" * ("@" in text and not text.startswith(("abfs", "http")))
    raise LoadError(f"cannot read {shown}: expected {expected}{advice}")


def is_safe_path(path: str) -> bool:
    """Return whether a relative path stays inside the folder that it is joined to, and can be shown in a log."""
    is_printable = not re.search("[\0-\x1f\x7f\ud800-\udfff]", path)
    return is_printable and not {"", ".", ".."} & {*path.split("/")}


def _from_match(scheme: str, provider: Provider, match: re.Match[str], query: str, shown: str) -> StorageUrl:
    parts = {name: value or "" for name, value in match.groupdict().items()}
    if query and provider in ("s3", "gcs"):
        raise LoadError(f"cannot read {shown}: a {scheme}:// URL takes no query; a presigned URL begins with https://")
    raw_path, user, endpoint = parts["key"], parts.get("user", ""), parts.get("endpoint", "")
    key = (unquote(raw_path) if scheme.startswith("http") else raw_path).rstrip("/")
    if key and not is_safe_path(key.rpartition("/")[2] if provider == "http" else key):
        raise LoadError(f"cannot read {shown!a}: its path has '.', '..', an empty part or a control character")
    start = match.string[: len(match.string) - len(raw_path)].removeprefix(f"{user}@")
    if endpoint and "://" not in endpoint:
        endpoint = f"http://{endpoint}"  # Triton reads s3://HOST:PORT in the same way.
    bucket, account = parts.get("bucket", ""), parts.get("account", "")
    return StorageUrl(
        provider, f"{scheme}://{start.rstrip('/')}", key, bucket, account, endpoint, raw_path, query, user
    )


def _redact_malformed(text: str) -> str:
    """A password may hold any character, so everything before the last `@` is removed."""
    scheme, _, rest = text.partition("://")
    before_query = rest.partition("?")[0]
    return f"{scheme}://{before_query.rpartition('@')[2] if before_query.count('@') == rest.count('@') else '...'}"
