"""The setting `python` runs a model's workers on another interpreter."""

import os
import sysconfig
from pathlib import Path

import msgspec
import numpy as np
import packaging
import pytest
from packaging.requirements import Requirement
from support.environments import REPORTER, ask, failure_of, make_venv, module, numpy_alone
from support.server import REPOSITORY, serve, wait_for, write_files

import inferry
from inferry.engine.environments import Environments
from inferry.engine.environments.interpreter import WORKER_PACKAGES
from inferry.repository.discovery import read_model

SPAWNING = """
    import concurrent.futures, multiprocessing
    import inferry, flavor

    def version():
        return f"{flavor.__version__} {inferry.__version__}"

    def predict(name: str) -> str:
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(version).result()
"""
CALLING = """
    import inferry

    async def predict(name: str) -> str:
        return (await inferry.async_model("plain").predict(name))["output"][0]
"""
#: This makes an interpreter report the suffix of another Python version's compiled modules.
OTHER_ABI = {"abi.pth": "import sysconfig; sysconfig.get_config_vars()['EXT_SUFFIX'] = '.cpython-399-other.so'"}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture(scope="module")
def server(home):
    numpy = numpy_alone(home / "numpy")
    make_venv(home / "one", module("flavor", "1.0") | module("packaging", "0.1"), numpy=numpy)
    make_venv(home / "models/relative/env", module("flavor", "2.0"), numpy=numpy)
    make_venv(home / "two", module("flavor", "2.0"), numpy=numpy)
    make_venv(home / "bare", {})
    make_venv(home / "outdated", module("msgspec", "0.18.6"), numpy=numpy)
    make_venv(home / "other-abi", OTHER_ABI, numpy=numpy)
    write_files(home, {"text": "not a program", "script": "#!/bin/sh\necho 'no such version' >&2; exit 1"})
    (home / "script").chmod(0o755)
    (home / "moved/bin").mkdir(parents=True)
    (home / "moved/bin/python").symlink_to(home / "gone")
    named = ["absent", "numpy", "text", "script", "moved", "bare", "outdated", "other-abi"]
    files = {f"{name}-env.py": REPORTER for name in named} | {
        f"{name}-env.toml": f"python = '~/{name}'" for name in named
    }
    files |= {
        "plain.py": REPORTER,
        "single.py": REPORTER,
        "single.toml": "python = '~/one/bin/python'",
        "relative/1/model.py": REPORTER,
        "relative/inferry.toml": "python = 'env'",
        "spawning.py": SPAWNING,
        "spawning.toml": "python = '../two'",
        "calling.py": CALLING,
        "calling.toml": "python = '../two'",
        "unmet/model.py": REPORTER,
        "unmet/inferry.toml": "python = '~/two'",
        "unmet/requirements.txt": "inferry\nflavor==3",
        "forest.joblib": b"never read",
        "forest.toml": "python = '~/two'",
    }
    # These variables make the server's libraries visible to any interpreter that obeys them.
    variables = {
        "PYTHONPATH": os.pathsep.join([str(Path(inferry.__file__).parents[1]), sysconfig.get_path("purelib")]),
        "VIRTUAL_ENV": sysconfig.get_path("data"),
        "HOME": str(home),
        "TMPDIR": str(write_files(home / "tmp", {"keep": ""})),
    }
    with serve(write_files(home / "models", files), "--install-requirements", env=variables) as server:
        yield server
    assert [path.name for path in (home / "tmp").iterdir()] == ["keep"]


def test_each_model_has_the_libraries_of_its_own_environment(server, home):
    assert ask(server, "single", "flavor", "prefix") == ["1.0", str(home / "one")]
    assert ask(server, "relative", "flavor", "prefix") == ["2.0", str(home / "models/relative/env")]
    assert ask(server, "plain", "flavor") == ["missing"]


def test_a_worker_borrows_only_what_it_needs_and_its_environment_lacks(server):
    assert ask(server, "single", "packaging", "msgspec", "numpy") == ["0.1", msgspec.__version__, np.__version__]
    assert ask(server, "relative", "packaging", "inferry") == [packaging.__version__, inferry.__version__]
    assert ask(server, "single", "sklearn", "pandas", "aiohttp") == ["missing"] * 3
    assert "missing" not in ask(server, "plain", "aiohttp")


def test_the_programs_that_a_model_starts_find_its_environment(server, home):
    path, virtual = ask(server, "single", "$PATH", "$VIRTUAL_ENV")
    assert (path.split(os.pathsep)[0], virtual) == (str(home / "one/bin"), str(home / "one"))
    assert ask(server, "spawning", "any") == [f"2.0 {inferry.__version__}"]


def test_a_model_calls_one_in_another_environment(server):
    assert ask(server, "calling", "flavor") == ["missing"]


def test_a_replacement_runs_in_the_same_environment_even_from_the_last_good_copy(server, home):
    [worker] = server.workers("relative")
    write_files(home, {"models/relative/1/model.py": "raise OSError('broken')"})
    worker.kill()
    wait_for(lambda: worker not in server.workers("relative"))
    assert ask(server, "relative", "flavor", "prefix") == ["2.0", str(home / "models/relative/env")]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("absent-env", "its environment HOME/absent does not exist"),
        ("numpy-env", "HOME/numpy is not a Python environment: it has no bin/python"),
        ("text-env", "its interpreter HOME/text cannot be run: Permission denied"),
        ("script-env", "HOME/script is not a working Python interpreter: no such version"),
        ("moved-env", "HOME/moved/bin/python links to HOME/gone, which does not exist"),
        ("bare-env", "needs numpy>=1.23.5 (not installed); run: HOME/bare/bin/python -m pip install 'numpy>=1.23.5'"),
        ("outdated-env", "needs msgspec>=0.19 (0.18.6 is installed); run: HOME/outdated/bin/python -m pip install"),
        ("other-abi-env", "needs msgspec>=0.19 (not installed); run: HOME/other-abi/bin/python -m pip install"),
        ("unmet", "it needs flavor==3 (2.0 is installed); run: HOME/two/bin/python -m pip install -r HOME/models"),
        ("forest", "joblib is not installed; run: HOME/two/bin/python -m pip install joblib"),
    ],
)
def test_an_unfit_environment_fails_its_model_with_the_cause(server, home, model, message):
    assert message in failure_of(server, model).replace(f"{home}/models/../", f"{home}/").replace(str(home), "HOME")


def test_only_models_with_an_environment_of_their_own_are_kept_from_sharing_a_worker(tmp_path):
    files = {f"{name}/model.joblib": "" for name in ("plain", "named", "listed")}
    write_files(tmp_path, files | {"named/inferry.toml": "python = 'env'", "listed/requirements.txt": "joblib"})
    specs = [read_model(name, tmp_path / name, "") for name in ("plain", "named", "listed")]
    assert [spec.settings.isolated for spec in specs] == [False, True, False]
    assert [Environments().has_own(spec) for spec in specs] == [False, True, False]
    assert [Environments(installs_requirements=True).has_own(spec) for spec in specs] == [False, True, True]


def test_the_workers_packages_have_the_floors_of_the_projects_dependencies():
    project = msgspec.toml.decode((REPOSITORY / "pyproject.toml").read_bytes())["project"]
    declared = {each.name: each.specifier for each in map(Requirement, project["dependencies"])}
    for wanted in map(Requirement, WORKER_PACKAGES.values()):
        assert wanted.specifier in (declared[wanted.name], "")
