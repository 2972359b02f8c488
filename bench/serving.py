"""The workloads on which Inferry, at its defaults, is measured beside the other servers."""

import dataclasses
import functools
import secrets
import time
from pathlib import Path

from tokenizers import Tokenizer

from bench import calls, clients, load, peers, servers, streams, workloads
from bench.models.peers import functions
from bench.targets import DIRECT, KEYED, OURS, UNACCELERATED, UNCHANGED, V1, contest_name

_OUR_MODELS = servers.MODELS / "inferry"


def tiny(run):
    workload = workloads.tiny()
    call = calls.Tensors(workload)
    repository = peers.triton_repositories(run, workload)["batches of 64"]
    ours = functools.partial(servers.inferry, run, call, _OUR_MODELS / "tiny.py")
    for _ in range(run.rounds):  # Each alone, since servers that run together share the cost of their libraries.
        for name, starting in ((OURS, ours()), ("Triton", peers.triton(run, repository, call))):
            with starting as server:
                run.note("start", name, seconds=server.start_seconds, mb=servers.memory_mb(server.pid))
    with servers.group() as launch:
        native = launch(ours())
        unchanged = launch(servers.inferry(run, call, f"--model-repository={repository}", "--allow-metrics=false"))
        keyed_call = calls.Tensors(workload, api_key=secrets.token_urlsafe(32))
        keyed = launch(servers.inferry(run, keyed_call, _OUR_MODELS / "tiny.py"))
        others = peers.start(run, workload, launch)
        both = {OURS: native, UNCHANGED: unchanged}
        winners = _contest(run, "tiny", 64, "http", {V1: _through_v1(native), KEYED: keyed} | both, others)
        rivals = {peer: winners[peer] for peer in ("Triton", "mosec")}
        _contest(run, "tiny", 1000, "http", {OURS: native}, rivals, length=2)
        _contest(run, "tiny", 64, "grpc", both, others)
        for protocol in call.protocols:
            _contest(run, "tiny", 1, protocol, {OURS: native}, others)
            for _ in range(run.rounds):
                for name, cost in clients.microseconds_a_call(workload, protocol, native.ports[protocol]).items():
                    run.note(f"client, {protocol}", name, us=cost)


def image(run):
    workload = workloads.image()
    with servers.group() as launch:
        ours = launch(servers.inferry(run, calls.Tensors(workload), _OUR_MODELS / "image.py"))
        others = peers.start(run, workload, launch)
        for protocol in ours.call.protocols:
            _contest(run, "image", 8, protocol, {OURS: ours}, others)


def forest(run):
    _tabular(run, workloads.forest(run.scratch), {OURS: "", UNACCELERATED: servers.UNACCELERATED})


def pipeline(run):
    _tabular(run, workloads.pipeline(run.scratch), {OURS: ""}, with_v1=True)


def _tabular(run, workload, settings_by_name, *, with_v1=False):
    """Every one of Inferry's settings is measured with 64 clients, and only the default with one client."""
    call = calls.Tensors(workload)
    with servers.group() as launch:
        ours = {}
        for name, settings in settings_by_name.items():
            folder = servers.model_folder(run, workload.name, run.scratch / "model.joblib", settings)
            ours[name] = launch(servers.inferry(run, call, folder))
        if with_v1:
            ours[V1] = _through_v1(ours[OURS])
        others = peers.start(run, workload, launch)
        _contest(run, workload.name, 64, "http", ours, others)
        _contest(run, workload.name, 1, "http", {OURS: ours[OURS]}, others)


def embed(run):
    workload = workloads.embed(run.scratch)
    with servers.group() as launch:
        example = Path(__file__).parents[1] / "examples/embed"
        ours = launch(servers.inferry(run, calls.Tensors(workload), example))
        others = peers.start(run, workload, launch)
        direct = run.best(contest_name("embed", 32, "http"), DIRECT, _direct_turns(run, workload.samples))
        _contest(run, "embed", 32, "http", {OURS: ours}, others, beside={DIRECT: direct})


def tokens(run):
    call = calls.Tokens()
    with servers.group() as launch:
        ours = launch(servers.inferry(run, call, _OUR_MODELS / "tokens.py"))
        triton = {
            setting: launch(peers.triton(run, repository, call))
            for setting, repository in peers.triton_token_repositories(run).items()
        }
        for protocol in call.protocols:  # Triton takes a second to answer each client once.
            _contest(run, "tokens", streams.CLIENTS, protocol, {OURS: ours}, {"Triton": triton}, length=2)
        for _ in range(run.rounds):
            growth = streams.growth_with_a_stopped_reader(ours, 4 * run.seconds)
            run.note("streams", OURS, mb=growth, share=streams.least_share(ours, 4 * run.seconds))


def _through_v1(server):
    return dataclasses.replace(server, call=calls.Instances(server.call.workload))


def _contest(run, workload, client_count, protocol, ours, others, *, length=1, beside=None):
    """Return `others` with only the setting that won each peer's heat."""
    name, quantity = contest_name(workload, client_count, protocol), "latency_us" if client_count == 1 else "rate"
    turns = {each: load.turn(run, server, client_count, protocol) for each, server in ours.items()} | (beside or {})
    winners = {}
    for peer, settings in others.items():
        tried = {
            setting: load.turn(run, server, client_count, protocol)
            for setting, server in settings.items()
            if protocol in server.call.protocols and not (client_count == 1 and peers.waits(setting))
        }
        if tried:
            turns[peer] = run.best(name, peer, tried, quantity, length=length)
            winners[peer] = {setting: settings[setting] for setting, turn in tried.items() if turn is turns[peer]}
    run.compare(name, turns, quantity, length=length)
    return winners


def _direct_turns(run, sentences):
    """By setting, the model with no server. It sees a whole turn's sentences at once, and sorting them is not timed."""
    predict, tokenizer = functions.load("embed", run.scratch), Tokenizer.from_file(str(run.scratch / "tokenizer.json"))
    tokenizer.no_padding()

    def take(size, by_length, seconds):
        texts = [sentences[index] for index in load.share_of(sentences, seconds)]
        if by_length:
            texts.sort(key=lambda text: len(tokenizer.encode(text)))
        with run.on_server_core():
            started = time.perf_counter()
            for start in range(0, len(texts), size):
                predict(texts[start : start + size])
            return {"rate": len(texts) / (time.perf_counter() - started)}

    turns = {peers.NO_BATCHING: functools.partial(take, 1, False), "batches of 4": functools.partial(take, 4, False)}
    return turns | {f"sorted batches of {size}": functools.partial(take, size, True) for size in (4, 8, 16, 32)}
