"""One version takes over from another: loading, warming up, switching and draining."""

import compileall
import os
import shutil
import threading
import tomllib
from signal import SIGKILL, SIGTERM

import pytest
from support.managed import managed, refused, source
from support.scripted import is_gone
from support.server import serve, wait_for, write_files
from support.streaming import models_of


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with managed(tmp_path_factory.mktemp("models")) as site:
        yield site


@pytest.fixture
def model(site):
    model = site.model()
    yield model
    model.call("DeleteModel")
    assert not model.processes


def test_the_old_version_answers_until_the_new_has_loaded_and_finishes_what_it_took(model):
    (old,) = model.write(v1="old").load().processes
    with model.holding("slow"):
        with model.holding("load"):
            swap = model.write(v2="new").later("ReloadModel")
            model.wait_for("new load")
            assert (model.ask(), model.report["version"], model.states) == ("old", "1", ["ready", "loading"])
            running, queued = model.send("slow"), model.send()
        assert swap.result()["version"] == "2"
        assert (model.ask(), model.states) == ("new", ["draining", "ready"])
        assert model.site.server.get(f"/v2/models/{model.name}/versions/1").status == 404
    assert (running(), queued()) == ("old", "old")
    wait_for(lambda: is_gone(old))
    assert model.notes[-1] == "old close"


def test_no_request_fails_and_no_caller_goes_back_while_versions_come_and_some_are_broken(model):
    model.write(v1="1").load()
    done = threading.Event()

    def keep_asking():
        answers = []
        while not done.is_set():
            answers.append(model.ask())
        return [*answers, model.ask()]

    callers = [model.site.later(keep_asking) for _ in range(3)]
    try:
        model.write(v2="2").load()
        with refused(424, "version 3 failed to load: .*the weights are missing"):
            model.write(v3="broken").load()
        model.write(v4="4").load()
    finally:
        done.set()
    for answers in (caller.result() for caller in callers):
        assert {"4"} <= set(answers) <= {"1", "2", "4"}
        assert answers == sorted(answers)


def test_streams_keep_their_version_to_the_end(model):
    model.write(v1="old").load()
    with models_of(model.site.server) as served:
        fed = served(model.name).stream("a")
        assert fed.read() == "old a"
        model.write(v2="new").load()
        fed.feed("b")
        assert fed.read() == "old b"
        with model.holding("slow"):
            generated = served(model.name).generate("slow")
            assert generated.read() == "new"
            unload = model.later("UnloadModel")
            wait_for(lambda: model.report["state"] == "draining")
            fed.feed("c")
            assert fed.end().rest() == ["old c"]
        assert generated.rest() == ["new"]
    assert unload.result()["state"] == "unloaded"


def test_a_load_that_fails_says_why_and_leaves_the_old_version_serving(model):
    (old,) = model.write(v1="old").load().processes
    for files, cause in [
        ({"2/model.py": source("exits")}, "exited with status 3 while loading"),
        ({"2/model.py": "def predict(:"}, "SyntaxError"),
        ({"2/inferry.toml": "wrokers = 2"}, "did you mean 'workers'"),
    ]:
        with refused(424, cause):
            model.write(files).call("ReloadModel")
        report = model.report
        assert (report["state"], report["version"], cause in report["error"]) == ("ready", "1", True)
        assert (model.ask(), model.processes) == ("old", [old])
    shutil.rmtree(model.folder / "2")
    assert model.call("LoadModel")["error"] == ""
    assert model.processes == [old]


def test_files_that_change_during_a_load_fail_it(model):
    with model.holding("load"):
        load = model.write({"1/weights.npy": "a"}, v1="one").later("LoadModel")
        model.wait_for("one load")
        model.write({"1/weights.npy": "b"})
    with refused(424, "weights.npy changed while the model was loading"):
        load.result()


def test_each_worker_answers_the_warm_up_requests_before_it_takes_a_callers(model):
    settings = 'warmup = [{word = ["a", "b"], prefix = "warm-"}, {method = "generate", word = "c"}]'
    with model.holding("warm-b"):
        load = model.write({"inferry.toml": settings}, v1="one").later("LoadModel")
        model.wait_for("one warm-b")
        assert (model.ask(), model.report["state"]) == (503, "loading")
    assert load.result()["state"] == "ready"
    model.call("StartWorker")
    assert model.notes.count("one warm-a") == model.notes.count("one warm-b") == 2


@pytest.mark.parametrize(
    ("tag", "entry", "cause"),
    [
        ("raises", 'word = "a"', "warm-up request 1 failed: ValueError: cannot take a"),
        ("dies", 'word = "a"', "exited with status 4 while warming up"),
        ("one", 'wrod = "a"', "warm-up request 1 failed: .*'wrod'"),
        ("one", 'word = [{a = 1}, ["b"], 1.5]', "warm-up request 1 failed: .*'word'"),
        ("one", 'word = "a"\nprefix = {a = 1}', "warm-up request 1 failed: .*'prefix'"),
        ("one", 'word = "a"\nmethod = ["predict"]', "warm-up request 1 failed: .*method"),
    ],
)
def test_a_failed_warm_up_fails_the_load(model, tag, entry, cause):
    with refused(424, cause):
        model.write({"inferry.toml": f"[[warmup]]\n{entry}"}, v1=tag).load()
    assert (model.report["state"], model.processes) == ("failed", [])


def test_a_swap_runs_no_request_twice(model):
    model.write(v1="old").load()
    with model.holding("load"):
        swap = model.write(v2="new").later("ReloadModel")
        model.wait_for("new load")
        assert model.ask("order") == "old"
    swap.result()
    assert model.ask("next") == "new"
    assert [note for note in model.notes if "order" in note or "next" in note] == ["old order", "new next"]


def test_a_worker_that_dies_after_an_edit_has_all_replaced_and_waiting_requests_pass_on(model):
    old = model.write({"inferry.toml": "workers = 2"}, v1="old").load().processes
    model.write(v1="new", v2="unasked")
    with model.holding("load"):
        old[0].kill()
        model.wait_for("new load", 2)
        assert model.ask() == "old"
        old[1].kill()
        wait_for(lambda: "ready" not in model.states)
        waiting = model.send()
    assert waiting() == "new"
    wait_for(lambda: model.states == ["ready", "ready"])
    assert model.notes.count("old load") == model.notes.count("new load") == 2


@pytest.mark.parametrize("edit", ["broken", "syntax", "settings", "deleted", "raises"])
def test_a_worker_that_dies_after_a_bad_edit_is_replaced_from_the_last_good_copy(model, edit):
    model.write(v1="old").load()
    if edit == "deleted":
        (model.folder / "1/model.py").unlink()
    else:
        model.write({"syntax": {"1/model.py": "def predict(:"}, "settings": {"inferry.toml": "a = "}}.get(edit))
        model.write(**{"v1": edit} if edit in ("broken", "raises") else {})
    for _ in range(2):
        assert model.ask() == "old"
        wait_for(lambda: model.states == ["ready"])
        (process,) = model.processes
        process.kill()
        wait_for(lambda process=process: is_gone(process))
    assert (model.ask(), model.report["state"], bool(model.report["error"])) == ("old", "ready", True)
    assert model.notes.count(f"{edit} load") <= 1

    model.write({"inferry.toml": ""}, v1="mended").processes[0].kill()
    wait_for(lambda: model.ask() == "mended")
    assert model.report["error"] == ""


LONE = {
    "m.py": """
        import pathlib, tag
        FOLDER = pathlib.Path(__file__).parent
        NUMBER = int((FOLDER / "number.dat").read_text())
        SUFFIX = next(FOLDER.glob("*.suffix")).read_text()
        def predict(word: str) -> str:
            return f"{tag.TAG} {NUMBER}{SUFFIX}"
    """,
    "tag.py": "TAG = 'old'",
    "number.dat": "1",
    "any.suffix": "!",
}


@pytest.mark.parametrize(("edit", "ending"), [({"tag.py": "TAG = "}, SIGTERM), ({"number.dat": "one"}, SIGKILL)])
def test_a_lone_files_last_good_copy_has_its_modules_and_data_and_leaves_nothing_behind(tmp_path, edit, ending):
    models = write_files(tmp_path / "models", LONE)
    (scratch := tmp_path / "scratch").mkdir()
    with serve(models, env={"TMPDIR": str(scratch)}) as server:
        assert not any(scratch.iterdir())
        write_files(models, edit)
        server.workers()[0].kill()
        assert server.predict("m", ["a"]).json == {"predictions": ["old 1!"]}
        assert any(scratch.iterdir())
        server.process.send_signal(ending)
        wait_for(lambda: not any(scratch.iterdir()))


def test_the_workers_of_a_lone_file_never_hold_different_data(tmp_path):
    with serve(write_files(tmp_path, LONE | {"m.toml": "workers = 2"})) as server:
        first, second = server.workers()
        write_files(tmp_path, {"number.dat": "2"})
        first.kill()
        wait_for(lambda: is_gone(second))
        assert server.predict("m", ["a"]).json == {"predictions": ["old 2!"]}


def test_what_a_model_writes_beside_itself_at_each_load_is_soon_no_edit(model):
    model.write({"model.py": source("one") + "pathlib.Path(__file__).with_name('cache').write_text(str(os.getpid()))"})
    model.load()
    for restarts in (0, 1):  # The first death has the model reloaded, and the second only the worker replaced.
        (process,) = model.processes
        process.kill()
        wait_for(lambda process=process: is_gone(process))
        assert model.ask() == "one"
        wait_for(lambda: model.states == ["ready"])
        assert model.report["workers"][0]["restarts"] == restarts


def test_an_edit_of_the_same_size_and_time_is_not_hidden_by_bytecode(model):
    code = "import helper\ndef predict(word: str) -> str:\n    return helper.TAG + '{}'\n"
    model.write({"model.py": code.format(1), "helper.py": "TAG = 'a'"})
    assert compileall.compile_dir(model.folder, quiet=1)
    for name, text in (("model.py", code.format(2)), ("helper.py", "TAG = 'b'")):
        before = (model.folder / name).stat()
        model.write({name: text})
        os.utime(model.folder / name, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert model.load().ask() == "b2"


def test_a_rollback_is_pinned_until_a_higher_version_arrives(model):
    model.write(v1="one", v2="two", v3="three").load(version="1").load()
    report = model.call("RollBackModel")
    assert (report["version"], report["pinned"], model.ask()) == ("1", True, "one")  # 2 has never served.
    assert tomllib.loads((model.folder / "inferry.site.toml").read_text())["pin"] == {"version": 1, "over": 3}
    assert model.call("ReloadModel")["version"] == "1"
    report = model.write(v4="four").call("ReloadModel")
    assert (report["version"], report["pinned"]) == ("4", False)


def test_a_pin_ends_with_the_version_that_it_was_chosen_over(model):
    model.write(v1="one", v2="bad").load(version="1").call("DeleteModel", version="2")
    assert not model.report["pinned"]
    model.call("CreateModel", files={"model.py": source("mended")})
    assert (model.call("ReloadModel")["version"], model.ask()) == ("2", "mended")


def test_a_start_keeps_pins_and_falls_back_from_a_version_that_fails(tmp_path):
    pin = "[pin]\nversion = 1\nover = 2"
    files = {
        **{f"{name}/{n}/model.py": source(f"v{n}") for name in ("pinned", "plain", "passed") for n in (1, 2)},
        **{f"{name}/3/model.py": source("broken") for name in ("plain", "passed")},
        **{f"{name}/inferry.site.toml": pin for name in ("pinned", "passed")},
    }
    with managed(write_files(tmp_path, files)) as site:
        assert [site.model(name).ask() for name in ("pinned", "plain", "passed")] == ["v1", "v2", "v1"]
        assert site.model("plain").report["error"].startswith("version 3 failed to load: ")
        assert "FAILED: version 3 failed to load" in site.server.output


def test_a_shutdown_during_a_load_ends_it_and_keeps_nothing_of_it(tmp_path):
    with managed(write_files(tmp_path, {"m/model.py": source("one")})) as site, site.model("m").holding("load"):
        model = site.model("m")
        caller = site.send("/admin/v1/models/m/configure", {"settings": {"broken": True}})
        model.wait_for("one load", 2)
        caller.close()
        processes = model.processes
        assert site.server.stop() == 0
        assert all(map(is_gone, processes))
        assert model.notes[-1] == "one close"
        assert "serves version" not in site.server.output
    assert not (tmp_path / "m/inferry.site.toml").exists()
