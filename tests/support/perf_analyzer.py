"""Installs the real perf_analyzer, with the newer C library that its wheel was built against."""

import platform
import shutil
import subprocess
import sys
import zipfile

from bench import servers

VERSION = "2.60.0"


def install():
    """Once. Returns the command that runs it."""
    machine = platform.machine()
    with servers.cached(f"perf-analyzer-{VERSION}") as folder:
        if not (folder / "installed").exists():
            _fill(folder, machine)
    system = folder / "system"
    libc = system / f"{machine}-conda-linux-gnu/sysroot/lib64"
    libraries = f"{libc}:{system / 'lib'}:/usr/lib/{machine}-linux-gnu"
    [program] = folder.glob("**/perf_analyzer/bin/perf_analyzer")
    return [next(libc.glob("ld-linux*")), "--library-path", libraries, program]


def _fill(folder, machine):
    shutil.rmtree(folder, ignore_errors=True)
    # Left to itself, pip on an older system picks an empty release of the same name.
    wheel = ["--only-binary=:all:", f"--platform=manylinux_2_38_{machine}", f"perf-analyzer=={VERSION}"]
    subprocess.run([sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", folder, *wheel], check=True)
    [download] = folder.glob("*.whl")
    with zipfile.ZipFile(download) as archive:
        archive.extractall(folder)
    download.unlink()
    packages = [f"sysroot_linux-{'64' if machine == 'x86_64' else machine}=2.39", "libstdcxx"]
    create = ["micromamba", "create", "-y", "-q", "-p", folder / "system", "-c", "conda-forge"]
    subprocess.run([*create, *packages], check=True)
    (folder / "installed").touch()
