"""When the server says that it is ready, and what a shutdown does about a stream that never ends."""

import contextlib
import http.client
import socket

import pytest
from support.managed import managed, source
from support.server import Caller, serve, wait_for, write_files

import inferry

RUNNER_KEY = {"INFERRY_RUNNER_KEY": "test-runner-key"}
SLOW = """
    import pathlib, time
    while pathlib.Path(__file__).parents[1].joinpath("hold").exists():
        time.sleep(0.005)
    def predict(x: int) -> int:
        return x
"""


def is_ready(server):
    return server.get("/v2/health/ready").status == 200


@pytest.mark.parametrize(("flags", "is_ready_early"), [((), False), (("--strict-readiness=false",), True)])
def test_it_is_ready_only_once_every_model_of_the_start_has_loaded(tmp_path, flags, is_ready_early):
    files = {"models/slow.py": SLOW, "models/quick.py": "def predict(x: int) -> int:\n    return x", "hold": ""}
    write_files(tmp_path, files | {"models/far/inferry.toml": 'runtime = "remote"'})
    with serve(
        tmp_path / "models", *flags, f"--http-port={(port := free_port())}", env=RUNNER_KEY, wait=False
    ) as server:
        early = Caller(f"127.0.0.1:{port}")
        wait_for(lambda: "quick" in loaded(early))
        assert is_ready(early) == is_ready_early
        (tmp_path / "hold").unlink()
        server.wait_until_started()
        assert is_ready(server)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listening:
        return listening.getsockname()[1]


def loaded(server):
    with contextlib.suppress(ConnectionError):
        return [name for name in ("quick", "slow") if server.get(f"/v2/models/{name}/ready").status == 200]
    return []


def test_a_model_that_fails_at_the_start_counts_and_one_that_fails_later_does_not(tmp_path):
    files = {"a/model.py": source("one"), "b/model.py": source("one"), "broken/model.py": source("broken")}
    with managed(write_files(tmp_path, files)) as site:
        assert not is_ready(site.server)
        site.model("broken").call("UnloadModel")
        assert is_ready(site.server)
        first, second = site.model("a"), site.model("b")
        with first.holding("fail"), second.holding("fail"):
            for model, stays_ready in ((first, True), (second, False)):
                model.processes[0].kill()
                wait_for(lambda model=model: model.report["state"] == "failed")
                assert is_ready(site.server) == stays_ready
        wait_for(lambda: is_ready(site.server))


def test_a_hub_with_no_runner_yet_is_ready(tmp_path):
    with serve(write_files(tmp_path, {"far/inferry.toml": 'runtime = "remote"'}), env=RUNNER_KEY) as server:
        assert is_ready(server)


@pytest.mark.parametrize("scheme", ["http", "grpc"])
def test_a_shutdown_ends_an_endless_stream_with_an_error_and_exits_with_0(tmp_path, scheme):
    code = """
        import time
        from collections.abc import Iterator
        def generate(word: str) -> Iterator[str]:
            while True:
                yield word
                time.sleep(0.01)
    """
    with (
        serve(write_files(tmp_path, {"m.py": code}), "--drain-timeout-s=0.5") as server,
        inferry.Client(f"{scheme}://{getattr(server, scheme)}") as client,
    ):
        chunks = iter(client.model("m").generate(word="a"))
        next(chunks)
        server.process.terminate()
        with pytest.raises(inferry.Error, match=r"the server is stopping, and this stream did not end within 0\.5 s"):
            list(chunks)
        assert server.process.wait(60) == 0


def test_a_client_that_has_stopped_reading_its_stream_does_not_hold_up_a_shutdown(tmp_path):
    code = "from typing import Iterator\ndef generate(size: int) -> Iterator[str]:\n    while True: yield 'a' * size"
    with serve(write_files(tmp_path, {"m.py": code}), "--drain-timeout-s=0.5", "--client-timeout-s=600") as server:
        connection = http.client.HTTPConnection(server.http)
        connection.request("POST", "/v2/models/m/generate_stream", b'{"size": 1000000}')
        with contextlib.closing(connection), connection.getresponse():
            server.process.terminate()
            assert server.process.wait(60) == 0
