"""The base install needs no compiler: every dependency has a wheel for each supported Python and platform."""

import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename
from support.server import REPOSITORY

#: pip accepts the tags of older macOS releases by itself, but it needs each glibc release to be listed.
PLATFORMS = {
    "linux-x86_64": ["manylinux2014_x86_64", *(f"manylinux_2_{minor}_x86_64" for minor in range(17, 29))],
    "linux-aarch64": ["manylinux2014_aarch64", *(f"manylinux_2_{minor}_aarch64" for minor in range(17, 29))],
    "macos-arm64": ["macosx_14_0_arm64"],
}


@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize("python", ["3.11", "3.12", "3.13", "3.14"])
def test_every_base_dependency_has_a_wheel(python, platform, tmp_path):
    dependencies = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["dependencies"]
    command = [sys.executable, "-m", "pip", "download", "--only-binary=:all:", f"--python-version={python}"]
    command += [f"--platform={tag}" for tag in PLATFORMS[platform]]
    result = subprocess.run([*command, "--dest", tmp_path, *dependencies], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    downloaded = {parse_wheel_filename(file.name)[0] for file in tmp_path.iterdir()}
    assert downloaded >= {canonicalize_name(Requirement(dependency).name) for dependency in dependencies}
