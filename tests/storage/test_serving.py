"""The server and the commands, with their models and files in a real S3 server."""

import subprocess
import sys
import threading
from pathlib import Path

import pytest
from support.object_store import scaler
from support.server import run_inferry, serve, wait_for, write_files

import inferry
from inferry.core.errors import LoadError
from inferry.repository.repository import ModelRepository
from inferry.storage import listings
from inferry.storage.cache import Cache

WATCH = ("--watch", "--repository-poll-secs=0.1")
ADMIN_KEY = "a-long-enough-admin-key"


def result(server, model):
    reply = server.predict(model, [1])
    return reply.json["predictions"][0] if reply.status == 200 else None


def test_watch_follows_the_store_and_an_outage_changes_nothing(s3, env):
    s3.put({"models/a/1/model.py": scaler(1), "models/b.py": scaler(5), "models/helper.py": "X = 1"})
    with serve(f"{s3.url}/models", *WATCH, env=env) as server:
        assert server.get("/v1/models").json["models"] == ["a", "b"]
        s3.put({"models/b.py": scaler(5).replace("predict", "predcit")})
        wait_for(lambda: "b.py no longer holds a model" in server.output, "the mistake")
        assert result(server, "b") == 5
        s3.put({"models/a/2/model.py": scaler(2), "models/c/model.py": scaler(7)})
        s3.delete("models/b.py")
        wait_for(lambda: [result(server, name) for name in "abc"] == [2, None, 7], "the changes", pause=0.1)

        s3.stop()
        wait_for(lambda: "the last listing is used instead" in server.output, "the outage")
        for worker in server.workers("c"):
            worker.kill()
            worker.wait(10)
        wait_for(lambda: result(server, "c") == 7, "a new worker", pause=0.1)
        s3.start()
        wait_for(lambda: "the store responds again" in server.output, "the recovery")
        assert (result(server, "a"), server.get("/v2/health/ready").status) == (2, 200)
        assert server.output.count("is unloaded") == 1
    s3.stop()
    with serve(f"{s3.url}/models", env=env) as server:
        assert [result(server, name) for name in "ac"] == [2, 7]


def test_management_reads_the_store_and_saves_its_choices_locally(s3, env, tmp_path):
    s3.put({f"m/{version}/model.py": scaler(version) for version in (1, 2)})
    env |= {"INFERRY_ADMIN_KEY": ADMIN_KEY}
    arguments = (f"--model-repository={s3.url}", "--host=127.0.0.1", "--allow-metrics=false")
    with serve(*arguments, f"--state-dir={tmp_path / 'state'}", env=env) as server:
        env |= {"INFERRY_URL": f"http://{server.http}"}
        assert run_inferry("models", "load", "m", "--version=1", env=env).returncode == 0
        assert result(server, "m") == 1
        file = write_files(tmp_path, {"model.py": scaler(3)}) / "model.py"
        for command in (["delete", "m"], ["create", "new", file]):
            assert "does not change models in object storage" in run_inferry("models", *command, env=env).stderr
        assert result(server, "m") == 1
    repository = ModelRepository([s3.url], state_dir=tmp_path / "state")
    assert repository.plan("m", repository.locate("m"))[0].spec.version == "1"
    assert s3.stored_keys() == ["m/1/model.py", "m/2/model.py"]


def test_another_process_cannot_evict_a_loaded_model_and_clears_a_killed_download(s3, env, cache):
    s3.put({f"{name}/model.py": scaler(2) + "#" * 600_000 for name in "abc"})
    release = threading.Event()
    s3.filters["c/model.py"] = lambda body: release.wait(30) and body
    with serve(f"{s3.url}/c", env=env, wait=False) as killed:
        wait_for(lambda: "c/model.py" in s3.downloads, "the download")
        killed.process.kill()
    release.set()
    assert len(list(cache.glob("*.partial"))) == 1
    repository = ModelRepository([s3.url], max_cache_bytes=1 << 20)
    with serve(f"{s3.url}/a", "--max-cache-mb=1", env=env) as server:
        assert not list(cache.glob("*.partial"))
        with pytest.raises(LoadError, match="are in use"):
            repository.plan("b", repository.locate("b"))
        assert result(server, "a") == 2
    assert Path(repository.plan("b", repository.locate("b"))[0].spec.file).exists()
    assert not list(cache.glob("*/a"))


def test_a_stalled_download_holds_up_neither_local_models_nor_a_shutdown(s3, env, cache, tmp_path):
    release, local = threading.Event(), write_files(tmp_path / "local", {"README": ""})
    s3.filters["model.py"] = lambda body: release.wait(60) and body
    with serve(s3.url, local, *WATCH, env=env) as server:
        s3.put({"remote/model.py": scaler(2)})
        wait_for(lambda: s3.downloads, "the download")
        write_files(local, {"near.py": scaler(3)})
        wait_for(lambda: result(server, "near") == 3, "the local model", timeout=15, pause=0.1)
        server.process.terminate()
        assert server.process.wait(10) == 0
    release.set()
    assert not list(cache.glob("*.partial"))


def test_a_presigned_url_is_served_and_its_signature_is_never_shown(s3, env, tmp_path):
    s3.put({"double.py": scaler(2)})
    url = s3.client.generate_presigned_url("get_object", {"Bucket": s3.bucket, "Key": "double.py"})
    with serve(url, *WATCH, env=env | {"XDG_STATE_HOME": str(tmp_path)}) as server:
        assert result(server, "double") == 2
        s3.stop()
        wait_for(lambda: "the last listing is used instead" in server.output, "the outage")
        assert server.post("/v2/repository/index", {}).json[0]["name"] == "double"
        assert "AWSAccessKeyId" in url
        assert "AWSAccessKeyId" not in server.output + str(list(tmp_path.rglob("*")))


def test_batch_reads_and_writes_objects(s3, env):
    s3.put({"double.py": scaler(2), "in.csv": "x\n1\nbad\n3\n"})
    command = ("batch", f"{s3.url}/double.py", f"{s3.url}/in.csv", "-o", f"{s3.url}/out/scores.csv")
    ended = run_inferry(*command, env=env)
    assert ended.returncode == 3, ended.stderr
    assert f"Rejected 1: {s3.url}/out/scores.rejects.csv" in ended.stderr
    assert s3.get("out/scores.csv").split()[1:] == [b"1,2", b"3,6"]
    assert b"bad" in s3.get("out/scores.rejects.csv")
    s3.put({"in.csv": "x\n5\n"})
    assert run_inferry(*command, env=env).returncode == 0
    assert s3.get("out/scores.csv").split()[1:] == [b"1,10"]
    assert "out/scores.rejects.csv" not in s3.stored_keys()
    s3.put({"in.csv": "x\n6\n7\n"})
    s3.filters["in.csv"] = lambda body: body[:-1]
    ended = run_inferry(*command, env=env)
    assert (ended.returncode, f"cannot download {s3.url}/in.csv" in ended.stderr) == (1, True), ended.stderr
    assert s3.get("out/scores.csv").split()[1:] == [b"1,10"]


def test_batch_reads_a_prefix_and_keeps_results_that_it_cannot_upload(s3, env, tmp_path):
    s3.put({"size.py": "def predict(data: bytes) -> int:\n    return len(data)", "in/a": "1", "in/deep/b": "22"})
    arguments = (f"{s3.url}/size.py", f"{s3.url}/in", "-o", f"{s3.url}-absent/sizes.csv")
    ended = run_inferry("batch", *arguments, env=env | {"TMPDIR": str(tmp_path)})
    assert (ended.returncode, "NoSuchBucket" in ended.stderr) == (1, True), ended.stderr
    assert Path(ended.stderr.split()[-1]).read_text().split()[1:] == ['"a",1', '"deep/b",2']


def test_check_export_and_import_take_urls(s3, env, tmp_path):
    s3.put({"day=1/m/3/model.py": scaler(2)})
    assert "42" in run_inferry("check", f"{s3.url}/day=1/m", "x=21", env=env).stdout
    bundle = run_inferry("export", f"{s3.url}/day=1", "-o", f"{s3.url}/bundles/", env=env).stdout.strip()
    assert bundle == f"{s3.url}/bundles/m-3.inferry.tar.gz"
    assert run_inferry("import", bundle, tmp_path / "models", env=env).returncode == 0
    assert (tmp_path / "models/m/3/model.py").read_text() == scaler(2)
    assert "which is object storage" in run_inferry("import", bundle, s3.url, env=env).stderr


def test_the_embedded_server_takes_a_url(s3):
    s3.put({"m/model.py": scaler(2)})
    with inferry.Server(f"{s3.url}/m") as server:
        assert server.model("m").predict(x=4)["output"].tolist() == [8]


def test_obstore_is_imported_only_for_a_url_and_its_absence_names_the_extra(cache):
    script = """
import sys, inferry.cli.main, inferry.server
assert not {"obstore", "botocore"} & {*sys.modules}
sys.modules["obstore"] = None
inferry.Server("s3://127.0.0.1:1/bucket/models").start()
"""
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert "pip install 'inferry[storage]'" in ended.stderr


def test_on_demand_a_full_cache_evicts_and_a_restart_in_an_outage_knows_the_latest_files(s3, env):
    padding = b"x" * 400_000
    s3.put(
        {
            f"models/{name}/1/{file}": text
            for name in "abc"
            for file, text in {"model.py": scaler(1), "data": padding}.items()
        }
    )
    flags = (f"{s3.url}/models", "--model-control-mode=on-demand", "--max-cache-mb=1")
    with serve(*flags, env=env) as server:
        assert (server.get("/v1/models").json["models"], s3.downloads) == (["a", "b", "c"], [])
        s3.put({"models/c/2/model.py": scaler(2), "models/late.py": scaler(9)})
        assert [result(server, name) for name in ("a", "b")] == [1, 1]
        s3.put({"models/d/model.py": scaler(4), "models/d/data": padding})
        assert [result(server, name) for name in ("d", "c", "late")] == [4, 2, 9]
        assert "model 'a' is unloaded" in server.output
    s3.stop()
    with serve(*flags, env=env) as server:
        assert [result(server, name) for name in ("c", "late")] == [2, 9]


def test_a_store_that_hangs_holds_up_only_one_look_up_and_only_briefly(tmp_path, monkeypatch):
    monkeypatch.setattr(listings, "_PATIENCE_S", 0.05)
    monkeypatch.setattr(listings, "_PAUSE_S", 0)
    known, responds, calls = {}, threading.Event(), []
    saved = listings.Listings(Cache(tmp_path, None), "store")

    def read():
        calls.append(1)
        return responds.wait(60) and {"new": None}

    assert [saved.read_or(read, known) for _ in range(3)] == [known] * 3
    assert calls == [1]
    responds.set()
    wait_for(lambda: saved.read_or(read, known) == {"new": None}, "the recovery")
