"""What a Triton client's load puts in the place of a model's configuration, and perhaps of its files."""

import shutil
import tempfile
import weakref
from collections.abc import Mapping
from pathlib import Path

from inferry.repository import disk
from inferry.repository.files import OWN
from inferry.repository.manifest import check_name, check_paths
from inferry.repository.triton import CONFIG_FILE


class Override:
    """Its files are in a temporary folder for as long as a version that was loaded from them holds it."""

    def __init__(self, name: str, config: str, files: Mapping[str, bytes]) -> None:
        self.config = config
        self.place: Path | None = None
        if not files:
            return
        check_name(name)
        check_paths([OWN + path for path in files])
        with disk.writing(Path(tempfile.gettempdir())):
            folder = tempfile.mkdtemp(prefix="inferry-")
            weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
            self.place = Path(folder, name)
            for path, data in {**files, CONFIG_FILE: b""}.items():  # That file marks it as a Triton model's.
                (self.place / path).parent.mkdir(parents=True, exist_ok=True)
                (self.place / path).write_bytes(data)
