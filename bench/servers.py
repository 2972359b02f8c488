"""Installs and starts servers, each with all its children on one core."""

import contextlib
import dataclasses
import fcntl
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

MODELS = Path(__file__).with_name("models")
INFERRY = Path(sys.executable).with_name("inferry")
#: This wheel holds a real Triton 2.51 with its Python backend.
TRITON_PACKAGE = "nvidia-pytriton==0.7.0"
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
UNACCELERATED = "accelerate = false"
#: Below those that Linux gives to outgoing connections, one of which could take a port while its server starts.
_PORTS = iter(range(24_000, 32_000))


@dataclasses.dataclass
class Running:
    pid: int
    ports: dict[str, int]
    #: What it is sent, from `bench.calls`.
    call: object
    #: From starting the process to the first answered request.
    start_seconds: float


def pinned(core, command):
    return ["taskset", "--cpu-list", str(core), *map(str, command)]


@contextlib.contextmanager
def cached(name):
    """A folder under the user's cache, which one process at a time may fill: tests run side by side."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "inferry-bench"
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield cache / name


def install(name, packages, *, alone=True, finish=None):
    """An environment of its own, for a peer whose pins do not agree with ours. `finish` is the last step."""
    with cached(f"{name}-python{PYTHON}") as environment:
        installed = environment / "installed"
        if not installed.exists() or not set(packages) <= set(installed.read_text().split()):
            print(f"Installing {', '.join(packages)} into {environment}", file=sys.stderr)
            subprocess.run([sys.executable, "-m", "venv", environment], check=True)
            pip = [environment / "bin/pip", "install", "--quiet", *["--no-deps"] * alone]
            subprocess.run([*pip, *packages], check=True)
            if finish:
                finish(environment)
            installed.write_text("\n".join(packages))
    return environment


def install_triton(libraries=()):
    """Returns its environment."""
    if not sysconfig.get_config_var("Py_ENABLE_SHARED") and not Path(_library_folder(), _libpython()).exists():
        sys.exit(f"Triton's Python backend needs {_libpython()}, which this Python was built without.")
    return install("triton", [TRITON_PACKAGE, *libraries], alone=False, finish=_choose_stub)


def _choose_stub(environment):
    stub = triton_home(environment) / "backends/python/triton_python_backend_stub"
    shutil.copy(triton_home(environment) / "python_backend_stubs" / PYTHON / stub.name, stub)


def inferry(run, call, *arguments, cores=None):
    """Inferry at its defaults, and with the call's API key if it has one."""
    variables = {"INFERRY_API_KEY": call.api_key} if call.api_key else {}
    return serve(run, [INFERRY, "serve", *arguments], call, variables, cores)


def model_folder(run, name, file, settings):
    """A model's folder for Inferry, in a repository of its own."""
    folder = Path(tempfile.mkdtemp(dir=run.scratch)) / name
    folder.mkdir()
    shutil.copy(file, folder / f"model{file.suffix}")
    (folder / "inferry.toml").write_text(settings)
    return folder


def memory_mb(pid):
    """The proportional set size of a process and all its descendants."""
    process = psutil.Process(pid)
    return sum(each.memory_full_info().pss for each in (process, *process.children(recursive=True))) / 1e6


@contextlib.contextmanager
def serve(run, command, call, variables=None, cores=None):
    ports = {"http": _free_port(), "grpc": _free_port()}
    command = [*command, f"--http-port={ports['http']}", f"--grpc-port={ports['grpc']}"]
    command, log = pinned(cores or run.server_core, command), run.scratch / f"server-{ports['http']}.log"
    with log.open("w") as output:
        started = time.monotonic()
        environment = os.environ | (variables or {})
        # In the scratch folder, since MLServer makes folders wherever it is started.
        process = subprocess.Popen(command, cwd=run.scratch, env=environment, stdout=output, stderr=output)
    try:
        while not call.is_up(ports):
            if process.poll() is not None or time.monotonic() - started > 120:
                raise RuntimeError(f"The server did not start:\n{log.read_text()[-4000:]}")
            time.sleep(0.005)
        yield Running(process.pid, ports, call, time.monotonic() - started)
    finally:
        stop(process)


@contextlib.contextmanager
def group():
    """Yield a function that starts a server. They are all stopped at once, since a peer may take seconds over that."""
    stacks = []

    def start(server):
        stacks.append(contextlib.ExitStack())
        return stacks[-1].enter_context(server)

    try:
        yield start
    finally:
        with ThreadPoolExecutor(len(stacks) or 1) as pool:
            list(pool.map(contextlib.ExitStack.close, stacks))


def stop(process):
    process.terminate()
    try:
        process.wait(40)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def _free_port():
    for port in _PORTS:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise RuntimeError("no port is free")


def triton_variables(environment):
    """Where its models find Python and their packages."""
    return {"LD_LIBRARY_PATH": _library_folder(), "PATH": f"{environment / 'bin'}:{os.environ['PATH']}"}


def triton_home(environment):
    return environment / f"lib/python{PYTHON}/site-packages/pytriton/tritonserver"


def _library_folder():
    return sysconfig.get_config_var("LIBDIR")


def _libpython():
    return f"libpython{PYTHON}.so.1.0"
