import subprocess
import sys

import pytest
from support.server import REPOSITORY

import inferry
from inferry import graphpipe

PROTOS = REPOSITORY / "src/inferry/wire/protos"


def python(*arguments):
    ended = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=False, timeout=120)
    assert ended.returncode == 0, ended.stderr
    return ended.stdout


def test_the_public_names_are_these():
    errors = {"Conflict", "DeadlineExceeded", "Error", "Forbidden", "InvalidInput", "LoadError", "ModelError"}
    errors |= {"NotFound", "TooLarge", "Unauthenticated", "Unavailable", "Unsupported"}
    others = {"AsyncServer", "Columns", "Model", "Server", "Tensor", "__version__", "batched"}
    others |= {"AsyncClient", "BasicAuth", "BearerAuth", "Client", "async_model", "model"}
    others |= {"AsyncJob", "Job", "AsyncModelHandle", "ModelHandle", "Audio", "Concept", "Image", "Region", "Video"}
    assert set(inferry.__all__) == errors | others
    assert all(issubclass(getattr(inferry, name), inferry.Error) for name in errors)
    assert all(hasattr(inferry, name) for name in others)
    assert not hasattr(inferry, "Absent")


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [
        ("inferry", {"asyncio", "click", "google.protobuf", "inferry.engine", "ngh2", "uvloop"}),
        ("inferry.workers.child", {"asyncio", "click", "google.protobuf", "inferry.engine", "ngh2", "uvloop"}),
        ("inferry.cli.main", {"grpc", "inferry.runtimes.base"}),
        ("inferry.service", {"grpc", "inferry.runtimes.base"}),
        ("inferry.graphpipe", {"click", "grpc", "inferry.engine", "ngh2", "uvloop"}),
        ("inferry.runtimes.python", {"google.protobuf"}),
    ],
)
def test_importing_stays_light(module, unwanted):
    imported = set(python("-c", f"import sys, {module}; print(*sys.modules)").split())
    assert module in imported
    assert not imported & (unwanted | {"lightgbm", "onnxruntime", "pandas", "sklearn", "xgboost"})
    assert not imported & {"clarifai", "clarifai_grpc", "flatbuffers", "graphpipe"}


def test_the_public_names_of_graphpipe_are_these():
    names = {"ErrorInfo", "InferRequest", "Metadata", "TensorMetadata", "execute", "execute_multi", "metadata"}
    names |= {f"get_{side}_{what}" for side in ("input", "output") for what in ("names", "types", "shapes")}
    roots = ("tensor", "request", "infer_response", "metadata_response")
    names |= {f"{verb}_{root}" for verb in ("serialize", "deserialize", "save", "load") for root in roots}
    assert set(graphpipe.__all__) == names
    assert all(hasattr(graphpipe, name) for name in names)


@pytest.mark.parametrize("order", [1, -1])
def test_tritonclient_and_inferry_import_together_in_either_order(order):
    python("-c", "; ".join(["import tritonclient.grpc, tritonclient.http", "from inferry import Server"][::order]))


def test_the_compiled_descriptors_match_the_proto_files(tmp_path):
    sources = sorted(path.name for path in PROTOS.glob("*.proto"))
    python("-m", "grpc_tools.protoc", f"-I{PROTOS}", f"--descriptor_set_out={tmp_path / 'fresh'}", *sources)
    assert (tmp_path / "fresh").read_bytes() == (PROTOS / "descriptors.binpb").read_bytes(), "run: make protos"
