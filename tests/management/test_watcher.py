"""`--watch`. Each change takes a second to settle, so a test makes several at once."""

import shutil

import pytest
from support.managed import managed, source
from support.server import wait_for, write_files
from support.streaming import models_of

LONE = "import {0}_tag\ndef predict(word: str) -> str:\n    return {0}_tag.TAG\n"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with managed(tmp_path_factory.mktemp("models"), "--watch") as site:
        yield site


def until_they_answer(answers):
    wait_for(lambda: all(model.ask() == answer for model, answer in answers.items()), f"{list(answers.values())}")


def test_it_follows_new_models_edits_new_versions_and_removals(site):
    edited, numbered, lone = site.model().write({"model.py": source("one")}), site.model().write(v1="one"), site.model()
    write_files(site.models, {f"{lone.name}.py": LONE.format(lone.name), f"{lone.name}_tag.py": "TAG = 'one'"})
    until_they_answer({edited: "one", numbered: "one", lone: "one"})

    edited.write({"model.py": source("two")})
    numbered.write(v2="two")
    write_files(site.models, {f"{lone.name}_tag.py": "TAG = 'two'"})
    until_they_answer({edited: "two", numbered: "two", lone: "two"})

    shutil.rmtree(edited.folder)
    shutil.rmtree(numbered.folder / "2")
    (site.models / f"{lone.name}.py").unlink()
    until_they_answer({edited: 404, numbered: "one", lone: 404})
    wait_for(lambda: not edited.processes and not lone.processes)


def test_a_bad_edit_leaves_the_model_serving_until_it_is_mended(site):
    code, settings, lone = site.model().write(v1="one").load(), site.model().write(v1="one").load(), site.model()
    write_files(site.models, {f"{lone.name}.py": source("one")})
    lone.load()
    code.write(v1="broken")
    settings.write({"inferry.toml": "workers = "})
    write_files(site.models, {f"{lone.name}.py": source("one") + "\nif (:"})
    for model, cause in ((code, "the weights are missing"), (settings, "inferry.toml"), (lone, "SyntaxError")):
        wait_for(lambda model=model, cause=cause: cause in model.report["error"], cause)
        assert model.ask() == "one"

    code.write(v1="two")
    settings.write({"inferry.toml": "", "inferry.site.toml": "settings.suffix = '!'"})
    until_they_answer({code: "two", settings: "one!"})
    assert (code.notes.count("broken load"), code.report["error"]) == (1, "")


def test_it_waits_for_files_to_stop_changing_and_leaves_alone_what_is_no_change(site):
    quiet, unloaded = site.model().write(v1="one", v2="two"), site.model().write(v1="one")
    unloaded.call("UnloadModel")
    quiet.load(version="1").call("ConfigureModel", rename={"one": "uno"})
    processes = quiet.processes
    quiet.write({".hidden": "", "run.log": "", "1/model.py~": "", "1/__pycache__/a.pyc": "", "3/half.tmp": ""})
    growing = site.model().write(v2="two")
    witness = site.model().write(v1="one")

    def copy_on():
        with (growing.folder / "2/weights.bin").open("ab") as weights:
            weights.write(b"more")
        return witness.ask() == "one"

    wait_for(copy_on)
    assert growing.notes == []
    until_they_answer({growing: "two"})
    assert (quiet.ask(), quiet.processes, unloaded.notes) == ("uno", processes, [])


def test_a_model_that_comes_back_while_it_drains_is_loaded_again(site):
    model, tuned = site.model().write(v1="one").load(), site.model()
    with models_of(site.server) as served:
        fed = served(model.name).stream("a")
        assert fed.read() == "one a"
        shutil.rmtree(model.folder)
        until_they_answer({model: 404})
        model.write(v1="two")
        tuned.write(v1="one").call("ConfigureModel", settings={"suffix": "!"})  # Before the watcher has loaded it.
        until_they_answer({model: "two", tuned: "one!"})
        fed.feed("b")
        assert fed.end().rest() == ["one b"]


def test_poll_mode_needs_no_key_follows_a_link_and_outlasts_a_repository_that_is_away(tmp_path):
    write_files(tmp_path, {"a/m/model.py": source("one"), "b/m/model.py": source("second")})
    (link := tmp_path / "current").symlink_to("a")
    with managed(link, "--model-control-mode=poll", env={}) as site:
        link.unlink()
        wait_for(lambda: "the models serve on as they are" in site.server.output)
        assert site.model("m").ask() == "one"
        link.symlink_to("b")
        until_they_answer({site.model("m"): "second"})


def test_a_lone_file_that_holds_no_model_keeps_serving_and_one_that_has_gone_leaves_the_server_unready(tmp_path):
    with managed(
        write_files(tmp_path, {"m.py": "def predict(word: str) -> str:\n    return 'one'"}), "--watch"
    ) as site:
        write_files(tmp_path, {"m.py": "def predcit(word): ..."})
        wait_for(lambda: "m.py no longer holds a model" in site.server.output)
        assert (site.model("m").ask(), site.server.get("/v2/health/ready").status) == ("one", 200)
        (tmp_path / "m.py").unlink()
        until_they_answer({site.model("m"): 404})
        assert site.server.get("/v2/health/ready").status == 400
