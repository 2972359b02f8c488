"""`EXECUTION_ENV_PATH` names a Python model's environment, as a folder or as an archive."""

import io
import json
import os
import tarfile

import pytest
from support.environments import failure_of, make_venv, module, numpy_alone
from support.server import serve, write_files

MODEL = """
    import os
    import flavor, numpy as np
    import triton_python_backend_utils as pb_utils

    class TritonPythonModel:
        def execute(self, requests):
            facts = np.array([flavor.__version__, os.environ.get("LD_LIBRARY_PATH", "")], object)
            return [pb_utils.InferenceResponse([pb_utils.Tensor("y", facts)]) for _ in requests]
"""
CONFIG = """
    backend: "python"
    input {{ name: "x" data_type: TYPE_STRING dims: -1 }}
    output {{ name: "y" data_type: TYPE_STRING dims: -1 }}
    parameters {{ key: "EXECUTION_ENV_PATH" value {{ string_value: "{}" }} }}
"""
IN_MODEL = "$$TRITON_MODEL_DIRECTORY/env.tar.gz"


def archive_of(name, **attributes):
    member = tarfile.TarInfo(name)
    for key, value in attributes.items():
        setattr(member, key, value)
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w:gz") as tar:
        tar.addfile(member)
    return content.getvalue()


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("environments")


@pytest.fixture(scope="module")
def server(root):
    numpy = numpy_alone(root / "numpy")
    make_venv(root / "folder", module("flavor", "1.0"), numpy=numpy)
    source = make_venv(root / "source", module("flavor", "2.0"), numpy=numpy, symlinks=False)
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz", compresslevel=1) as tar:
        tar.add(write_files(source, {"bin/conda-unpack": ""}), ".")
    archives = {
        "packed": packed.getvalue(),
        "alike": packed.getvalue(),
        "truncated": packed.getvalue()[: packed.tell() // 2],
        "pointer": b"version https://git-lfs.github.com/spec/v1\n",
        "nested": archive_of("env/bin/python"),
        "climbing": archive_of("../../escaped"),
        "linking": archive_of("bin", type=tarfile.SYMTYPE, linkname=str(root)),
    }
    paths = dict.fromkeys([*archives, "absent"], IN_MODEL) | {"unpacked": root / "folder"}
    files = {f"{name}/env.tar.gz": content for name, content in archives.items()}
    for name, path in paths.items():
        files |= {f"{name}/1/model.py": MODEL, f"{name}/config.pbtxt": CONFIG.format(path)}
    arguments = "--model-control-mode=explicit", "--load-model=*", "--exit-on-error=false"
    variables = {"XDG_CACHE_HOME": str(root / "cache")}
    with serve("--model-repository", write_files(root / "models", files), *arguments, env=variables) as server:
        yield server


def facts(server, model):
    inputs = [{"name": "x", "datatype": "BYTES", "shape": [1], "data": ["any"]}]
    return server.post(f"/v2/models/{model}/infer", {"inputs": inputs}).json["outputs"][0]["data"]


def test_a_folder_is_used_in_place_and_equal_archives_are_unpacked_once(server, root):
    assert facts(server, "unpacked")[0] == "1.0"
    assert facts(server, "packed") == facts(server, "alike")
    [environment] = [path for path in root.glob("cache/inferry/environments/[!.]*") if path.is_dir()]
    version, libraries = facts(server, "packed")
    assert (version, libraries.split(os.pathsep)[0]) == ("2.0", str(environment / "lib"))
    assert server.output.count("its environment is ready after") == 1
    assert "no effect" not in server.output


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("absent", "absent/env.tar.gz does not exist"),
        ("truncated", "env.tar.gz is damaged, or is not a tar archive"),
        ("pointer", "env.tar.gz is damaged, or is not a tar archive"),
        ("nested", "env.tar.gz has no bin/python at its top level"),
        ("climbing", "outside the destination"),
        ("linking", "link to an absolute path"),
    ],
)
def test_a_bad_archive_fails_its_model_with_the_cause(server, root, model, message):
    assert message in failure_of(server, model)
    # Other models may still be unpacking, and unlike `rglob`, `walk` passes over a folder that has just been removed.
    assert not any("escaped" in (*folders, *files) for _, folders, files in os.walk(root))


def test_a_client_may_name_only_the_models_own_environment(server, root):
    def load(model, path):
        config = server.get(f"/v2/models/{model}/config").json
        config["parameters"]["EXECUTION_ENV_PATH"]["string_value"] = str(path)
        return server.post(f"/v2/repository/models/{model}/load", {"parameters": {"config": json.dumps(config)}})

    for path in (root / "source", "$$TRITON_MODEL_DIRECTORY/../../source"):
        assert "EXECUTION_ENV_PATH must be under $$TRITON_MODEL_DIRECTORY" in load("unpacked", path).error
    assert load("unpacked", root / "folder").status == 200
    assert load("packed", IN_MODEL).status == 200
    assert [facts(server, model)[0] for model in ("unpacked", "packed")] == ["1.0", "2.0"]
