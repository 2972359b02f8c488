"""Hugging Face models, from the hub or from a folder.

`tasks` reads a model's task from its files. `embeddings` embeds and ranks texts, `generation` generates them,
and every other task runs a transformers pipeline. PyTorch is imported only for a model that needs it.
"""

import importlib
import logging
import os

from inferry.core.errors import LoadError, show
from inferry.core.settings import ModelSpec
from inferry.runtimes.base import Runtime, require
from inferry.runtimes.hf.files import ModelFiles
from inferry.runtimes.hf.settings import read_settings
from inferry.runtimes.hf.tasks import MODULES, task_of


def load(spec: ModelSpec) -> Runtime:
    os.environ.setdefault("TQDM_POSITION", "-1")  # This makes the hub show download progress in a log file too.
    for name in ("httpx", "httpx2"):  # The hub's client would log a line for each file that it looks for.
        logging.getLogger(name).setLevel(logging.WARNING)
    settings = read_settings(spec.settings.settings)
    files = ModelFiles(settings.model or spec.file, settings.revision)
    try:
        task = task_of(files, settings.task)
        if task not in MODULES:
            raise LoadError(f"its task, {show(task)}, needs a model.py; those served as they are: {', '.join(MODULES)}")
        if MODULES[task] != "embeddings":
            require("torch", "hf")
            require("transformers", "hf")
        runtime: Runtime = importlib.import_module(f"{__name__}.{MODULES[task]}").load(spec, settings, files, task)
    except OSError as error:
        raise LoadError(f"cannot get {files.source}: {str(error).strip().splitlines()[0]}") from None
    return runtime
