"""Inferry as a user gets it: with no extras, in a new environment, away from the checkout."""

import subprocess
import sys

import pytest
import support.server
from support.server import REPOSITORY, serve, write_files

MODELS = {
    "where.py": "import inferry\ndef predict(text: str) -> str:\n    return inferry.__file__",
    "net.onnx": "",
    "forest.joblib": "",
}


@pytest.mark.timeout(600)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_new_install_serves_a_model_and_names_the_extras_it_lacks(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    package = f"git+{REPOSITORY.as_uri()}"
    if source == "wheel":  # By way of the source archive, so that a file missing from either is noticed.
        subprocess.run([sys.executable, "-m", "build", "--outdir", "dist", REPOSITORY], check=True)
        [package] = tmp_path.glob("dist/*.whl")
    subprocess.run([sys.executable, "-m", "venv", "venv"], check=True)
    subprocess.run(["venv/bin/pip", "install", "--constraint", REPOSITORY / "constraints.txt", package], check=True)
    command = [str(tmp_path / "venv/bin/inferry"), *support.server._COMMANDS["listener"][1:]]
    monkeypatch.setitem(support.server._COMMANDS, "listener", command)
    with serve(write_files(tmp_path / "models", MODELS)) as server:
        [file] = server.predict("where", ["a"]).json["predictions"]
        assert file.startswith(str(tmp_path / "venv"))
        assert "net FAILED: onnxruntime is not installed; run: pip install 'inferry[onnx]'" in server.output
        assert "forest FAILED: joblib is not installed; run: pip install 'inferry[sklearn]'" in server.output
    assert list(tmp_path.glob("venv/lib/*/site-packages/inferry/py.typed"))
