"""`--install-requirements` builds environments with uv. The packages come from wheels that the tests write."""

import base64
import contextlib
import functools
import http.server
import re
import shutil
import threading
import time

import numpy as np
import psutil
import pytest
from support.environments import REPORTER, ask, failure_of, numpy_alone, write_wheel
from support.managed import ADMIN, KEY
from support.server import Caller, children_running, run_inferry, serve, wait_for, write_files

import inferry

FLAG = "--install-requirements"


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheels")
    write_wheel(folder, "numpy", np.__version__, {"numpy.pth": str(numpy_alone(folder / ".numpy"))})
    for version in ("1.0", "2.0"):
        write_wheel(folder, "flavor", version)
    return folder


@pytest.fixture
def variables(tmp_path, wheels):
    """These keep uv from every index, and give the test an empty cache."""
    config = write_files(tmp_path, {"uv.toml": f"no-index = true\nfind-links = ['{wheels}']"}) / "uv.toml"
    return {"XDG_CACHE_HOME": str(tmp_path / "cache"), "UV_CONFIG_FILE": str(config)}


def write_models(folder, **requirements):
    files = {f"{name}/requirements.txt": content for name, content in requirements.items()}
    return write_files(folder / "models", files | {f"{name}/model.py": REPORTER for name in requirements})


def cached(tmp_path):
    """The folders in the cache, including unfinished ones."""
    return sorted(path for path in tmp_path.glob("cache/inferry/environments/*") if path.is_dir())


class _GatedFiles(http.server.SimpleHTTPRequestHandler):
    def parse_request(self):
        is_parsed = super().parse_request()
        self.server.authorizations.append(self.headers["Authorization"])
        self.server.gate.wait()
        return is_parsed


@pytest.fixture
def index(wheels):
    """A server of the wheels, which answers once its `gate` is set."""
    handler = functools.partial(_GatedFiles, directory=wheels)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.gate, server.authorizations = threading.Event(), []
        server.address = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.gate.set()
        server.shutdown()


def test_each_distinct_content_is_built_once_and_reused_after_a_restart(tmp_path, variables):
    models = write_models(
        tmp_path,
        old="flavor==1.0",
        alike="# Saved by PowerShell.\r\nflavor==1.0\r\n".encode("utf-16"),
        new="inferry\n-r more/base.txt",
        constrained="flavor\n-c pins.txt",
        local="./flavor-3.0-py3-none-any.whl",
        met=f"numpy=={np.__version__}",
        impossible="flavor==9",
        incomplete="-r absent.txt",
    )
    write_files(models, {"new/more/base.txt": "flavor==2.0", "constrained/pins.txt": "flavor<2"})
    write_files(models, {"old/inferry.toml": "workers = 2"})
    write_wheel(models / "local", "flavor", "3.0")
    with serve(models, FLAG, env=variables) as server:
        versions = [ask(server, name, "flavor")[0] for name in ("old", "alike", "new", "constrained", "local", "met")]
        assert versions == ["1.0", "1.0", "2.0", "1.0", "3.0", "missing"]
        assert ask(server, "old", "prefix") == ask(server, "alike", "prefix")
        assert ask(server, "old", "aiohttp") == ["missing"] != ask(server, "met", "aiohttp")
        assert re.search(r"(?s)uv could not install .*no version of flavor==9", failure_of(server, "impossible"))
        assert str(models / "incomplete/absent.txt") in failure_of(server, "incomplete")
        assert server.output.count("its environment is ready after") == 4
        assert "model 'new': uv: + flavor==2.0" in server.output
    assert len(cached(tmp_path)) == 4

    write_files(models, {"new/more/base.txt": "flavor<2"})
    write_wheel(models / "local", "flavor", "3.0", {"flavor.py": "__version__ = 'rebuilt'"})
    with serve(*(models / name for name in ("old", "new", "local")), FLAG, env=variables) as server:
        assert [ask(server, name, "flavor")[0] for name in ("old", "new", "local")] == ["1.0", "1.0", "rebuilt"]
        assert sorted(re.findall(r"model '(\w+)': building", server.output)) == ["local", "new"]

        shutil.rmtree(tmp_path / "cache")
        [worker] = server.workers("local")
        worker.kill()
        wait_for(lambda: worker not in server.workers("local"))
        assert ask(server, "local", "flavor") == ["rebuilt"]


def test_nothing_is_installed_without_the_flag(tmp_path, variables):
    ended = run_inferry("check", write_models(tmp_path, old="flavor==1.0"), env=variables)
    assert ended.returncode == 1
    assert "it needs flavor==1.0 (not installed); give --install-requirements, or run: pip" in ended.stderr
    assert not (tmp_path / "cache").exists()


def test_a_slow_build_delays_no_other_model_and_is_shared_with_another_server(tmp_path, variables, index):
    url = f"http://reader:s3cret@{index.address}"
    models = write_models(tmp_path, slow=f"flavor @ {url}/flavor-1.0-py3-none-any.whl", quick="flavor==2.0")
    write_files(models, {"slow/inferry.toml": "load_timeout_s = 4"})
    with contextlib.ExitStack() as stack:
        first = stack.enter_context(serve(models, FLAG, env=variables, wait=False))
        wait_for(lambda: index.authorizations, "the download")
        timeout_at = time.monotonic() + 4
        second = stack.enter_context(serve(models / "slow", FLAG, env=variables, wait=False))
        wait_for(lambda: "waiting for the same environment" in second.output)
        # The banner, which names the ports, follows the last load. Both ports speak HTTP.
        port = next(each.laddr.port for each in psutil.Process(first.process.pid).net_connections() if not each.raddr)
        wait_for(lambda: Caller(f"127.0.0.1:{port}").predict("quick", ["flavor"]).status == 200, "the other model")
        wait_for(lambda: time.monotonic() > timeout_at, "the end of the load timeout")
        index.gate.set()
        for server in (first, second):
            server.wait_until_started()
            assert ask(server, "slow", "flavor") == ["1.0"]
            assert "s3cret" not in server.output
        assert "building" not in second.output
    assert f"Basic {base64.b64encode(b'reader:s3cret').decode()}" in index.authorizations


def test_stopping_the_server_ends_a_build_and_leaves_nothing_in_the_cache(tmp_path, variables, index):
    models = write_models(tmp_path, slow=f"flavor @ http://{index.address}/flavor-1.0-py3-none-any.whl")
    with serve(models, FLAG, env=variables, wait=False) as server:
        wait_for(lambda: index.authorizations, "the download")
        [uv] = children_running(server.process.pid, "install")
        assert server.stop() == 0
    assert not uv.is_running()
    assert cached(tmp_path) == []


def test_an_error_shows_no_credentials(tmp_path, variables, index):
    index.gate.set()
    url = f"http://s3cret-token@{index.address}/flavor-9-py3-none-any.whl?signature=s3cret"
    models = write_models(tmp_path, absent=f"flavor @ {url}", misspelt=f"--extra-index {url}")
    ended = run_inferry("check", models, FLAG, env=variables)
    assert "404" in ended.stderr
    assert ended.stderr.count("failed: uv could not install") == 2
    assert "s3cret" not in ended.stdout + ended.stderr


def test_a_missing_uv_and_an_unusable_cache_are_named(tmp_path, variables):
    models = write_models(tmp_path, old="flavor==1.0")
    write_files(tmp_path, {"sitecustomize.py": "import sys\nsys.modules['uv'] = None", "file": ""})
    without_uv = {"PYTHONPATH": f"{tmp_path}:{inferry.__path__[0]}/.."}
    assert "run: pip install 'inferry[uv]'" in run_inferry("check", models, FLAG, env=variables | without_uv).stderr
    ended = run_inferry("check", models, FLAG, env=variables | {"XDG_CACHE_HOME": str(tmp_path / "file")})
    assert f"cannot be stored in {tmp_path}/file/inferry/environments: Not a directory" in ended.stderr


def test_check_batch_and_the_embedded_server_build_for_a_single_file_too(tmp_path, variables, monkeypatch):
    write_files(tmp_path, {"lone.py": REPORTER, "requirements.txt": "flavor==1.0", "rows.csv": "name\nflavor\n"})
    model, scores = tmp_path / "lone.py", tmp_path / "scores.csv"
    checked = run_inferry("check", model, "name=flavor", FLAG, env=variables)
    assert "\n1.0\n" in checked.stdout
    assert "uv: + flavor==1.0" in checked.stderr
    assert run_inferry("batch", model, tmp_path / "rows.csv", "-o", scores, FLAG, env=variables).returncode == 0
    assert scores.read_text().splitlines()[1].replace('"', "").endswith(",1.0")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with inferry.Server(model, install_requirements=True) as server:
        assert server.model("lone").predict("flavor")["output"].tolist() == ["1.0"]


def test_an_uploaded_model_is_built_like_any_other(tmp_path, variables):
    model = write_models(tmp_path, sent="flavor==2.0") / "sent"
    (tmp_path / "repository").mkdir()
    with serve(tmp_path / "repository", FLAG, env=variables | ADMIN) as server:
        client = {"INFERRY_ADMIN_KEY": KEY, "INFERRY_URL": f"http://{server.http}"}
        created = run_inferry("models", "create", "sent", model, "--load", env=client)
        assert created.returncode == 0, created.stderr
        assert ask(server, "sent", "flavor") == ["2.0"]
