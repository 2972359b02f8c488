"""Finds the method of a model that fits a route, from its signature alone."""

from collections.abc import Callable, Iterable

from inferry.core.signature import Description, Field, Signature
from inferry.protocols.openai.errors import BadParameter


def required_inputs(signature: Signature) -> list[Field]:
    return [field for field in signature.all_inputs if not field.optional]


def is_text(field: Field) -> bool:
    return field.kind == "text" and not field.holds_dates


def main_output(signature: Signature) -> Field | None:
    """Return the first output that a request gets unasked, or `None` if the outputs are not declared."""
    return next((field for field in signature.outputs if not field.optional), None)


def requested_outputs(signature: Signature, extras: Iterable[str]) -> tuple[str, ...]:
    """Return the main output and those of `extras` that the method declares, or no names if it declares none."""
    declared, main = {field.name for field in signature.outputs}, main_output(signature)
    return () if main is None else tuple(dict.fromkeys((main.name, *(name for name in extras if name in declared))))


def find_method(
    description: Description, kinds: Iterable[str], fits: Callable[[Signature], bool], needs: str
) -> Signature:
    """Return the first method that fits, trying the `kinds` in order. `needs` says what the route needs."""
    for kind in kinds:
        for signature in description.signatures.values():
            if signature.method == kind and fits(signature):
                return signature
    raise BadParameter("model", f"this route needs a model that {needs}, and this one has {description.main}")
