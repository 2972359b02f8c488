"""Calls MLflow's client in a child process, which keeps MLflow and its libraries out of the front process."""

import contextlib
import importlib.util
import json
import os
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

import msgspec

from inferry.core.errors import LoadError
from inferry.core.requirements import mask_credentials
from inferry.core.settings import inheritable_environment

#: This is longer than the pause between two polls of an alias, so a watched model keeps its process.
_IDLE_S = 20.0
#: MLflow would otherwise retry for minutes, write progress bars to the log, and report its use to its makers.
_DEFAULTS = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
}


class Listing(msgspec.Struct, frozen=True):
    """One version of a model in MLflow."""

    name: str
    version: str
    #: A URI of the version's files, whose meaning does not change.
    source: str
    #: When the version was registered. A registered model that is deleted and made again reuses its numbers.
    created_at: int
    #: The text of its `MLmodel` file, and the size of each of its files by path.
    mlmodel: str
    sizes: dict[str, int]


class RegistryClient:
    """Runs one call at a time. The process starts when it is needed, and ends when it is idle or the server dies."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._idle_timer: threading.Timer | None = None
        self._is_closed = False

    def resolve(self, uri: str, known: Listing | None) -> Listing:
        """Return the version that the URI names. Its files are listed only if it is not the `known` version."""
        listing = self._call(f"cannot read {uri}", "resolve", uri, known and (known.source, known.created_at))
        return known if known is not None and listing is None else msgspec.convert(listing, Listing)

    def download(self, source: str, path: str, folder: str) -> Path:
        return Path(self._call(f"cannot download {path} of {source}", "download", source, path, folder))

    def close(self) -> None:
        self._is_closed = True
        if (process := self._process) is not None:
            process.kill()  # A call that is under way fails, and so releases the lock.
        self._stop()

    def _call(self, failure: str, *message: Any) -> Any:
        with self._lock:
            if self._idle_timer is not None:
                self._idle_timer.cancel()
            if self._is_closed:
                raise LoadError(f"{failure}: the server is stopping")
            process = self._process = self._process or _start(failure)
            assert process.stdin is not None and process.stdout is not None  # noqa: PT018
            with contextlib.suppress(BrokenPipeError):
                process.stdin.write(json.dumps(message).encode() + b"\n")
                process.stdin.flush()
            line = process.stdout.readline()
            self._idle_timer = threading.Timer(_IDLE_S if line else 0, self._stop)
            self._idle_timer.daemon = True
            self._idle_timer.start()
        result, error = json.loads(line) if line else (None, "the process that calls MLflow has ended")
        if error is not None:
            raise LoadError(mask_credentials(f"{failure}: {error}"))
        return result

    def _stop(self) -> None:
        with self._lock:
            process, self._process = self._process, None
        if process is not None:
            with process:
                process.kill()


def _start(failure: str) -> subprocess.Popen[bytes]:
    if importlib.util.find_spec("mlflow") is None:
        raise LoadError(f"{failure}: mlflow is not installed; run: pip install 'inferry[mlflow]'")
    # MLflow would create an empty database in the working directory.
    is_configured = {"MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI"} & os.environ.keys()
    if not (is_configured or Path("mlflow.db").exists() or Path("mlruns").exists()):
        raise LoadError(f"{failure}: set MLFLOW_TRACKING_URI to the address of MLflow's server or database")
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "inferry.compat.mlflow.registry_process"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=_DEFAULTS | inheritable_environment(),
        start_new_session=True,
    )
