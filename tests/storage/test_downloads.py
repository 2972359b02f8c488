"""Listings, downloads and the cache, through `ModelRepository` and a real S3 server."""

import concurrent.futures
import os
import shutil
import ssl
import stat
import threading
from pathlib import Path

import numpy as np
import onnx
import pytest
import trustme
from support.object_store import SECRET_KEY, scaler
from support.origin import origin
from support.server import wait_for, write_files

from inferry.core.errors import LoadError, NotFound
from inferry.repository.repository import ModelRepository, Unreadable, versions_at
from inferry.storage.bucket import Bucket
from inferry.storage.cache import Cache
from inferry.storage.objects import ObjectInfo
from inferry.storage.urls import parse_url

WEIGHTS = os.urandom(400_000)


def plan(repository, name, version=""):
    return repository.plan(name, repository.locate(name), version)


def entries(cache):
    return [path for path in cache.iterdir() if path.name != "listings"]


def files_in(source):
    folder = source.lease.folder
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def with_weights(*names):
    return {f"{name}/{file}": body for name in names for file, body in [("model.py", scaler(1)), ("w.bin", WEIGHTS)]}


def test_a_scan_reads_every_page_and_downloads_nothing(s3):
    s3.put({f"models/m{number}/1/model.py": scaler(number) for number in range(10)})
    s3.put({"models/lone.joblib": b"x", "models/notes/a.md": "x", "models/.git/model.py": "", "models-2/model.py": ""})
    repository = ModelRepository([f"{s3.url}/models"])
    assert list(repository.initial_scan()) == ["lone", *(f"m{number}" for number in range(10))]
    assert sum("continuation-token" in query for query in s3.listings) == 4
    s3.put({"models/m3/2/model.py": scaler(2), "models/new.py": scaler(2)})
    s3.requests.clear()
    assert versions_at(repository.locate("m3")) == ["2", "1"]
    assert len(s3.requests) == 1
    assert repository.locate("new").name == "new"
    for name in ("absent", "../models-2", "m3/1", ""):
        with pytest.raises(NotFound):
            repository.locate(name)
    assert not s3.downloads


def test_only_the_chosen_versions_are_downloaded_and_an_edit_downloads_only_itself(s3, cache):
    s3.put({f"m/{version}/model.py": scaler(version) for version in (1, 2)} | {"m/2/w.bin": WEIGHTS})
    s3.put({"m/inferry.toml": "workers = 2", "m/": b"", "m/2/": b"", "m/3/notes.txt": "not yet a model"})
    repository = ModelRepository([s3.url])
    [first] = plan(repository, "m")
    assert files_in(first) == ["m/2/model.py", "m/2/w.bin", "m/inferry.toml"]
    assert "m/1/model.py" not in s3.downloads
    assert stat.S_IMODE(cache.stat().st_mode) == 0o700
    s3.put({"m/inferry.toml": "workers = 3"})
    s3.delete("m/3/notes.txt")
    s3.requests.clear()
    [second] = plan(repository, "m")
    assert (second.spec.settings.workers, s3.downloads) == (3, ["m/inferry.toml"])
    assert (second.spec.directory / "w.bin").read_bytes() == WEIGHTS
    s3.put({"m/4/model.py": scaler(4)})
    assert plan(repository, "m", "2") == (second,)


def test_tritons_version_policy_chooses_what_is_downloaded(s3):
    config = 'backend: "python"\nversion_policy { specific { versions: [1, 2] } }'
    s3.put({f"m/{version}/model.py": "class TritonPythonModel: ..." for version in (1, 2, 3)})
    s3.put({"m/config.pbtxt": config})
    url = f"s3://127.0.0.1:{s3.port}/{s3.bucket}"
    assert [each.spec.version for each in plan(ModelRepository([url], folder_only_paths=[url]), "m")] == ["2", "1"]
    assert "m/3/model.py" not in s3.downloads


def test_a_single_file_brings_the_files_that_it_refers_to(s3, tmp_path):
    code = 'import helper\nfrom tools import more\nTABLE = "table.json"\n' + scaler(2)
    s3.put({"a.py": code, "a.toml": "workers = 2", "helper.py": "import deeper", "deeper.py": "X = 1"})
    s3.put({"tools/more.py": "X = 1", "table.json": "{}", "other.json": "{}"})
    expected = ["a.py", "a.toml", "deeper.py", "helper.py", "table.json", "tools/more.py"]
    assert files_in(plan(ModelRepository([f"{s3.url}/a.py"]), "a")[0]) == expected
    repository = ModelRepository([s3.url])
    assert list(repository.initial_plans(repository.initial_scan())) == ["a"]
    assert list(repository.scan()) == ["a"]
    graph = onnx.helper.make_graph([], "g", [], [], [onnx.numpy_helper.from_array(np.ones(1000), "w")])
    onnx.save(onnx.helper.make_model(graph), tmp_path / "net.onnx", save_as_external_data=True, location="tensors")
    s3.put({name: (tmp_path / name).read_bytes() for name in ("net.onnx", "tensors")})
    assert files_in(plan(repository, "net")[0]) == ["net.onnx", "tensors"]


@pytest.mark.parametrize(
    ("alter", "cause"),
    [(lambda body: body[: len(body) // 2], "connection failed"), (lambda body: body[::-1], "MD5")],
    ids=["cut", "corrupted"],
)
def test_a_bad_download_leaves_nothing_and_is_tried_again(s3, cache, alter, cause):
    s3.put(with_weights("m"))
    repository, s3.filters["w.bin"] = ModelRepository([s3.url]), alter
    with pytest.raises(LoadError, match=f"cannot download {s3.url}/m/w.bin: .*{cause}"):
        plan(repository, "m")
    assert entries(cache) == []
    s3.filters.clear()
    assert (plan(repository, "m")[0].spec.directory / "w.bin").read_bytes() == WEIGHTS


def test_a_download_that_is_cut_once_is_resumed(s3):
    s3.put(with_weights("m"))
    s3.filters["w.bin"] = lambda body: s3.filters.clear() or body[:100_000]
    assert (plan(ModelRepository([s3.url]), "m")[0].spec.directory / "w.bin").read_bytes() == WEIGHTS
    assert s3.downloads.count("m/w.bin") == 2


def test_an_etag_under_a_kms_key_is_not_taken_for_a_checksum(s3):
    s3.put({"m/model.py": scaler(1), "m/w.bin": b"abc"}, ServerSideEncryption="aws:kms")
    s3.filters["w.bin"] = bytes.upper  # moto's ETag is always an MD5, so the content is made to differ from it.
    assert (plan(ModelRepository([s3.url]), "m")[0].spec.directory / "w.bin").read_bytes() == b"ABC"


def test_an_object_that_changes_after_the_listing_is_refused(s3):
    s3.put({"m/model.py": scaler(1)})
    repository = ModelRepository([s3.url])
    listed = repository.locate("m")
    s3.put({"m/model.py": scaler(2)})
    with pytest.raises(LoadError, match="has changed since it was listed"):
        repository.plan("m", listed)


@pytest.mark.parametrize("key", ["models/bad/../../../../x", "models/bad//x", "models/../x", "models//x"])
def test_an_unsafe_key_never_leaves_the_cache_and_spares_the_other_models(s3, tmp_path, key, caplog):
    s3.put({"models/good/model.py": scaler(1), "models/bad/model.py": scaler(1), key: "escaped"})
    s3.put({"models/good/a b%2F..\\é#?.txt": "odd"})
    repository = ModelRepository([f"{s3.url}/models"])
    plans = repository.initial_plans(repository.initial_scan())
    assert files_in(plans["good"][0]) == ["good/a b%2F..\\é#?.txt", "good/model.py"]
    assert "is not a safe path" in (plans["bad"].reason if "bad" in key else caplog.text)
    assert not list(tmp_path.parent.rglob("x"))


@pytest.mark.parametrize("path", ["../x", "a/../../x", "{tmp_path}/x"])
def test_the_cache_checks_paths_itself(s3, tmp_path, path):
    url = parse_url(s3.url)
    with pytest.raises(LoadError, match="is not a safe path"):
        Cache().fetch(Bucket(url), url, {path.format(tmp_path=tmp_path): ObjectInfo("key", 0, "", 0)})
    assert not list(tmp_path.rglob("x"))


def test_a_key_that_is_both_a_file_and_a_folder_is_reported(s3):
    s3.put({"m/model.py": scaler(1), "m/a": "file", "m/a/b": "file"})
    with pytest.raises(LoadError, match="cannot both be files"):
        plan(ModelRepository([s3.url]), "m")


def test_the_least_recently_used_entry_is_removed_but_never_one_in_use(s3, cache):
    s3.put(with_weights("a", "b", "c", "d"))
    repository = ModelRepository([s3.url], max_cache_bytes=1_300_000)

    def cached():
        return sorted(model.name for entry in entries(cache) for model in entry.iterdir())

    held = [plan(repository, "a")]
    for name in "bcb":
        plan(repository, name)
    held.append(plan(repository, "d"))
    assert cached() == ["a", "b", "d"]
    held.append(plan(repository, "b"))
    with pytest.raises(LoadError, match=r"it has 0.4 MB, .* 1.2 MB are in use; raise --max-cache-mb"):
        plan(repository, "c")
    del held[0]
    plan(repository, "c")
    assert cached() == ["b", "c", "d"]


def test_two_users_of_the_cache_download_once_and_see_nothing_partial(s3, cache):
    s3.put(with_weights("m"))
    release = threading.Event()
    s3.filters["w.bin"] = lambda body: release.wait(30) and body
    with concurrent.futures.ThreadPoolExecutor() as pool:
        plans = [pool.submit(plan, ModelRepository([s3.url]), "m") for _ in range(2)]
        wait_for(lambda: "m/w.bin" in s3.downloads)
        suffixes = [entry.suffix for entry in entries(cache)]
        release.set()
    assert suffixes == [".partial"]
    assert plans[0].result()[0].spec == plans[1].result()[0].spec
    assert s3.downloads.count("m/w.bin") == 1


@pytest.mark.parametrize(
    "damage", [lambda file: file.write_text("edited"), lambda file: shutil.rmtree(file.parents[2])]
)
def test_a_damaged_cache_is_filled_again(s3, damage):
    s3.put({"m/model.py": scaler(1)})
    repository = ModelRepository([s3.url])
    damage(Path(plan(repository, "m")[0].spec.file))
    assert Path(plan(repository, "m")[0].spec.file).read_text() == scaler(1)


def test_a_cache_that_is_a_link_is_refused(s3, cache, tmp_path):
    cache.parent.mkdir()
    cache.symlink_to(tmp_path)
    with pytest.raises(LoadError, match="is a link or belongs to another user"):
        ModelRepository([s3.url])


def test_only_an_unavailable_store_is_replaced_by_the_cache(s3):
    s3.put({"a/model.py": scaler(1), "b/model.py": scaler(1)})
    plan(ModelRepository([s3.url]), "a")
    s3.failing_status = "403 Forbidden"
    with pytest.raises(LoadError, match=f"cannot list {s3.url}: the store responded with 403 Forbidden"):
        ModelRepository([s3.url])
    s3.stop()
    repository = ModelRepository([s3.url])
    plans = repository.initial_plans(repository.initial_scan())
    assert Path(plans["a"][0].spec.file).read_text() == scaler(1)
    cause = "the connection failed (Connection refused)"
    assert plans["b"] == Unreadable(f"cannot download {s3.url}/b/model.py: {cause}")


@pytest.mark.parametrize(
    ("path", "cause"),
    [("-absent/models", r"404 Not Found \(NoSuchBucket\)"), ("/a.onnx", "a.onnx: .* 404"), ("/none", "no model in s3")],
)
def test_a_url_with_nothing_behind_it_is_explained(s3, path, cause):
    with pytest.raises(LoadError, match=cause):
        ModelRepository([s3.url + path]).initial_scan()


def test_s3_credentials_come_from_a_profile(s3, monkeypatch, tmp_path):
    s3.put({"m/model.py": scaler(1)})
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    with pytest.raises(LoadError, match="there are no AWS credentials"):
        ModelRepository([s3.url])
    profile = f"[profile work]\naws_access_key_id = dummy\naws_secret_access_key = {SECRET_KEY}\n"
    monkeypatch.setenv("AWS_CONFIG_FILE", str(write_files(tmp_path, {"config": profile}) / "config"))
    monkeypatch.setenv("AWS_PROFILE", "work")
    assert files_in(plan(ModelRepository([s3.url]), "m")[0]) == ["m/model.py"]
    monkeypatch.setenv("AWS_PROFILE", "absent")
    with pytest.raises(LoadError, match=r"cannot read the AWS profile: .*absent"):
        ModelRepository([s3.url])


def test_cloud_storage_is_read_through_its_s3_compatible_api(s3, monkeypatch):
    s3.put({f"models/m/{version}/model.py": scaler(version) for version in range(1, 6)}, ACL="public-read")
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", s3.endpoint)
    assert files_in(plan(ModelRepository([f"gs://{s3.bucket}/models"]), "m")[0]) == ["m/5/model.py"]


def test_a_file_is_read_over_https_and_its_credentials_are_never_shown(cache, monkeypatch, tmp_path):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    pages = {"/m.py": scaler(1).encode(), "/denied.py": lambda reply: reply.reply(reply.path.encode(), 403)}
    with origin(pages, tls) as server:
        url = f"https://user:hunter2@{server.host}/{{}}.py?sig=hunter2".format
        with pytest.raises(LoadError, match="certificate is not trusted") as untrusted:
            ModelRepository([url("m")])
        authority.cert_pem.write_to_path(tmp_path / "ca.pem")
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        [source] = plan(ModelRepository([url("m")]), "m")
        with pytest.raises(LoadError, match=f"https://{server.host}/denied.py: .* 403") as denied:
            ModelRepository([url("denied")])
    assert Path(source.spec.file).read_text() == scaler(1)
    assert server.seen[0][0] == "/m.py?sig=hunter2"
    assert server.seen[0][1]["authorization"] == "Basic dXNlcjpodW50ZXIy"
    stored = "".join(f"{path} {path.read_text()}" for path in cache.rglob("*") if path.is_file())
    assert "hunter2" not in f"{untrusted.value} {denied.value} {source!r} {stored}"
