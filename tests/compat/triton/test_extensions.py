"""Shared memory, and Triton's extensions on models of our own."""

import os
import uuid
from pathlib import Path

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from support.managed import source
from support.server import wait_for
from support.triton_site import fails, said, tensors, triton_site

DOUBLE = """
from typing import Annotated

import numpy as np

import inferry

Rows = Annotated[np.ndarray, inferry.Tensor("float32", (-1, 3))]

@inferry.batched(max_size=8)
def predict(x: Rows) -> Rows:
    if x.min() < 0:
        raise inferry.InvalidInput("negative")
    return 2 * x
"""
X = np.array([[1, 3, 2], [6, 5, 4]], np.float32)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with triton_site(tmp_path_factory.mktemp("models"), "--allow-client-shm=true", "--max-request-mb=1") as site:
        site.model("double").write(None, {"model.py": DOUBLE}).load()
        yield site


@pytest.fixture(params=["http", "grpc"])
def module(request):
    return getattr(tritonclient, request.param)


@pytest.fixture
def client(site, module):
    client = site.http if module is tritonclient.http else site.grpc
    yield client
    client.unregister_system_shared_memory()


@pytest.fixture
def memory():
    """Eight bytes that are not the region's, the input, and room for the output."""
    path = Path("/dev/shm", f"inferry-test-{uuid.uuid4().hex}")
    path.write_bytes(b"12345678" + X.tobytes() + bytes(24))
    yield path
    path.unlink()


def through_memory(client, module, given=(24, 0), made=(24, 24), region="r"):
    x, output = module.InferInput("x", [2, 3], "FP32"), module.InferRequestedOutput("output")
    x.set_shared_memory(region, *given)
    output.set_shared_memory(region, *made)
    return client.infer("double", [x], outputs=[output])


def test_shared_memory_is_off_unless_it_is_allowed(tmp_path, memory):
    with triton_site(tmp_path) as site:
        for client in (site.http, site.grpc):
            with fails("--allow-client-shm=true", "(501|UNIMPLEMENTED)"):
                client.register_system_shared_memory("r", f"/{memory.name}", 48)
            client.unregister_system_shared_memory()
            client.unregister_cuda_shared_memory()


def test_each_use_of_a_region_stays_within_it(client, module, memory):
    client.register_system_shared_memory("r", f"/{memory.name}", 48, offset=8)
    before = memory.read_bytes()
    for windows, message in [
        ({"given": (24, 25)}, "Invalid offset"),
        ({"given": (24, -8)}, "not negative"),
        ({"given": (24, 2**63 - 1)}, "Invalid offset"),
        ({"given": (2**62, 0)}, "over the limit"),
        ({"given": (20, 0)}, "input byte size mismatch"),
        ({"made": (24, 25)}, "Invalid offset"),
        ({"made": (23, 24)}, "should be at least 24 bytes"),
        ({"region": "other"}, "Unable to find shared memory region"),
    ]:
        with fails(message):
            through_memory(client, module, **windows)
    assert memory.read_bytes() == before
    through_memory(client, module)
    assert memory.read_bytes() == before[:32] + (2 * X).tobytes()


@pytest.mark.parametrize("size", [0, 40])
def test_a_region_that_shrinks_fails_its_request_and_nothing_else(client, module, memory, size):
    client.register_system_shared_memory("r", f"/{memory.name}", 48, offset=8)
    os.truncate(memory, size)
    with fails("has shrunk", "(400|INVALID_ARGUMENT)"):
        through_memory(client, module)
    assert (memory.stat().st_size, client.is_model_ready("double")) == (size, True)


def test_a_region_may_shrink_or_be_unregistered_while_its_request_runs(site, memory):
    model = site.model().write().load()
    output = tritonclient.grpc.InferRequestedOutput("OUT")
    output.set_shared_memory("r", 8)
    for shrinks in (False, True):
        site.grpc.register_system_shared_memory("r", memory.name, 8)
        with model.holding("slow"):
            pending = model.start("slow", outputs=[output])
            site.grpc.unregister_system_shared_memory("r")
            os.truncate(memory, 0 if shrinks else 8)
        assert ("has shrunk" in str(pending.exception(60))) == shrinks
        assert memory.read_bytes() == (b"" if shrinks else b"\4\0\0\0slow")


def test_a_key_names_shared_memory_and_never_another_file(client, memory, tmp_path):
    (other := tmp_path / "other").write_bytes(bytes(64))
    (link := memory.with_suffix(".link")).symlink_to(other)
    try:
        for key in (f"/../..{other}", str(other), "/..", f"/{link.name}", f"/{memory.name}-absent"):
            with fails(status="(400|INVALID_ARGUMENT)"):
                client.register_system_shared_memory("r", key, 8)
    finally:
        link.unlink()
    with fails("has 56 bytes"):
        client.register_system_shared_memory("r", f"/{memory.name}", 49, offset=8)


def test_a_model_of_our_own_has_a_configuration(site):
    config = site.model("double").config
    assert (config["max_batch_size"], config["dynamic_batching"]["preferred_batch_size"]) == (8, [8])
    assert [(each["name"], each["data_type"], each["dims"]) for each in (*config["input"], *config["output"])] == [
        ("x", "TYPE_FP32", [3]),
        ("output", "TYPE_FP32", [3]),
    ]
    message = site.grpc.get_model_config("double").config
    assert (message.input[0].dims, message.model_transaction_policy.decoupled) == ([3], False)


def test_a_model_of_our_own_has_statistics(site):
    model = site.model().write(None, {"model.py": DOUBLE}).load()
    model.infer(x=X)
    with fails("negative"):
        model.infer(x=-X)
    (counted,) = site.http.get_inference_statistics(model.name)["model_stats"]
    assert (counted["inference_count"], counted["execution_count"], counted["last_inference"] > 0) == (2, 2, True)
    assert [counted["inference_stats"][key]["count"] for key in ("success", "fail", "queue")] == [1, 1, 1]
    assert site.grpc.get_inference_statistics(model.name).model_stats[0].batch_stats[0].batch_size == 2


def test_a_model_of_our_own_gives_classes(client, module):
    result = client.infer(
        "double", tensors({"x": X}, module), outputs=[module.InferRequestedOutput("output", class_count=2)]
    )
    assert result.as_numpy("output").shape == (2, 2)
    assert said(result, "output") == "6.000000:1 4.000000:2 12.000000:0 10.000000:1"


def test_a_model_of_our_own_takes_the_most_urgent_request_first(site):
    model = site.model().write(None, {"model.py": source("it")}).load()
    with model.holding("first"):
        sent = [model.send(inputs=tensors({"word": np.array(["first"], object)}))]
        model.wait_for("it first")
        for word, priority in [("none", 0), ("low", 2**40), ("second", 2), ("top", 1), ("third", 2)]:
            sent.append(model.enqueue(inputs=tensors({"word": np.array([word], object)}), priority=priority))
    wait_for(lambda: all(pending.done() for pending in sent))
    assert [note.split()[1] for note in model.notes] == ["load", "first", "top", "second", "third", "low", "none"]
