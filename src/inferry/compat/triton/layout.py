"""Reads a model folder in Triton's layout, and translates its `config.pbtxt` into Inferry's settings."""

import dataclasses
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from msgspec.structs import replace

from inferry.compat.triton import config_message, configuration
from inferry.compat.triton.configuration import Config, file_in, read_file
from inferry.core.errors import ConfigError, LoadError, show
from inferry.core.settings import MAX_WAIT_MS, MAX_WORKERS, ModelSpec, ServingRules, Settings
from inferry.core.text import decode
from inferry.repository.layouts import Layout, Override
from inferry.repository.settings_file import SETTINGS_FILE, read_settings

CONFIG_FILE = "config.pbtxt"
_GRAPH_LOADER = "inferry.compat.triton.graph_runtime"
_ENVIRONMENT_PARAMETER = "EXECUTION_ENV_PATH"
_MODEL_DIRECTORY = "$$TRITON_MODEL_DIRECTORY"
_UNLIMITED = 2**31
_UNREADABLE = "\N{REPLACEMENT CHARACTER}"


class _Backend(NamedTuple):
    """A Triton backend, with its platform name and default model file."""

    name: str
    platform: str
    file: str
    #: The Inferry runtime, or `None` if the backend is not supported.
    runtime: str | None = None


_BACKENDS = (
    _Backend("tensorflow", "tensorflow_savedmodel", "model.savedmodel"),
    _Backend("tensorflow", "tensorflow_graphdef", "model.graphdef"),
    _Backend("tensorrt", "tensorrt_plan", "model.plan"),
    _Backend("onnxruntime", "onnxruntime_onnx", "model.onnx", "onnx"),
    _Backend("openvino", "", "model.xml"),
    _Backend("pytorch", "pytorch_libtorch", "model.pt", "torch"),
    _Backend("python", "", "model.py", "triton"),
)
#: The paths of the settings that are accepted but have no effect. Paths omit list indices.
_NO_EFFECT = (
    *("optimization", "cc_model_filenames", "metric_tags", "model_operations", "model_repository_agents", "runtime"),
    *("model_metrics", "dynamic_batching.preserve_ordering"),
    *(f"{role}.{key}" for role in ("input", "output") for key in ("is_shape_tensor", "is_non_linear_format_io")),
    *(f"instance_group.{key}" for key in ("rate_limiter", "secondary_devices", "profile", "host_policy", "passive")),
    *(f"sequence_batching.direct.{key}" for key in ("max_queue_delay_microseconds", "minimum_slot_utilization")),
    *(f"sequence_batching.oldest.{key}" for key in ("max_queue_delay_microseconds", "preferred_batch_size")),
    "sequence_batching.oldest.preserve_ordering",
    *("sequence_batching.state.use_growable_memory", "sequence_batching.state.use_same_buffer_for_input_output"),
    *("ensemble_scheduling.max_inflight_requests", "ensemble_scheduling.step.model_namespace"),
)


@dataclasses.dataclass(frozen=True)
class TritonLayout(Layout):
    """Reads a folder that has a `config.pbtxt`, or a model file that only Triton would serve."""

    name: ClassVar[str] = "triton"
    config_file = CONFIG_FILE
    model_files = tuple(backend.file for backend in _BACKENDS)
    configures_versions = True

    #: Whether an ONNX model without a configuration is read as Triton would read it, and so batches as it would there.
    claims_onnx: bool = False
    auto_complete: bool = True
    #: `configs/NAME.pbtxt` is preferred over `config.pbtxt`.
    config_name: str = ""

    def allows_empty_versions(self, folder: Path) -> bool:
        """An ensemble's version folders are empty, or are missing because git does not store empty folders."""
        try:
            return "ensemble_scheduling" in decode((folder / CONFIG_FILE).read_bytes())
        except OSError:
            return False

    def served_versions(self, folder: Path, versions: list[str], override: Override | None) -> list[str] | None:
        message = _read_message(folder, folder / versions[0], self, override)
        return None if message is None else _served_versions(message, versions)

    def read(
        self, name: str, folder: Path, directories: Mapping[str, Path], version: str, override: Override | None
    ) -> list[ModelSpec] | None:
        message = _read_message(folder, directories[version or next(iter(directories))], self, override)
        if message is None:
            return None
        if override is not None:
            _require_trusted_environment(message, folder, self)
        chosen = [version] if version else _served_versions(message, list(directories))
        return [_build_spec(name, each, folder, directories[each], message, self.auto_complete) for each in chosen]


def _read_message(folder: Path, directory: Path, layout: TritonLayout, override: Override | None) -> Any:
    """Return the model's configuration as written, or `None` if the model is not a Triton model."""
    try:
        if override is not None:
            return config_message.from_json(override.config)
        if (message := _read_config_file(folder, layout)) is not None:
            return message
    except LoadError as error:
        raise ConfigError(str(error)) from None
    if (directory / "model.py").is_file():
        claimed = b"class TritonPythonModel" in (directory / "model.py").read_bytes()
    else:
        runtimes = (None, "onnx") if layout.claims_onnx else (None,)
        files = [backend.file for backend in _BACKENDS if backend.runtime in runtimes]
        claimed = directory != folder and any((directory / file).exists() for file in files)
    if claimed and not layout.auto_complete:
        raise LoadError(f"it has no {CONFIG_FILE}, and auto-complete is turned off")
    return config_message.from_text("", CONFIG_FILE) if claimed else None


def _read_config_file(folder: Path, layout: TritonLayout) -> Any:
    for name in (*[f"configs/{layout.config_name}.pbtxt"] * bool(layout.config_name), CONFIG_FILE):
        if os.path.lexists(folder / name):
            return config_message.from_text(_read_text(folder, name), name)
    return None


def _environment_path(message: Any, folder: Path) -> Path | None:
    """Return the path in `EXECUTION_ENV_PATH`. As in Triton, a relative one starts at the working directory."""
    parameter = None if message is None else message.parameters.get(_ENVIRONMENT_PARAMETER)
    if parameter is None or not parameter.string_value:
        return None
    return Path(parameter.string_value.replace(_MODEL_DIRECTORY, str(folder))).absolute()


def _require_trusted_environment(override: Any, folder: Path, layout: TritonLayout) -> None:
    """The server runs what the path names, so a client may not choose it freely among the machine's files."""
    path = _environment_path(override, folder)
    if path is None or (path.is_relative_to(folder.absolute()) and ".." not in path.parts[len(folder.parts) :]):
        return
    if path != _environment_path(_read_config_file(folder, layout), folder):
        raise ConfigError(
            f"in a configuration that a client supplies, {_ENVIRONMENT_PARAMETER} must be under {_MODEL_DIRECTORY}, "
            f"or the same as in the model's {CONFIG_FILE}"
        )


def _served_versions(message: Any, on_disk: list[str]) -> list[str]:
    """Return the versions that `version_policy` selects. Like `on_disk`, they are ordered highest first."""
    policy = message.version_policy
    if policy.HasField("all"):
        return on_disk
    if not policy.HasField("specific"):
        return on_disk[: policy.latest.num_versions or 1]
    if not (chosen := [version for version in on_disk if int(version) in policy.specific.versions]):
        raise LoadError(f"version_policy asks for {list(policy.specific.versions)}, and none of those is on disk")
    return chosen


def _build_spec(name: str, version: str, folder: Path, directory: Path, parsed: Any, auto_complete: bool) -> ModelSpec:
    if parsed.name not in ("", name):
        raise ConfigError(
            f"its configuration has the name {show(parsed.name)}, which must be the folder's, {show(name)}"
        )
    message = type(parsed)()
    message.CopyFrom(parsed)
    message.name = name
    declared = config_message.to_config(parsed)
    notes = [f"{path} has no effect here" for path in _NO_EFFECT if _is_set(declared, path.split("."))]
    if message.dynamic_batching.max_queue_delay_microseconds > 1000 * MAX_WAIT_MS:
        notes.append(f"a batch waits for at most {MAX_WAIT_MS // 1000} s here, whatever max_queue_delay_microseconds")
    for labels in filter(None, (output.label_filename for output in message.output)):
        if _UNREADABLE in decode(read_file(folder, labels)):
            notes.append(f"{show(labels)} is not UTF-8, so some of its labels are garbled; save it as UTF-8")
    if message.HasField("ensemble_scheduling") or message.platform == "ensemble":
        runtime, file = _prepare_ensemble(message), folder / version
    else:
        runtime, file = _choose_backend(message, directory)
        notes += _resolve_instance_groups(message)
        if runtime != "triton":
            notes += [f"parameters.{key} has no effect here" for key in sorted(message.parameters)]
        elif message.batch_input or message.batch_output:
            notes.append("batch_input and batch_output have no effect on a Python model")
    _fill_defaults(message)
    config = config_message.to_config(message)
    configuration.validate_scheduling(config, may_grow=auto_complete)
    settings_files = dict.fromkeys([folder / SETTINGS_FILE, directory / SETTINGS_FILE])
    settings = _settings(config, runtime)
    if runtime == "triton" and (environment := _environment_path(message, folder)) is not None:
        settings = replace(settings, python=str(environment), isolated=True)
    settings = read_settings(*settings_files, over=settings)
    if runtime == "ensemble":
        notes += ["timeout_s has no effect on an ensemble; set it on the steps"] * math.isfinite(settings.timeout_s)
        settings = replace(settings, workers=1, timeout_s=math.inf)
    steps = config.get("ensemble_scheduling", {}).get("step", ())
    serving = ServingRules(
        preferred_batch_sizes=tuple(config.get("dynamic_batching", {}).get("preferred_batch_size", ())),
        adaptive_batch_delay=False,
        rejects_early=False,
        queue_timeout_error="Unavailable",
        verbatim_errors=True,
        errors_reject_requests=runtime == "triton",
    )
    return ModelSpec(
        *(name, version, runtime, str(file), str(folder), settings),
        is_folder=runtime == "ensemble",
        layout=TritonLayout.name,
        config=config,
        auto_complete=auto_complete,
        loader=_GRAPH_LOADER if runtime in ("onnx", "torch") else "",
        serving=serving,
        dependencies=tuple(map(configuration.model_of_step, steps)),
        notes=tuple(notes),
    )


def _read_text(folder: Path, name: str) -> str:
    """Read a configuration file, which must be UTF-8 except in its comments."""
    text = decode(read_file(folder, name))
    for number, line in enumerate(text.split("\n"), 1):
        if _UNREADABLE in line.partition("#")[0]:
            raise LoadError(f"{name}, line {number}: this is not UTF-8; save the file as UTF-8")
    return text


def _prepare_ensemble(message: Any) -> str:
    if message.platform not in ("", "ensemble") or message.backend or not message.ensemble_scheduling.step:
        raise ConfigError('an ensemble has platform "ensemble", no backend, and steps in ensemble_scheduling')
    if message.instance_group or message.model_warmup or message.HasField("optimization"):
        raise ConfigError("an ensemble has no instance_group, model_warmup or optimization; its steps' models do")
    message.platform = "ensemble"
    return "ensemble"


def _choose_backend(message: Any, directory: Path) -> tuple[str, Path]:
    def fits(backend: _Backend) -> bool:
        if message.backend:
            return bool(message.backend == backend.name)
        if message.platform:
            return bool(message.platform == backend.platform)
        if message.default_model_filename:
            return Path(message.default_model_filename).suffix == Path(backend.file).suffix
        return (directory / backend.file).exists()

    backend = next(filter(fits, _BACKENDS), None)
    if backend is None and not (message.backend or message.platform):
        raise ConfigError(
            f"its configuration names no backend, and {directory} has no model.py, model.onnx or model.pt"
        )
    if backend is None or backend.runtime is None:
        requested = message.backend or (backend.name if backend else message.platform)
        raise LoadError(f"the backend {show(requested)} is not supported; there are python, onnxruntime and pytorch")
    message.backend, message.platform = backend.name, message.platform or backend.platform
    message.default_model_filename = message.default_model_filename or backend.file
    file = file_in(directory, message.default_model_filename)
    file = file / backend.file if file.is_dir() else file  # An ONNX model with external weights is a folder.
    if not file.exists():
        raise LoadError(f"{directory} has no {message.default_model_filename}")
    return backend.runtime, file


def _resolve_instance_groups(message: Any) -> Iterator[str]:
    """Fill in each instance group's name, count, kind and GPUs, and yield notes for the user."""
    if not message.instance_group:
        message.instance_group.add(name=message.name)
    for index, group in enumerate(message.instance_group):
        kind = group.Kind.Name(group.kind) if group.kind in group.Kind.values() else "KIND_AUTO"
        gpus = _gpu_count()
        group.name, group.count = group.name or f"{message.name}_{index}", max(group.count, 1)
        if kind in ("KIND_CPU", "KIND_MODEL") and group.gpus:
            raise LoadError(f"instance_group {show(group.name)} has {kind}, and so cannot list gpus")
        if kind in ("KIND_GPU", "KIND_AUTO") and gpus:
            group.kind = group.KIND_GPU
            group.gpus.extend(() if group.gpus else range(gpus))
            continue
        if kind == "KIND_GPU":
            yield "KIND_GPU is asked for and there is no GPU, so it runs on the CPU"
        group.kind = group.KIND_MODEL if kind == "KIND_MODEL" else group.KIND_CPU
        del group.gpus[:]
    if sum(group.count * max(len(group.gpus), 1) for group in message.instance_group) > MAX_WORKERS:
        raise LoadError(f"instance_group: a model may have at most {MAX_WORKERS} instances")


def _gpu_count() -> int:
    """Count the GPUs by their device files, since the front process must not load CUDA."""
    present = len(list(Path("/dev").glob("nvidia[0-9]*")))
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return present
    return min(present, len([each for each in visible.split(",") if each not in ("", "-1")]))


def _fill_defaults(message: Any) -> None:
    if message.version_policy.WhichOneof("policy_choice") is None:
        message.version_policy.latest.num_versions = 1
    if message.platform != "ensemble":
        for pinned in ("input_pinned_memory", "output_pinned_memory"):
            if not message.optimization.HasField(pinned):
                getattr(message.optimization, pinned).enable = True
    if message.HasField("sequence_batching"):
        sequences = message.sequence_batching
        if sequences.iterative_sequence:
            raise LoadError("sequence_batching.iterative_sequence is not supported")
        if sequences.oldest.max_candidate_sequences < 0:
            raise LoadError("sequence_batching.oldest.max_candidate_sequences must not be negative")
        sequences.max_sequence_idle_microseconds = sequences.max_sequence_idle_microseconds or 1_000_000
        if sequences.HasField("oldest") and not sequences.oldest.preferred_batch_size and message.max_batch_size > 0:
            sequences.oldest.preferred_batch_size.append(message.max_batch_size)


def _settings(config: Config, runtime: str) -> Settings:
    """As in Triton, time and queues have no limits. Only requests to a stateless graph may run twice."""
    devices = [device for _, _, device in configuration.instances(config)] or ["cpu"]
    return Settings(
        workers=len(devices),
        device=devices,
        max_wait_ms=min(config.get("dynamic_batching", {}).get("max_queue_delay_microseconds", 0) / 1000, MAX_WAIT_MS),
        max_queue=_UNLIMITED,
        max_streams=_UNLIMITED,
        timeout_s=math.inf,
        load_timeout_s=math.inf,
        repeatable=runtime in ("onnx", "torch") and "sequence_batching" not in config,
    )


def _is_set(value: Any, path: list[str]) -> bool:
    if isinstance(value, list) and path:
        return any(_is_set(each, path) for each in value)
    return _is_set(value.get(path[0]), path[1:]) if path and isinstance(value, dict) else bool(value)
