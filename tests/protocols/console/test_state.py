"""What the console is told about traffic and errors, and who is told."""

import asyncio
import itertools
from types import SimpleNamespace
from unittest import mock

import joblib
import pytest
from sklearn.datasets import load_iris
from sklearn.ensemble import RandomForestClassifier
from support.server import serve, wait_for, write_files

import inferry
from inferry.management.models import ModelManager
from inferry.telemetry import activity
from inferry.telemetry.activity import ActivityRecorder, estimate_percentiles

PICKY = {"picky.py": "def predict(text: str) -> str:\n    assert text == 'ok', text\n    return text\n"}
KEYS = {"red": "red-key-0123456789", "blue": "blue-key-0123456789", "api": "api-key", "admin": "admin-key"}


def bearer(name):
    return {"Authorization": f"Bearer {KEYS[name]}"}


def model(server, headers=None, name="picky"):
    return server.get(f"/console/state?model={name}", headers).json["model"]


def test_percentiles_are_estimated_within_their_buckets():
    assert estimate_percentiles((0.1, 0.2), [50, 50, 0], (0.25, 0.5, 0.95)) == pytest.approx([0.05, 0.1, 0.19])
    assert estimate_percentiles((0.1, 0.2), [0, 1, 9], (0.05, 0.5)) == pytest.approx([0.15, 0.2])


def test_traffic_and_errors_are_kept_unasked_and_outlast_a_reload(tmp_path):
    with serve(write_files(tmp_path, PICKY), env={"INFERRY_ADMIN_KEY": KEYS["admin"]}) as server:
        for text in ("ok", "ok", "first"):
            server.predict("picky", [text])
        assert server.post("/admin/v1/models/picky/reload", {}, bearer("admin")).status == 200
        for text in ("ok", "second"):
            server.post("/v1/models/picky:predict", {"instances": [text]}, {"X-Request-Id": text})
        wait_for(lambda: len(model(server)["failures"]) == 2 and sum(model(server)["series"]["failed"]) > 0)
        state = model(server, bearer("admin"))
    assert sum(state["series"]["answered"]) > 0
    assert state["failures"][0]["id"] == "second"
    assert ["second" in each["message"] for each in state["failures"]] == [True, False]


def test_each_request_is_counted_once_even_if_its_version_came_and_went_between_two_samples(tmp_path, monkeypatch):
    """The test takes the samples itself, on a clock that advances by 2 s for each."""
    monkeypatch.setattr(activity, "time", SimpleNamespace(monotonic=itertools.count(0, 2).__next__))
    monkeypatch.setattr(ActivityRecorder, "run", mock.AsyncMock())

    async def record():
        async with inferry.AsyncServer(write_files(tmp_path, PICKY)) as server:
            engine, picky = server._running().engine, server.model("picky")
            recorder = ActivityRecorder(engine)
            await picky.predict("ok")
            await recorder.sample()
            for _ in range(3):
                await picky.predict("ok")
                await picky.predict("ok")
                with pytest.raises(inferry.ModelError):
                    await picky.predict("bad")
                await ModelManager(engine).reload("picky")
            await recorder.sample()
            await recorder.sample()
            return recorder.series("picky")

    series = asyncio.run(record())
    assert (series["answered"], series["failed"]) == ([0.5, 3, 0], [0, 1.5, 0])


def test_an_error_may_quote_a_request_so_few_may_read_it(tmp_path):
    keys = "".join(f"[{team}]\nkey = '{KEYS[team]}'\nmodels = '*'\n" for team in ("red", "blue"))
    write_files(tmp_path, {"keys.toml": keys, **PICKY})
    variables = {"INFERRY_API_KEY": KEYS["api"], "INFERRY_ADMIN_KEY": KEYS["admin"]}
    with serve(tmp_path / "picky.py", f"--keys-file={tmp_path / 'keys.toml'}", env=variables) as server:
        server.post("/v1/models/picky:predict", {"instances": ["secret"]}, bearer("red"))
        wait_for(lambda: model(server, bearer("admin"))["failures"])
        seen = {who: [each["message"] for each in model(server, bearer(who))["failures"]] for who in KEYS}
    assert (seen["blue"], seen["api"]) == ([], [None])
    assert "secret" in seen["red"][0] == seen["admin"][0]


@pytest.mark.parametrize(("flags", "is_shown"), [([], True), (["--allow-host=models.example"], False)])
def test_with_no_key_errors_are_shown_only_by_a_server_for_this_machine(tmp_path, flags, is_shown):
    with serve(write_files(tmp_path, PICKY), *flags) as server:
        server.predict("picky", ["secret"])
        wait_for(lambda: model(server)["failures"])
        assert ("secret" in server.get("/console/state").body.decode()) == is_shown
        assert server.get("/console/state?limit=-1").status == 400


def test_a_fast_path_that_is_compiled_after_the_load_is_reported_and_does_not_stop_other_workers(tmp_path):
    """Only the first worker goes on with its load before it has compiled anything."""
    slow_first = f"""
        import os, sys, threading
        if "inferry.workers.child" in sys.orig_argv and not os.path.exists({str(tmp_path / "started")!r}):
            open({str(tmp_path / "started")!r}, "w").close()
            from inferry.runtimes.tabular.compiled import fast_path
            fast_path._LOAD_BUDGET_S, compile = 0, fast_path.FastPath._compile
            def late(*arguments):
                while not os.path.exists({str(tmp_path / "go")!r}):
                    threading.Event().wait(0.01)
                compile(*arguments)
            fast_path.FastPath._compile = late
    """
    write_files(tmp_path, {"site/sitecustomize.py": slow_first, "iris/inferry.toml": "isolated = true"})
    joblib.dump(RandomForestClassifier(3).fit(*load_iris(return_X_y=True)), tmp_path / "iris/model.joblib")
    with serve(
        tmp_path / "iris", env={"PYTHONPATH": str(tmp_path / "site"), "INFERRY_ADMIN_KEY": KEYS["admin"]}
    ) as server:
        assert "until its fast path is compiled" in model(server, name="iris")["execution"]["summary"]
        (tmp_path / "go").touch()
        wait_for(lambda: model(server, name="iris")["execution"]["fast_path"] == "on")
        reply = server.post("/admin/v1/models/iris/scale", {"count": 2}, bearer("admin"))
        assert reply.status == 200, reply.body
