"""SIGTERM, Ctrl-C and SIGKILL, against a real server process."""

import os
import signal
import socket

import h2.connection
import pytest
from support.scripted import MODEL, is_gone, scripted
from support.server import wait_for

from inferry.ipc.shared_memory import Arena


def stop(model, number=signal.SIGTERM):
    """Signal the server, and wait until it takes no more connections."""

    def refuses():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", model.server.port)) != 0

    model.server.process.send_signal(number)
    wait_for(refuses, "the port to close")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_lets_accepted_requests_finish_then_closes_every_model_and_exits_with_0(number):
    with scripted(files={"other/model.py": MODEL, "other/inferry.toml": "workers = 2"}) as model:
        workers = model.server.workers()
        running, queued = model.hold(), model.send("a")
        stop(model, number)
        for worker in workers:  # As a service manager does.
            worker.send_signal(number)
        assert model.noted("closes") == []
        model.touch("wait")
        assert (running.result(), queued.result()) == ((200, ["WAIT"]), (200, ["A"]))
        assert running.headers["Connection"] == "close"
        assert model.server.process.wait() == 0
        assert sorted(model.noted("closes") + model.noted("../other/closes")) == sorted(each.pid for each in workers)
        assert (model.calls, len(workers), all(map(is_gone, workers))) == ([["wait"], ["a"]], 3, True)
        assert "Traceback" not in model.server.output


def test_an_accepted_grpc_call_is_answered():
    with scripted() as model:
        call = model.send_grpc("wait")
        stop(model)
        model.touch("wait")
        assert call.result() == ("OK", "WAIT")
        assert model.server.process.wait() == 0


def test_an_http2_client_is_sent_goaway_and_idle_connections_do_not_hold_up_the_exit():
    with scripted() as model, socket.create_connection(("127.0.0.1", model.server.port)) as connection:
        assert model.ask("a") == (200, ["A"])  # Its connection stays open.
        frames = h2.connection.H2Connection()
        frames.initiate_connection()
        connection.sendall(frames.data_to_send())
        received = connection.recv(65536)
        stop(model)
        while data := connection.recv(65536):
            received += data
        goaway_with_no_error = b"\0\0\x08\x07\0\0\0\0\0" + b"\x7f\xff\xff\xff" + bytes(4)
        assert goaway_with_no_error in received
        assert model.server.process.wait() == 0


def test_during_the_grace_period_the_server_is_unready_but_alive_and_serving():
    with scripted("", "--grace-s=600") as model:
        model.server.process.terminate()
        wait_for(lambda: model.server.get("/v2/health/ready").status == 400, "the server to be unready")
        assert (model.ready, model.server.get("/v2/health/live").status) == (False, 200)
        assert (model.ask("a"), model.send_grpc("b").result()) == ((200, ["A"]), ("OK", "B"))
        assert model.noted("closes") == []


def test_the_server_stops_by_itself_after_the_grace_period():
    with scripted("", "--grace-s=0.1") as model:
        assert model.server.stop() == 0
        assert model.noted("closes") == model.noted("loads")


def test_a_worker_that_dies_in_the_drain_is_replaced_for_the_accepted_requests():
    with scripted() as model:
        running = model.hold()
        stop(model)
        model.worker.kill()
        model.touch("wait")
        assert running.result() == (200, ["WAIT"])
        assert model.server.process.wait() == 0
        assert model.noted("closes") == model.noted("loads")[1:]


def test_a_model_that_raises_in_close_is_logged_and_does_not_change_the_exit_status():
    with scripted(files={"m/raise-in-close.tmp": ""}) as model:
        assert model.server.stop() == 0
        assert "OSError: the disk is full" in model.server.output


def test_a_second_signal_stops_at_once_though_a_request_hangs():
    with scripted("timeout_s = 600") as model:
        worker, running = model.worker, model.hold("hang")
        stop(model)
        model.server.process.send_signal(signal.SIGINT)
        assert model.server.process.wait(20) == 1
        assert "stopped before every request was answered" in model.server.output
        assert (is_gone(worker), model.noted("closes")) == (True, [])
        with pytest.raises(ConnectionError):
            running.result()


def test_a_second_signal_stops_at_once_though_close_hangs():
    with scripted(files={"m/hold-close.tmp": ""}) as model:
        worker = model.worker
        stop(model)
        wait_for(lambda: model.noted("closes"), "close() to start")
        model.server.process.terminate()
        assert model.server.process.wait(20) == 1
        assert is_gone(worker)


def test_a_signal_during_a_load_ends_the_worker_with_no_grace_period_and_exits_with_0():
    with scripted("", "--grace-s=600", files={"m/hold-load.tmp": ""}, wait=False) as model:
        wait_for(lambda: model.noted("loads"), "the load to start")
        worker = model.worker
        assert model.server.stop() == 0
        assert is_gone(worker)


def test_sigkill_leaves_no_worker_whether_hung_idle_or_loading():
    with scripted("workers = 2", files={"other/model.py": MODEL}) as model:
        model.hold("hang")
        model.touch("../other/hold-load")
        model.server.workers("other")[0].kill()
        wait_for(lambda: len(model.noted("../other/loads")) == 2, "another worker")
        workers = model.server.workers()
        assert len(workers) == 3
        model.server.process.kill()
        wait_for(lambda: all(map(is_gone, workers)), "the workers to end")


def test_the_shared_memory_has_no_name_and_so_goes_with_the_last_process_that_has_it():
    arena = Arena(1 << 20)
    assert os.fstat(arena.descriptor).st_nlink == 0
    arena.close()
