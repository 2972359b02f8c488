"""Reads an `MLmodel` file, and decides which runtime serves its flavor."""

import functools
import json
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, TypeVar

import msgspec

from inferry.compat.mlflow.metadata import Metadata
from inferry.compat.mlflow.schema import Input, Param
from inferry.core.errors import ConfigError, show
from inferry.core.text import decode
from inferry.repository.settings_file import explain

FILE = "MLmodel"
PYFUNC = "mlflow"
_MAX_BYTES = 4 << 20
_T = TypeVar("_T")


class _Flavor(msgspec.Struct):
    """The keys of a flavor that Inferry reads. Each flavor has only some of them."""

    loader_module: str | None = None
    predict_fn: str | None = None
    model_code_path: str | None = None
    code: str | None = None
    data: str | None = None
    pickled_model: str | None = None
    model_class: str | None = None
    model_type: str | None = None
    save_format: str | None = None


class _Flavors(msgspec.Struct):
    """The flavors that Inferry reads. `mlflow.pyfunc` reads any other."""

    python_function: _Flavor | None = None
    sklearn: _Flavor | None = None
    xgboost: _Flavor | None = None
    lightgbm: _Flavor | None = None
    catboost: _Flavor | None = None
    onnx: _Flavor | None = None


class _Signature(msgspec.Struct):
    """Each part of a signature is JSON in a YAML string."""

    inputs: str | None = None
    params: str | None = None


class _Example(msgspec.Struct):
    """The paths of the input example, in its stored form and as the body of a request."""

    artifact_path: str | None = None
    serving_input_path: str | None = None


class _File(msgspec.Struct):
    """The content of an `MLmodel` file."""

    flavors: _Flavors
    signature: _Signature | None = None
    saved_input_example_info: _Example | None = None
    is_signature_from_type_hint: bool | None = None
    mlflow_version: str | float | None = None


class MLmodel(NamedTuple):
    """How to serve an MLflow model."""

    runtime: str
    #: The path of the model's file within its folder. It is empty if `mlflow.pyfunc` loads the whole folder.
    file: str
    #: The name of the Python file that is the model, if the model was saved as code.
    script: str
    metadata: Metadata


def read(folder: Path) -> MLmodel:
    with (folder / FILE).open("rb") as file:
        return parse(file.read(_MAX_BYTES + 1))


@functools.lru_cache(maxsize=1024)  # A watched repository is read repeatedly, and YAML is slow to parse.
def parse(raw: bytes) -> MLmodel:
    """Raises `ConfigError`, which names the field at fault."""
    content = _read_yaml(raw)
    signature, example = content.signature or _Signature(), content.saved_input_example_info or _Example()
    inputs = _read_json("signature.inputs", signature.inputs, tuple[Input, ...]) or ()
    params = _read_json("signature.params", signature.params, tuple[Param, ...]) or ()
    _check_inputs(inputs)
    pyfunc = content.flavors.python_function or _Flavor()
    example_key = "serving_input_path" if example.serving_input_path else "artifact_path"
    metadata = Metadata(
        inputs=inputs,
        params=params,
        example=_path(f"saved_input_example_info.{example_key}", getattr(example, example_key)),
        is_from_type_hint=bool(content.is_signature_from_type_hint),
        mlflow_version=str(content.mlflow_version or ""),
    )
    name = _native_flavor(content.flavors, metadata)
    if name is None:
        if pyfunc.loader_module is None:
            raise _error("flavors.python_function.loader_module", "it is missing, so MLflow cannot serve the model")
        return MLmodel(PYFUNC, "", PurePosixPath(pyfunc.model_code_path or "").name, metadata)
    flavor: _Flavor = getattr(content.flavors, name)
    file_key = "pickled_model" if name == "sklearn" else "data"
    if not (file := _path(f"flavors.{name}.{file_key}", getattr(flavor, file_key))):
        raise _error(f"flavors.{name}.{file_key}", "it is missing, and should name the model's file")
    metadata = msgspec.structs.replace(
        metadata,
        flavor=name,
        model_class=(flavor.model_class or flavor.model_type or "Booster").rpartition(".")[2],
        predict_fn=pyfunc.predict_fn or "predict",
        code=_path(f"flavors.{name}.code", pyfunc.code or flavor.code),
    )
    is_pickled = name == "lightgbm" and file.endswith((".pkl", ".skops"))
    return MLmodel("sklearn" if is_pickled else name, file, "", metadata)


def _native_flavor(flavors: _Flavors, metadata: Metadata) -> str | None:
    """Return the flavor that one of Inferry's runtimes serves with the same results as MLflow, if there is one."""
    loader = flavors.python_function and flavors.python_function.loader_module
    for name in ("sklearn", "xgboost", "lightgbm", "catboost", "onnx"):
        flavor: _Flavor | None = getattr(flavors, name)
        if flavor is None or loader not in (None, f"mlflow.{name}"):
            continue
        # MLflow passes params to XGBoost's `predict`, and the other flavors ignore them.
        is_custom = name == "xgboost" and (metadata.params or not (flavor.model_class or name).startswith(name))
        if not is_custom and flavor.save_format in (None, "cbm") and all(each.is_plain for each in metadata.inputs):
            return name
    return None


def _read_yaml(raw: bytes) -> _File:
    import yaml  # Most servers never need this import.

    if len(raw) > _MAX_BYTES:
        raise ConfigError(f"{FILE} has over {_MAX_BYTES >> 20} MB")
    try:
        return msgspec.convert(yaml.safe_load(decode(raw)), _File)
    except msgspec.ValidationError as error:
        raise ConfigError(f"{FILE}: {explain(error)}") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"{FILE}{line}: this is not valid YAML: {error.problem}") from None
    except Exception as error:  # PyYAML lets the errors of its conversions through, as for a date that does not exist.
        raise ConfigError(f"{FILE} is not valid YAML: {str(error).partition(chr(10))[0][:200]}") from None


def _read_json(field: str, text: str | None, kind: type[_T]) -> _T | None:
    try:
        # The standard library reads the NaN that MLflow writes for such a default.
        return None if text is None else msgspec.convert(json.loads(text), kind)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise _error(field, str(error)[:300]) from None


def _check_inputs(inputs: tuple[Input, ...]) -> None:
    names = {str(each.name) for each in inputs if each.name is not None}
    if len(names) not in (0, len(inputs)):
        raise _error("signature.inputs", "expected a different name for each input, or no names")
    if len({each.tensor is None for each in inputs}) > 1:
        raise _error("signature.inputs", "expected columns or tensors, got both")


def _path(field: str, value: Any) -> str:
    path = PurePosixPath(value or "")
    if path.is_absolute() or ".." in path.parts or not str(path).isprintable():
        raise _error(field, f"expected a path inside the model's folder, got {show(value)}")
    return str(path) if path.parts else ""


def _error(field: str, problem: str) -> ConfigError:
    return ConfigError(f"{FILE}: {field}: {problem}")
