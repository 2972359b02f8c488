"""The description of stored objects, and the errors of a store."""

from collections.abc import Mapping
from typing import TypeAlias

import msgspec

from inferry.core.errors import LoadError


class ObjectInfo(msgspec.Struct, frozen=True, array_like=True):
    """One object as it was listed."""

    key: str
    size: int
    etag: str
    #: In seconds since the epoch. It is 0 if a web server does not say.
    modified_at: int


#: Objects by their relative paths.
Files: TypeAlias = Mapping[str, ObjectInfo]


class StorageError(LoadError):
    """A store has refused a request, or its response cannot be used."""


class RequestCancelled(LoadError):
    """A request was given up because its result is no longer needed. The store is not at fault."""


class StoreUnavailable(StorageError):
    """A store cannot be reached, or has failed. The same request may succeed later."""


class AccessDenied(StorageError):
    """A store has refused the credentials."""


class NoSuchObject(StorageError):
    """An object or its bucket does not exist."""


class UnsafeKey(StorageError):
    """A listing has a key that cannot be a path inside a folder, such as `../x`."""


class CacheFull(StorageError):
    """A download would fit in the cache if fewer of its files were in use."""
