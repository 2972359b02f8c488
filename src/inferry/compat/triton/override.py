"""Builds the override with which a Triton load request replaces a model's configuration, and perhaps its files."""

import shutil
import tempfile
import weakref
from collections.abc import Mapping
from pathlib import Path

from inferry.compat.triton.layout import CONFIG_FILE
from inferry.repository import disk
from inferry.repository.files import OWN
from inferry.repository.layouts import Override
from inferry.repository.manifest import check_name, check_paths


def create_override(name: str, config: str, files: Mapping[str, bytes]) -> Override:
    """The files are written to a temporary folder, which is removed when no version refers to the override."""
    override = Override(config)
    if not files:
        return override
    check_name(name)
    check_paths([OWN + path for path in files])
    with disk.writing(Path(tempfile.gettempdir())):
        parent = tempfile.mkdtemp(prefix="inferry-")
        weakref.finalize(override, shutil.rmtree, parent, ignore_errors=True)
        folder = override.folder = Path(parent, name)
        for path, data in {**files, CONFIG_FILE: b""}.items():  # The empty file marks the folder as a Triton model.
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_bytes(data)
    return override
