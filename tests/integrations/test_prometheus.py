"""A real Prometheus scrapes a server that has a key, and its queries match a known load."""

import concurrent.futures
import contextlib
import json
import socket
import subprocess
from urllib.parse import urlencode

import pytest
from support.scripted import MODEL
from support.server import Caller, environment, serve, wait_for, write_files

KEY = "test-key"
HEADERS = {"Authorization": f"Bearer {KEY}"}
ODD = 'a "b\\ é'
FILES = {
    "m/model.py": MODEL,
    # A batch leaves as soon as it has four rows, and no sooner.
    "fours/model.py": MODEL,
    "fours/inferry.toml": "max_wait_ms = 60000\nmax_batch_size = 4",
    f"{ODD}/model.py": MODEL,
    "slow.py": "import time\ndef predict(word: str) -> str:\n    time.sleep(0.11)\n    return word",
    "broken.py": "raise OSError('no weights')\ndef predict(word: str) -> str: ...",
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve(write_files(tmp_path_factory.mktemp("models"), FILES), env={"INFERRY_API_KEY": KEY}) as server:

        def ask(model, *words):
            return server.post(f"/v1/models/{model}:predict", {"instances": words}, HEADERS).status

        assert [ask("m", word) for word in ["a"] * 7 + ["refuse"] * 3 + ["raise"] * 2] == [200] * 7 + [400] * 3 + [
            500
        ] * 2
        assert [ask("slow", "a") for _ in range(3)] == [200] * 3
        with concurrent.futures.ThreadPoolExecutor(20) as pool:
            assert set(pool.map(ask, ["fours"] * 20, "a" * 20)) == {200}
        yield server


@pytest.fixture(scope="module")
def query(server, tmp_path_factory):
    """Gives an expression's values, by the label that is named."""
    folder, targets = tmp_path_factory.mktemp("prometheus"), [{"targets": [server.http]}]
    jobs = [
        {"job_name": "keyed", "static_configs": targets, "authorization": {"credentials": KEY}},
        {"job_name": "keyless", "static_configs": targets},
    ]
    write_files(folder, {"prometheus.yml": json.dumps({"global": {"scrape_interval": "1s"}, "scrape_configs": jobs})})
    with socket.create_server(("127.0.0.1", 0)) as probe:
        prometheus = Caller(f"127.0.0.1:{probe.getsockname()[1]}")

    def query(expression, by=None):
        results = prometheus.get(f"/api/v1/query?{urlencode({'query': expression})}").json["data"]["result"]
        values = {result["metric"].get(by): float(result["value"][1]) for result in results}
        return values if by else values[None]

    def has_scraped():
        assert process.poll() is None
        with contextlib.suppress(ConnectionError):
            return prometheus.get("/-/ready").status == 200 and query("up", "job") == {"keyed": 1, "keyless": 0}

    command = ["prometheus", "--config.file=prometheus.yml", f"--web.listen-address={prometheus.http}"]
    with subprocess.Popen(command, cwd=folder, env=environment()) as process:
        try:
            wait_for(has_scraped, "a scrape that the key lets in, and one that is kept out", pause=0.1)
            yield query
        finally:
            process.kill()


def test_requests_are_counted_by_outcome(query):
    assert query('inferry_requests_total{model="m"} > 0', "outcome") == {"ok": 7, "invalid": 3, "error": 2}
    assert query("sum by (model) (inferry_requests_total) > 0", "model") == {"m": 12, "slow": 3, "fours": 20}


def test_quantiles_of_time_are_no_less_than_the_model_takes(query):
    for stage in ("request", "model"):
        assert query(f'histogram_quantile(0.5, inferry_{stage}_duration_seconds_bucket{{model="slow"}})') > 0.1
    assert query('inferry_queue_duration_seconds_count{model="slow"}') == 3


def test_the_batch_size_is_the_same_by_our_series_and_by_tritons(query):
    assert query('histogram_quantile(1, inferry_batch_size_rows_bucket{model="fours"})') == 4
    assert query('inferry_batch_size_rows_sum{model="fours"} / inferry_batch_size_rows_count') == 4
    assert query('nv_inference_count{model="fours"} / nv_inference_exec_count') == 4


def test_the_queries_of_tritons_dashboards_work(query):
    assert query('nv_inference_request_success{model="m", version="1"}') == 7
    assert query('nv_inference_request_failure{model="m"} > 0', "reason") == {"BACKEND": 5}
    parts = " + ".join(f"nv_inference_compute_{part}_duration_us" for part in ("input", "infer", "output"))
    assert query(f'({parts}) / nv_inference_request_success{{model="slow"}}') >= 110_000


def test_every_model_is_there_by_its_exact_name_and_one_that_has_failed_can_be_alerted_on(query):
    assert query("inferry_model_ready", "model") == {"m": 1, "fours": 1, ODD: 1, "slow": 1, "broken": 0}
    assert query("inferry_worker_memory_bytes > 1e6", "model").keys() >= {"m", "slow"}


def test_promtool_objects_only_to_tritons_names(server):
    text = server.get("/metrics", HEADERS).body.decode()

    def check(lines):
        command = ["promtool", "check", "metrics"]
        done = subprocess.run(command, input="".join(lines), capture_output=True, text=True, check=False)
        return done.returncode, (done.stdout + done.stderr).splitlines()

    assert all(objection.startswith("nv_") for objection in check(text)[1])
    assert check(line for line in text.splitlines(keepends=True) if "nv_" not in line) == (0, [])
