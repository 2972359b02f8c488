"""A model's inputs, outputs and options. A worker reports them at load, and the front validates requests by them."""

import functools
from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

import msgspec
from msgspec.structs import replace

from inferry.core.errors import ErrorTag, InvalidInput, Unsupported, show, suggest
from inferry.core.media import MEDIA, MediaKind
from inferry.core.tensors import Shape

#: A `tensor` is passed whole and must have the declared datatype. `features` is a tabular model's rows, in any
#: numeric datatype. Each of the other kinds has one element per row, and is converted to its datatype.
Kind: TypeAlias = Literal["tensor", "features", "scalar", "text", "bytes", "json", "category", MediaKind]

#: The schema of a column of dates, which are sent as ISO text.
DATETIME = {"type": "string", "format": "date-time", "examples": ["2025-01-31T12:00:00"]}
DATE = {"type": "string", "format": "date", "examples": ["2025-01-31"]}


class Field(msgspec.Struct, frozen=True, omit_defaults=True):
    """One input or output."""

    name: str
    kind: Kind = "tensor"
    #: `None` allows any datatype.
    datatype: str | None = None
    #: The whole shape on the wire, with -1 for any size. `None` allows any shape.
    shape: Shape | None = None
    #: Whether an input may be omitted, or an output is returned only on request.
    optional: bool = False
    #: Whether an element may be missing, as a table's cell may.
    nullable: bool = False
    description: str = ""
    #: The JSON Schema of one row's value, where more is known than its datatype.
    schema: dict[str, Any] | None = None
    #: The type of a `json` field's value or of its list items, if protocols have their own format for that type.
    #: `label` marks the class that a classifier has chosen, in a field of any kind.
    holds: Literal["", "concept", "region", "label"] = ""
    #: Whether requests may share a batch though this input's shapes differ.
    ragged: bool = False
    #: The names of the classes whose scores an output holds.
    labels: tuple[str, ...] = ()
    #: Whether an input applies to the whole request and need not have rows. A request with it is never joined or split.
    unbatched: bool = False
    #: The categories that a tabular model knows in this column. The cells of a file are matched to them.
    categories: tuple[str, ...] = ()
    #: Whether a tabular model drops this column, so that its values need not be read.
    unused: bool = False
    #: The name of a required input that this optional one may be given in place of.
    replaces: str = ""
    #: Whether a row of JSON is always this input's own value, even if it has a key with the input's name.
    is_whole_row: bool = False

    @property
    def one_per_row(self) -> bool:
        return self.kind not in ("tensor", "features")

    @property
    def holds_dates(self) -> bool:
        return self.kind == "text" and (self.schema or {}).get("format") in ("date-time", "date")

    @property
    def number_list_depth(self) -> int:
        """How deeply the lists of a `json` field are nested, if they hold only numbers. It is 0 for any other field."""
        depth, schema = 0, (self.schema if self.kind == "json" else None) or {}
        while schema.get("type") == "array" and isinstance(schema.get("items"), dict):
            depth, schema = depth + 1, schema["items"]
        return depth if schema.get("type") in ("number", "integer") else 0

    def __str__(self) -> str:
        if self.holds_dates:
            form: str = (self.schema or {})["format"].replace("-", "")
        elif self.kind in ("text", "bytes", "json", "category", *MEDIA):
            form = f"{self.holds}s" if self.holds and self.kind == "json" else self.kind
        elif self.kind == "scalar":
            form = self.datatype or "any"
        else:
            form = (self.datatype or "tensor") + ("" if self.shape is None else str(list(self.shape)))
        return f"{self.name}{'?' if self.optional else ''}: {form}"


class Option(msgspec.Struct, frozen=True, omit_defaults=True):
    """A parameter with one value per request. Only requests whose options are equal share a batch."""

    name: str
    type: Literal["str", "bytes", "int", "float", "bool"]
    default: Any = None
    #: The values allowed, if not every value of the type is.
    choices: tuple[Any, ...] = ()
    nullable: bool = False
    description: str = ""

    def __str__(self) -> str:
        return f"{self.name}: {' | '.join(map(repr, self.choices)) or self.type} = {self.default!r}"


class Signature(msgspec.Struct, frozen=True, omit_defaults=True):
    """The contract of one method."""

    #: The method's kind, which is usually its name too: `predict`, `generate` or `stream`.
    method: str
    inputs: tuple[Field, ...]
    outputs: tuple[Field, ...]
    options: tuple[Option, ...] = ()
    #: The most rows in one call of the model. With 0, rows are not known to be independent, and are never batched.
    max_batch_size: int = 0
    #: A tabular model's rows as one 2-D tensor, which a client may send under any name in place of `inputs`.
    features: Field | None = None
    #: Whether undeclared inputs are accepted, as the columns of a table.
    open_inputs: bool = False
    #: Whether those undeclared inputs are tensors of any shape, instead of columns.
    open_tensors: bool = False
    #: Whether the outputs are known only once the model has run.
    open_outputs: bool = False
    description: str = ""
    #: Whether a space in an input's name stands for `_`, which is how LightGBM stores its column names.
    underscored: bool = False
    #: The input of `stream` that arrives in chunks. The other inputs are sent once, at the start.
    streamed: Field | None = None
    #: Whether the method is async, so that its calls overlap.
    is_async: bool = False
    #: The most rows that one request may have. With 0, a request larger than `max_batch_size` is run in parts.
    max_rows: int = 0
    #: Whether any parameter is accepted as an option.
    open_options: bool = False
    #: Whether the model gets a batch as a list of requests, each with its own id and options.
    separate: bool = False
    #: The method's name, if it differs from the method's kind.
    alias: str = ""
    #: The encoded `MethodSignature` of a method that was written for Clarifai, which holds more than this class can.
    origin: bytes = b""
    #: Whether the model was fitted on a table. Its rows are then read as pandas reads them, and may have extra columns.
    tabular: bool = False

    @property
    def name(self) -> str:
        return self.alias or self.method

    @property
    def all_inputs(self) -> tuple[Field, ...]:
        return self.inputs if self.streamed is None else (self.streamed, *self.inputs)

    def __str__(self) -> str:
        inputs = [*_abridged(self.inputs), *["..."] * self.open_inputs, *map(str, self.options)]
        outputs = [*_abridged(self.outputs), *["..."] * self.open_outputs]
        if self.streamed is not None:
            inputs.insert(0, f"stream of {self.streamed}")
        stream_of = "" if self.method == "predict" else "stream of "
        return f"{self.name}({', '.join(inputs)}) -> {stream_of}{', '.join(outputs)}"


class Execution(msgspec.Struct, frozen=True):
    """How much of a tabular model runs on the fast path."""

    fast_path: Literal["on", "partly", "off"]
    #: Which steps run on the fast path, and why the others do not.
    summary: str


class Description(msgspec.Struct, frozen=True, weakref=True):
    """A loaded model: the runtime that runs it, and its signatures by name, in the order predict, generate, stream."""

    runtime: str
    signatures: dict[str, Signature]
    #: `ModelSpec.config` as the model has completed it. Only the code of its layout reads it.
    config: dict[str, Any] | None = None
    #: Only a tabular model has this.
    execution: Execution | None = None
    #: This is a copy of `ModelSpec.metadata`, for the protocols of the systems that it names.
    metadata: dict[str, Any] = {}

    @property
    def main(self) -> Signature:
        """The first signature, which is shown where there is room for only one."""
        return next(iter(self.signatures.values()))

    def is_same_as(self, other: "Description | None") -> bool:
        """`execution` does not count, since it depends on how far a worker had got with compiling when it loaded."""
        if other is None:
            return False
        # The encoded forms are compared because a description may hold NaN.
        return msgspec.msgpack.encode(replace(self, execution=other.execution)) == msgspec.msgpack.encode(other)

    def choose(self, parameters: Mapping[str, Any] | None, *, streamed: bool) -> Signature:
        """Return the method that a request names, or else the default method for a streaming or a plain call."""
        name = parameters.get("method") if parameters else None
        if name is None or self.main.open_options:  # With open options, `method` is a parameter like any other.
            found = (self.of_kind("generate") or self.of_kind("stream") or self.main) if streamed else self.main
        elif isinstance(name, str) and (named := self.signatures.get(name) or self.of_kind(name)):
            found = named
        else:
            is_output = any(field.name == name for field in self.main.outputs)
            output_advice = "that is an output, so ask for it under outputs"
            advice = output_advice if is_output else suggest(str(name), self.signatures)
            raise InvalidInput(f"unknown method {show(name)}; {advice}").tagged(ErrorTag.WRONG_NAME)
        if found.method != "predict" and not streamed:
            raise Unsupported(
                f"{found.name} answers with a stream, and a plain call doesn't support models with decoupled "
                "transaction policy; use /generate_stream, ModelStreamInfer or the handle's generate"
            )
        return found

    def of_kind(self, kind: str) -> Signature | None:
        return next((each for each in self.signatures.values() if each.method == kind), None)

    def kind_of(self, parameters: Mapping[str, Any] | None) -> str:
        """Return the kind of the method that an Inferry model handle has named. A handle names none for `predict`."""
        return self.choose(parameters, streamed=True).method if parameters and "method" in parameters else "predict"


def open_column(name: str) -> Field:
    """Return the field of a column that the model did not declare."""
    return Field(name, "scalar", shape=(-1,), nullable=True)


@functools.lru_cache(maxsize=256)
def shape_fits(shape: Shape, declared: Shape) -> bool:
    return len(shape) == len(declared) and all(
        wanted in (-1, size) for size, wanted in zip(shape, declared, strict=True)
    )


def _abridged(fields: tuple[Field, ...], limit: int = 12) -> list[str]:
    more = [f"and {len(fields) - limit} more"] if len(fields) > limit else []
    return [*map(str, fields[:limit]), *more]
