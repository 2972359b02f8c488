"""The signature of an MLflow model: its columns or tensors, and its params."""

import datetime
from typing import Annotated, Any, Literal

import msgspec

from inferry.core.errors import ErrorTag, InvalidInput, show
from inferry.core.signature import DATETIME, Field, Kind
from inferry.core.tensors import STORAGE, Shape

_COLUMN_FORMS: dict[str, tuple[Kind, str]] = {
    "boolean": ("scalar", "BOOL"),
    "integer": ("scalar", "INT32"),
    "long": ("scalar", "INT64"),
    "float": ("scalar", "FP32"),
    "double": ("scalar", "FP64"),
    "string": ("text", "BYTES"),
    "datetime": ("text", "BYTES"),
    "binary": ("bytes", "BYTES"),
}
_TENSOR_DATATYPES = {dtype.name: datatype for datatype, dtype in STORAGE.items() if datatype != "BF16"}
_TENSOR_DATATYPES |= {"str": "BYTES", "bytes": "BYTES"}
_PARAM_TYPES: dict[str, tuple[type, ...]] = {
    "boolean": (bool,),
    **dict.fromkeys(("integer", "long"), (int,)),
    **dict.fromkeys(("float", "double"), (int, float)),
    **dict.fromkeys(("string", "datetime", "binary"), (str,)),
    "object": (dict,),
}
ValueType = Literal[
    "boolean", "integer", "long", "float", "double", "string", "datetime", "binary",
    "tensor", "array", "object", "map", "any", "sparkml_vector",
]  # fmt: skip


class TensorSpec(msgspec.Struct, frozen=True):
    """The NumPy dtype and the shape of a tensor input."""

    dtype: str
    shape: tuple[Annotated[int, msgspec.Meta(ge=-1, le=2**31)], ...]


class Input(msgspec.Struct, frozen=True):
    """One column or tensor. Either all the inputs of a signature have names, or none has."""

    type: ValueType
    name: str | int | None = None
    required: bool = True
    tensor: TensorSpec | None = msgspec.field(name="tensor-spec", default=None)

    def __post_init__(self) -> None:
        if (self.type == "tensor") != (self.tensor is not None):
            raise ValueError("Expected a `tensor-spec` for a tensor, and for no other type")

    @property
    def is_plain(self) -> bool:
        """Whether the input holds numbers, text or dates, with no structure inside a value."""
        return self.tensor is not None or (self.type in _COLUMN_FORMS and self.type != "binary")

    def field(self, default_name: str) -> Field:
        name = default_name if self.name is None else str(self.name)
        if self.tensor is not None:
            shape: Shape = self.tensor.shape
            return Field(name, "tensor", _TENSOR_DATATYPES.get(self.tensor.dtype), shape)
        kind, datatype = _COLUMN_FORMS.get(self.type, ("json", "BYTES"))
        # pandas has no missing integer, so MLflow refuses one unless the column is optional.
        nullable = not (self.required and self.type in ("integer", "long"))
        schema = DATETIME if self.type == "datetime" else None
        return Field(name, kind, datatype, (-1,), not self.required, nullable, schema=schema)


class Param(msgspec.Struct, frozen=True):
    """One value that applies to a whole request. With a shape, the value is a list."""

    name: str
    type: ValueType
    default: Any = None
    shape: tuple[int, ...] | None = None

    def check(self, value: Any) -> None:
        is_list = self.shape is not None
        if isinstance(value, list) != is_list or not all(map(self._fits, value if is_list else [value])):
            expected = f"a list of {self.type}" if is_list else self.type
            raise InvalidInput(f"param {show(self.name)}: expected {expected}, got {show(value)}").tagged(
                ErrorTag.OPTIONS
            )

    def _fits(self, value: Any) -> bool:
        if value is None:
            return True
        if self.type == "datetime" and isinstance(value, str):
            try:
                datetime.datetime.fromisoformat(value)
            except ValueError:
                return False
        return isinstance(value, _PARAM_TYPES.get(self.type, object))


def fields_of(inputs: tuple[Input, ...]) -> tuple[Field, ...]:
    """An only input without a name is called `input`. Several are numbered, as MLServer numbers them."""
    return tuple(each.field(f"input-{index}" if len(inputs) > 1 else "input") for index, each in enumerate(inputs))
