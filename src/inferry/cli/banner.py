"""Builds the banner that `inferry serve` prints once its models have loaded."""

import json
import os
import shlex
from urllib.parse import quote, urlsplit

from inferry.core.about import __version__
from inferry.core.settings import API_KEY_VARIABLE
from inferry.core.signature import Signature
from inferry.engine.engine import Engine
from inferry.engine.models.version_state import VersionState
from inferry.engine.snapshot import ModelSnapshot
from inferry.options import NetworkOptions
from inferry.protocols.samples import is_guess, sample_generate_body, sample_instances, sample_size
from inferry.routing.access import is_loopback
from inferry.service import Addresses

#: A sample of more values than this is shown as a Python command that prints it.
_INLINE_VALUES = 100


def banner(engine: Engine, network: NetworkOptions, addresses: Addresses) -> str:
    lines = [f"Inferry {__version__}", ""]
    snapshot = engine.snapshot()
    models = snapshot.served_models
    lines += [line for model in models for line in describe(model)]
    if snapshot.on_demand is not None:
        count, limit = len(snapshot.unloaded_names), snapshot.on_demand.limit_bytes >> 20
        lines.append(f"  {count:,} model{'s load' if count != 1 else ' loads'} on demand, within {limit:,} MB.")
    elif not models:
        lines.append("  No model is loaded yet.")
    ready = {model.name: model.latest.description for model in models if model.latest and model.latest.description}
    signatures = {name: description.of_kind("generate") or description.main for name, description in ready.items()}
    lines += ["", f"  HTTP  {addresses.http or 'off'}", f"  gRPC  {addresses.grpc or 'off'}", ""]
    if signatures and addresses.http:
        name = min(
            signatures, key=lambda name: (is_guess(signatures[name]), sample_size(signatures[name]) > _INLINE_VALUES)
        )
        note = " (the model does not declare its input fully, so put in your own)" * is_guess(signatures[name])
        lines += [f"Try it{note}:", f"  {_curl(network, addresses.http, name, signatures[name])}", ""]
    return "\n".join(lines)


def describe(model: ModelSnapshot | None) -> list[str]:
    assert model is not None
    if model.latest is not None and model.latest.state is VersionState.NO_RUNNER:
        return [f"  {model.name} (remote, and waiting for a runner)"]
    if model.latest is None or (description := model.latest.description) is None:
        return [f"  {model.name} FAILED: {model.unready_reason}"]
    spec, size = model.latest.spec, description.main.max_batch_size
    batching = f", batches of up to {size} rows" if size else ""
    heading = f"  {model.name} (version {spec.version}, {spec.runtime}{batching})"
    failure = [f"    FAILED: {model.failure}"] if model.failure else []
    if model.traffic is not None and len(shares := model.traffic.shares) > 1:
        heading += "\n    traffic: " + ", ".join(f"{share:g}% to version {each}" for each, share in shares.items())
    return [heading, *(f"    {signature}" for signature in description.signatures.values()), *failure]


def _curl(network: NetworkOptions, address: str, name: str, signature: Signature) -> str:
    address = address.replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:")
    body: object
    if signature.method == "predict":
        command = f"curl {shlex.quote(f'{address}/v1/models/{quote(name)}:predict')}"
        body = {"instances": sample_instances(signature)}
    else:
        command = f"curl -N {shlex.quote(f'{address}/v2/models/{quote(name)}/generate_stream')}"
        body = sample_generate_body(signature)
    if network.tls_cert is not None:
        # A certificate seldom lists this address. Skipping verification is safe on loopback, where no one intercepts.
        on_loopback = is_loopback(urlsplit(address).hostname or "")
        command += " --insecure" if on_loopback else f" --cacert {shlex.quote(str(network.tls_cert))}"
    if network.tls_client_ca is not None:
        command += " --cert CLIENT_CERT --key CLIENT_KEY"
    if API_KEY_VARIABLE in os.environ:
        command += f' -H "Authorization: Bearer ${API_KEY_VARIABLE}"'
    if sample_size(signature) <= _INLINE_VALUES:
        return f"{command} -d {shlex.quote(json.dumps(body, ensure_ascii=False))}"
    program = f"import json; print(json.dumps({_as_python(body)}))"
    return f"python3 -c {shlex.quote(program)} | {command} -d @-"


def _as_python(value: object) -> str:
    """Return a Python expression for a sample. A list that repeats one value is written as `[value] * count`."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)}: {_as_python(item)}" for key, item in value.items()) + "}"
    if not isinstance(value, list):
        return json.dumps(value) if isinstance(value, str) else repr(value)
    if len(value) > 1 and all(item is value[0] for item in value):
        return f"[{_as_python(value[0])}] * {len(value)}"
    return f"[{', '.join(map(_as_python, value))}]"
