"""The result types of classifiers and detectors."""

import dataclasses

#: The key under which a concept or region in JSON may carry further fields of the SDK that produced it.
VENDOR_KEY = "clarifai"


@dataclasses.dataclass
class Concept:
    """A label, and how sure the model is of it."""

    name: str
    value: float = 1.0

    def __post_init__(self) -> None:
        self.name, self.value = str(self.name), float(self.value)  # These are often NumPy or PyTorch scalars.


@dataclasses.dataclass
class Region:
    """A part of an image. `box` is its left, top, right and bottom, as fractions of the width and height."""

    box: tuple[float, float, float, float]
    concepts: list[Concept] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        left, top, right, bottom = map(float, self.box)
        if not (0 <= left <= right <= 1 and 0 <= top <= bottom <= 1):
            raise ValueError(f"a box is left, top, right and bottom, between 0 and 1; got {(left, top, right, bottom)}")
        self.box, self.concepts = (left, top, right, bottom), list(self.concepts)
