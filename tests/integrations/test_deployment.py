"""The Dockerfile and deploy/, with no container engine: against their schemas, and their commands as processes."""

import ast
import contextlib
import copy
import functools
import http.client
import importlib.resources
import json
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import jsonschema
import kubernetes_validate
import pytest
import yaml
from dockerfile_parse import DockerfileParser
from support.server import REPOSITORY, ServerProcess, environment, run_inferry, wait_for, write_files

from bench.servers import install
from inferry.core.settings import Settings

KUBERNETES = ("1.29", "1.37")
KSERVE = "0.21.0"
KEY = {"Authorization": "Bearer secret"}
PROBES = ("startupProbe", "readinessProbe", "livenessProbe")
CLOSE_S = 30
#: It waits to load while there is a file `slow` beside it, and holds the word `wait` until there is a file `go`.
MODEL = """
    import pathlib, time

    HERE = pathlib.Path(__file__).parent
    while (HERE / "slow").exists():
        time.sleep(0.01)

    def predict(word: str) -> str:
        (HERE / word).touch()
        while word == "wait" and not (HERE / "go").exists():
            time.sleep(0.01)
        return word.upper()
"""

DOCKERFILE = (REPOSITORY / "Dockerfile").read_text()
with (REPOSITORY / "Dockerfile").open("rb") as file:
    _parsed = DockerfileParser(fileobj=file, env_replace=False)
    STEPS, IMAGE_VARIABLES = [(step["instruction"], step["value"]) for step in _parsed.structure], dict(_parsed.envs)
MANIFESTS = {
    each["kind"]: each for path in REPOSITORY.glob("deploy/k*.yaml") for each in yaml.safe_load_all(path.read_text())
}


def kubernetes_pod():
    return copy.deepcopy(MANIFESTS["Deployment"]["spec"]["template"]["spec"])


def kserve_pod():
    """As KServe's controller makes it, from the runtime and the predictor."""
    service = copy.deepcopy(MANIFESTS["InferenceService"])
    runtime = json.loads(
        json.dumps(MANIFESTS["ServingRuntime"]["spec"]).replace("{{.Name}}", service["metadata"]["name"])
    )
    pod, [container] = service["spec"]["predictor"], runtime["containers"]
    container["env"] = pod.pop("model")["env"]
    container["volumeMounts"].append({"name": "models", "mountPath": "/mnt/models", "readOnly": True})
    return pod | {"containers": [container], "volumes": [*runtime["volumes"], {"name": "models", "emptyDir": {}}]}


both_pods = pytest.mark.parametrize("pod", [kubernetes_pod(), kserve_pod()], ids=["kubernetes", "kserve"])


def flags_of(container):
    return dict(each[2:].split("=") for each in container["args"] if each.startswith("--"))


def relocate(text, root, paths):
    """The container's absolute `paths`, moved under `root`."""
    return re.sub(rf"(?<![\w/])({'|'.join(paths)})\b", lambda match: f"{root}{match[1]}", text)


def kserve_schema(kind):
    """A JSON schema of the models that KServe generates from its API, with Kubernetes' own for the types it borrows."""
    [models] = install(f"kserve-{KSERVE}", [f"kserve=={KSERVE}"]).glob("lib/*/site-packages/kserve/models")
    sources = {re.search(r"^class (\w+)", text, re.M)[1]: text for text in map(Path.read_text, models.glob("v1*.py"))}
    schemas = importlib.resources.files("kubernetes_validate") / "kubernetes-json-schema"
    definitions = json.loads((schemas / f"v{KUBERNETES[-1]}.0-local-strict/_definitions.json").read_text())["$defs"]
    borrowed = {f"V1{name.rpartition('.')[2]}": name for name in definitions if re.search(r"\.(core|meta)\.v1\.", name)}
    plain = {"str": "string", "int": "integer", "bool": "boolean", "object": "object"}

    @functools.cache
    def schema(name):
        if name in plain:
            return {"type": plain[name]}
        if match := re.fullmatch(r"list\[(.*)\]", name):
            return {"type": "array", "items": schema(match[1])}
        if match := re.fullmatch(r"dict\(str, (.*)\)", name):
            return {"type": "object", "additionalProperties": schema(match[1])}
        if name not in sources:  # A type that neither has is refused, so that nothing passes unchecked.
            return {"$ref": f"#/$defs/{borrowed[name]}"} if name in borrowed else False
        types, keys = (
            ast.literal_eval(re.search(rf"{table} = (\{{.*?\}})", sources[name], re.S)[1])
            for table in ("openapi_types", "attribute_map")
        )
        required = re.findall(r"`(\w+)`, must not be `None`", sources[name])
        return {
            "type": "object",
            "properties": {keys[field]: schema(each) for field, each in types.items()},
            "required": [keys[field] for field in required],
            "additionalProperties": False,
        }

    return schema(kind) | {"$defs": definitions}


def validate(manifest):
    group, _, version = manifest["apiVersion"].rpartition("/")
    if group == "serving.kserve.io":
        jsonschema.Draft202012Validator(kserve_schema(version.capitalize() + manifest["kind"])).validate(manifest)
    else:
        for release in KUBERNETES:
            kubernetes_validate.validate(manifest, release, strict=True)


def hadolint(text):
    command = [Path(sys.executable).with_name("hadolint"), "--no-color", "-"]
    return subprocess.run(command, input=text, capture_output=True, text=True, check=False)


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    """The root under which the Dockerfile's first stage has been run, on the files that .dockerignore lets through."""
    root = tmp_path_factory.mktemp("image")
    (context := root / "checkout").mkdir()
    for name in re.findall(r"^!(.*)", (REPOSITORY / ".dockerignore").read_text(), re.M):
        (shutil.copytree if (REPOSITORY / name).is_dir() else shutil.copy)(REPOSITORY / name, context / name)
    script = relocate(next(value for step, value in STEPS if step == "RUN"), root, ["/opt/inferry"])
    variables = environment(EXTRAS="", PATH=f"{Path(sys.executable).parent}:{os.defpath}")
    subprocess.run(["sh", "-c", script], cwd=context, env=variables, check=True)
    shutil.rmtree(context)
    return root


class Container(ServerProcess):
    """A pod's command and variables over the image's. Its mounts are folders under `root`, and it is on loopback."""

    def __init__(self, pod, image, root):
        [self.spec] = pod["containers"]
        mounts = [mount["mountPath"] for mount in self.spec["volumeMounts"]]
        for mount in mounts:
            Path(f"{root}{mount}").mkdir(parents=True, exist_ok=True)
        command = [*self.spec.get("command", json.loads(dict(STEPS)["ENTRYPOINT"])), *self.spec["args"]]
        variables = {name: relocate(value, root, mounts) for name, value in IMAGE_VARIABLES.items()}
        variables |= {each["name"]: each.get("value", "secret") for each in self.spec["env"]}
        variables["PATH"] = relocate(variables["PATH"], image, ["/opt/inferry"]).replace("$PATH", os.defpath)
        with socket.create_server(("127.0.0.1", 0)) as free:  # Known at once, as the banner waits for the models.
            port = free.getsockname()[1]
        self.http, self._log = f"127.0.0.1:{port}", root / "log"
        command = [relocate(each, root, mounts) for each in command]
        command += ["--host=127.0.0.1", f"--http-port={port}", f"--grpc-port={port}"]
        with self._log.open("wb") as output:
            self.process = subprocess.Popen(command, stdout=output, stderr=output, env=variables, cwd=root)

    def probes(self):
        """The statuses of the startup, readiness and liveness probes, or `None` while the port is closed."""
        with contextlib.suppress(ConnectionRefusedError):
            return [self.get(self.spec[probe]["httpGet"]["path"]).status for probe in PROBES]

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()
        print(self.output)


def model_folder(pod, root):
    """Where the files of the model `churn` go."""
    return root / ("mnt/models" if "command" in pod["containers"][0] else "models/churn")


def test_the_dockerfile_passes_hadolint():
    result = hadolint(DOCKERFILE)
    assert (result.returncode, result.stdout) == (0, "")


@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [("USER 10001:10001", "USER root", "DL3002"), ('["inferry"]', "inferry", "DL3025"), ("=build", "=built", "DL3022")],
)
def test_hadolint_refuses_a_spoilt_dockerfile(right, wrong, complaint):
    result = hadolint(DOCKERFILE.replace(right, wrong))
    assert (result.returncode, complaint in result.stdout) == (1, True)


@pytest.mark.parametrize("kind", ["Deployment", "Service", "ServingRuntime", "InferenceService"])
def test_a_manifest_fits_its_schema(kind):
    validate(MANIFESTS[kind])


@pytest.mark.parametrize(
    ("kind", "right", "wrong", "complaint"),
    [
        ("Deployment", "startupProbe", "startProbe", "startProbe"),
        ("Deployment", '"replicas": 2', '"replicas": "two"', "'two' is not of type"),
        ("Service", '"port": 8000, ', "", "'port' is a required"),
        ("ServingRuntime", "protocolVersions", "protocols", "protocols"),
        ("ServingRuntime", "httpGet", "httpPost", "httpPost"),
        ("InferenceService", "storageUri", "storageURI", "storageURI"),
        ("InferenceService", "170", '"long"', "'long' is not of type"),
        ("InferenceService", '"modelFormat": {"name": "inferry"}, ', "", "'modelFormat' is a required"),
    ],
)
def test_a_spoilt_manifest_does_not(kind, right, wrong, complaint):
    with pytest.raises(jsonschema.ValidationError, match=complaint):
        validate(json.loads(json.dumps(MANIFESTS[kind]).replace(right, wrong)))


@both_pods
def test_the_times_fit_the_default_settings(pod):
    [container], settings = pod["containers"], Settings()
    grace, limit = (float(flags_of(container)[name]) for name in ("grace-s", "exit-timeout-secs"))
    startup, readiness, _ = (container[each]["periodSeconds"] * container[each]["failureThreshold"] for each in PROBES)
    assert startup > settings.load_timeout_s
    assert grace >= readiness
    assert limit >= 2 * settings.timeout_s + CLOSE_S
    assert pod["terminationGracePeriodSeconds"] > grace + limit


@both_pods
def test_a_pod_is_restricted_and_can_write_its_state(pod):
    [container] = pod["containers"]
    rights = pod["securityContext"] | container["securityContext"]
    assert (rights["runAsNonRoot"], rights["readOnlyRootFilesystem"]) == (True, True)
    assert rights["allowPrivilegeEscalation"] is False
    assert (rights["capabilities"], rights["seccompProfile"]) == ({"drop": ["ALL"]}, {"type": "RuntimeDefault"})
    assert re.fullmatch(r"[1-9]\d*:[1-9]\d*", dict(STEPS)["USER"])
    assert {each["name"] for each in container["volumeMounts"]} == {each["name"] for each in pod["volumes"]}
    writable = [each["mountPath"] for each in container["volumeMounts"] if not each.get("readOnly")]
    for path in (IMAGE_VARIABLES["HOME"], IMAGE_VARIABLES["INFERRY_STATE_DIR"], "/tmp"):
        assert any(map(Path(path).is_relative_to, writable))


@both_pods
def test_the_probes_aim_at_the_port_that_is_opened(pod):
    [container] = pod["containers"]
    flags, ports = flags_of(container), {each.get("name"): each["containerPort"] for each in container["ports"]}
    assert {*ports.values()} == {int(flags["http-port"]), int(flags["grpc-port"])}
    aims = [container[probe]["httpGet"]["port"] for probe in PROBES]
    assert {ports.get(aim, aim) for aim in aims} == {int(flags["http-port"])}
    assert IMAGE_VARIABLES["INFERRY_HOST"] == "0.0.0.0"


@both_pods
def test_a_pod_starts_serves_and_drains(pod, image, tmp_path):
    folder = write_files(model_folder(pod, tmp_path), {"model.py": MODEL, "slow": ""})
    with Container(pod, image, tmp_path) as server:
        assert wait_for(server.probes, "the port") == [400, 400, 200]
        (folder / "slow").unlink()
        server.wait_until_started()
        assert server.probes() == [200, 200, 200]
        assert [server.get("/metrics", headers).status for headers in ({}, KEY)] == [401, 200]
        path = "/v1/models/churn:predict"
        assert server.post(path, {"instances": ["a"]}).status == 401
        assert server.post("/v1/models/churn/jobs", {"instances": ["a"]}, KEY).status == 501

        with contextlib.closing(http.client.HTTPConnection(server.http)) as running:
            running.request("POST", path, json.dumps({"instances": ["wait"]}), KEY)
            wait_for((folder / "wait").exists, "the model to start")
            server.process.terminate()
            wait_for(lambda: server.probes() == [400, 400, 200], "the server to be unready but alive", 5)
            assert server.get("/v2/models/churn", KEY).status == 200

            def refuses():
                with socket.socket() as probe:
                    return probe.connect_ex(("127.0.0.1", server.port)) != 0

            wait_for(refuses, "the grace period to end")
            (folder / "go").touch()
            assert json.load(running.getresponse())["predictions"] == ["WAIT"]
        assert server.process.wait(30) == 0


@both_pods
def test_a_pod_with_jobs_turned_on_keeps_them_in_its_volume(pod, image, tmp_path):
    pod = copy.deepcopy(pod)
    pod["containers"][0]["args"].remove("--max-jobs-mb=0")
    write_files(model_folder(pod, tmp_path), {"model.py": MODEL})
    with Container(pod, image, tmp_path) as server:
        server.wait_until_started()
        assert server.post("/v1/models/churn/jobs", {"instances": ["a"]}, KEY).status == 202
        assert list(tmp_path.glob("var/lib/inferry/state/*"))


def test_the_image_does_not_start_without_a_key(tmp_path):
    folder = write_files(tmp_path, {"model.py": MODEL})
    result = run_inferry("serve", folder, env={"INFERRY_HOST": IMAGE_VARIABLES["INFERRY_HOST"]})
    assert (result.returncode, "--allow-anonymous" in result.stderr) == (1, True)


def test_the_deployment_is_unready_until_its_last_model_has_loaded(image, tmp_path):
    write_files(tmp_path / "models", {"quick/model.py": MODEL, "churn/model.py": MODEL, "churn/slow": ""})
    with Container(kubernetes_pod(), image, tmp_path) as server:
        wait_for(lambda: server.probes() and server.get("/v2/models/quick/ready", KEY).status == 200, "one model")
        assert server.probes() == [400, 400, 200]
        (tmp_path / "models/churn/slow").unlink()
        wait_for(lambda: server.probes() == [200, 200, 200], "both models")


@pytest.mark.parametrize("file", ["shout.py", "3/model.py"])
def test_kserve_s_model_has_the_service_s_name_after_a_restart_too(file, image, tmp_path):
    write_files(tmp_path / "mnt/models", {file: MODEL})
    for _ in range(2):  # An emptyDir outlives its container.
        with Container(kserve_pod(), image, tmp_path) as server:
            server.wait_until_started()
            assert server.post("/v1/models/churn:predict", {"instances": ["a"]}, KEY).json["predictions"] == ["A"]
    assert not (tmp_path / "mnt/models/models").exists()


def test_service_links_are_off_since_one_can_stop_the_start(tmp_path):
    result = run_inferry("serve", tmp_path, env={"INFERRY_METRICS_PORT": "tcp://127.0.0.1:8002"})
    assert (result.returncode, "tcp://" in result.stderr) == (2, True)
    assert kubernetes_pod()["enableServiceLinks"] is kserve_pod()["enableServiceLinks"] is False
