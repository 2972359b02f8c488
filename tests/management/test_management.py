"""Managing models and workers: over HTTP and gRPC, from the command line, and as Triton's clients do."""

import json
import shutil

import pytest
import tritonclient.grpc
import tritonclient.http
from click.testing import CliRunner
from support.managed import ADMIN, KEY, ROUTES, SERVICE, managed, refused, source
from support.scripted import is_gone
from support.server import run_inferry, wait_for, write_files
from tritonclient.utils import InferenceServerException

from inferry.cli.main import main
from inferry.wire.protobuf import POOL

API_KEY = "test-api-key"
each_transport = pytest.mark.parametrize("transport", ["http", "grpc"])


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with managed(tmp_path_factory.mktemp("models")) as site:
        yield site


@pytest.fixture(scope="module")
def explicit(tmp_path_factory):
    """Explicit mode, with no admin key."""
    files = {f"{name}/model.py": source(name) for name in ("first", "idle")}
    models = write_files(tmp_path_factory.mktemp("explicit"), files)
    with managed(models, "--model-control-mode=explicit", "--load-model=first", env={}) as site:
        yield site


@pytest.fixture
def transport():
    return "http"


@pytest.fixture
def model(site, transport):
    site.transport = transport
    model = site.model()
    yield model
    if model.folder.exists():
        model.call("DeleteModel")
    assert not model.processes


def files(tag):
    return {"model.py": source(tag)}


def triton(site, transport):
    server = site.server
    return getattr(tritonclient, transport).InferenceServerClient(server.http if transport == "http" else server.grpc)


def index(client, name):
    rows = client.get_model_repository_index(**{"as_json": True} if "grpc" in type(client).__module__ else {})
    rows = rows["models"] if isinstance(rows, dict) else rows
    return [{key: value for key, value in row.items() if key != "name"} for row in rows if row["name"] == name]


# Models.


@each_transport
def test_a_models_life(site, model):
    report = model.call("CreateModel", files=files("one") | {"data/a.txt": "é"}, settings={"suffix": 1})
    assert (report["state"], report["versions"], model.ask()) == ("unloaded", ["1"], 404)
    assert (model.folder / "1/data/a.txt").read_text() == "é"

    report = model.call("LoadModel")
    assert (report["state"], report["version"], report["runtime"]) == ("ready", "1", "python")
    assert (report["settings"], len(report["signatures"]), model.ask()) == ({"suffix": 1}, 3, "one1")

    report = model.call("CreateModel", files=files("two"), load=True)
    assert (report["version"], report["versions"], model.ask()) == ("2", ["1", "2"], "two1")
    assert [each["version"] for each in site.call("ListModels")["models"] if each["name"] == model.name] == ["2"]
    with refused(409, "version 2 .* is loaded"):
        model.call("DeleteModel", version="2")

    assert (model.call("RollBackModel")["pinned"], model.ask()) == (True, "one1")
    with refused(409, "no numbered version below 1"):
        model.call("RollBackModel")
    model.call("DeleteModel", version="2")
    assert (model.write(v1="edited").call("ReloadModel")["versions"], model.ask()) == (["1"], "edited1")

    report = model.call("UnloadModel")
    assert (report["state"], report["workers"], model.processes, model.ask()) == ("unloaded", [], [], 404)
    assert model.call("DeleteModel") == {}
    assert not model.folder.exists()
    assert model.name not in [each["name"] for each in site.call("ListModels")["models"]]


@each_transport
def test_each_failure_has_its_type_and_names_its_cause(site, model):
    for rpc in ("Get", "Delete", "Load", "Unload", "Reload", "RollBack", "Configure"):
        with refused(404, f"there is no model '{model.name}'"):
            model.call(f"{rpc}Model")
    for rpc in ("Get", "Reload", "Stop"):
        with refused(404, "there is no worker 9999"):
            site.call(f"{rpc}Worker", id=9999)
    with refused(424, "the weights are missing"):
        model.call("CreateModel", files=files("broken"), load=True)
    assert not model.folder.exists()

    model.call("CreateModel", files=files("one"))
    for rpc, fields, status, cause in [
        ("CreateModel", {"version": "1", "files": files("one")}, 409, "version 1 .* exists"),
        ("CreateModel", {"version": "1", "files": files("other")}, 409, "with other content"),
        ("CreateModel", {"version": "new", "files": files("one")}, 400, "version"),
        ("CreateModel", {"files": {"notes.txt": ""}}, 400, "not a model"),
        ("CreateModel", {"files": {"../model.py": ""}}, 400, r"\.\./model.py"),
        ("LoadModel", {"version": "7"}, 404, "no version '7'; on disk: 1"),
        ("DeleteModel", {"version": ".."}, 404, "no numbered version"),
        ("ReloadModel", {}, 409, "is not loaded"),
        ("RollBackModel", {}, 409, "is not loaded"),
        ("StartWorker", {}, 409, "is not loaded"),
        ("ScaleWorkers", {}, 400, "count"),
        ("ConfigureModel", {"settings": {"a": None}}, 400, "null"),
        ("ConfigureModel", {"unset": ["workers"]}, 400, "unset: expected"),
    ]:
        with refused(status, cause):
            model.call(rpc, **fields)
    with refused(400, "name"):
        site.call("CreateModel", name="../outside", files=files("one"))
    assert [path.name for path in model.folder.rglob("*")] == ["1", "model.py"]


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/models/m/load", b"[]", "Expected `object`"),
        ("/models/m/load", {"verison": 1}, "did you mean 'version'"),
        ("/models/m/load", {"name": "other"}, "expected it once"),
        ("/models/m/scale?count=-1", None, "count"),
        ("/models/m/configure", {"thresholds": {"cat": "high"}}, "thresholds"),
        ("/models", {"name": "m", "files": {"model.py": 7}}, "files"),
        ("/workers/first/stop", None, "id"),
    ],
)
def test_a_malformed_call_is_a_400(site, path, body, cause):
    reply = site.server.post(f"/admin/v1{path}", body, {"Authorization": f"Bearer {KEY}"})
    assert reply.status == 400
    assert cause in reply.error


def test_a_load_goes_on_if_its_caller_leaves(site, model):
    with model.write(v1="one").holding("load"):
        caller = site.send(f"/admin/v1/models/{model.name}/load", {})
        model.wait_for("one load")
        caller.close()
    wait_for(lambda: model.ask() == "one")


def test_a_create_that_waits_behind_a_failing_one_is_served(site, model):
    with model.holding("load"):
        first = model.later("CreateModel", files=files("broken"), load=True)
        model.wait_for("broken load")
        second = model.later("CreateModel", files=files("two"), load=True)
        wait_for(lambda: model.report["versions"] == ["1", "2"])
    with refused(424):
        first.result()
    assert (second.result()["state"], model.ask()) == ("ready", "two")


def test_a_delete_answers_the_accepted_requests_first_and_happens_once(site, model):
    model.write(v1="one").load()
    with model.holding("slow"):
        running, queued = model.send("slow"), model.send()
        first = model.later("DeleteModel")
        wait_for(lambda: model.report["state"] == "draining")
        second = model.later("DeleteModel")
        assert (model.ask(), model.report["versions"]) == (404, ["1"])
    assert (running(), queued(), first.result()) == ("one", "one", {})
    with refused(404):
        second.result()


def test_a_model_whose_files_are_gone_serves_on_and_can_be_created_again(model):
    shutil.rmtree(model.write(v1="one").load().folder)
    assert (model.report["versions"], model.ask()) == ([], "one")
    model.call("CreateModel", files=files("two"), load=True)
    assert model.ask() == "two"


# Workers.


@each_transport
def test_a_workers_life(site, model):
    (first,) = model.write(v1="one").load().call("ListWorkers")["workers"]
    assert (first["model"], first["version"], first["state"], first["restarts"]) == (model.name, "1", "ready", 0)
    assert [first["pid"]] == [process.pid for process in model.processes]
    assert int(first["memory_bytes"]) > 1e6

    second = model.call("StartWorker")
    assert second["state"] == "ready"
    assert {first["id"], second["id"]} <= {each["id"] for each in site.call("ListWorkers")["workers"]}

    again = site.call("ReloadWorker", id=first["id"])
    assert (again["id"], again["state"], again["restarts"]) == (first["id"], "ready", 1)
    assert {process.pid for process in model.processes} == {again["pid"], second["pid"]} - {first["pid"]}

    assert site.call("StopWorker", id=second["id"])["state"] == "stopped"
    assert (site.call("GetWorker", id=second["id"])["pid"], model.ask()) == (0, "one")
    with refused(409, "is stopped"):
        site.call("ReloadWorker", id=second["id"])
    with refused(400, "expected 0 to 1024 workers"):
        model.call("ScaleWorkers", count=5000)
    assert [each["state"] for each in model.call("ScaleWorkers", count=0)["workers"]] == ["stopped"] * 2
    assert (model.report["state"], model.ask(), model.processes) == ("stopped", 503, [])


def test_a_stopped_worker_drains_and_stays_stopped_until_someone_asks_for_one(site, model):
    (worker,) = model.write(v1="one").load().report["workers"]
    with model.holding("slow"):
        running, queued = model.send("slow"), model.send()
        stop = site.later(site.call, "StopWorker", id=worker["id"])
        wait_for(lambda: model.states == ["draining"])
        assert (model.ask(), site.call("GetWorker", id=worker["id"])["requests"]) == (503, 1)
    assert (running(), queued(), stop.result()["state"], model.notes[-1]) == ("one", "one", "stopped", "one close")
    with refused(424):
        model.write(v2="broken").load()
    model.write(v2="two").call("ReloadModel")
    wait_for(lambda: model.states == ["stopped"])
    assert (model.call("StartWorker")["version"], model.ask()) == ("2", "two")


def test_the_number_of_workers_holds_through_swaps_until_an_unload(model):
    model.write(v1="one").load().call("ScaleWorkers", count=2)
    model.write(v2="two").load()
    wait_for(lambda: model.states == ["ready", "ready"])
    model.call("UnloadModel")
    assert model.load().states == ["ready"]


def test_a_worker_that_fails_to_start_costs_none_that_serves_and_a_restart_is_counted(site, model):
    (worker,) = model.write(v1="one").load().report["workers"]
    (process,) = model.processes
    with model.holding("fail"):
        with refused(424, "the weights are missing"):
            site.call("ReloadWorker", id=worker["id"])
        with refused(424, "the weights are missing"):
            model.call("StartWorker")
    assert (model.processes, model.report["state"]) == ([process], "ready")
    process.kill()
    wait_for(lambda: is_gone(process))
    assert (model.ask(), site.call("GetWorker", id=worker["id"])["restarts"]) == ("one", 1)


def test_a_worker_is_never_added_or_reloaded_from_other_files_than_the_rest(site, model):
    model.write(v1="one").load().write(v1="two")
    worker = model.call("StartWorker")
    assert model.notes.count("two load") == 2
    model.write(v1="three")
    assert site.call("ReloadWorker", id=worker["id"])["state"] == "ready"
    assert (model.notes.count("three load"), model.ask()) == (2, "three")


# Settings.


@each_transport
def test_settings_change_by_a_swap_and_those_that_fail_to_load_are_not_kept(model):
    model.write({"inferry.toml": "settings = {suffix = '-own', kept = [1, 2.0]}"}, v1="one").load()
    report = model.call("ConfigureModel", settings={"suffix": "-site"})
    assert (repr(report["settings"]["kept"]), model.ask()) == ("[1, 2.0]", "one-site")
    stored = (model.folder / "inferry.site.toml").read_text()
    with refused(424, "the weights are missing"):
        model.call("ConfigureModel", settings={"broken": True})
    assert ((model.folder / "inferry.site.toml").read_text(), model.report["error"]) == (stored, "")
    model.call("ConfigureModel", unset=["settings.suffix"])
    assert model.ask() == "one-own"


def test_site_settings_outlive_a_restart_beside_the_model_or_else_under_the_state_folder(tmp_path, monkeypatch):
    models = write_files(tmp_path / "models", {"lone.py": source("one"), "fixed/model.py": source("one")})
    # Root may write anywhere, so the disk's refusal is played by a hook in the server's Python.
    hook = f"""
        import errno, sys

        def refuse(event, arguments):
            if event == "open" and str(arguments[0]).startswith({f"{models}/fixed/"!r}) and "x" in (arguments[1] or ""):
                raise OSError(errno.EROFS, "Read-only file system")

        sys.addaudithook(refuse)
    """
    env = ADMIN | {"PYTHONPATH": str(write_files(tmp_path / "hook", {"sitecustomize.py": hook}))}
    flags = [f"--state-dir={tmp_path / 'state'}"]
    with managed(models, *flags, "--model-control-mode=explicit", env=env) as site:
        assert not (tmp_path / "state").exists()
        for name in ("lone", "fixed"):
            report = site.model(name).call("ConfigureModel", settings={"suffix": "!"}, rename={"one!": name})
            assert (report["state"], report["rename"]) == ("unloaded", {"one!": name})
    assert {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*.toml")} == {
        "models/lone.site.toml",
        "state/sites/fixed.toml",
    }
    with managed(models, *flags, env={}) as site:
        assert [site.model(name).ask() for name in ("lone", "fixed")] == ["lone", "fixed"]
        for transport in ("http", "grpc"):  # With neither an admin key nor explicit mode.
            with triton(site, transport) as client:
                assert index(client, "lone") == [{"version": "1", "state": "READY"}]
                for change in (client.load_model, client.unload_model):
                    with pytest.raises(InferenceServerException, match="explicit model load / unload is not allowed"):
                        change("lone")


# Access.


@each_transport
def test_every_operation_needs_the_admin_key_and_explicit_mode_gives_none_of_them(site, explicit, transport):
    site.transport = explicit.transport = transport
    methods = POOL.FindServiceByName(SERVICE).methods
    assert set(ROUTES) == {each.name for each in methods if not (each.client_streaming or each.server_streaming)}
    for rpc, route in ROUTES.items():
        fields = {"name": "first"} if "{name}" in route else {"id": 1} if "{id}" in route else {}
        for key in (None, "wrong"):
            with refused(401):
                site.call(rpc, key, **fields)
        with refused(403, "management is off; .*INFERRY_ADMIN_KEY"):
            explicit.call(rpc, **fields)


@pytest.mark.parametrize(
    ("env", "statuses"),
    [({"INFERRY_API_KEY": API_KEY}, [401, 200, 401]), ({"INFERRY_API_KEY": API_KEY, **ADMIN}, [401, 403, 200])],
    ids=["API key", "both keys"],
)
def test_in_explicit_mode_tritons_routes_take_the_admin_key_if_there_is_one(tmp_path, env, statuses):
    with managed(tmp_path, "--model-control-mode=explicit", env=env) as site, triton(site, "grpc") as client:
        assert site.server.get("/v2/health/ready").status == 200
        for key, status in zip((None, API_KEY, KEY), statuses, strict=True):
            headers = {"authorization": f"Bearer {key}"} if key else {}
            assert site.server.post("/v2/repository/models/m/unload", {}, headers).status == status
            assert site.server.post("/v2/repository/models/m/load", {}, headers).status == {200: 500}.get(
                status, status
            )
            with pytest.raises(InferenceServerException) as refusal:
                client.load_model("m", headers)
            code = {200: "INTERNAL", 401: "UNAUTHENTICATED", 403: "PERMISSION_DENIED"}[status]
            assert refusal.value.status() == f"StatusCode.{code}"
        assert site.server.post("/v2/repository/index", {}, {"authorization": f"Bearer {API_KEY}"}).json == []


# Triton's repository.


@each_transport
def test_tritonclient_lists_loads_and_unloads(explicit, transport):
    model = explicit.model().write(v1="one")
    with triton(explicit, transport) as client:
        assert (index(client, "first"), index(client, "idle")) == ([{"version": "1", "state": "READY"}], [{}])
        client.load_model(model.name)
        assert (client.is_model_ready(model.name), model.ask()) == (True, "one")

        with pytest.raises(InferenceServerException, match=f"failed to load '{model.name}'.*the weights are missing"):
            client.load_model(model.write(v2="broken").name)
        old, new = index(client, model.name)
        assert (old["state"], new["state"], "weights are missing" in new["reason"]) == ("READY", "UNAVAILABLE", True)

        client.unload_model(model.name)
        assert not client.is_model_ready(model.name)
        wait_for(lambda: index(client, model.name) == [{"version": "1", "state": "UNAVAILABLE", "reason": "unloaded"}])
        assert model.processes == []
        client.unload_model("absent")
        with pytest.raises(InferenceServerException, match="failed to poll from model repository"):
            client.load_model("absent")
        with pytest.raises(InferenceServerException, match="management is off"):
            client.load_model("uploaded", config="{}", files={"file:1/model.py": source("one").encode()})
        assert not (explicit.models / "uploaded").exists()
    assert [row["name"] for row in explicit.server.post("/v2/repository/index", {"ready": True}).json] == ["first"]


def test_tritons_load_makes_a_stopped_model_ready(site, model):
    model.write(v1="one").load().call("ScaleWorkers", count=0)
    with triton(site, "http") as client:
        client.load_model(model.name, {"authorization": f"Bearer {KEY}"})
    assert model.ask() == "one"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--load-model=first"], "--load-model needs --model-control-mode=explicit"),
        (["--load-model=frist", "--model-control-mode=explicit"], "did you mean 'first'"),
    ],
)
def test_a_mistaken_load_model_stops_the_start(explicit, flags, cause):
    result = run_inferry("serve", explicit.models, "--http-port=0", "--grpc-port=0", *flags)
    assert result.returncode != 0
    assert cause in result.stderr


# The commands.


@pytest.fixture
def inferry(site):
    """Runs a command in this process, which saves starting one."""

    def run(*arguments, status=0, key=KEY):
        env = {"INFERRY_ADMIN_KEY": key, "INFERRY_URL": f"http://{site.server.http}"}
        result = CliRunner().invoke(main, list(map(str, arguments)), env=env, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.output

    return run


def row(table, start):
    return next(line.split() for line in table.splitlines() if line.split()[0] == str(start))


def test_the_models_commands(model, inferry, tmp_path):
    write_files(tmp_path, {"a/model.py": source("one"), "a/.git/HEAD": "", "model.py": source("two")})
    name = model.name
    assert row(inferry("models", "create", name, tmp_path / "a"), name)[1] == "unloaded"
    assert [path.name for path in (model.folder / "1").iterdir()] == ["model.py"]
    flags = ["--version=5", "--load", "--set=suffix=a#b", "--set=n=[1]"]
    assert row(inferry("models", "create", name, tmp_path / "model.py", *flags), name)[1:3] == ["ready", "5"]
    assert (model.ask(), model.report["settings"]["n"]) == ("twoa#b", [1])
    assert row(inferry("models", "rollback", name), name)[2:4] == ["1", "(pinned)"]
    assert '[rename]\n"onea#b" = "uno"' in inferry("models", "configure", name, "--rename=onea#b=uno")
    assert all(part in inferry("models", "show", name) for part in ("predict(", '"n" = [1]', "MEMORY"))
    assert json.loads(inferry("models", "configure", name, "--unset=rename", "--json"))["rename"] == {}
    assert row(inferry("models", "load", name, "--version=1"), name)[1] == "ready"
    assert inferry("models", "delete", name, "--version=5") == ""
    assert row(inferry("models", "list"), name) == [name, "ready", "1", "1", "python", "1", "-"]
    assert row(inferry("models", "unload", name), name)[1] == "unloaded"
    assert "is not loaded" in inferry("models", "reload", name, status=1)
    inferry("models", "delete", name)
    assert not model.folder.exists()


def test_the_workers_commands(site, model, inferry):
    (worker,) = model.write(v1="one").load().report["workers"]
    id = worker["id"]
    assert row(inferry("workers", "list"), id)[1:5] == [model.name, "1", "ready", str(worker["pid"])]
    assert json.loads(inferry("workers", "reload", id, "--json"))["restarts"] == 1
    assert row(inferry("workers", "stop", id), id)[3:6] == ["stopped", "-", "-"]
    assert row(inferry("workers", "start", model.name), id)[3] == "ready"
    assert row(inferry("workers", "scale", model.name, 0), id)[3] == "stopped"
    assert row(inferry("workers", "show", id), id)[3] == "stopped"
    result = run_inferry("workers", "list", model.name, "--json", f"--url=grpc://{site.server.grpc}", env=ADMIN)
    assert [each["id"] for each in json.loads(result.stdout)["workers"]] == [id]


@pytest.mark.parametrize(
    ("arguments", "key", "cause"),
    [
        (["models", "list"], None, "set INFERRY_ADMIN_KEY"),
        (["models", "list"], "wrong", "the key is wrong"),
        (["models", "show", "a/b"], KEY, "there is no model 'a/b'"),
        (["models", "delete", "m", "--version="], KEY, "--version: expected a number"),
        (["models", "configure", "m", "--threshold=cat=high"], KEY, "expected a number such as 0.5"),
        (["models", "configure", "m", "--threshold=cat=nan"], KEY, "a finite number"),
        (["models", "configure", "m", "--set=a"], KEY, "--set: expected two things"),
    ],
)
def test_a_command_that_fails_says_why(inferry, arguments, key, cause):
    assert cause in inferry(*arguments, key=key, status=1)


def test_a_lone_file_that_is_moved_into_a_folder_keeps_its_site_settings(site):
    model = site.model()
    write_files(site.models, {f"{model.name}.py": source("one")})
    model.load().call("ConfigureModel", settings={"suffix": "!"})
    (site.models / f"{model.name}.py").unlink()
    model.write(v1="two").call("ReloadModel")
    assert model.ask() == "two!"
    model.call("DeleteModel")
    assert not list(site.models.glob(f"{model.name}*"))


def test_an_upload_that_is_no_model_says_why(site):
    with refused(400, "defines no predict"):
        site.model().call("CreateModel", files={"typo.py": "def predcit(x: int): ..."})
    with refused(400, "give the folder of one"):
        site.model().call("CreateModel", files={"1/model.py": source("one")})


def test_a_site_files_bad_value_is_named(tmp_path):
    site_file = write_files(tmp_path, {"site.toml": "[thresholds]\ncat = 0.5\nst.bernard = 0.5"}) / "site.toml"
    said = run_inferry(
        "models", "configure", "any", f"--site={site_file}", "--url=http://127.0.0.1:1", env=ADMIN
    ).stderr
    assert "thresholds['st']" in said
    assert "needs quotes" in said


def test_queued_jobs_wait_on_disk_through_an_unload_and_a_repeated_put_finds_its_job(site):
    model = site.model().write(v1="one").load()

    def put(id):
        return site.server.request("PUT", f"/v1/models/{model.name}/jobs/{id}", {"instances": [id]})

    def state(id, wait=0):
        return site.server.get(f"/v1/models/{model.name}/jobs/{id}?wait={wait}").json["state"]

    with model.holding("first"):
        put("first")
        model.wait_for("one first")
        assert [put(id).status for id in "abc"] == [202] * 3
        unloading = model.later("UnloadModel")
        wait_for(lambda: model.report["state"] == "draining")
    unloading.result()
    assert [state("first", 60), *map(state, "abc")] == ["done", "queued", "queued", "queued"]
    assert (put("a").status, put("new").status) == (409, 404)
    assert "exists" in put("a").error
    model.load()
    assert (put("a").status, state("c", 60)) == (202, "done")
