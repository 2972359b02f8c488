"""Canaries and shadows."""

import random
import tomllib
from collections import Counter

import numpy as np
import pytest
from support.managed import ADMIN, managed, refused, source
from support.server import run_inferry, wait_for, write_files
from support.small_models import adder, answer, metric

from inferry.core.request import Response
from inferry.core.values import from_array, from_nested
from inferry.engine.models.shadow import compare
from inferry.engine.models.traffic import ErrorRate


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with managed(tmp_path_factory.mktemp("models")) as site:
        yield site


def numbered(site, *versions):
    """Return a model whose version `n` adds `n`, serving its first version."""
    return site.model().write({f"{each}/model.onnx": adder(each) for each in versions}).load(version=str(versions[0]))


def by_key(server, name, count=200):
    return [answer(server, name, 0, {"Inferry-Routing-Key": f"user-{number}"}) for number in range(count)]


def models(site, *arguments):
    ended = run_inferry("models", *arguments, env={**ADMIN, "INFERRY_URL": f"http://{site.server.http}"})
    return ended.stdout + ended.stderr


@pytest.mark.parametrize("transport", ["http", "grpc"])
def test_requests_are_split_and_each_response_names_its_version(site, transport, monkeypatch):
    monkeypatch.setattr(site, "transport", transport)
    model = numbered(site, 2, 3)
    assert model.call("SetTraffic", shares={"2": 70, "3": 30})["traffic"] == {"2": 70, "3": 30}
    replies = [site.server.predict(model.name, [0]) for _ in range(400)]
    assert all(each.json["predictions"] == [int(each.headers["inferry-model-version"])] for each in replies)
    counts = Counter(each.headers["inferry-model-version"] for each in replies)
    assert 70 < counts["3"] < 170
    for version, count in counts.items():
        assert (
            metric(site.server, f'inferry_requests_total{{model="{model.name}",outcome="ok",version="{version}"}}')
            == count
        )
    assert metric(site.server, f'inferry_traffic_share_ratio{{model="{model.name}",version="3"}}') == 0.3
    assert {answer(site.server, f"{model.name}/versions/3") for _ in range(20)} == {3}


def test_a_key_keeps_its_version_through_a_larger_share_and_a_restart(tmp_path):
    write_files(tmp_path, {f"m/{each}/model.onnx": adder(each) for each in (1, 2, 3)})
    with managed(tmp_path) as site:
        assert "1=90% 2=10%" in models(site, "traffic", "m", "1=90", "2=10")
        first = by_key(site.server, "m")
        assert first == by_key(site.server, "m")
        site.call("SetTraffic", name="m", shares={"1": 50, "2": 50})
        second = by_key(site.server, "m")
    assert 0 < first.count(2) < second.count(2) < 150
    assert all(after == 2 for before, after in zip(first, second, strict=True) if before == 2)
    with managed(tmp_path) as site:
        assert by_key(site.server, "m") == second
        site.call("SetTraffic", name="m", shares={"1": 0, "2": 100})
        assert set(by_key(site.server, "m", 30)) == {2}
    assert tomllib.loads((tmp_path / "m/inferry.site.toml").read_text()) == {
        "format": 1,
        "pin": {"version": 2, "over": 3},
    }


@pytest.mark.parametrize(("rpc", "version"), [("RollBackModel", 1), ("LoadModel", 2)])
def test_a_rollback_or_a_load_ends_the_split(site, rpc, version):
    model = numbered(site, 1, 2)
    model.call("SetTraffic", shares={"1": 50, "2": 50})
    assert model.call(rpc)["traffic"] == {}
    assert set(by_key(site.server, model.name, 30)) == {version}


@pytest.mark.parametrize("flags", [[], ["--watch"], ["--model-control-mode=on-demand"]])
def test_a_failing_canary_is_rolled_back_for_good(tmp_path, flags):
    write_files(tmp_path, {"m/1/model.py": source("old"), "m/2/model.py": source("raises")})
    with managed(tmp_path, *flags) as site:
        model = site.model("m")
        model.call("SetTraffic", shares={"1": 80, "2": 20})
        answers = [model.ask() for _ in range(300)]
        assert 0 < answers.count(500) < 15
        assert set(answers[150:]) == {"old"}
        assert "version 2 was rolled back, since 100.0% of its requests failed, against 0.0%" in model.report["error"]
        wait_for(lambda: "traffic" not in (tmp_path / "m/inferry.site.toml").read_text(), "the rollback to be saved")
    with managed(tmp_path, *flags) as site:
        assert {site.model("m").ask() for _ in range(30)} == {"old"}


def test_requests_that_fail_on_every_version_or_name_the_canary_do_not_roll_it_back(site):
    model = site.model().write(v1="refuses", v2="refuses")
    model.call("SetTraffic", shares={"1": 50, "2": 50})
    assert {model.ask(word) for word in ["fine", "other"] * 60} == {"refuses", 400}
    assert {answer(site.server, f"{model.name}/versions/2", "other") for _ in range(200)} == {400}
    assert model.report["traffic"] == {"1": 50, "2": 50}


@pytest.mark.parametrize(
    ("stable", "canary", "is_rolled_back"), [(0, 0, False), (0.05, 0.05, False), (0.5, 0.5, False), (0.01, 0.1, True)]
)
def test_only_a_clearly_worse_error_rate_counts(stable, canary, is_rolled_back):
    draw, rates, verdicts = random.Random(0).random, (ErrorRate(), ErrorRate()), set()
    for _ in range(50_000):
        is_canary = draw() < 0.1
        rates[is_canary].add(1, draw() < (canary if is_canary else stable))
        verdicts.add(rates[1].is_clearly_above(rates[0]))
    assert (True in verdicts) == is_rolled_back


def test_a_split_that_cannot_work_is_refused_and_changes_nothing(site):
    model = numbered(site, 1, 2).write({"3/model.onnx": adder(3, "other"), "4/model.onnx": b"broken"})
    for status, message, fields in [
        (400, "add up to 100, got 90", {"shares": {"1": 80, "2": 10}}),
        (400, "from 0 to 100, got 110", {"shares": {"1": 110, "2": -10}}),
        (404, "no version '9' on disk; it has 1, 2, 3, 4", {"shares": {"1": 90, "9": 10}}),
        (400, "cannot both answer requests and be the shadow", {"shadow": "1"}),
        (400, "version 3 cannot get these requests: it has predict.other", {"shares": {"1": 90, "3": 10}}),
        (424, "version 4 failed to load", {"shares": {"1": 90, "4": 10}}),
    ]:
        with refused(status, message):
            model.call("SetTraffic", **fields)
    assert (model.report["traffic"], set(by_key(site.server, model.name, 30))) == ({}, {1})
    assert "expected VERSION=PERCENT" in models(site, "traffic", model.name, "2:10")


def test_a_shadow_reports_how_often_and_how_far_it_disagrees(site):
    model = numbered(site, 1, 4)
    models(site, "traffic", model.name, "--shadow", "4")
    assert [answer(site.server, model.name, value) for value in (1, 2, 3, 1e12)] == [2, 3, 4, 1e12 + 1]
    shadow = wait_for(lambda: (shadow := model.report["shadow"])["compared"] == 4 and shadow, "the comparisons")
    assert shadow["outputs"] == [{"name": "y", "disagreed": 3, "mean_difference": 3, "max_difference": 3}]
    assert "Shadow version 4 disagreed on 3 of 4 requests" in models(site, "traffic", model.name)
    assert (
        metric(site.server, f'inferry_shadow_requests_total{{model="{model.name}",result="agreed",version="4"}}') == 1
    )
    models(site, "traffic", model.name, "--no-shadow")
    assert (model.report["shadow"], answer(site.server, model.name)) == (None, 1)


def test_a_shadow_that_hangs_or_fails_does_not_touch_live_requests(site):
    model = site.model().write(v1="live", v2="raises").load(version="1")
    model.call("SetTraffic", shadow="2")
    [shadow] = [each for each in model.processes if each.nice() == 19]
    shadow.suspend()
    assert {model.ask() for _ in range(600)} == {"live"}
    assert model.report["shadow"]["skipped"] > 0
    shadow.resume()
    wait_for(lambda: model.report["shadow"]["failed"], "the copies to fail")
    assert (model.ask(), model.report["shadow"]["compared"]) == ("live", 0)


@pytest.mark.parametrize("flags", [[], ["--strict-readiness=true"]])
def test_a_shadow_that_no_longer_loads_does_not_keep_the_server_unready(tmp_path, flags):
    files = {"m/1/model.onnx": adder(1), "m/2/model.onnx": b"broken"}
    write_files(tmp_path, files | {"m/inferry.site.toml": "[traffic]\nstable = '1'\nshadow = '2'"})
    with managed(tmp_path, *flags) as site:
        assert (answer(site.server, "m"), site.server.get("/v2/health/ready").status) == (1, 200)


def test_a_model_that_is_not_repeatable_cannot_be_shadowed(site):
    model = site.model().write({"inferry.toml": "repeatable = false"}, v1="live", v2="new").load(version="1")
    with refused(400, "the model is not repeatable"):
        model.call("SetTraffic", shadow="2")


@pytest.mark.parametrize(
    ("live", "shadow", "disagreed", "largest"),
    [
        ([1.0, np.nan, np.inf], [1.0, np.nan, np.inf], 0, 0),
        ([1.0, np.nan], [1.5, 2.0], 1, 0.5),
        ([10**9], [10**9 + 1], 1, 1),
        ([True], [False], 1, 1),
        (["cat"], ["cat"], 0, 0),
        (["cat"], ["dog"], 1, 0),
        (["cat"], [1.0], 1, 0),
        ([1.0], [1.0, 1.0], 1, 0),
    ],
)
def test_outputs_are_compared_by_their_kind(live, shadow, disagreed, largest):
    def response(values):
        return Response(
            "m", "1", "", {"y": from_nested(values) if values[0] in ("cat", "dog") else from_array(np.array(values))}
        )

    found = compare(response(live), response(shadow))["y"]
    assert (found.disagreed, found.max_difference) == (disagreed, largest)
