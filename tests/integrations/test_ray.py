"""Ray Serve. What needs a cluster is in `support/ray_cases.py`, and runs where there is no network but loopback."""

import os
import subprocess
import sys

import pytest
from support.server import REPOSITORY, environment, write_files

import inferry
from inferry.ray import application


def run_without_network(*arguments):
    """Ray's gRPC proxy listens on every interface. The namespace of processes takes all of Ray's with it at its end."""
    alone = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child", *["--map-root-user"] * (os.geteuid() != 0)]
    shell = ["sh", "-ec", 'ip link set lo up; "$@"; exit', "sh"]  # It stays, to reap the orphans.
    variables = environment(RAY_USAGE_STATS_ENABLED="0", PATH=f"{os.environ['PATH']}:/usr/sbin:/sbin")
    command = [*alone, *shell, sys.executable, *arguments]
    return subprocess.run(command, cwd=REPOSITORY, env=variables, check=False).returncode


@pytest.mark.timeout(1500)
def test_the_cases_pass_on_a_cluster_of_two_nodes(tmp_path):
    cases = ["tests/support/ray_cases.py", "--tb=short", "--durations=8", f"--basetemp={tmp_path}/t"]
    assert run_without_network("-m", "pytest", *cases) == 0


@pytest.mark.timeout(600)
def test_a_replica_with_no_key_starts_only_on_loopback_or_when_anonymous_access_is_allowed(tmp_path):
    folder = write_files(tmp_path / "m", {"model.py": "def predict(x: int) -> int: return x"})
    assert run_without_network("-P", "tests/support/ray_without_key.py", folder) == 0


@pytest.mark.parametrize(
    ("arguments", "why"),
    [
        ({}, "missing required field `repository`"),
        ({"repository": "m", "num_replica": "2"}, "unknown argument 'num_replica'; did you mean 'num_replicas'"),
        ({"repository": "m", "num_replicas": "0"}, ">= 1.*num_replicas"),
        ({"repository": "m", "num_cpus": "many"}, "num_cpus"),
        ({"repository": "m", "min_replicas": "2"}, "give num_replicas; or max_replicas"),
        ({"repository": "m", "num_replicas": "2", "max_replicas": "3"}, "give num_replicas; or max_replicas"),
        ({"repository": "m", "min_replicas": "3", "max_replicas": "2"}, "min_replicas is 3, which is over max_"),
        ({"repository": []}, "repository"),
    ],
)
def test_a_mistake_in_the_arguments_is_named_before_anything_starts(arguments, why):
    with pytest.raises(inferry.InvalidInput, match=why):
        application(arguments)
