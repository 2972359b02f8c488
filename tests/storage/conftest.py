import pytest
from support.object_store import clear_cloud_variables, object_store


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """The folder of the cache's entries. The variable that selects it reaches the test's servers too."""
    clear_cloud_variables(monkeypatch)
    monkeypatch.setenv("INFERRY_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache/downloads"


@pytest.fixture
def s3(cache, monkeypatch):
    with object_store() as store:
        for name, value in store.variables.items():
            monkeypatch.setenv(name, value)
        yield store


@pytest.fixture
def env(cache):
    """The variables for a command, which does not inherit those that begin with INFERRY_."""
    return {"INFERRY_CACHE_DIR": str(cache.parent)}
