"""What a built environment holds, given the text of a `requirements.txt`."""

import numpy as np
import pytest
from packaging.requirements import Requirement
from support.server import write_files

from inferry.core import requirements
from inferry.core.settings import ModelSpec, Settings
from inferry.engine.environments import packages

pytestmark = pytest.mark.in_process


def read(tmp_path, content):
    return requirements.read(write_files(tmp_path, {"requirements.txt": content}) / "requirements.txt")


def complete(asked, runtime, file="model"):
    return packages.for_model(asked, ModelSpec("m", "1", runtime, file, None, Settings()))


@pytest.mark.parametrize(
    ("runtime", "file", "content", "added"),
    [
        ("python", "model.py", "tqdm", "numpy"),
        ("sklearn", "model.joblib", "Scikit_Learn==1.5.2", "joblib llvmlite numpy pandas"),
        ("sklearn", "model.skops", "numpy\npandas==2.2.3", "joblib llvmlite scikit-learn skops"),
        ("xgboost", "model.json", "xgboost-cpu\npandas; python_version < '3'", "joblib llvmlite numpy pandas"),
        ("onnx", "model.onnx", "", "numpy onnxruntime protobuf"),
        ("onnx", "model.onnx", "onnxruntime-gpu", "numpy protobuf"),
    ],
)
def test_the_runtimes_libraries_are_added_unless_they_are_named(tmp_path, runtime, file, content, added):
    lines, own = complete(read(tmp_path, content), runtime, file).lines, content.splitlines()
    assert lines[: len(own)] == own
    assert [Requirement(line).name for line in lines[len(own) :]] == added.split()


def test_inferry_itself_is_never_installed_but_its_extras_are(tmp_path):
    lines = complete(read(tmp_path, "Inferry[media]>=0.1"), "python").lines
    assert [Requirement(line).name for line in lines] == ["numpy", "pillow"]


@pytest.mark.parametrize(
    ("content", "is_limited"),
    [
        ("scikit-learn==1.3.0", True),
        ("numpy\npandas<2", True),
        ("scikit-learn==1.3.*", True),
        ("scikit-learn==1.5.2", False),
        ("scikit-learn>=1.3", False),
        ("scikit-learn==1.3.0\nnumpy==1.24.4", False),
    ],
)
def test_a_library_from_before_numpy_2_gets_numpy_1(tmp_path, content, is_limited):
    assert ("numpy<2" in complete(read(tmp_path, content), "sklearn").lines) == is_limited


@pytest.mark.parametrize(
    ("content", "is_enough"),
    [
        (f"numpy=={np.__version__}\nabsent==1; python_version < '3'", True),
        ("numpy", False),
        ("numpy==1.0", False),
        (f"numpy=={np.__version__}\n./project", False),
        (f"numpy[extra]=={np.__version__}", False),
    ],
)
def test_the_servers_environment_is_used_only_if_it_has_every_exact_pin(tmp_path, content, is_enough):
    asked = read(tmp_path, content)
    assert packages.server_has_exactly(asked, complete(asked, "python")) == is_enough


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_reads_alike_however_it_was_saved(tmp_path, encoding, newline):
    text = "a==1  # café\n\n  b>=2 \\\n--hash=sha256:00 \n".replace("\n", newline)
    assert read(tmp_path, text.encode(encoding)).lines == ["a==1", "b>=2 --hash=sha256:00"]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("./wheels/a 1.whl", "HERE/wheels/a%201.whl"),
        ("a.whl[fast]; os_name == 'posix'", "HERE/a.whl[fast] ; os_name == 'posix'"),
        ("-e .", "-e HERE"),
        ("--find-links=wheels", "--find-links=HERE/wheels"),
        ("a[fast] @ file:a.whl#sha256=00", "a[fast] @ HERE/a.whl#sha256=00"),
        ("a @ https://example.invalid/a.whl", None),
        ("--index-url ${INDEX}", None),
        ("a[fast]==1.0 ; platform_release != 'x/y'", None),
    ],
)
def test_a_path_is_relative_to_the_file_that_names_it(tmp_path, line, expected):
    found = read(write_files(tmp_path, {"more/base.txt": line}), "--requirement 'more/base.txt'")
    assert found.lines == [(expected or line).replace("HERE", (tmp_path / "more").as_uri())]
    assert len(found.local_paths) == (expected is not None)
