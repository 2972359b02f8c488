"""One model whose versions are separate folders, each of which declares the model's name and a version label."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from inferry.core.settings import ModelSpec
from inferry.repository import discovery
from inferry.repository.external import ExternalModel
from inferry.repository.layouts import Layout, Override


@dataclasses.dataclass(frozen=True)
class VersionFolders(ExternalModel):
    """The folders of one model. All of them are served."""

    name: str
    #: By version number, highest first.
    folders: dict[str, Path]

    @property
    def versions(self) -> list[str]:
        return list(self.folders)

    def read(self, version: str, layouts: Sequence[Layout], override: Override | None) -> list[tuple[ModelSpec, None]]:
        return [
            (replace(discovery.read_versions(self.name, folder, "", layouts, override)[0], version=number), None)
            for number, folder in self.folders.items()
            if version in ("", number)
        ]

    def __str__(self) -> str:
        return ", ".join(map(str, self.folders.values()))


def as_versions(name: str, folders: Sequence[Path]) -> VersionFolders | None:
    """Return the folders as one model, or `None` unless each has a label of its own. One may have no label.

    The newest version is the one without a label, or else the highest number, or else the last in alphabetical order.
    """
    identities = [discovery.declared_identity(folder) for folder in folders]
    by_label = {each.version: folder for each, folder in zip(identities, folders, strict=True) if each is not None}
    if len(by_label) < len(folders):
        return None
    is_numeric = all(label.isdecimal() for label in by_label if label)
    labels = sorted(by_label, key=lambda label: (not label, len(label) if is_numeric else 0, label))
    taken = [int(label) for label in labels if discovery.VERSION.fullmatch(label)]
    # Other labels get numbers above those, so that no number is also the label of another version.
    first = max(taken, default=0) + 1
    numbers = taken if len(taken) == len(labels) else range(first, first + len(labels))
    pairs = [(str(number), by_label[label]) for number, label in zip(numbers, labels, strict=True)]
    return VersionFolders(name, dict(reversed(pairs)))
