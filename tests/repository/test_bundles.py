"""Bundles: out of and into a repository on disk and a running server, and each way in which one is refused."""

import contextlib
import gc
import gzip
import hashlib
import http.client
import io
import json
import os
import pty
import random
import socket
import struct
import subprocess
import tarfile
import threading
import tomllib
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from support.server import INFERRY, environment, run_inferry, serve, wait_for, write_files

import inferry
from inferry.cli.main import main
from inferry.repository import bundle, disk, store
from inferry.repository.repository import ModelRepository
from inferry.repository.site import SiteSettings
from inferry.wire.protobuf import message_class

KEY = {"INFERRY_ADMIN_KEY": "admin-key"}
ADMIN = {"authorization": "Bearer admin-key"}
GREETER = b"""\
import inferry

class Greeter(inferry.Model):
    def predict(self, name: str) -> str:
        return f"{self.settings.get('greeting', 'hello')} {name}"
"""
#: Larger than a piece, and than the server's limit on a request.
WEIGHTS = random.Random(1).randbytes(3 << 20)
FILES = {"version/model.py": GREETER, "version/data/words.txt": b"words\n" * 100}


def member(name, data=b"", **fields):
    header = tarfile.TarInfo(name)
    header.size = len(data)
    for field, value in fields.items():
        setattr(header, field, value)
    return header.tobuf(tarfile.PAX_FORMAT) + data + bytes(-len(data) % 512)


def pack(files=FILES, members=None, **fields):
    """A bundle as another tool would write it. `members` take the place of those that its manifest lists."""
    entries = {path: {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()} for path, data in files.items()}
    manifest = json.dumps({"format": 1, "name": "packed", "version": "1", "files": entries} | fields).encode()
    members = [member(*each) for each in files.items()] if members is None else members
    return gzip.compress(b"".join([member("manifest.json", manifest), *members, bytes(1024)]), 1)


def unpack(data):
    with tarfile.open(fileobj=io.BytesIO(data), mode="r:gz") as archive:
        return {each.name: archive.extractfile(each).read() for each in archive}


def tree(folder):
    """With hidden files and empty folders."""
    paths = (path for path in folder.rglob("*") if "__pycache__" not in path.parts)
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in paths}


def command(*arguments, input=None, env=KEY):
    """In this process, which is quicker."""
    return CliRunner().invoke(main, list(map(str, arguments)), input=input, env=env, catch_exceptions=False)


def succeeded(*arguments, input=None):
    result = command(*arguments, input=input)
    assert result.exit_code == 0, result.stderr
    return result.stdout_bytes


def refused(*arguments, input=None, env=KEY):
    result = command(*arguments, input=input, env=env)
    assert (result.exit_code, result.stdout) == (1, "")
    return result.stderr


def exported(*source):
    return succeeded("export", *source, "-o", "-")


def staged(repository):
    return list(repository.rglob(".inferry-staging-*"))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    repository = tmp_path_factory.mktemp("bundles")
    with serve(repository, "--max-request-mb=1", "--max-bundle-mb=64", env=KEY) as server:
        server.repository, server.url = repository, f"http://{server.http}"
        yield server


@pytest.fixture
def source(tmp_path):
    files = {
        "inferry.toml": "[settings]\ngreeting = 'hi'",
        "inferry.site.toml": "[settings]\ngreeting = 'local'",
        "notes.txt": "for all versions",
        "1/model.py": GREETER,
        "2/model.py": GREETER,
        "2/weights.bin": WEIGHTS,
        f"2/données/{'long' * 40}.txt": "",
        "2/run.sh": "true",
        **dict.fromkeys(["2/.env", "2/__pycache__/model.pyc", "2/train.log", ".git/config"], "litter"),
    }
    folder = write_files(tmp_path / "source/greeter", files)
    (folder / "2/run.sh").chmod(0o700)
    return folder


# On disk.


def test_a_model_goes_out_and_in_with_its_own_files_and_no_others(source, tmp_path):
    out = run_inferry("export", source, "-o", tmp_path)
    assert (out.stdout, out.stderr) == (f"{tmp_path}/greeter-2.inferry.tar.gz\n", "")
    data = (tmp_path / "greeter-2.inferry.tar.gz").read_bytes()
    (first, text), *files = unpack(data).items()
    assert (first, [path for path, _ in files]) == (
        "manifest.json",
        [
            "shared/notes.txt",
            f"version/données/{'long' * 40}.txt",
            *(f"version/{name}" for name in ("inferry.toml", "model.py", "run.sh", "weights.bin")),
        ],
    )
    hashes = {path: entry["sha256"] for path, entry in json.loads(text)["files"].items()}
    assert hashes == {path: hashlib.sha256(content).hexdigest() for path, content in files}

    into = run_inferry("import", out.stdout.strip(), repository := tmp_path / "new/models")
    assert (into.stdout, into.stderr) == (f"version 2 of greeter is in {repository}, which is a new folder\n", "")
    assert sorted(path.name for path in (repository / "greeter").iterdir()) == ["2", "notes.txt"]
    assert [os.access(repository / "greeter/2" / name, os.X_OK) for name in ("run.sh", "model.py")] == [True, False]
    assert exported(repository, "greeter") == data
    assert b"was already" in succeeded("import", "-", repository, input=data)
    assert b"was already" in succeeded("import", "-", source.parent, input=data)


def test_the_bytes_depend_on_neither_times_nor_modes_nor_the_site(source):
    before = exported(source)
    os.utime(source / "2/model.py", (1, 1))
    (source / "2/weights.bin").chmod(0o400)
    (source / "inferry.site.toml").unlink()
    assert exported(source) == exported(source.parent, "greeter", "--version=2") == before
    assert exported(source, "--version=1") != before


def test_a_lone_file_takes_its_settings_and_imports_along_and_links_become_files(tmp_path):
    files = {"a.py": b"import helper\n" + GREETER, "a.toml": "workers = 2", "a.site.toml": "", "b.py": GREETER}
    folder = write_files(tmp_path / "loose", files | {"../elsewhere.py": "x = 1"})
    (folder / "helper.py").symlink_to(tmp_path / "elsewhere.py")
    succeeded("import", "-", tmp_path / "models", "--name=other", "--version=7", input=exported(folder, "a"))
    assert tree(tmp_path / "models/other/7") == {"a.py": files["a.py"], "a.toml": b"workers = 2", "helper.py": b"x = 1"}


def test_an_export_that_fails_says_why_and_keeps_the_file_that_was_there(source, tmp_path):
    out = write_files(tmp_path / "out", {"old": "old"})
    write_files(source.parent, {"second.py": GREETER})
    assert "holds 2 models; name one: greeter, second" in refused("export", source.parent, "-o", out / "old")
    assert "did you mean 'greeter'" in refused("export", source.parent, "greter", "-o", out / "old")
    assert "has no version '3'; on disk: 1, 2" in refused("export", source, "--version=3", "-o", out / "old")
    assert f"cannot write to {out}/no/file" in refused("export", source, "-o", out / "no/file")
    (source / "2/lost.bin").symlink_to("nowhere")
    assert "lost.bin: No such file" in refused("export", source, "-o", out / "old")
    assert tree(out) == {"old": b"old"}


def test_an_export_goes_into_a_pipe_and_does_not_take_its_place(source, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    succeeded("export", source, "--version=1", "-o", pipe)
    with open(reader, "rb") as file:  # noqa: PTH123
        assert (pipe.is_fifo(), file.read()) == (True, exported(source, "--version=1"))


def test_site_settings_come_with_an_import_and_add_to_those_that_are_there(tmp_path):
    site = write_files(tmp_path, {"site.toml": "[thresholds]\ncat = 0.1\ndog = 0.2"}) / "site.toml"
    flags = [f"--site={site}", "--threshold=cat=0.5", "--set=size=3"]
    succeeded("import", "-", tmp_path / "models", *flags, input=pack())
    succeeded("import", "-", tmp_path / "models", "--rename=cat=Katze", input=pack(version="2"))
    assert tomllib.loads((tmp_path / "models/packed/inferry.site.toml").read_text()) == {
        "format": 1,
        "settings": {"size": 3},
        "thresholds": {"cat": 0.5, "dog": 0.2},
        "rename": {"cat": "Katze"},
    }


def test_site_settings_that_cannot_be_kept_refuse_the_import(tmp_path):
    before = tree(write_files(tmp_path, {"packed/1/model.py": GREETER, "packed/inferry.site.toml": "format = 3"}))
    assert "has format 3" in refused("import", "-", tmp_path, "--set=size=3", input=pack(version="2"))
    assert tree(tmp_path) == before


@pytest.mark.parametrize(
    ("there", "fields", "cause"),
    [
        ({"packed/1/model.py": GREETER + b"#"}, {}, "version 1 of model 'packed' exists, with other content"),
        ({"packed/1/model.py": GREETER, "packed/1/more.txt": ""}, {}, "with other content"),
        ({"packed/1/model.py": GREETER, "packed/1/inferry.toml": "repeatable = false"}, {}, "with other content"),
        ({"packed/1/half.txt": ""}, {}, "with other content"),
        ({"packed.py": GREETER}, {}, "with other content"),
        ({"packed/greeter.py": GREETER}, {}, "with other content"),
        ({"packed/greeter.py": GREETER}, {"version": "2"}, "has no numbered versions"),
        ({"packed/model.py": GREETER}, {"version": "2"}, "has no numbered versions"),
        ({"packed/2/model.py": GREETER, "packed/a/b": "other"}, {"shared/a/b": b""}, "is shared by all versions"),
        ({"packed/2/model.py": GREETER, "packed/b": ""}, {"shared/a/a/a": b"", "shared/b/b": b""}, "is shared by all"),
        ({"packed/2/model.py": GREETER, "packed/a/b": ""}, {"shared/a": b""}, "is shared by all versions"),
    ],
    ids=range(11),
)
def test_an_import_never_changes_what_is_there(tmp_path, there, fields, cause):
    before = tree(write_files(tmp_path, there))
    shared = {path: data for path, data in fields.items() if path != "version"}
    data = pack({"version/model.py": GREETER, **shared}, version=fields.get("version", "1"))
    assert cause in refused("import", "-", tmp_path, input=data)
    assert tree(tmp_path) == before


def test_a_refused_import_leaves_no_repository_behind(tmp_path):
    assert "cut short" in refused("import", "-", tmp_path / "new/models", input=pack()[:-1])
    assert "--load needs a server" in refused("import", "-", tmp_path / "new/models", "--load", input=pack())
    assert tree(tmp_path) == {}


def test_a_bundle_that_is_cut_anywhere_is_refused(tmp_path):
    data = pack()
    for size in range(0, len(data), 7):
        assert "cut short" in refused("import", "-", tmp_path, input=data[:size]) or size == 0
    assert tree(tmp_path) == {}


def test_the_headers_of_members_that_have_been_read_are_not_kept():
    files = {f"version/{number}": b"" for number in range(20)}
    headers = [tarfile.TarInfo.create_pax_global_header({path: "x"}) + member(path) for path in files]
    _, contents = bundle.read(io.BytesIO(pack(files, headers)).read)
    for _ in contents:
        archive = contents.gi_frame.f_locals["archive"]
        assert len(archive.members) + len(archive.pax_headers) <= 2


def test_what_a_killed_import_left_is_hidden_and_goes_when_a_server_starts(tmp_path):
    before = tree(write_files(tmp_path, {"packed/1/model.py": GREETER}))
    data = pack(FILES | {"version/weights.bin": WEIGHTS}, version="2")
    with subprocess.Popen([INFERRY, "import", "-", tmp_path], stdin=subprocess.PIPE, env=environment()) as process:
        process.stdin.write(data[:-1000])
        process.stdin.flush()
        wait_for(lambda: list(tmp_path.rglob("weights.bin")))
        process.kill()
    assert staged(tmp_path)
    with serve(tmp_path) as server:
        assert server.get("/v2/models/packed").json["versions"] == ["1"]
    assert tree(tmp_path) == before


# Refusals, on disk and by a server alike.


def with_path(path):
    return pack(FILES | {path: b"x"})


def in_place_of_words(*members):
    return pack(members=[member("version/model.py", GREETER), *members])


WORDS = "version/data/words.txt"
REFUSALS = {
    "empty": (b"", 400, "is no tar.gz"),
    "not gzip": (b"PK\3\4" * 100, 400, "is no tar.gz"),
    "no manifest": (gzip.compress(member("model.py", GREETER)), 400, "its first member is not a manifest.json"),
    "manifest not JSON": (gzip.compress(member("manifest.json", b"{")), 400, "manifest cannot be read"),
    "another tool's manifest": (gzip.compress(member("manifest.json", b"{}")), 400, "missing required field `format`"),
    "newer format": (pack(format=2, files={}), 501, "has format 2, and this Inferry reads 1"),
    "cut": (pack(FILES | {"version/weights.bin": WEIGHTS})[: 2 << 20], 400, "cut short"),
    "wrong checksum": (pack()[:-8] + bytes(8), 400, "damaged"),
    "altered": (in_place_of_words(member(WORDS, b"WORDS\n" * 100)), 400, f"the SHA-256 of '{WORDS}'"),
    "longer": (in_place_of_words(member(WORDS, bytes(601))), 400, "has 601 bytes, not 600"),
    "missing": (in_place_of_words(), 400, f"it lacks '{WORDS}'"),
    "twice": (in_place_of_words(member("version/model.py", GREETER)), 400, "comes twice"),
    "not listed": (in_place_of_words(member("../escaped", b"x")), 400, "'../escaped' is not in its manifest"),
    "link": (in_place_of_words(member(WORDS, type=tarfile.SYMTYPE, linkname="../..")), 400, "not a regular file"),
    "hard link": (in_place_of_words(member(WORDS, type=tarfile.LNKTYPE, linkname="x")), 400, "not a regular file"),
    "pipe": (in_place_of_words(member(WORDS, type=tarfile.FIFOTYPE)), 400, "not a regular file"),
    "parent": (with_path("version/../../escaped"), 400, "does not stay inside"),
    "absolute": (with_path("/version/escaped"), 400, "does not stay inside"),
    "backslash": (with_path("version/..\\escaped"), 400, "does not stay inside"),
    "other version": (with_path("shared/2/model.py"), 400, "not this version's"),
    "site settings": (with_path("shared/inferry.site.toml"), 400, "is not part of a model"),
    "through a file": (with_path("version/model.py/x"), 400, "goes through another file"),
    "long name": (with_path("version/" + "x" * 256), 400, "too long"),
    "name": (pack(name="../escaped"), 400, "a model's name is"),
    "version": (pack(version="../1"), 400, "a version is a whole number"),
    "name like a version": (pack(FILES | {"shared/model.py": GREETER}, name="7"), 400, "would pass for a version"),
    "no model": (pack({"version/notes.txt": b""}), 400, "its files are not a model"),
    "bad settings": (pack(FILES | {"version/inferry.toml": b"wrokers = 1"}), 400, "did you mean 'workers'"),
    "oversize": (pack({"version/model.py": bytes(65 << 20)}, []), 413, "--max-bundle-mb"),
    "huge header": (in_place_of_words(member(WORDS, pax_headers={"a": "a" * (5 << 20)})), 400, "holds more than"),
    "padding": (pack() + gzip.compress(bytes(8 << 20)), 400, "holds more than"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_a_bad_bundle_is_refused_with_its_cause_and_changes_nothing(server, tmp_path, case):
    data, status, cause = REFUSALS[case]
    (tmp_path / "models").mkdir()
    assert cause in refused("import", "-", tmp_path / "models", "--max-bundle-mb=64", input=data)
    assert tree(tmp_path) == {"models": False}
    before = tree(server.repository)
    reply = server.post("/admin/v1/bundles", data, ADMIN)
    assert (reply.status, cause in reply.error) == (status, True), reply.body
    assert tree(server.repository) == before


# Through a server.


def test_a_bundle_goes_into_a_server_and_comes_out_the_same(server, source, tmp_path):
    (file := tmp_path / "greeter.tgz").write_bytes(exported(source))
    result = run_inferry("import", file, server.url, "--load", "--set=greeting=hej", env=KEY)
    assert result.stdout == f"greeter has version 2 on {server.url}, and serves version 2\n"
    assert server.predict("greeter", ["Ada"]).json["predictions"] == ["hej Ada"]
    piped = subprocess.run(
        [INFERRY, "import", "-", server.grpc],
        input=exported(source, "--version=1"),
        env=environment(**KEY),
        check=False,
    )
    assert piped.returncode == 0
    assert succeeded("export", server.url, "greeter", "-o", tmp_path).endswith(b"/greeter-2.inferry.tar.gz\n")
    assert (tmp_path / "greeter-2.inferry.tar.gz").read_bytes() == file.read_bytes()
    assert exported(f"grpc://{server.grpc}", "greeter", "--version=1") == exported(source, "--version=1")
    assert "exists, with other content" in refused("import", file, server.url, "--version=1")
    assert "no model 'nothing'" in refused("export", server.url, "nothing")


@pytest.mark.filterwarnings("error::ResourceWarning")
def test_nothing_goes_in_or_out_without_the_admin_key(server):
    before, data = tree(server.repository), pack(FILES | {"version/weights.bin": WEIGHTS})
    assert "set INFERRY_ADMIN_KEY" in refused("import", "-", server.url, input=data, env={})
    assert "set INFERRY_ADMIN_KEY" in refused("export", server.url, "packed", env={})
    assert tree(server.repository) == before
    gc.collect()  # A connection that a refusal has left open warns here.


def test_a_bundle_that_fails_to_load_is_not_kept(server):
    before, data = tree(server.repository), pack({"version/model.py": b"raise OSError('no weights')\n" + GREETER})
    assert "no weights" in refused("import", "-", server.url, "--load", "--set=a=1", input=data)
    assert tree(server.repository) == before


def test_a_version_that_fails_to_load_takes_back_the_shared_files_that_it_brought(server):
    assert server.post("/admin/v1/bundles", pack(name="sharing"), ADMIN).status == 200
    before = tree(server.repository)
    files = {"version/model.py": b"raise OSError('no weights')\n" + GREETER, "shared/lib/words.txt": b"new"}
    reply = server.post("/admin/v1/bundles?load=true", pack(files, name="sharing", version="2"), ADMIN)
    assert (reply.status, tree(server.repository)) == (424, before)


def test_a_version_that_cannot_be_put_in_place_takes_back_the_shared_files_that_it_brought(tmp_path):
    (repository := tmp_path / "models").mkdir()
    write_files(repository, {"packed/1/model.py": GREETER.decode(), "packed/2": "a file, where its folder belongs"})
    before, file = tree(repository), tmp_path / "second.inferry.tar.gz"
    file.write_bytes(pack(FILES | {"shared/lib/words.txt": b"new", "shared/more.txt": b"new"}, version="2"))
    done = run_inferry("import", file, repository, timeout=60)
    assert (done.returncode, "Not a directory" in done.stderr, tree(repository)) == (1, True, before)


def test_of_imports_that_race_for_a_version_one_wins_whole(server):
    def send(number):
        files = {"version/model.py": GREETER, "version/a": b"%d" % number, "version/b": b"%d" % number}
        return server.post("/admin/v1/bundles", pack(files, name="raced"), ADMIN).status

    with ThreadPoolExecutor(8) as pool:
        statuses = list(pool.map(send, range(8)))
    assert sorted(statuses) == [200] + [409] * 7
    winner = b"%d" % statuses.index(200)
    assert tree(server.repository / "raced/1") == {"model.py": GREETER, "a": winner, "b": winner}
    assert not staged(server.repository)


@pytest.fixture
def admin(server):
    """Calls a method of the gRPC service."""

    def call(shape, method, request, answer):
        kind = message_class(f"inferry.admin.v1.{answer}")
        stub = getattr(channel, shape)(f"/inferry.admin.v1.Admin/{method}", None, kind.FromString)
        return getattr(stub, "future", stub)(request, metadata=tuple(ADMIN.items()), timeout=90)

    with grpc.insecure_channel(server.grpc) as channel:
        yield call


def message(kind, **fields):
    return message_class(f"inferry.admin.v1.{kind}")(**fields).SerializeToString()


def pieces(data, **fields):
    yield message("ImportModelRequest", **fields)
    for start in range(0, len(data), 100_000):
        yield message("ImportModelRequest", data=data[start : start + 100_000])


def test_a_bundle_goes_in_and_out_over_grpc(server, source, admin):
    (source := source.rename(source.with_name("remote"))).joinpath("notes.txt").unlink()
    data = exported(source)
    model = admin("stream_unary", "ImportModel", pieces(data, settings={"greeting": '"hoi"'}, load=True), "Model")
    assert (model.result().name, model.result().state, model.result().version) == ("remote", "ready", "2")
    assert server.predict("remote", ["Ada"]).json["predictions"] == ["hoi Ada"]
    answers = admin("unary_stream", "ExportModel", message("ModelVersion", name="remote"), "BundlePiece")
    assert b"".join(answer.data for answer in answers) == data
    before = tree(server.repository)
    for sent, code, cause in [
        ([], "INVALID_ARGUMENT", "got no message"),
        (pieces(data[:-9], version="3"), "INVALID_ARGUMENT", "cut short"),
        (pieces(pack(), name="remote", version="2"), "ALREADY_EXISTS", "other content"),
    ]:
        refusal = admin("stream_unary", "ImportModel", iter(sent), "Model").exception()
        assert (refusal.code().name, cause in refusal.details()) == (code, True), refusal
    assert tree(server.repository) == before


def begin_upload(server, data, held_back=1000):
    connection = http.client.HTTPConnection(server.http, timeout=90)
    connection.request("POST", "/admin/v1/bundles", data[:-held_back], ADMIN | {"content-length": str(len(data))})
    return connection


@pytest.mark.parametrize("files", [{"version/weights.bin": WEIGHTS} | FILES, FILES | {"version/weights.bin": WEIGHTS}])
def test_an_upload_whose_model_is_deleted_meanwhile_is_refused_and_can_be_sent_again(server, files):
    before, data = tree(server.repository), pack(files, name="vanishing", version="2")
    assert server.post("/admin/v1/bundles", pack(name="vanishing"), ADMIN).status == 200
    with contextlib.closing(begin_upload(server, data, 100_000)) as connection:
        wait_for(lambda: list(server.repository.glob("vanishing/.*/**/weights.bin")), "the unpacking")
        assert server.request("DELETE", "/admin/v1/models/vanishing", None, ADMIN).status == 200
        connection.send(data[-100_000:])
        reply = connection.getresponse()
        assert (reply.status, "send it again" in reply.read().decode()) == (409, True)
    assert tree(server.repository) == before
    assert server.post("/admin/v1/bundles", data, ADMIN).status == 200
    assert (server.repository / "vanishing/2/weights.bin").read_bytes() == WEIGHTS
    assert server.request("DELETE", "/admin/v1/models/vanishing", None, ADMIN).status == 200


@pytest.mark.parametrize("deleted", ["", "/versions/2"])
def test_an_import_of_what_is_there_is_refused_if_that_is_deleted_meanwhile(server, deleted):
    def deleting():
        assert server.request("DELETE", f"/admin/v1/models/again{deleted}", None, ADMIN).status == 200
        yield from contents

    for version in "12":
        assert server.post("/admin/v1/bundles", pack(name="again", version=version), ADMIN).status == 200
    manifest, contents = store.from_files("again", "2", {"model.py": GREETER, "data/words.txt": b"words\n" * 100})
    with pytest.raises(inferry.Conflict, match="send it again"):
        store.add(ModelRepository([server.repository]), manifest, deleting(), SiteSettings())
    server.request("DELETE", "/admin/v1/models/again", None, ADMIN)


def test_a_version_that_comes_while_the_last_one_waits_to_be_removed_stays(tmp_path, monkeypatch):
    def noting(*arguments):
        asked.append(arguments)
        return locked(*arguments)

    model, locked, asked = write_files(tmp_path, {"m/1/model.py": GREETER}) / "m", disk.locked, []
    monkeypatch.setattr(disk, "locked", noting)
    with ThreadPoolExecutor(1) as pool, locked(model):  # As an import holds it.
        removal = pool.submit(store.remove_version, ModelRepository([tmp_path]), "m", model, "1")
        wait_for(lambda: asked or removal.done(), "the removal")
        assert (model / "1").exists()
        write_files(model, {"2/model.py": GREETER})
    removal.result()
    assert [path.name for path in model.iterdir()] == ["2"]


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_an_upload_shows_nowhere_and_leaves_nothing_when_its_caller_goes(server, admin, protocol):
    def stalling():
        yield from pieces(data[:-1000])
        left.wait()

    before, data, left = tree(server.repository), pack(FILES | {"version/weights.bin": WEIGHTS}), threading.Event()
    try:
        if protocol == "http":
            leave = begin_upload(server, data).close
        else:
            leave = admin("stream_unary", "ImportModel", stalling(), "Model").cancel
        wait_for(lambda: staged(server.repository))
        assert server.get("/admin/v1/models/packed", ADMIN).status == 404
        leave()
    finally:
        left.set()
    wait_for(lambda: not any(server.repository.glob(".*")), "the staging folder to go", 20)
    assert tree(server.repository) == before


@pytest.mark.parametrize("signals", [1, 2])
def test_a_server_that_is_stopped_finishes_an_upload_or_keeps_none_of_it(tmp_path, signals):
    data = pack(FILES | {"version/weights.bin": WEIGHTS})
    with serve(tmp_path, env=KEY) as server, contextlib.closing(begin_upload(server, data)) as upload:
        wait_for(lambda: staged(tmp_path))
        server.process.terminate()
        wait_for(lambda: "stopping once" in server.output)
        if signals == 1:
            upload.send(data[-1000:])
            assert upload.getresponse().status == 200
        else:
            server.process.terminate()
        assert server.process.wait(20) == signals - 1
    assert [path.name for path in tmp_path.iterdir()] == ["packed"] * (signals == 1)


def test_a_file_that_changes_during_an_export_cuts_it_off(server):
    folder = write_files(server.repository / "changing", {"model.py": GREETER, "a.bin": WEIGHTS * 12, "z.txt": "old"})
    with contextlib.closing(http.client.HTTPConnection(server.http, timeout=90)) as connection:
        connection.connect()
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 256 << 10)
        connection.request("GET", "/admin/v1/models/changing/bundle", None, ADMIN)
        response = connection.getresponse()
        (folder / "z.txt").write_text("new")
        with pytest.raises((http.client.IncompleteRead, ConnectionError)):
            response.read()
    assert server.request("DELETE", "/admin/v1/models/changing", None, ADMIN).status == 200


@pytest.mark.parametrize("framing", [b"transfer-encoding: chunked\r\n\r\nffff", b"content-length: 65535\r\n"])
@pytest.mark.parametrize("reset", [False, True])
def test_a_download_that_is_cut_off_blames_the_connection_and_leaves_no_file(tmp_path, framing, reset):
    def answer_in_part():
        with listener.accept()[0] as connection:
            connection.recv(65536)
            connection.sendall(b"HTTP/1.1 200 OK\r\ninferry-version: 1\r\ninferry-size: 9\r\n%b\r\npart" % framing)
            wait_for(lambda: list(tmp_path.iterdir()))
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", reset, 0))

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        pool.submit(answer_in_part)
        assert "was lost" in refused("export", f"127.0.0.1:{listener.getsockname()[1]}", "m", "-o", tmp_path)
    assert tree(tmp_path) == {}


# On a terminal.


def on_terminal(*arguments):
    ours, theirs = pty.openpty()
    with subprocess.Popen([INFERRY, *arguments], stderr=theirs, env=environment(**KEY)) as process:
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError):
            while piece := os.read(ours, 4096):
                shown += piece
    os.close(ours)
    assert process.returncode == 0, shown
    return shown.decode()


def test_a_terminal_gets_a_progress_bar(server, source, tmp_path):
    for label, shown in [
        ("Exporting", on_terminal("export", source, "-o", tmp_path / "out")),
        ("Importing", on_terminal("import", tmp_path / "out", server.url, "--name=watched")),
        ("Exporting", on_terminal("export", server.url, "watched", "-o", tmp_path / "again")),
    ]:
        bars = [line for line in shown.split("\r") if label in line]
        assert (len(bars) > 2, " 0%" in bars[0], "100%" in bars[-1]) == (True, True, True), shown


def test_a_lone_onnx_file_takes_its_external_weights_along(tmp_path):
    weights = onnx.numpy_helper.from_array(np.ones(1024, np.float32), "w")
    x, y = (onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1024]) for name in "xy")
    graph = onnx.helper.make_graph([onnx.helper.make_node("Add", ["x", "w"], ["y"])], "net", [x], [y], [weights])
    name = "w" * 130 + ".bin"
    onnx.save(onnx.helper.make_model(graph), tmp_path / "net.onnx", save_as_external_data=True, location=name)
    assert run_inferry("export", tmp_path / "net.onnx", "-o", tmp_path / "out.tar.gz").returncode == 0
    with tarfile.open(tmp_path / "out.tar.gz") as archive:
        assert archive.getnames() == ["manifest.json", "version/net.onnx", f"version/{name}"]
