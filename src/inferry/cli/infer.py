"""The `inferry infer` command, which calls a served model."""

import os
from typing import Any

import click

from inferry.cli.common import VALUES_HELP, print_responses, read_arguments, reporting_errors, tls_flags
from inferry.core.settings import API_KEY_VARIABLE
from inferry.core.signature import Description, Signature


@click.command(epilog=f"{VALUES_HELP}\n\nThe key is read from {API_KEY_VARIABLE}.")
@click.argument("url")
@click.argument("model")
@click.argument("values", metavar="[NAME=VALUE]...", nargs=-1)
@click.option("--method", help="predict, generate or stream.  [default: generate, if it has one]")
@click.option("--model-version", default="", help="[default: the one that is served]")
@click.option("--output", "-o", "outputs", multiple=True, help="An output to ask for, in place of the default ones.")
@click.option("--json", "as_json", is_flag=True, help="Print text as JSON too: one line a response.")
@click.option("--timeout", type=click.FloatRange(0, min_open=True), default=600, show_default=True, help="In seconds.")
@tls_flags
def infer(
    url: str,
    model: str,
    values: tuple[str, ...],
    method: str | None,
    model_version: str,
    outputs: tuple[str, ...],
    as_json: bool,
    **connection: Any,
) -> None:
    """Call MODEL on the server at URL, and print its answer as it comes."""
    from inferry.client.client import Client  # A local import spares `inferry serve` from loading the client.
    from inferry.client.handle import model_info

    with reporting_errors(), Client(url, api_key=os.environ.get(API_KEY_VARIABLE) or None, **connection) as client:
        handle = client.model(model, version=model_version)
        served = model_info(handle)
        signature = method_to_call(served.description, method)
        inputs, parameters = read_arguments(values, signature)
        if served.native:
            parameters["method"] = signature.name
        with handle.infer(inputs, parameters=parameters, outputs=outputs) as responses:
            chunks = (response.outputs for response in responses)
            print_responses(chunks, streamed=signature.method != "predict", as_json=as_json)


def method_to_call(description: Description, method: str | None) -> Signature:
    if method is None and description.of_kind("generate") is None:
        return description.main
    return description.choose({"method": method}, streamed=True)
