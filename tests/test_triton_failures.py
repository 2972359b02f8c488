"""Triton's Python models when they crash or hang, and when their readers are slow or leave."""

import grpc
import pytest
from support.server import wait_for
from support.triton_site import DECOUPLED, WORDS, ensemble, fails, source, triton_site
from tritonclient.grpc import service_pb2, service_pb2_grpc


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with triton_site(tmp_path_factory.mktemp("models")) as site:
        yield site


def test_a_crash_fails_what_was_running_which_never_runs_again_and_the_queue_is_served(site):
    model = site.model().write().load()
    with model.holding("die"):
        dying, *queued = model.start("die"), model.enqueue("a"), model.enqueue("b")
    with fails("while running this request", "INTERNAL"):
        dying.text()
    assert [pending.text() for pending in queued] == ["a", "b"]
    assert (model.notes, model.ready) == (["die", "a", "b"], True)


def test_a_hang_holds_up_only_its_own_worker_and_the_model_sees_its_caller_leave(site):
    model = site.model().write(WORDS + "instance_group { count: 2 }").load()
    with model.holding("hang"):
        hanging = model.start("hang")
        assert (model.ask("a"), site.grpc.is_server_ready()) == ("a", True)
        hanging.leave()
        model.wait_for("cancelled hang")


def test_a_stream_that_crashes_raises_or_hangs_ends_with_an_error_after_what_it_has_sent(site):
    model = site.model().write(DECOUPLED, {"1/model.py": source(), "inferry.toml": "timeout_s = 2"}).load()
    for word, message in [("die", "while running this request"), ("raise", "cannot take that"), ("hang", "timeout_s")]:
        with model.holding("hang"), model.streaming(f"a,{word}") as following:
            assert following() == "a"
            with fails(message):
                following()
    assert model.notes == ["a,die", "a,raise", "a,hang"]


@pytest.mark.parametrize("in_ensemble", [False, True])
def test_a_sender_waits_for_a_reader_who_is_far_behind_and_is_freed_when_that_one_leaves(site, in_ensemble):
    model = site.model().write(DECOUPLED).load()
    called = site.model().write(ensemble((model, "WORD", "OUT"))).load() if in_ensemble else model
    word = {"name": "WORD", "datatype": "BYTES", "shape": [1, 1], "contents": {"bytes_contents": [b"flood"]}}
    request = service_pb2.ModelInferRequest(model_name=called.name, inputs=[word])
    # tritonclient reads a stream as fast as it can, so this takes the stub that it is built on.
    with grpc.insecure_channel(site.server.grpc, [("grpc.http2.bdp_probe", 0)]) as channel:
        call = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelStreamInfer(iter([request]))
        model.wait_for("sent 60")
        for count in range(1, 61):
            assert len(next(call).infer_response.raw_output_contents[0]) == 4 + (1 << 20)
            assert len(model.notes) < count + 100
        model.wait_for("sent 100")
        call.cancel()
    with called.streaming("a") as following:
        assert list(iter(following, None)) == ["a"]


def test_a_shutdown_waits_for_a_hang_no_longer_than_its_timeout(tmp_path):
    with triton_site(tmp_path, "--exit-timeout-secs=0") as site:
        model = site.model().write().load()
        with model.holding("hang"):
            hanging, (worker,) = model.start("hang"), model.processes
            assert site.server.stop() == 1
            with fails():
                hanging.text()
            wait_for(lambda: not worker.is_running())
