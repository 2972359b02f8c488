"""An ensemble's steps as a graph: checked against their models' signatures, and put in order. It does no I/O."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from msgspec.structs import replace

from inferry.compat.triton.configuration import Config, model_of_step, step_order
from inferry.core.errors import LoadError, show, suggest
from inferry.core.signature import Field, Signature

#: The decoupled steps, outermost first, for each of whose responses something happens once.
Scope: TypeAlias = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Step:
    number: int
    model: tuple[str, str]
    #: The ensemble's tensor, by the model's own name for it.
    inputs: dict[str, str]
    outputs: dict[str, str]
    decoupled: bool
    scope: Scope

    @property
    def output_scope(self) -> Scope:
        return (*self.scope, self.number) if self.decoupled else self.scope


class Graph:
    def __init__(self, config: Config, own: Signature, signatures: Sequence[Signature]) -> None:
        """`signatures` are the steps' models'. Raises `LoadError` if they do not fit `config`, which is valid."""
        written = config["ensemble_scheduling"]["step"]
        reshaped = {each["name"] for each in (*config["input"], *config["output"]) if "reshape" in each}
        #: What each tensor is, as whoever makes it has declared.
        self.fields = {field.name: field for field in own.inputs}
        for step, signature in zip(written, signatures, strict=True):
            _check_names(step, signature)
            for name, tensor in step["output_map"].items():
                self.fields[tensor] = _named(signature.outputs, name)
        readers = [(field.name, field) for field in own.outputs]
        for step, signature in zip(written, signatures, strict=True):
            readers += [(tensor, _named(signature.inputs, name)) for name, tensor in step["input_map"].items()]
        for tensor, field in readers:
            _check_alike(tensor, self.fields[tensor], replace(field, shape=None) if tensor in reshaped else field)
        self._scopes: dict[str, Scope] = dict.fromkeys((field.name for field in own.inputs), ())
        self.steps: list[Step] = []
        for number in step_order(written):
            entry, decoupled = written[number], signatures[number].method != "predict"
            scope = self.scope_of(entry["input_map"].values())
            self.steps.append(
                Step(number, model_of_step(entry), entry["input_map"], entry["output_map"], decoupled, scope)
            )
            self._scopes |= dict.fromkeys(entry["output_map"].values(), self.steps[-1].output_scope)
        self.scope_of(field.name for field in own.outputs)

    def scope_of(self, tensors: Iterable[str]) -> Scope:
        """A tensor that comes once goes with each response of a stream, but two streams have no way to be paired."""
        scopes = {tensor: self._scopes[tensor] for tensor in tensors}
        deepest = max(scopes.values(), key=len, default=())
        if any(scope != deepest[: len(scope)] for scope in scopes.values()):
            raise LoadError(
                f"the tensors {sorted(scopes)} are needed together, but come from different decoupled models"
            )
        return deepest

    def needed_for(self, outputs: Iterable[str]) -> list[Step]:
        tensors, steps = set(outputs), []
        for step in reversed(self.steps):
            if not tensors.isdisjoint(step.outputs.values()):
                tensors.update(step.inputs.values())
                steps.append(step)
        return steps[::-1]


def _named(fields: Iterable[Field], name: str) -> Field:
    return next((field for field in fields if field.name == name), Field(name))


def _check_names(step: Config, signature: Signature) -> None:
    model = f"model {show(step['model_name'])}"
    if signature.streamed is not None:
        raise LoadError(f"{model} reads a stream, and so cannot be a step")
    any_input = signature.open_inputs or (signature.features is not None and len(step["input_map"]) == 1)
    for role, fields, is_open in (
        ("input", signature.inputs, any_input),
        ("output", signature.outputs, signature.open_outputs),
    ):
        names = [field.name for field in fields]
        for name in () if is_open else step[f"{role}_map"].keys() - {*names}:
            raise LoadError(f"{model} has no {role} {show(name)}; {suggest(name, names)}")
    for field in () if any_input else signature.inputs:
        if not field.optional and field.name not in step["input_map"]:
            raise LoadError(f"the input {show(field.name)} of {model} is not mapped to any of the ensemble's tensors")


def _check_alike(tensor: str, made: Field, read: Field) -> None:
    """One of the two may have an axis for batches that the other lacks. Only a plain tensor is never converted."""
    if read.kind != "tensor":
        return
    one, other = made.shape or (), read.shape or ()
    sizes = zip(reversed(one), reversed(other), strict=False)
    unequal = (
        one and other and (abs(len(one) - len(other)) > 1 or any(-1 not in pair and len({*pair}) > 1 for pair in sizes))
    )
    if unequal or len({made.datatype, read.datatype} - {None}) > 1:
        raise LoadError(f"the ensemble's tensor {show(tensor)} is made as {made}, and read as {read}")
