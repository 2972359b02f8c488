"""The workloads on which Inferry, at its defaults, is measured beside the other servers."""

import contextlib
import functools
import time
from pathlib import Path

from tokenizers import Tokenizer

from bench import calls, clients, load, peers, servers, streams, workloads
from bench.models.peers import functions
from bench.targets import DIRECT, OURS, UNACCELERATED, UNCHANGED, contest_name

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
    with contextlib.ExitStack() as stack:
        native = stack.enter_context(ours())
        unchanged = stack.enter_context(
            servers.inferry(run, call, f"--model-repository={repository}", "--allow-metrics=false")
        )
        others = peers.start(run, workload, stack)
        for protocol in call.protocols:
            _contest(run, "tiny", 64, protocol, {OURS: native, UNCHANGED: unchanged}, others)
            _contest(run, "tiny", 1, protocol, {OURS: native}, others)
            for _ in range(run.rounds):
                for name, cost in clients.microseconds_a_call(workload, protocol, native.ports[protocol]).items():
                    run.note(f"client, {protocol}", name, us=cost)


def image(run):
    workload = workloads.image()
    with contextlib.ExitStack() as stack:
        ours = stack.enter_context(servers.inferry(run, calls.Tensors(workload), _OUR_MODELS / "image.py"))
        others = peers.start(run, workload, stack)
        for protocol in ours.call.protocols:
            _contest(run, "image", 8, protocol, {OURS: ours}, others)


def forest(run):
    _tabular(run, workloads.forest(run.scratch), {OURS: "", UNACCELERATED: servers.UNACCELERATED})


def pipeline(run):
    _tabular(run, workloads.pipeline(run.scratch), {OURS: ""})


def _tabular(run, workload, settings_by_name):
    """Every one of Inferry's settings is measured with 64 callers, and only the default with one caller."""
    call = calls.Tensors(workload)
    with contextlib.ExitStack() as stack:
        ours = {}
        for name, settings in settings_by_name.items():
            folder = servers.model_folder(run, workload.name, run.scratch / "model.joblib", settings)
            ours[name] = stack.enter_context(servers.inferry(run, call, folder))
        others = peers.start(run, workload, stack)
        _contest(run, workload.name, 64, "http", ours, others)
        _contest(run, workload.name, 1, "http", {OURS: ours[OURS]}, others)


def embed(run):
    workload = workloads.embed(run.scratch)
    with contextlib.ExitStack() as stack:
        example = Path(__file__).parents[1] / "examples/embed"
        ours = stack.enter_context(servers.inferry(run, calls.Tensors(workload), example))
        others = peers.start(run, workload, stack)
        direct = run.best(contest_name("embed", 32, "http"), DIRECT, _direct_turns(run, workload.samples))
        _contest(run, "embed", 32, "http", {OURS: ours}, others, beside={DIRECT: direct})


def tokens(run):
    call = calls.Tokens()
    with contextlib.ExitStack() as stack:
        ours = stack.enter_context(servers.inferry(run, call, _OUR_MODELS / "tokens.py"))
        triton = {
            setting: stack.enter_context(peers.triton(run, repository, call))
            for setting, repository in peers.triton_token_repositories(run).items()
        }
        for protocol in call.protocols:  # Triton takes a second to answer each caller once.
            _contest(run, "tokens", streams.CALLERS, protocol, {OURS: ours}, {"Triton": triton}, length=2)
        for _ in range(run.rounds):
            growth = streams.growth_with_a_stopped_reader(ours, 4 * run.seconds)
            run.note("streams", OURS, mb=growth, share=streams.least_share(ours, 4 * run.seconds))


def _contest(run, workload, callers, protocol, ours, others, *, length=1, beside=None):
    name, quantity = contest_name(workload, callers, protocol), "latency_us" if callers == 1 else "rate"
    turns = {each: load.turn(run, server, callers, protocol) for each, server in ours.items()} | (beside or {})
    for peer, settings in others.items():
        # One caller's latency has FastAPI's as its target, over the only protocol that FastAPI has.
        spoken = "http" if peer == "FastAPI" and callers == 1 else protocol
        speaking = {setting: server for setting, server in settings.items() if spoken in server.call.protocols}
        if tried := {setting: load.turn(run, server, callers, spoken) for setting, server in speaking.items()}:
            turns[peer] = run.best(name, peer, tried, quantity, length=length)
    run.compare(name, turns, quantity, length=length)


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
