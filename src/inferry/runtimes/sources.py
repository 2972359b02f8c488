"""Makes Python compile a model's own modules from source at each load.

Python trusts a cached `.pyc` if its source has the same size and was written in the same second. A reload after a quick
edit would therefore run the old code.
"""

import sys
from importlib import machinery
from pathlib import Path
from types import CodeType
from typing import Any


class FreshLoader(machinery.SourceFileLoader):
    """A source loader that neither reads nor writes cached bytecode."""

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self.get_data(self.path), self.path)


def ignore_bytecode_under(root: Path) -> None:
    """Call this before `root` is on `sys.path`. Libraries that are installed under `root` keep their caches."""
    libraries = [path for path in map(Path, sys.path) if path != root and path.is_relative_to(root)]
    finder = machinery.FileFinder.path_hook(
        (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
        (FreshLoader, machinery.SOURCE_SUFFIXES),
        (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
    )

    def hook(folder: str) -> Any:
        if not Path(folder).is_relative_to(root) or any(map(Path(folder).is_relative_to, libraries)):
            raise ImportError
        return finder(folder)

    sys.path_hooks.insert(0, hook)
    sys.path_importer_cache.pop(str(root), None)
