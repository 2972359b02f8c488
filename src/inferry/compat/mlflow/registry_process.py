"""The process that `RegistryClient` calls. It reads a call from each line of its input, until the input ends."""

import functools
import importlib
import json
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_REGISTERED = re.compile(r"models:/(?P<name>[^/@]+)(?:/(?P<selector>.+)|@(?P<alias>.+))")


def resolve(uri: str, known: list[Any] | None) -> dict[str, Any] | None:
    """Return the fields of a `Listing`, or `None` if the URI names the version with the `known` source and date."""
    client = importlib.import_module("mlflow").MlflowClient()
    name, version, source, created_at = uri.rpartition("/")[2], "1", uri, 0
    if match := _REGISTERED.fullmatch(uri):
        found = _registered_version(client, **match.groupdict())
        name, version, created_at = found.name, str(found.version), found.creation_timestamp
        source = f"models:/{name}/{version}"
    elif uri.startswith("models:/"):
        name = client.get_logged_model(name).name
    if known == [source, created_at]:
        return None
    _artifacts.cache_clear()
    if "MLmodel" not in (sizes := dict(_files(source, ""))):
        raise FileNotFoundError("there is no MLmodel file at that address")
    with tempfile.TemporaryDirectory() as folder:
        mlmodel = Path(download(source, "MLmodel", folder)).read_text(errors="replace")
    return dict(name=name, version=version, source=source, created_at=created_at, mlmodel=mlmodel, sizes=sizes)  # noqa: C408


def download(source: str, path: str, folder: str) -> str:
    return str(_artifacts(source).download_artifacts(path, folder))


def _registered_version(client: Any, name: str, selector: str | None, alias: str | None) -> Any:
    if selector is None:
        return client.get_model_version_by_alias(name, alias)
    if selector.isdecimal():
        return client.get_model_version(name, selector)
    if not (versions := client.get_latest_versions(name, None if selector.lower() == "latest" else [selector])):
        raise LookupError(f"the registered model has no version in {selector!r}")
    return max(versions, key=lambda each: int(each.version))


@functools.lru_cache(maxsize=1)
def _artifacts(source: str) -> Any:
    registry = importlib.import_module("mlflow.store.artifact.artifact_repository_registry")
    if source.startswith("runs:/"):  # From MLflow 3 on, the files of a run's model belong to a logged model.
        client = importlib.import_module("mlflow").MlflowClient()
        run_id, _, name = source.removeprefix("runs:/").partition("/")
        for output in getattr(getattr(client.get_run(run_id), "outputs", None), "model_outputs", None) or ():
            if client.get_logged_model(output.model_id).name == name:
                source = f"models:/{output.model_id}"
    return registry.get_artifact_repository(source)


def _files(source: str, folder: str) -> Iterator[tuple[str, int]]:
    """Some stores list paths from another root than the model's folder, so only the last part of each is used."""
    for entry in _artifacts(source).list_artifacts(folder or None):
        path = f"{folder}/{entry.path.rpartition('/')[2]}".lstrip("/")
        if entry.is_dir:
            yield from _files(source, path)
        else:
            yield path, entry.file_size or 0


def main() -> None:
    results = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Whatever MLflow prints must not pass for a result.
    for line in sys.stdin:
        function, *arguments = json.loads(line)
        try:
            outcome = [(resolve if function == "resolve" else download)(*arguments), None]
        except Exception as error:
            outcome = [None, " ".join(str(error).split())[:500] or type(error).__name__]
        print(json.dumps(outcome), file=results, flush=True)


if __name__ == "__main__":
    main()
