"""Installs and starts the servers, each with all its children on one core."""

import contextlib
import dataclasses
import filecmp
import http.client
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

MODELS = Path(__file__).with_name("models")
INFERRY = Path(sys.executable).with_name("inferry")
#: This wheel holds a real Triton 2.51 with its Python backend.
TRITON_PACKAGE = "nvidia-pytriton==0.7.0"
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


@dataclasses.dataclass
class Running:
    pid: int
    ports: dict[str, int]
    #: From starting the process to the first answered request.
    start_seconds: float


def pinned(core, command):
    return ["taskset", "--cpu-list", str(core), *map(str, command)]


def install(name, packages, *, alone=True):
    """An environment of its own under the user's cache, for a peer whose pins do not agree with ours."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    environment = cache / "inferry-bench" / f"{name}-python{PYTHON}"
    if not (environment / "installed").exists():
        print(f"Installing {', '.join(packages)} into {environment}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", environment], check=True)
        subprocess.run([environment / "bin/pip", "install", "--quiet", *["--no-deps"] * alone, *packages], check=True)
        (environment / "installed").touch()
    return environment


def install_triton():
    """Returns its environment."""
    if not sysconfig.get_config_var("Py_ENABLE_SHARED") and not Path(_library_folder(), _libpython()).exists():
        sys.exit(f"Triton's Python backend needs {_libpython()}, which this Python was built without.")
    environment = install("triton", [TRITON_PACKAGE], alone=False)
    stub = _triton_home(environment) / "backends/python/triton_python_backend_stub"
    wanted = _triton_home(environment) / "python_backend_stubs" / PYTHON / stub.name
    if not stub.exists() or not filecmp.cmp(wanted, stub, shallow=False):
        shutil.copy(wanted, stub)
    return environment


def inferry(workload, core, scratch):
    """Inferry at its defaults."""
    return serve([INFERRY, "serve", MODELS / "inferry" / f"{workload.name}.py"], answering(workload), core, scratch)


def inferry_as_triton(workload, core, scratch, setting):
    """Inferry on the files that Triton gets."""
    command = [
        INFERRY,
        "serve",
        f"--model-repository={_repository(workload, scratch, setting)}",
        "--allow-metrics=false",
    ]
    return serve(command, answering(workload), core, scratch)


def triton(workload, core, scratch, setting):
    environment, repository = install_triton(), _repository(workload, scratch, setting)
    home = _triton_home(environment)
    command = [home / "bin/tritonserver", f"--model-repository={repository}", f"--backend-directory={home}/backends"]
    command += ["--allow-metrics=false", "--http-address=127.0.0.1", "--grpc-address=127.0.0.1"]
    variables = {"LD_LIBRARY_PATH": _library_folder(), "PATH": f"{environment / 'bin'}:{os.environ['PATH']}"}
    return serve(command, answering(workload), core, scratch, variables)


def answering(workload):
    body, headers = workload.http_request()
    return lambda ports: _answers(ports["http"], workload.path, body, headers)


def memory_mb(pid):
    """The proportional set size of a process and all its descendants."""
    rollup = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    own = next(int(line.split()[1]) for line in rollup if line.startswith("Pss:")) * 1024 / 1e6
    children = [
        child for task in Path(f"/proc/{pid}/task").iterdir() for child in (task / "children").read_text().split()
    ]
    return own + sum(map(memory_mb, children))


@contextlib.contextmanager
def serve(command, is_up, core, scratch, variables=None):
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        ports = {"http": first.getsockname()[1], "grpc": second.getsockname()[1]}
    command = pinned(core, [*command, f"--http-port={ports['http']}", f"--grpc-port={ports['grpc']}"])
    log = scratch / f"server-{ports['http']}.log"
    with log.open("w") as output:
        started = time.monotonic()
        process = subprocess.Popen(command, env=os.environ | (variables or {}), stdout=output, stderr=output)
    try:
        while not is_up(ports):
            if process.poll() is not None or time.monotonic() - started > 120:
                sys.exit(f"The server did not start:\n{log.read_text()}")
            time.sleep(0.005)
        yield Running(process.pid, ports, time.monotonic() - started)
    finally:
        if process.poll() is not None:
            print(f"{command[3]} ended with status {process.returncode}:\n{log.read_text()[-1500:]}", file=sys.stderr)
        process.terminate()
        try:
            process.wait(40)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def _repository(workload, scratch, setting):
    file, config = workload.triton_settings[setting]
    repository = Path(tempfile.mkdtemp(dir=scratch))
    (repository / workload.name / "1").mkdir(parents=True)
    shutil.copy(MODELS / "triton" / f"{file}.py", repository / workload.name / "1/model.py")
    common = 'backend: "python" instance_group { kind: KIND_CPU }'
    (repository / workload.name / "config.pbtxt").write_text(f"{common}\n{config}")
    return repository


def _answers(port, path, body, headers):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=10)) as connection:
        try:
            connection.request("POST", path, body, headers)
            response = connection.getresponse()
            return response.status == 200 and bool(response.read())
        except OSError:
            return False


def _triton_home(environment):
    return environment / f"lib/python{PYTHON}/site-packages/pytriton/tritonserver"


def _library_folder():
    return sysconfig.get_config_var("LIBDIR")


def _libpython():
    return f"libpython{PYTHON}.so.1.0"
