"""A sample of each stored format, which every later release must open. Add a sample for a new format; change none."""

import contextlib
import gzip
import shutil
import sqlite3
import struct
from pathlib import Path

import pytest
from support.server import run_inferry, serve

from inferry.jobs.store import SCHEMA_VERSION, JobStore
from inferry.repository import manifest, site

FIXTURES = Path(__file__).parents[1] / "fixtures"
BUNDLE, JOBS, SITE = (FIXTURES / name for name in ("bundle-1.inferry.tar.gz", "jobs-1.sqlite", "site-1.toml"))
ADMIN = {"authorization": "Bearer admin-key"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Of all three samples. Version 2 is there for the site's pin to pass over."""
    folder = tmp_path_factory.mktemp("formats")
    run_inferry("import", BUNDLE, models := folder / "models").check_returncode()
    shutil.copytree(models / "greeter/1", models / "greeter/2")
    shutil.copyfile(SITE, models / "greeter/inferry.site.toml")
    shutil.copyfile(JOBS, folder / "jobs.sqlite")
    flags = (f"--state-dir={folder}", "--job-ttl-s=1e9")
    with serve(models, *flags, env={"INFERRY_ADMIN_KEY": "admin-key"}) as server:
        yield server


def job(server, id):
    return server.get(f"/v1/models/greeter/jobs/{id}?wait=60").json


def test_each_format_that_is_written_now_has_a_sample():
    names = (f"bundle-{manifest.FORMAT}.inferry.tar.gz", f"jobs-{SCHEMA_VERSION}.sqlite", f"site-{site.FORMAT}.toml")
    assert {*names} <= {path.name for path in FIXTURES.iterdir()}


def test_a_bundle_of_format_1_is_imported_and_exported_as_the_same_archive(server):
    assert server.predict("greeter", ["Ada"]).json["predictions"] == ["hej Ada."]
    again = server.get("/admin/v1/models/greeter/bundle", ADMIN).body
    assert gzip.decompress(again) == gzip.decompress(BUNDLE.read_bytes())  # Another zlib may deflate it otherwise.


def test_a_site_file_of_format_1_is_applied(server):
    model = server.get("/admin/v1/models/greeter", ADMIN).json
    assert (model["version"], model["versions"], model["pinned"]) == ("1", ["1", "2"], True)
    assert model["settings"] == {"greeting": "hej", "sizes": [1, 2.5], "camera": {"on": True}}
    assert (model["thresholds"], model["rename"]) == ({"cat": 0.5, "*": 0.25}, {"cat": "Kätzchen"})


def test_a_site_file_of_format_2_is_read_and_written_alike(tmp_path):
    read = site.read_site(sample := FIXTURES / "site-2.toml")
    assert (read.settings, read.traffic.shares, read.traffic.shadow) == (
        {"greeting": "hej"},
        {"1": 87.5, "2": 12.5},
        "3",
    )
    site.write_site(tmp_path / "site.toml", read)
    assert (tmp_path / "site.toml").read_text() == sample.read_text()


def test_the_ended_jobs_of_schema_1_are_read(server):
    assert job(server, "done")["result"]["predictions"] == ["hello done.."]
    assert job(server, "done-tensors")["result"]["outputs"] == [
        {"name": "score", "datatype": "FP32", "shape": [1, 2], "data": [0.5, -2]},
        {"name": "json", "datatype": "BYTES", "shape": [1], "data": ['{"a":1}']},
    ]
    failed = job(server, "failed")
    assert (failed["state"], failed["error_type"], failed["error"]) == ("failed", "InvalidInput", "no such name")
    assert job(server, "cancelled")["state"] == "cancelled"


def test_the_queued_jobs_of_schema_1_are_run_and_a_running_one_is_not(server):
    assert job(server, "queued")["result"]["predictions"] == ["hej queued.."]
    result = job(server, "queued-tensors")["result"]
    assert (result["id"], result["outputs"][0]["data"]) == ("mine", ["hej Zoë.", "hej Ada."])
    assert "may have been running" in job(server, "running")["error"]


def test_a_job_of_schema_1_is_still_known_by_its_request(server):
    def put(times):
        body = {"instances": ["done"], "parameters": {"times": times}}
        return server.request("PUT", "/v1/models/greeter/jobs/done", body).status

    assert (put(2), put(3)) == (202, 409)


def test_the_sample_of_schema_1_has_every_state_and_keeps_missing_values(tmp_path):
    path = shutil.copyfile(JOBS, tmp_path / "jobs.sqlite")
    with contextlib.closing(sqlite3.connect(path)) as database:
        states = {state for (state,) in database.execute("SELECT state FROM jobs")}
    assert states == {"queued", "running", "done", "failed", "cancelled"}
    with contextlib.closing(JobStore(path, 1 << 20)) as store:
        [queued] = store.next("table", set(), 1, 1 << 20, mark=False)
    tensor = queued.request.inputs["x"]
    assert (tensor.datatype, tensor.data, [*tensor.missing]) == ("INT32", struct.pack("<2i", 7, 0), [1])
