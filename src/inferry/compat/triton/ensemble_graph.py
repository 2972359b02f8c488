"""Validates an ensemble's steps against the signatures of their models, and orders them. This module does no I/O."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from msgspec.structs import replace

from inferry.compat.triton.configuration import Config, model_of_step, step_order
from inferry.core.errors import LoadError, show, suggest
from inferry.core.signature import Field, Signature

#: The numbers of the decoupled steps upstream, outermost first. Work in a scope runs once per response of those steps.
Scope: TypeAlias = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Step:
    """One call of a model in an ensemble."""

    number: int
    model: tuple[str, str]
    #: These two map the model's tensor names to the ensemble's.
    inputs: dict[str, str]
    outputs: dict[str, str]
    decoupled: bool
    scope: Scope

    @property
    def output_scope(self) -> Scope:
        return (*self.scope, self.number) if self.decoupled else self.scope


class EnsembleGraph:
    """The steps of an ensemble in dependency order, and the scope of each tensor."""

    def __init__(self, config: Config, ensemble: Signature, signatures: Sequence[Signature]) -> None:
        """`config` must be valid. Raises `LoadError` if it does not fit `signatures`, those of the steps' models."""
        entries = config["ensemble_scheduling"]["step"]
        reshaped = {each["name"] for each in (*config["input"], *config["output"]) if "reshape" in each}
        #: Each tensor as its producer declares it.
        self.fields = {field.name: field for field in ensemble.inputs}
        for step, signature in zip(entries, signatures, strict=True):
            _validate_names(step, signature)
            for name, tensor in step["output_map"].items():
                self.fields[tensor] = _find_field(signature.outputs, name)
        consumers = [(field.name, field) for field in ensemble.outputs]
        for step, signature in zip(entries, signatures, strict=True):
            consumers += [(tensor, _find_field(signature.inputs, name)) for name, tensor in step["input_map"].items()]
        for tensor, field in consumers:
            expected = replace(field, shape=None) if tensor in reshaped else field
            _validate_compatible(tensor, self.fields[tensor], expected)
        self._scopes: dict[str, Scope] = dict.fromkeys((field.name for field in ensemble.inputs), ())
        self.steps: list[Step] = []
        for number in step_order(entries):
            entry, decoupled = entries[number], signatures[number].method != "predict"
            scope = self.scope_of(entry["input_map"].values())
            node = Step(number, model_of_step(entry), entry["input_map"], entry["output_map"], decoupled, scope)
            self.steps.append(node)
            self._scopes |= dict.fromkeys(entry["output_map"].values(), node.output_scope)
        self.scope_of(field.name for field in ensemble.outputs)

    def scope_of(self, tensors: Iterable[str]) -> Scope:
        """A tensor that is produced once can join each response of a stream, but two streams cannot be paired."""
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


def _find_field(fields: Iterable[Field], name: str) -> Field:
    return next((field for field in fields if field.name == name), Field(name))


def _validate_names(step: Config, signature: Signature) -> None:
    model = f"model {show(step['model_name'])}"
    if signature.streamed is not None:
        raise LoadError(f"{model} reads a stream, and so cannot be a step")
    any_input = signature.open_inputs or (signature.features is not None and len(step["input_map"]) == 1)
    roles = (("input", signature.inputs, any_input), ("output", signature.outputs, signature.open_outputs))
    for role, fields, is_open in roles:
        names = [field.name for field in fields]
        for name in () if is_open else step[f"{role}_map"].keys() - {*names}:
            raise LoadError(f"{model} has no {role} {show(name)}; {suggest(name, names)}")
    for field in () if any_input else signature.inputs:
        if not field.optional and field.name not in step["input_map"]:
            raise LoadError(f"the input {show(field.name)} of {model} is not mapped to any of the ensemble's tensors")


def _validate_compatible(tensor: str, produced: Field, consumed: Field) -> None:
    """Either field may have an extra batch axis. Only plain tensors are checked, since other kinds are converted."""
    if consumed.kind != "tensor":
        return
    one, other = produced.shape or (), consumed.shape or ()
    sizes = zip(reversed(one), reversed(other), strict=False)
    differs = abs(len(one) - len(other)) > 1 or any(-1 not in pair and len({*pair}) > 1 for pair in sizes)
    if (one and other and differs) or len({produced.datatype, consumed.datatype} - {None}) > 1:
        raise LoadError(f"the ensemble's tensor {show(tensor)} is made as {produced}, and read as {consumed}")
