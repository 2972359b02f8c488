"""Models on disk: which are found, how their settings are read, and what a failed load says."""

import os
from pathlib import Path

import pytest
from support.discovery import discover
from support.server import run_inferry, serve, write_files

from inferry import LoadError
from inferry.core.settings import ModelSpec, Settings
from inferry.engine.pool import cpus
from inferry.runtimes import loading

ECHO = "def predict(text: str) -> str:\n    return text\n"


def found(folder, *paths):
    """Each model's version and file, or why it has none."""
    return {
        name: str(spec) if isinstance(spec, LoadError) else (spec.version, os.path.relpath(spec.file, folder))
        for name, spec in discover([folder / path for path in paths or [""]]).items()
    }


def test_a_model_is_named_by_its_files_stem_or_its_folder(tmp_path):
    files = ["upper.py", "forest.v2.joblib", "net.ONNX", "embed/model.py", "embed/net.onnx", "loose/weights.onnx"]
    write_files(tmp_path, dict.fromkeys(files, ECHO))
    assert found(tmp_path) == {
        "embed": ("1", "embed/model.py"),
        "forest.v2": ("1", "forest.v2.joblib"),
        "loose": ("1", "loose/weights.onnx"),
        "net": ("1", "net.ONNX"),
        "upper": ("1", "upper.py"),
    }
    assert list(found(tmp_path, "embed", "upper.py", "embed/../upper.py")) == ["embed", "upper"]


def test_the_highest_version_with_a_model_file_is_served(tmp_path):
    files = ["m/2/model.py", "m/10/model.py", "m/11/.model.py.part", "m/012/model.py", "m/old/model.py"]
    assert found(write_files(tmp_path, dict.fromkeys(files, ECHO))) == {"m": ("10", "m/10/model.py")}


def test_hidden_files_helpers_and_data_are_not_models(tmp_path):
    files = dict.fromkeys(["m.py", ".m.py", "._m.onnx", ".git/model.py", "__pycache__/a.py", "lost+found/a.py"], ECHO)
    files |= {"train.py": "model.predict(rows)", "labels.json": "{}", "notes.txt": "tree", "data/rows.csv": ""}
    files |= {"schema.py": "import pydantic\nclass Row(pydantic.BaseModel): ..."}
    assert list(found(write_files(tmp_path, files))) == ["m"]


def test_a_repository_may_be_reached_through_links(tmp_path):
    write_files(tmp_path, {"store/..data/abc/model.py": ECHO, "store/blob": ECHO})
    (tmp_path / "store/folder").symlink_to("..data/abc")
    (tmp_path / "store/file.py").symlink_to("blob")
    (tmp_path / "models").symlink_to("store")
    assert found(tmp_path, "models") == {"file": ("1", "models/file.py"), "folder": ("1", "models/folder/model.py")}


@pytest.mark.parametrize("link", ["gone.onnx", "gone/model.py", "gone/1/model.onnx"])
def test_a_link_to_nothing_is_named_and_the_other_models_are_found(tmp_path, link):
    write_files(tmp_path, {"m.py": ECHO})
    (tmp_path / link).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / link).symlink_to("nowhere")
    assert found(tmp_path) == {"gone": f"cannot read {tmp_path / link}: No such file or directory", "m": ("1", "m.py")}


@pytest.mark.parametrize(
    ("files", "path", "message"),
    [
        ([], "absent", "cannot read .*absent: No such file"),
        (["readme.md"], "", "no model in .*; expected a model.py"),
        (["a.py", "a.onnx"], "", "two models are named 'a'"),
    ],
)
def test_a_path_that_cannot_be_served_is_an_error(tmp_path, files, path, message):
    with pytest.raises(LoadError, match=message):
        discover([write_files(tmp_path, dict.fromkeys(files, ECHO)) / path])


def test_the_runtime_setting_chooses_between_files_and_names_an_unknown_one(tmp_path):
    files = dict.fromkeys(["a/model.onnx", "a/model.joblib", "b/model.onnx", "b/model.joblib", "c/model.bin"], "")
    write_files(tmp_path, files | {"b/inferry.toml": "runtime = 'onnx'", "c/inferry.toml": "runtime = 'xgboost'"})
    assert found(tmp_path) == {
        "a": "cannot tell which file is the model: model.joblib, model.onnx",
        "b": ("1", "b/model.onnx"),
        "c": ("1", "c/model.bin"),
    }


def settings(folder, content):
    spec = discover([write_files(folder / "m", {"model.py": ECHO, "inferry.toml": content})])["m"]
    return str(spec) if isinstance(spec, LoadError) else spec.settings


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_settings_are_read_as_windows_saves_them(tmp_path, encoding):
    text = "workers = 2\r\nmax_wait_ms = 1\r\n[settings]\r\nword = 'é'\r\nsince = 2024-01-31"
    expected = Settings(workers=2, isolated=True, max_wait_ms=1, settings={"word": "é", "since": "2024-01-31"})
    assert settings(tmp_path, text.encode(encoding)) == expected


@pytest.mark.parametrize(("file", "beside"), [("m.py", "m.toml"), ("model.py", "inferry.toml")])
def test_a_file_given_by_itself_has_its_settings(tmp_path, file, beside):
    [spec] = discover([write_files(tmp_path, {file: ECHO, beside: "workers = 3"}) / file]).values()
    assert spec.settings.workers == 3


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("worker = 2", "unknown key 'worker'; did you mean 'workers'?"),
        ("max-batch-size = 2", "did you mean 'max_batch_size'?"),
        ("workers = 0", "workers: Expected `int` >= 1"),
        ("threads = '2'", "threads: Expected `int`, got `str`"),
        ("timeout_s = nan", "timeout_s: Expected `float` > 0"),
        ("runtime = 'tensorrt'", "runtime: there is no runtime 'tensorrt'; expected 'python', 'onnx'"),
        ("workers = 1\nthreads: 2", "line 2"),
        ("workers = 1\n# é".encode("cp1252"), "line 2: this is not UTF-8"),
    ],
)
def test_a_mistake_in_the_settings_is_named(tmp_path, content, message):
    assert (error := settings(tmp_path, content)).startswith("inferry.toml")
    assert message in error


def load_with(folder, files, monkeypatch):
    monkeypatch.syspath_prepend("")
    write_files(folder / "m", {"model.py": "raise SystemExit('reached the code')", **files})
    with pytest.raises((LoadError, SystemExit)) as raised:
        loading.load(discover([folder])["m"])
    return str(raised.value)


@pytest.mark.parametrize(
    "content",
    [
        "NumPy>=1  # arrays\n\n# absent-thing\n--index-url https://example.invalid\n-e .\n./wheels/a.whl",
        "absent-thing; python_version < '3'",
        "xgboost\nscikit_learn[tests]",
    ],
)
def test_requirements_that_are_met_let_the_model_load(tmp_path, monkeypatch, content):
    assert load_with(tmp_path, {"requirements.txt": content}, monkeypatch) == "reached the code"


@pytest.mark.parametrize(
    "files",
    [
        {"requirements.txt": "absent-thing\nnumpy<1"},
        {"requirements.txt": "absent-thing\r\nnumpy<1\r\n".encode("utf-16")},
        {"requirements.txt": "  absent-thing\t# é\rnumpy<1 ".encode("cp1252")},
        {"requirements.txt": "absent-thing \\\n    --hash=sha256:00\nnumpy\\\n<1"},
        {"requirements.txt": "-r more/a.txt\nnumpy<1", "more/a.txt": "absent-thing\n-r ../requirements.txt"},
    ],
)
def test_unmet_requirements_are_reported_with_the_install_command(tmp_path, monkeypatch, files):
    message = load_with(tmp_path, files, monkeypatch)
    assert message.startswith("it needs absent-thing (not installed), numpy<1 (")
    assert message.endswith(f"; give --install-requirements, or run: pip install -r {tmp_path / 'm/requirements.txt'}")


WORKING = {
    "json.py": "import json\ndef predict(text: str) -> str:\n    return json.dumps(text)",
    "layered/shared.py": "WORD = 'shared'",
    "layered/1/model.py": "raise SystemExit",
    "layered/2/local.py": "WORD = 'local'",
    "layered/2/model.py": """
        import inferry, local, shared

        class Layered(inferry.Model):
            def predict(self, text: str) -> list[str]:
                return [self.directory.name, local.WORD, shared.WORD]
    """,
    "threads.py": "import os\nSEEN = os.environ['OMP_NUM_THREADS']\ndef predict(text: str) -> str:\n    return SEEN",
    "threads.toml": "threads = 3",
}
BROKEN = {
    "raises/model.py": """
        import inferry, weights

        class Broken(inferry.Model):
            def load(self):
                weights.read()

            def predict(self, text: str) -> str: ...
    """,
    "raises/weights.py": "def read():\n    return {}['layer']",
    "syntax.py": "def predict(text: str) -> str\n    return text",
    "hint.py": "def predict(when: complex): ...",
    "typo.py": ECHO,
    "typo.toml": "worker = 2",
}
CAUSES = {
    "raises": "KeyError: 'layer' (weights.py, line 2: return {}['layer'])",
    "syntax": "SyntaxError: expected ':' (syntax.py, line 1: def predict(text: str) -> str)",
    "hint": "predict cannot be served because of parameter 'when'",
    "typo": "typo.toml: unknown key 'worker'",
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("linked") / "models"
    folder.symlink_to(write_files(tmp_path_factory.mktemp("models"), WORKING | BROKEN))
    with serve(folder) as server:
        yield server


@pytest.mark.parametrize("model", CAUSES)
def test_a_failed_load_is_named_with_its_cause_while_the_others_serve(server, model):
    assert f"{model} FAILED: {CAUSES[model]}" in server.output
    reply = server.predict(model, ["a"])
    assert reply.status == 503
    assert CAUSES[model] in reply.error
    assert server.get("/v2/health/ready").status == 400


def test_a_model_named_like_a_library_can_still_import_it(server):
    assert server.predict("json", ["a"]).json["predictions"] == ['"a"']


def test_a_version_imports_from_its_own_folder_and_from_the_models(server):
    assert server.predict("layered", ["a"]).json["predictions"] == [["2", "local", "shared"]]
    assert [server.get(f"/v2/models/layered/versions/{version}").status for version in (1, 2)] == [404, 200]


def test_threads_are_set_before_the_model_is_imported(server):
    assert server.predict("threads", ["a"]).json["predictions"] == ["3"]


def test_the_command_fails_if_no_model_loads(tmp_path):
    files = {
        "empty/model.py": "",
        "two.py": "import inferry\nclass A(inferry.Model): ...\nclass B(inferry.Model): ...",
        "unmarked.py": ECHO,
        "unmarked.toml": "max_batch_size = 8",
        "exits.py": "import sys\nsys.exit(3)\ndef predict(x): ...",
    }
    ended = run_inferry("serve", "--http-port=0", "--grpc-port=0", write_files(tmp_path, files))
    assert ended.returncode == 1
    assert ended.stderr.partition("no model could be loaded\n")[2].splitlines() == [
        "  empty: model.py defines no predict(), generate() or stream(); "
        "write one as a function or in an inferry.Model",
        "  exits: SystemExit: 3 (exits.py, line 2: sys.exit(3))",
        "  two: expected one subclass of inferry.Model, got ['A', 'B']",
        "  unmarked: max_batch_size is set, but predict is not marked @inferry.batched",
    ]


def v1(quota, group=""):
    return {f"cpu/{group}cpu.cfs_quota_us": f"{quota}\n", f"cpu/{group}cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("groups", "files", "quota"),
    [
        ("0::/", {"cpu.max": "250000 100000\n"}, 2.5),
        ("0::/", {"cpu.max": "max 100000\n"}, None),
        ("0::/pod/box", {"pod/cpu.max": "100000 100000", "pod/box/cpu.max": "400000 100000"}, 1),
        ("3:cpuset:/\n2:cpu,cpuacct:/docker/unmounted\n0::/", v1(50000), 0.5),
        ("2:cpu:/box", v1(-1) | v1(200000, "box/"), 2),
        ("2:cpu:/", v1(-1), None),
        ("", {}, None),
    ],
)
def test_the_quota_is_the_tightest_of_the_cgroup_and_its_ancestors(tmp_path, groups, files, quota):
    write_files(tmp_path, {"proc/self/cgroup": groups} | {f"sys/fs/cgroup/{name}": files[name] for name in files})
    assert cpus.cgroup_quota(tmp_path) == quota


@pytest.mark.parametrize(("quota", "usable"), [(None, 64), (2.5, 2), (0.5, 1), (100, 64)])
def test_a_quota_limits_the_cpus_of_a_large_host(monkeypatch, quota, usable):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(cpus, "cgroup_quota", {Path("/"): quota}.get)
    assert cpus.usable_cpus() == usable


@pytest.mark.parametrize(
    ("wanted", "threads"),
    [([(1, None)], [8]), ([(2, None), (1, None)], [2, 2]), ([(2, 3), (1, None)], [3, 2]), ([(9, None)], [1])],
)
def test_workers_share_the_cpus_that_are_not_claimed(wanted, threads):
    specs = [ModelSpec("m", "1", "python", "", None, Settings(*pair)) for pair in wanted]
    assert [spec.settings.threads or cpus.threads_per_worker(specs, 8) for spec in specs] == threads
