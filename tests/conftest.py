import gc
import os
import sys

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("support")

# The same examples on every run, and no verdict that depends on the machine's speed.
settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow])
settings.load_profile("seeded")

os.environ["no_proxy"] = "127.0.0.1,localhost"
# The test processes already fill the cores, so a library's idle threads would only spin.
for _name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
    os.environ.setdefault(_name, "1")
for _name in [name for name in os.environ if name.startswith("INFERRY_")]:
    del os.environ[_name]


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Loads a tabular model, or a path, in this process. Further arguments are its settings."""
    from support.tables import Loaded, save

    def load(model, file="model.joblib", **settings):
        return Loaded(model if isinstance(model, os.PathLike) else save(model, tmp_path / file), **settings)

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("inferry.runtimes.tabular.compiled.fast_path._LOAD_BUDGET_S", 600)
    return load


@pytest.fixture(scope="module", autouse=True)
def _collected():
    """So that the warning for what one file has left unclosed cannot fail a test of the next."""
    yield
    gc.collect()
    gc.freeze()  # Imported libraries are most of the heap, and need not be scanned after every file.


_started_processes = []
sys.addaudithook(lambda event, arguments: event == "subprocess.Popen" and _started_processes.append(arguments[0]))


@pytest.fixture(autouse=True)
def _starts_no_process_if_so_marked(request):
    _started_processes.clear()
    yield
    if request.node.get_closest_marker("in_process"):
        assert _started_processes == []
