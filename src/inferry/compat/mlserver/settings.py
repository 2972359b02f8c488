"""Reads MLServer's `model-settings.json` and `settings.json`."""

import functools
import json
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta

from inferry.core.errors import ConfigError, show
from inferry.core.settings import MAX_WORKERS
from inferry.core.text import to_text
from inferry.repository.settings_file import explain

MODEL_FILE, SERVER_FILE = "model-settings.json", "settings.json"
_MAX_BYTES = 4 << 20
_Port = Annotated[int, Meta(ge=0, le=65535)]
_Name = Annotated[str, Meta(pattern=r"^[^\x00-\x1f\x7f/\ud800-\udfff]{0,250}\Z")]
_S = TypeVar("_S", bound=msgspec.Struct)


class TensorParameters(msgspec.Struct, frozen=True):
    """The parameters of a declared input or output."""

    content_type: str | None = None


class TensorMetadata(msgspec.Struct, frozen=True):
    """A declared input or output. MLServer takes only its content type from it, and checks no request against it."""

    name: str
    datatype: Literal[
        "UINT8", "UINT16", "UINT32", "UINT64", "INT8", "INT16", "INT32", "INT64",
        "FP16", "FP32", "FP64", "BOOL", "BYTES",
    ]  # fmt: skip
    shape: tuple[Annotated[int, Meta(ge=-1, le=2**31)], ...]
    parameters: TensorParameters | None = None

    @property
    def content_type(self) -> str | None:
        return None if self.parameters is None else self.parameters.content_type


class ModelParameters(msgspec.Struct, frozen=True):
    """The `parameters` of a model's settings."""

    uri: str | None = None
    version: _Name | None = None
    environment_path: str | None = None
    environment_tarball: str | None = None
    content_type: str | None = None
    extra: dict[str, Any] | None = None
    format: str | None = None
    inference_pool_gid: str | None = None
    autogenerate_inference_pool_gid: bool = False


class ModelSettings(msgspec.Struct, frozen=True):
    """The content of `model-settings.json`."""

    implementation: Annotated[str, Meta(pattern=r"^\w+(\.\w+)+\Z")]
    name: _Name = ""
    platform: str = ""
    versions: tuple[str, ...] = ()
    inputs: tuple[TensorMetadata, ...] = ()
    outputs: tuple[TensorMetadata, ...] = ()
    max_batch_size: Annotated[int, Meta(ge=0, le=2**31)] = 0
    max_batch_time: Annotated[float, Meta(ge=0)] = 0
    parameters: ModelParameters | None = None


class _Cors(msgspec.Struct, frozen=True):
    """The `cors_settings` of a server."""

    allow_origins: tuple[str, ...] | None = None


class ServerSettings(msgspec.Struct, frozen=True):
    """The keys of `settings.json` that have an effect. Each is `None` unless the file has it."""

    host: str | None = None
    http_port: _Port | None = None
    grpc_port: _Port | None = None
    metrics_port: _Port | None = None
    root_path: str | None = None
    server_name: str | None = None
    parallel_workers: Annotated[int, Meta(ge=0, le=MAX_WORKERS)] | None = None
    load_models_at_startup: bool | None = None
    cors_settings: _Cors | None = None
    model_repository_implementation: str | None = None


def read(path: Path, kind: type[_S]) -> tuple[_S, tuple[str, ...]]:
    """Return the settings, and a note on each key that has no effect. Raises `ConfigError` or `OSError`."""
    with path.open("rb") as file:
        return parse(file.read(_MAX_BYTES + 1), path.name, kind)


@functools.lru_cache(maxsize=1024)  # A watched repository is read repeatedly.
def parse(raw: bytes, file_name: str, kind: type[_S]) -> tuple[_S, tuple[str, ...]]:
    if len(raw) > _MAX_BYTES:
        raise ConfigError(f"{file_name} has over {_MAX_BYTES >> 20} MB")
    try:
        content = json.loads(to_text(raw))
        settings = msgspec.convert(content, kind, strict=False)  # MLServer's own examples quote numbers and booleans.
    except msgspec.ValidationError as error:
        raise ConfigError(f"{file_name}: {explain(error)}") from None
    except json.JSONDecodeError as error:
        raise ConfigError(f"{file_name}, line {error.lineno}: this is not valid JSON: {error.msg}") from None
    except (ValueError, OverflowError, RecursionError) as error:
        raise ConfigError(f"{file_name} is not valid JSON: {str(error)[:200]}") from None
    unused = [key for key, value in content.items() if key not in kind.__struct_fields__ and value]
    if kind is ModelSettings:
        known = ModelParameters.__struct_fields__
        unused += [f"parameters.{key}" for key in content.get("parameters") or () if key not in known]
    return settings, tuple(f"{file_name}: {show(key)} has no effect here" for key in unused[:20])
