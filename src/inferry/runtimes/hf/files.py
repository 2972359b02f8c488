"""The files of a model, in a folder or in a repository on the hub."""

import contextlib
import functools
import json
import re
from pathlib import Path
from typing import Any

from inferry.core.errors import LoadError
from inferry.core.text import decode
from inferry.runtimes.base import require

_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")


class ModelFiles:
    """Downloads a file when it is first asked for. Without the hub, the files are those in the hub's cache."""

    def __init__(self, source: str, revision: str | None = None) -> None:
        self.source, self.revision = source, revision
        self._folder = Path(source) if Path(source).is_dir() else None
        #: The files that are not in the cache, and that the hub could not be asked for.
        self.unknown: set[str] = set()
        self._paths: dict[str, Path | None] = {}

    def path(self, name: str) -> Path | None:
        """Return `None` if there is no such file. Raises `OSError` if there is no such repository."""
        if name not in self._paths:
            self._paths[name] = self._download(name) if self._folder is None else self._folder / name
        return path if (path := self._paths[name]) is not None and path.is_file() else None

    def json(self, name: str) -> Any:
        """Return a file's content, or an empty dict if there is no such file."""
        try:
            return {} if (path := self.path(name)) is None else json.loads(decode(path.read_bytes()))
        except ValueError as error:
            raise LoadError(f"{name} is not valid JSON: {error}") from None

    @functools.cached_property
    def card(self) -> dict[str, Any]:
        """The metadata at the top of `README.md`."""
        yaml, path = require("yaml", "hf"), self.path("README.md")
        header = re.match(r"\s*---\n(.*?)\n---", decode(path.read_bytes()), re.DOTALL) if path else None
        with contextlib.suppress(yaml.YAMLError):
            if header and isinstance(metadata := yaml.safe_load(header[1]), dict):
                return metadata
        return {}

    @functools.cached_property
    def has_torch_weights(self) -> bool:
        """This downloads nothing."""
        if self._folder is not None:
            return any((self._folder / name).is_file() for name in _WEIGHTS)
        hub = require("huggingface_hub", "hf")
        if any(
            isinstance(hub.try_to_load_from_cache(self.source, name, revision=self.revision), str) for name in _WEIGHTS
        ):
            return True
        with contextlib.suppress(Exception):  # The hub cannot be reached.
            return not set(_WEIGHTS).isdisjoint(hub.list_repo_files(self.source, revision=self.revision))
        return False

    def _download(self, name: str) -> Path | None:
        hub = require("huggingface_hub", "hf")
        try:
            return Path(hub.hf_hub_download(self.source, name, revision=self.revision))
        except hub.errors.LocalEntryNotFoundError as error:
            if isinstance(cause := error.__cause__, hub.errors.HfHubHTTPError) and cause.response.status_code == 404:
                self._record_absence(name)
            elif hub.try_to_load_from_cache(self.source, name, revision=self.revision) is None:
                self.unknown.add(name)
        except hub.errors.EntryNotFoundError:
            pass  # The hub's client has recorded the absence in its cache.
        except (hub.errors.HfHubHTTPError, hub.errors.HFValidationError) as error:
            raise OSError(str(error)) from None
        return None

    def _record_absence(self, name: str) -> None:
        """A mirror's 404 may lack the hub's headers, without which the hub's client does not write this marker."""
        if name != "config.json" and (config := self.path("config.json")) is not None:
            snapshot = config.parent
            marker = snapshot.parent.parent / ".no_exist" / snapshot.name / name
            with contextlib.suppress(OSError):  # The cache may be read-only.
                marker.parent.mkdir(parents=True, exist_ok=True)
                marker.touch()
