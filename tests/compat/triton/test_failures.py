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


LATE = """
    import threading
    import numpy as np
    import triton_python_backend_utils as pb_utils

    class TritonPythonModel:
        kept = []

        def execute(self, requests):
            [request] = requests
            word, sender = request.inputs()[0].as_numpy(), request.get_response_sender()
            out = np.full_like(word, str(len(self.kept))) if word.item() == b"count" else word
            response = pb_utils.InferenceResponse([pb_utils.Tensor("OUT", out)])
            if word.item() == b"keep":
                self.kept.append((sender, response))
            while word.item() == b"send" and self.kept:
                earlier, answer = self.kept.pop()
                threading.Thread(target=earlier.send, args=(answer, 1)).start()
            return [None if word.item() in (b"keep", b"drop") else response]
"""


def test_a_request_that_is_answered_late_does_not_hold_its_instance_and_one_that_is_dropped_fails(site):
    model = site.model().write(WORDS, {"1/model.py": LATE}).load()
    kept = [model.send("keep"), model.send("keep")]
    wait_for(lambda: model.ask("count") == "2")
    with fails("dropped its response sender", "INTERNAL"):
        model.ask("drop")
    assert (model.ask("send"), [each.text() for each in kept]) == ("send", ["keep", "keep"])


def test_a_stream_whose_sender_is_dropped_does_not_pass_for_whole(site):
    code = LATE.replace('return [None if word.item() in (b"keep", b"drop") else response]', "sender.send(response)")
    with site.model().write(DECOUPLED, {"1/model.py": code}).load().streaming("part") as following:
        assert following() == "part"
        with fails("without sending the FINAL flag"):
            following()
