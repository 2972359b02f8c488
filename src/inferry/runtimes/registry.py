"""The registry of model formats. To add a runtime, write a module with `load(spec) -> Runtime` and list it here.

The front process reads this registry to recognise files, so modules are named here and imported only in workers.
"""

from typing import NamedTuple


class RuntimeEntry(NamedTuple):
    """How to recognise and load one model format."""

    #: The module that loads the model. It is `None` if the model does not run in a local worker process.
    module: str | None
    suffixes: tuple[str, ...] = ()
    #: A regular expression for the first bytes of a file, which is tried where the suffix is ambiguous.
    magic: bytes = b""
    #: The pip extra that installs the runtime's library.
    extra: str = ""
    #: Whether the model is a whole folder rather than one file.
    is_folder: bool = False
    #: Whether the model's files may include Python modules, so that its folder must be on `sys.path`.
    imports_code: bool = True
    #: A file that the model's folder must have, for a runtime that only a repository layout can select.
    needs_file: str = ""
    #: Roughly the memory of a worker that has imported the runtime's libraries.
    worker_mb: int = 50


class ModelClassAdapter(NamedTuple):
    """How to serve a Python file whose model subclasses another SDK's base class."""

    sdk_module: str
    base_class: str
    #: The module whose `load_class(sdk_module, model_class)` returns the `Runtime`.
    module: str


_TABULAR = "inferry.runtimes.tabular"
_XGBOOST_MAGIC = rb'\s*\{\s*("version"\s*:[][\d\s,]+)?"learner"\s*:|\{L\0{7}\x07learner'

RUNTIMES = {
    "python": RuntimeEntry("inferry.runtimes.python", (".py",)),
    "onnx": RuntimeEntry("inferry.runtimes.onnx", (".onnx",), extra="onnx", worker_mb=90),
    "torch": RuntimeEntry(
        "inferry.runtimes.torch", (".pt2", ".pt", ".pth", ".torchscript"), extra="torch", worker_mb=350
    ),
    "sklearn": RuntimeEntry(
        _TABULAR, (".joblib", ".skops", ".pkl", ".pickle", ".dill"), extra="sklearn", worker_mb=260
    ),
    "xgboost": RuntimeEntry(_TABULAR, (".ubj", ".xgb", ".bst"), _XGBOOST_MAGIC, extra="xgboost", worker_mb=260),
    "lightgbm": RuntimeEntry(_TABULAR, (".lgb", ".lgbm"), rb"\s*tree[\r\n]+version=", extra="lightgbm", worker_mb=260),
    "catboost": RuntimeEntry(_TABULAR, (".cbm",), b"CBM1", extra="catboost", worker_mb=260),
    "hf": RuntimeEntry("inferry.runtimes.hf", extra="hf", is_folder=True, imports_code=False, worker_mb=600),
    "triton": RuntimeEntry("inferry.compat.triton.python_backend.runtime", needs_file="config.pbtxt"),
    "mlflow": RuntimeEntry(
        "inferry.compat.mlflow.pyfunc", extra="mlflow", is_folder=True, needs_file="MLmodel", worker_mb=300
    ),
    "mlserver": RuntimeEntry(
        "inferry.compat.mlserver.custom_model", is_folder=True, needs_file="model-settings.json", worker_mb=200
    ),
    "ensemble": RuntimeEntry(None, needs_file="config.pbtxt", worker_mb=0),
    "remote": RuntimeEntry(None, is_folder=True),
}
MODEL_CLASS_ADAPTERS = (
    ModelClassAdapter("clarifai.runners.models.model_class", "ModelClass", "inferry.compat.clarifai.runtime"),
)
TABULAR_RUNTIMES = tuple(name for name, entry in RUNTIMES.items() if entry.module == _TABULAR)
