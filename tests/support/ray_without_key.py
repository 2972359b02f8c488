"""Starts Ray Serve with no API key. `integrations/test_ray.py` runs it where there is no network but loopback."""

import sys

import psutil
import pytest
import ray
from ray import serve

from inferry.ray import application

if __name__ == "__main__":
    assert [name for name, state in psutil.net_if_stats().items() if state.isup] == ["lo"], "run test_ray.py"
    ray.init(num_cpus=1, include_dashboard=False, object_store_memory=200_000_000, _node_ip_address="127.0.0.2")
    arguments = {"repository": sys.argv[1]}
    serve.run(application(arguments))  # By default, Ray listens on loopback alone.
    serve.shutdown()
    serve.start(grpc_options={"grpc_servicer_functions": ["inferry.ray.add_grpc_service"]})
    with pytest.raises(RuntimeError):
        serve.run(application(arguments))
    assert "allow_anonymous=true" in serve.status().applications["default"].deployments["Inferry"].message
    serve.run(application(arguments | {"allow_anonymous": "true"}))
    serve.shutdown()
