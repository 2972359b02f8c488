"""A new version is rolled back by itself if it fails before it has answered a request."""

import pytest
from support.managed import managed, source
from support.scripted import is_gone
from support.server import wait_for, write_files
from support.streaming import models_of

import inferry


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with managed(tmp_path_factory.mktemp("models"), "--drain-timeout-s=1") as site:
        yield site


@pytest.fixture
def model(site):
    model = site.model()
    yield model
    model.call("DeleteModel")
    assert not model.processes


def assert_rolled_back(model, cause, version="1"):
    wait_for(lambda: model.states == ["ready"] and model.report["error"], "the rollback")
    report = model.report
    assert (report["state"], report["version"], model.ask()) == ("ready", version, "old")
    assert "was rolled back" in report["error"]
    assert cause in report["error"]


@pytest.mark.parametrize(("tag", "cause"), [("raises", "cannot take"), ("dies", "exited with status 4")])
def test_no_client_of_a_broken_version_gets_an_error(model, tag, cause):
    model.write(v1="old").load().write(v2=tag).call("ReloadModel")
    answers = [model.site.later(model.ask, f"word {number}") for number in range(8)]
    assert [answer.result() for answer in answers] == ["old"] * 8
    assert_rolled_back(model, cause)


def test_a_version_that_hangs_is_rolled_back(model):
    model.write({"inferry.toml": "timeout_s = 1"}, v1="old").load()
    model.write({"2/model.py": source("new").replace("step(prefix + word)", "time.sleep(300)")}).call("ReloadModel")
    assert model.ask() == "old"
    assert_rolled_back(model, "timeout_s")


@pytest.mark.parametrize("folder", ["1", "2"])
def test_on_an_idle_server_the_previous_version_is_unloaded_and_can_still_come_back(model, folder):
    (old,) = model.write(v1="old").load().processes
    report = model.write(**{f"v{folder}": "raises"}).call("ReloadModel")
    assert [worker["state"] for worker in report["workers"]] == ["standby", "ready"]
    wait_for(lambda: is_gone(old))
    assert model.ask() == "old"
    assert_rolled_back(model, "cannot take")


def test_the_last_proven_version_stays_the_fallback_through_several_swaps(model):
    model.write(v1="old").load().write(v2="unproven").load().write(v3="raises").load()
    assert model.ask() == "old"
    assert_rolled_back(model, "cannot take")


def test_a_request_that_is_not_repeatable_gets_its_error_and_runs_once(model):
    model.write({"inferry.toml": "repeatable = false"}, v1="old").load().write(v2="raises").call("ReloadModel")
    assert (model.ask("order"), model.ask("next")) == (500, "old")
    assert [note for note in model.notes if "order" in note] == ["raises order"]
    assert_rolled_back(model, "cannot take")


def test_a_client_that_names_the_new_version_gets_no_answer_from_another(model):
    model.write(v1="old").load().write(v2="raises").call("ReloadModel")
    reply = model.site.server.post(f"/v1/models/{model.name}/versions/2:predict", {"instances": ["a"]})
    assert reply.status == 500
    assert_rolled_back(model, "cannot take")


def test_a_stream_that_fails_before_its_first_chunk_is_answered_by_the_previous_version(model):
    broken = source("new").replace("yield TAG\n        step(word)", "raise OSError('no weights')")
    model.write(v1="old").load().write({"2/model.py": broken}).call("ReloadModel")
    with models_of(model.site.server) as served:
        assert served(model.name).generate("a").rest() == ["old", "old"]
    assert_rolled_back(model, "no weights")


def test_neither_a_request_with_no_rows_nor_a_first_chunk_ends_the_probation(model):
    broken = source("raises").replace("step(word)\n        yield TAG", "raise OSError('no weights')")
    model.write(v1="old").load().write({"2/model.py": broken}).call("ReloadModel")
    empty = {"inputs": [{"name": "word", "datatype": "BYTES", "shape": [0], "data": []}]}
    assert model.site.server.post(f"/v2/models/{model.name}/infer", empty).status == 200
    assert b"no weights" in model.site.server.post(f"/v2/models/{model.name}/generate_stream", {"word": "a"}).body
    assert_rolled_back(model, "no weights")


def test_an_unload_during_a_rollback_still_answers_the_accepted_requests(model):
    (old,) = model.write(v1="old").load().processes
    model.write(v2="raises").call("ReloadModel")
    wait_for(lambda: is_gone(old))
    with model.holding("load"):
        waiting = [model.send(f"word {number}") for number in range(3)]
        model.wait_for("old load", 2)
        unloading = model.later("UnloadModel")
        wait_for(lambda: not model.report["version"])
    assert [answer() for answer in waiting] == ["old"] * 3
    unloading.result()
    wait_for(lambda: not model.processes)
    assert model.ask() == 404


def test_invalid_input_and_a_request_that_fails_on_both_versions_do_not_count(model):
    def picky(tag):
        return source(tag).replace('if TAG == "raises":', 'if word == "bad":')

    (old,) = model.write({"1/model.py": picky("old")}).load().processes
    model.write({"2/model.py": picky("refuses")}).call("ReloadModel")
    assert [model.ask(word) for word in ("other", "bad", "fine")] == [400, 500, "refuses"]
    wait_for(lambda: is_gone(old))
    assert (model.ask("bad"), model.report["version"], model.report["error"]) == (500, "2", "")
    assert model.notes.count("old bad") == 1
    assert "old other" not in model.notes


def test_with_no_way_back_the_new_version_goes_on(model):
    model.write(v1="old").load().write(v2="raises").call("ReloadModel")
    model.call("DeleteModel", version="1")
    assert (model.ask(), model.report["version"]) == (500, "2")


def test_a_rollback_of_a_saved_change_outlives_a_restart(tmp_path):
    settable = source("old").replace('if TAG == "raises":', 'if self.settings.get("raises"):')
    write_files(tmp_path, {"created/1/model.py": source("old"), "configured/model.py": settable})
    with managed(tmp_path) as site:
        site.model("created").call("CreateModel", files={"model.py": source("raises")}, load=True)
        site.model("configured").call("ConfigureModel", settings={"raises": True})
        assert [site.model(name).ask() for name in ("created", "configured")] == ["old", "old"]
        wait_for((tmp_path / "created/inferry.site.toml").exists)
        site_file = tmp_path / "configured/inferry.site.toml"
        wait_for(lambda: not site_file.exists() or "raises" not in site_file.read_text())
    with managed(tmp_path) as site:
        assert [site.model(name).ask() for name in ("created", "configured")] == ["old", "old"]


def test_a_watched_version_that_was_rolled_back_is_tried_again_once_its_upload_is_whole(tmp_path):
    code = """
        from pathlib import Path
        def predict(word: str) -> str:
            return (Path(__file__).parent / "tag").read_text()
    """
    with managed(write_files(tmp_path, {"m/1/model.py": code, "m/1/tag": "old"}), "--watch") as site:
        model = site.model("m").write({"2/model.py": code})
        wait_for(lambda: model.report["version"] == "2")
        assert model.ask() == "old"
        assert_rolled_back(model, "FileNotFoundError")
        model.write({"2/tag": "new"})
        wait_for(lambda: model.ask() == "new")


@pytest.mark.parametrize("change", ["ReloadModel", "UnloadModel", "ScaleWorkers"])
def test_an_endless_stream_ends_with_an_error_when_the_drain_runs_out_of_time(model, change):
    (old,) = model.write(v1="old").load().processes
    with inferry.Client(f"grpc://{model.site.server.grpc}") as client, model.holding("forever"):
        chunks = iter(client.model(model.name).generate(word="forever"))
        next(chunks)
        changing = model.later(change, **{"count": 0} if change == "ScaleWorkers" else {})
        with pytest.raises(inferry.Unavailable, match=r"did not end within 1 s \(--drain-timeout-s\)"):
            next(chunks)
    changing.result()
    wait_for(lambda: is_gone(old))
