"""Creates the ONNX Runtime session of a model, on the requested device and with a locale that the host has."""

import functools
import locale
import mmap
import re
import warnings
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from inferry.core.errors import LoadError
from inferry.core.settings import ModelSpec
from inferry.runtimes.devices import device_of
from inferry.runtimes.onnx_graph import all_nodes, read_model

_CPU_PROVIDER = "CPUExecutionProvider"
_PROVIDERS = {"cpu": _CPU_PROVIDER, "cuda": "CUDAExecutionProvider", "mps": "CoreMLExecutionProvider"}

#: StringNormalizer changes case by this locale unless its node names another. Slim container images lack it.
_DEFAULT_LOCALE = "en_US.UTF-8"
#: In glibc, this locale has the same case mappings as the English locales do.
_SUBSTITUTE_LOCALE = "C.UTF-8"
_ENGLISH_LOCALE = re.compile(r"en_[A-Z]{2}(\.utf-?8)?", re.IGNORECASE)
_STRING_ATTRIBUTE = 3


def create_session(onnxruntime: Any, spec: ModelSpec, edited: bytes | None = None) -> Any:
    """Return a session that never moves to the CPU by itself, or raise `LoadError` if the device does not work.

    `edited` is a model to run in place of the file. Its external weights are still read from the file's folder.
    """
    device = device_of(spec)
    kind, _, index = device.partition(":")
    provider = _PROVIDERS[kind]
    problem = f"device is {device!r}, but ONNX Runtime has no working {provider}"
    if kind == "cuda":
        problem += "; it needs onnxruntime-gpu in place of onnxruntime, and CUDA's libraries"
    if provider not in onnxruntime.get_available_providers():
        raise LoadError(problem)
    options = onnxruntime.SessionOptions()
    if spec.is_shared and _start_common_threads(onnxruntime, spec.settings.threads or 0):
        options.use_per_session_threads = False
    else:
        options.intra_op_num_threads = spec.settings.threads or 0
    options.log_severity_level = 4  # Errors arrive as exceptions, and are reported once.
    if kind != "cpu":
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    edited = edited or _with_installed_locales(spec.file)
    if edited is not None:
        folder = str(Path(spec.file).parent)
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
    providers = [(provider, {"device_id": index} if index else {})]
    try:
        session = onnxruntime.InferenceSession(edited or spec.file, options, providers, enable_fallback=False)
    except (ValueError, RuntimeError) as error:  # After these errors, ONNX Runtime would retry on the CPU.
        if kind == "cpu":
            raise
        raise LoadError(f"{problem}: {error}") from None
    # A provider whose libraries fail to load is left out with no error.
    if provider not in session.get_providers():
        raise LoadError(problem)
    # Older releases ignore `enable_fallback`, and would move the session to the CPU for good after one failed run.
    session.disable_fallback()
    session._model_bytes = None  # This second copy of an edited model's weights is kept only for a change of provider.
    if kind != "cpu":
        _warn_of_cpu_operators(session, spec.name, provider)
    return session


@functools.cache
def _start_common_threads(onnxruntime: Any, threads: int) -> bool:
    """Start one pool of threads for all the sessions of a shared worker, if this release of ONNX Runtime can."""
    start = getattr(onnxruntime.capi._pybind_state, "set_global_thread_pool_sizes", None)
    if start is not None:
        start(threads, 1)
    return start is not None


def _warn_of_cpu_operators(session: Any, name: str, provider: str) -> None:
    """Warn of nodes that run on the CPU because the provider lacks them. Most graphs have a few, so it is no error."""
    if not hasattr(session, "get_provider_graph_assignment_info"):
        warnings.warn(f"{name} may run partly on the CPU; upgrade ONNX Runtime to see which operators do", stacklevel=1)
        return
    parts = session.get_provider_graph_assignment_info()
    on_cpu = [node.op_type for part in parts if part.ep_name == _CPU_PROVIDER for node in part.get_nodes()]
    if on_cpu:
        extent = "partly" if any(part.ep_name == provider for part in parts) else "entirely"
        operators = ", ".join(sorted(set(on_cpu)))
        warnings.warn(f"{name} runs {extent} on the CPU, because {provider} did not take {operators}", stacklevel=1)


def _with_installed_locales(file: str) -> bytes | None:
    """Return the model with a substitute for each English locale that the host lacks, or `None` if it needs none."""
    if not Path(file).stat().st_size:
        return None
    with Path(file).open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
        if data.find(b"StringNormalizer") < 0:
            return None
    try:
        model = read_model(file)
    except DecodeError:
        return None  # ONNX Runtime reports what is wrong with the file.
    nodes = [node for graph in (model.graph, *model.functions) for node in all_nodes(graph)]
    changed = [_substitute_locale(node) for node in nodes if node.op_type == b"StringNormalizer"]
    return model.SerializeToString() if any(changed) else None


def _substitute_locale(node: Any) -> bool:
    """Give a StringNormalizer node a locale that the host has, and return whether the node was changed."""
    attribute = next((each for each in node.attribute if each.name == b"locale"), None)
    wanted = _DEFAULT_LOCALE if attribute is None else attribute.s.decode(errors="replace")
    if _is_installed(wanted):
        return False
    if not (_ENGLISH_LOCALE.fullmatch(wanted) and _is_installed(_SUBSTITUTE_LOCALE)):
        raise LoadError(
            f"the graph's StringNormalizer needs the locale {wanted!r}, which this host lacks; install it (on Debian "
            f"or Ubuntu: apt-get install locales-all), or export the model with the locale {_SUBSTITUTE_LOCALE!r}"
        )
    if attribute is None:
        attribute = node.attribute.add(name=b"locale", type=_STRING_ATTRIBUTE)
    attribute.s = _SUBSTITUTE_LOCALE.encode()
    return True


def _is_installed(name: str) -> bool:
    current = locale.setlocale(locale.LC_ALL)
    try:
        locale.setlocale(locale.LC_ALL, name)
    except locale.Error:
        return False
    locale.setlocale(locale.LC_ALL, current)
    return True
