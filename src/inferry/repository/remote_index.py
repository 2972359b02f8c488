"""An index of the models under a URL. It only lists objects, and `remote_files.py` downloads them."""

import contextlib
import dataclasses
import functools
import time
from collections import defaultdict
from collections.abc import Callable, Collection
from pathlib import PurePosixPath

from inferry.core.logs import logger
from inferry.repository import remote_names as names
from inferry.repository.discovery import HIDDEN, VERSION
from inferry.repository.files import is_ignored
from inferry.repository.settings_file import SETTINGS_FILE
from inferry.storage.bucket import Bucket
from inferry.storage.cache import Cache, Lease
from inferry.storage.listings import Listings
from inferry.storage.objects import AccessDenied, Files, NoSuchObject, ObjectInfo, UnsafeKey
from inferry.storage.urls import StorageUrl, is_safe_path

#: A folder that cannot be listed because of an unsafe key gets one entry of this name, with the error as its ETag.
_UNLISTED = "\0unlisted"


@dataclasses.dataclass(frozen=True)
class RemoteModel:
    """A model in object storage, as it was listed. Two are equal if their objects are."""

    name: str
    url: StorageUrl
    is_folder: bool
    #: A folder's paths are relative to it. A single-file model has its file and its settings file.
    files: Files = dataclasses.field(repr=False, hash=False)
    index: "RemoteIndex" = dataclasses.field(repr=False, compare=False)

    def __str__(self) -> str:
        return str(self.url)

    @functools.cached_property
    def versions(self) -> list[str]:
        """The numbered versions, highest first."""
        return names.numbered_versions(self.files) if self.is_folder else []

    def fetch(self, files: Files) -> Lease:
        """Download some of the model's files. The model's file or folder is `url.name` in the lease's folder."""
        for path, info in self.files.items():
            if path.endswith(_UNLISTED):
                raise UnsafeKey(info.etag)
        paths = {f"{self.url.name}/{path}": info for path, info in files.items()} if self.is_folder else files
        return self.index.cache.fetch(self.index.bucket, self.url, paths)


class RemoteIndex:
    """The models under one URL, which is a repository, a model's folder or a model's file.

    Its methods may be called from any thread. Only the constructor raises if the store fails. Later, the last listing
    stands in for a new one, so that a failure never looks like the removal of a model.
    """

    def __init__(self, url: StorageUrl, cache: Cache, *, only_folders: bool = False) -> None:
        self.url, self.cache, self.bucket = url, cache, Bucket(url, cache.is_closed)
        #: Every name that a model here has had.
        self.past_names: set[str] = set()
        self.only_folders = only_folders
        self._listings = Listings(cache, f"{self.bucket.identity} {url.key}")
        self._not_models: set[RemoteModel] = set()
        self._warning = ""
        #: The time of the last scan or look-up. The single-file models of one scan share the listing of their folder.
        self._looked_at = time.monotonic()
        self._listed = self._listings.get("", self._list_file_or_folder)
        # These are decided once, so that a stray object cannot turn a repository into a single model.
        self._is_file = url.name in self._listed and self._listed[url.name].key == url.key
        self.is_repository = not self._is_file and (only_folders or not names.is_model_folder(self._listed))
        self._models = self._group(self._listed)

    def scan(self, *, relist: bool = True) -> list[RemoteModel]:
        """Return all the models. Without `relist`, return those of the last listing, and make no request."""
        if relist:
            self._looked_at = time.monotonic()
            listed = self._listings.get("", self._list_file if self._is_file else self._list_tree)
            if listed is not self._listed:  # Otherwise the listing has failed, and `find` may know better.
                self._listed, self._models = listed, self._group(listed)
        return [model for models in list(self._models.values()) for model in models if model not in self._not_models]

    def find(self, name: str) -> list[RemoteModel]:
        """List the models of this name afresh, with a number of requests that does not depend on the other models."""
        if not self.is_repository:
            is_its_name = name == (PurePosixPath(self.url.name).stem if self._is_file else self.url.name)
            return self.scan() if is_its_name else []
        if "/" in name or len(name) > 255 or name.startswith(HIDDEN) or not is_safe_path(name):
            return []
        self._looked_at = time.monotonic()
        known = {
            f"{name}/" * model.is_folder + path: info
            for model in self._models.get(name, ())
            for path, info in model.files.items()
        }
        listed = self._listings.read_or(functools.partial(self._list_named, name, known), known)
        if listed is not known:  # A restart while the store is down must not go back to older files.
            self._listed = self._listings.amend("", known, listed)
        if models := self._group(listed).get(name, []):
            self._models[name] = models
        else:
            self._models.pop(name, None)
        return [model for model in models if model not in self._not_models]

    def possible_names(self) -> Collection[str]:
        """Return the names of the models, and perhaps others, without a request."""
        return self._models.keys()

    def log_skipped(self, log: Callable[[str], None]) -> None:
        """Say why each loose file that could be a model is not served."""
        for name in self._listed if self.is_repository else ():
            if "/" not in name and self.only_folders and names.is_model_file(name):
                log(f"{name} is not served: in a --model-repository, each model is a folder")
            elif "/" not in name and names.may_be_model_file(name) and not names.is_model_file(name):
                log(f"{name} is not served: in object storage, a model with this suffix needs a folder of its own")

    def exclude(self, model: RemoteModel) -> None:
        """Leave out something that its download has shown not to be a model, until its objects change."""
        self._not_models = {each for each in self._not_models if each.url != model.url} | {model}

    def neighbours(self, model: RemoteModel, folder: str = "") -> Files:
        """Return the entries beside a single-file model, or all the objects in a folder beside it."""
        if self.url.provider == "http":
            return {}
        read = functools.partial(
            self.bucket.list_all if folder else self.bucket.list_level, (model.url.parent / folder).key
        )
        try:
            return self._listings.get(f"beside/{folder}", read, reuse_since=self._looked_at)
        except (AccessDenied, UnsafeKey):  # The model may need none of them, and says so itself if it does.
            return {}

    def _list_file_or_folder(self) -> Files:
        if self.url.provider == "http":
            return self._list_file(must_exist=True)
        if names.may_be_model_file(self.url.name) and self.url.key:  # Credentials may allow a read but no listing.
            return self._list_file() or self._list_tree() or self._list_file(must_exist=True)
        return self._list_tree() or (self._list_file() if self.url.key else {})

    def _list_file(self, *, must_exist: bool = False) -> Files:
        try:
            files = {self.url.name: self.bucket.describe(self.url.key)}
        except NoSuchObject:
            if must_exist or self.url.provider == "http":
                raise
            return {}
        if self.url.provider == "http":
            return files
        if not (files[self.url.name].size or names.may_be_model_file(self.url.name)):  # It is an empty folder.
            return {}
        for name in (f"{PurePosixPath(self.url.name).stem}.toml", SETTINGS_FILE):
            with contextlib.suppress(NoSuchObject, AccessDenied):  # Without the right to list, S3 denies a missing key.
                files[name] = self.bucket.describe((self.url.parent / name).key)
        if SETTINGS_FILE in files:  # As on disk, that file applies only to a model that is alone in its folder.
            others = {*filter(names.is_model_file, self.bucket.list_level(self.url.parent.key))} - {self.url.name}
            if self.url.name != "model.py" and any(names.suffix_of(name) != ".py" for name in others):
                del files[SETTINGS_FILE]
        return files

    def _list_tree(self) -> Files:
        """One unsafe key fails a whole listing, so then the parts that do not have it are listed."""
        try:
            return self.bucket.list_all(self.url.key)
        except UnsafeKey:
            pass
        try:
            level = self.bucket.list_level(self.url.key)
        except UnsafeKey as error:  # The key begins with `../`, `./` or `/`, which all sort before `0`.
            if self._warning != str(error):
                self._warning = str(error)
                logger.warning("%s. Until then, the names that sort before '0' are skipped", error)
            return self.bucket.list_all(self.url.key, after="0")
        files = {name: info for name, info in level.items() if not name.endswith("/")}
        for folder in level.keys() - files.keys():
            files |= self._list_folder(folder.removesuffix("/"))
        return files

    def _list_folder(self, name: str) -> dict[str, ObjectInfo]:
        key = (self.url / name).key
        try:
            return {f"{name}/{path}": info for path, info in self.bucket.list_all(key).items()}
        except UnsafeKey as error:
            return {f"{name}/{_UNLISTED}": ObjectInfo(key, 0, str(error), 0)}

    def _list_named(self, name: str, known: Files) -> Files:
        """List the folder of this name, and the files that have it as their stem."""
        files = self._list_folder(name)
        loose = [path for path in known if "/" not in path]
        if loose:
            for path in {*loose, f"{name}.toml"}:
                with contextlib.suppress(NoSuchObject):
                    files[path] = self.bucket.describe((self.url / path).key)
        if not (files or self.only_folders):
            with contextlib.suppress(UnsafeKey):
                following = self.bucket.list_next(self.url.key, after=f"{name}.")
                files = {path: info for path, info in following.items() if path.rpartition(".")[0] == name}
        return files

    def _group(self, listed: Files) -> dict[str, list[RemoteModel]]:
        """Return the models in a listing, by name."""
        if self._is_file:
            models = [RemoteModel(PurePosixPath(self.url.name).stem, self.url, False, listed, self)]
        elif self.is_repository:
            models = self._models_in(listed)
        else:
            models = [RemoteModel(self.url.name, self.url, True, _without_ignored(listed), self)]
        by_name = defaultdict(list)
        for model in models if listed else ():
            by_name[model.name].append(model)
        self.past_names.update(by_name)
        return dict(by_name)

    def _models_in(self, listed: Files) -> list[RemoteModel]:
        models, folders = [], defaultdict[str, dict[str, ObjectInfo]](dict)
        for path, info in listed.items():
            entry, slash, rest = path.partition("/")
            if entry.startswith(HIDDEN):
                continue
            if slash:
                folders[entry][rest] = info
            elif names.is_model_file(entry) and not self.only_folders:
                stem = entry.rpartition(".")[0]
                files = {each: listed[each] for each in (entry, f"{stem}.toml") if each in listed}
                models.append(RemoteModel(stem, self.url / entry, False, files, self))
        for name, contents in folders.items():
            if _UNLISTED in (files := _without_ignored(contents)) or names.may_hold_model(files):
                models.append(RemoteModel(name, self.url / name, True, files, self))
        return models


def _without_ignored(files: Files) -> dict[str, ObjectInfo]:
    """Drop dotfiles, logs and the like, and the marker of an empty version folder, which would become a file."""
    return {
        path: info
        for path, info in files.items()
        if not any(map(is_ignored, path.split("/"))) and (info.size or not VERSION.fullmatch(path))
    }
