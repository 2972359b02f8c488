"""Lists, downloads and uploads objects. obstore is imported by the first URL, so a server without one does not pay."""

import contextlib
import hashlib
import re
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, TypeVar

from inferry.core.errors import LoadError
from inferry.storage.cancellation import run_cancellable
from inferry.storage.objects import AccessDenied, NoSuchObject, ObjectInfo, StorageError, StoreUnavailable, UnsafeKey
from inferry.storage.urls import StorageUrl

if TYPE_CHECKING:
    from obstore import GetOptions, ListStream, ObjectMeta

_T = TypeVar("_T")
_CHUNK_BYTES = 4 << 20
_UPLOAD_PART_BYTES = 16 << 20
_MD5_ETAG = re.compile(r'"?([0-9a-f]{32})"?')
#: This stands in for the ETag of a file with neither an ETag nor a date, so that each process downloads it afresh.
_NO_ETAG = f"W/{secrets.token_hex(8)}"
_ERROR_BY_STATUS: dict[str, type[StorageError]] = {"401": AccessDenied, "403": AccessDenied, "404": NoSuchObject}


class Bucket:
    """The bucket, container or web server of a URL. Its methods block, and may be called from any thread.

    They raise `StorageError`, whose message has no credentials. A listing is keyed by paths relative to its prefix.
    """

    def __init__(self, url: StorageUrl, is_closed: Callable[[], bool] = lambda: False) -> None:
        """Once `is_closed` returns true, listings and look-ups raise `RequestCancelled`."""
        try:
            from inferry.storage import providers
        except ModuleNotFoundError:
            raise LoadError(f"{url} needs obstore; run: pip install 'inferry[storage]'") from None
        self._url, self._is_closed = url, is_closed
        with self._errors("read", url.key):
            self._store, endpoint = providers.connect(url)
        #: This tells the bucket from all others. A web server's query is part of it, since it may select the file.
        query = url.query * (url.provider == "http")
        self.identity = hashlib.sha256(ascii((url.base, endpoint, query)).encode()).hexdigest()

    def describe(self, key: str, verb: str = "read") -> ObjectInfo:
        """An error says that the object could not be used for `verb`."""
        if self._url.provider == "http":  # A presigned URL allows only GET. The body is not read.
            return _info(self._request(verb, key, lambda: self._store.get("").meta), key)
        return _info(self._request(verb, key, lambda: self._store.head(key)), key)

    def list_all(self, prefix: str, after: str = "") -> dict[str, ObjectInfo]:
        """Return the objects under a prefix, or only those whose relative paths sort after `after`."""
        return _relative(prefix, self._request("list", prefix, lambda: self._list(prefix, after).collect()))

    def list_next(self, prefix: str, after: str) -> dict[str, ObjectInfo]:
        """Return the first few objects whose relative paths sort after `after`. This takes one request."""
        return _relative(prefix, self._request("list", prefix, lambda: next(self._list(prefix, after), ())))

    def list_level(self, prefix: str) -> dict[str, ObjectInfo]:
        """Return the objects directly under a prefix, and an empty entry `NAME/` for each folder."""
        level = self._request("list", prefix, lambda: self._store.list_with_delimiter(prefix or None))
        folders = {f"{key.rpartition('/')[2]}/": ObjectInfo(key, 0, "", 0) for key in level["common_prefixes"]}
        return _relative(prefix, level["objects"]) | folders

    def download(self, info: ObjectInfo, file: IO[bytes], is_cancelled: Callable[[], bool]) -> None:
        """Write the object as it was listed, or raise. After an error the file must be discarded."""
        size, digest = 0, hashlib.md5(usedforsecurity=False)
        chunks = self._chunks(info)
        while (chunk := run_cancellable(lambda: next(chunks, None), is_cancelled)) is not None:
            if (size := size + len(chunk)) > info.size:
                break
            digest.update(chunk)
            file.write(chunk)
        if size != info.size:
            raise StoreUnavailable(f"cannot download {self._show(info.key)}: expected {info.size} bytes, got {size}")
        md5 = _MD5_ETAG.fullmatch(info.etag) if self._url.provider in ("s3", "gcs") else None
        if md5 and md5[1] != digest.hexdigest() and not self._has_opaque_etag(info.key):
            raise StorageError(f"cannot download {self._show(info.key)}: its content does not match its MD5 checksum")

    def upload(self, key: str, file: Path) -> None:
        """The object appears only when all of it has arrived."""
        part_bytes = max(_UPLOAD_PART_BYTES, file.stat().st_size // 9000)  # S3 takes at most 10,000 parts.
        with self._errors("write", key):
            self._store.put(key, file, chunk_size=part_bytes, max_concurrency=4)

    def delete(self, key: str) -> None:
        with self._errors("delete", key):
            self._store.delete(key)

    def _request(self, verb: str, key: str, call: Callable[[], _T]) -> _T:
        with self._errors(verb, key):
            return run_cancellable(call, self._is_closed)

    def _list(self, prefix: str, after: str) -> "ListStream[Sequence[ObjectMeta]]":
        return self._store.list(prefix or None, offset=f"{prefix}/{after}".lstrip("/") if after else None)

    def _chunks(self, info: ObjectInfo) -> Iterator[bytes]:
        if not info.size:  # It may be a folder's marker, whose real key ends in a slash.
            return
        is_strong = info.etag and not info.etag.startswith("W/")
        options: GetOptions = {"if_match": info.etag} if is_strong else {}
        with self._errors("download", info.key):
            response = self._store.get("" if self._url.provider == "http" else info.key, options=options)
            if _info(response.meta, info.key).etag.strip('"') != info.etag.strip('"'):  # A server may ignore If-Match.
                raise self._changed(info.key)
            yield from response.stream(_CHUNK_BYTES)

    def _has_opaque_etag(self, key: str) -> bool:
        """Return whether S3 gives this object an ETag that only looks like an MD5, as it does under a KMS key.

        obstore does not expose the header that says so, and so this makes a presigned request of its own.
        """
        import urllib.request

        import obstore

        from inferry.storage import providers

        if not isinstance(self._store, obstore.store.S3Store) or providers.is_anonymous_s3():
            return False
        if self._url.bucket.endswith("--x-s3"):  # This is the name of a directory bucket.
            return True
        with self._errors("check", key):
            request = urllib.request.Request(
                obstore.sign(self._store, "HEAD", key, timedelta(minutes=5)), method="HEAD"
            )
            with urllib.request.urlopen(request, timeout=providers.READ_TIMEOUT_S) as response:
                return bool(response.headers.get("x-amz-server-side-encryption", "AES256") != "AES256")

    @contextlib.contextmanager
    def _errors(self, verb: str, key: str) -> Iterator[None]:
        from obstore import exceptions

        try:
            yield
        except exceptions.PreconditionError:
            raise self._changed(key) from None
        except exceptions.InvalidPathError as error:
            unsafe = re.search(r'Path "(.*?)"[: ]', str(error), re.DOTALL)
            cause = f"the key {unsafe[1][:200]!a}" if unsafe else "a key"
            raise UnsafeKey(f"cannot {verb} {self._show(key)}: {cause} is not a safe path; rename it") from None
        except (exceptions.BaseError, OSError, ValueError) as error:
            kind, cause = _classify(error)
            raise kind(f"cannot {verb} {self._show(key)}: {cause}") from None

    def _changed(self, key: str) -> StorageError:
        return StorageError(f"cannot download {self._show(key)}: it has changed since it was listed")

    def _show(self, key: str) -> str:
        return f"{self._url.base}/{key}".removesuffix("/")


def _info(meta: "ObjectMeta", key: str) -> ObjectInfo:
    modified_at = int(meta["last_modified"].timestamp())
    return ObjectInfo(key, meta["size"], meta["e_tag"] or ("" if modified_at else _NO_ETAG), modified_at)


def _relative(prefix: str, listed: Iterable["ObjectMeta"]) -> dict[str, ObjectInfo]:
    """Drop the empty objects that consoles create as markers of folders, and any key outside the prefix."""
    start = f"{prefix}/".lstrip("/")
    files = {each["path"][len(start) :]: _info(each, each["path"]) for each in listed if each["path"].startswith(start)}
    folders = {path[: slash.start()] for path in files for slash in re.finditer("/", path)}
    return {path: info for path, info in files.items() if path and (info.size or path not in folders)}


def _classify(error: Any) -> tuple[type[StorageError], str]:
    """Return the class and a short cause for an error of obstore, which reports most failures only as text.

    That text quotes URLs and response bodies, which may hold signatures. So only known fields are taken from a
    response, and every URL is removed from any other text. The cause is the same each time that a failure repeats.
    """
    summary, _, details = str(error).partition("\n\nDebug source:")
    if status := re.search(r"status code: (\d{3})([ A-Za-z]*)", summary):
        code = re.search(r"<Code>(\w+)</Code>", summary)
        is_temporary = status[1] in ("408", "429") or status[1].startswith("5")
        kind = StoreUnavailable if is_temporary else _ERROR_BY_STATUS.get(status[1], StorageError)
        return kind, f"the store responded with {status[1]}{status[2]}{f' ({code[1]})' if code else ''}"
    cause = re.sub(r"Error performing \w+ .*? - |Generic \w+ error: |\(?\w+://\S*", "", summary)
    cause = " ".join(cause.split())[:300]
    if "HTTP error" not in summary and not isinstance(error, OSError):
        return StorageError, cause
    if certificate := re.search(r"InvalidCertificate\(\s*(\w+)", details):
        return AccessDenied, f"the server's certificate is not trusted ({certificate[1]}); see SSL_CERT_FILE"
    if re.search(r"://169\.254\.|://metadata\.google", summary):
        return (
            StoreUnavailable,
            "there are no credentials in the environment, and the metadata service does not respond",
        )
    reason = re.search(r'message: "([\w ]+)"|(TimedOut)|"(dns error)"', details)
    return StoreUnavailable, f"the connection failed ({reason[reason.lastindex or 0] if reason else cause})"
