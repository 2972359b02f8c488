"""The bundle of a lone file holds what the model needs from beside it, or the export is refused."""

import subprocess
import sys
import tarfile

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from support.server import run_inferry, serve, write_files

from inferry.cli.main import main

PREDICT = "def predict(x: int) -> int:\n    return x\n"
IMPORTS = "import importlib, os, sys\nfrom pathlib import Path\n"
NEIGHBOURS = {
    "factor.txt": "3",
    "m.json": "{}",
    "data/words.txt": "a",
    "secret.env": "unrelated",
    "other.py": PREDICT,
    "json.py": PREDICT,
    "helper.py": "from pathlib import Path\nHERE = Path(__file__).parent\nTEXT = (HERE / 'factor.txt').read_text()",
    "plain.py": "",
    "space/part.py": "import plain",
    "weights.joblib": "",
    ".hidden": "",
}
TRAINING = """
import sys, joblib, pickle, skops.io
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
{definition}
model = make_pipeline(FunctionTransformer(double), LinearRegression()).fit([[0.0], [1.0]], [0.0, 5.0])
model.note_ = "other"
{save}
"""
DOUBLE = "def double(x):\n    return [[2 * each for each in row] for row in x]\n"


def export(file):
    """The names in the bundle, or else the error."""
    bundle = file.parent.parent / "out.tar.gz"
    result = CliRunner().invoke(main, ["export", str(file), "-o", str(bundle)], catch_exceptions=False)
    if result.exit_code:
        assert not bundle.exists()
        return result.stderr
    with tarfile.open(bundle) as archive:
        return {name.removeprefix("version/") for name in archive.getnames()[1:]}


def export_code(tmp_path, code):
    return export(write_files(tmp_path / "loose", NEIGHBOURS | {"m.py": f"{IMPORTS}{code}\n{PREDICT}"}) / "m.py")


@pytest.mark.parametrize(
    ("code", "packed"),
    [
        ("import json\nname = Path(__file__).stem\nprint('factor.txt', {}.get('data'))", []),
        ("(Path(__file__).parent / 'factor.txt').read_text()", ["factor.txt"]),
        ("NAME = 'factor.txt'\nHERE = Path(__file__).resolve().parents[0]\nopen(HERE / NAME)", ["factor.txt"]),
        ("open(os.path.join(os.path.dirname(os.path.abspath(__file__)), 'data', 'words.txt'))", ["data/words.txt"]),
        ("open(f'{Path(__file__).parent}/factor.txt')", ["factor.txt"]),
        ("open(os.path.dirname(__file__) + '/factor.txt')", ["factor.txt"]),
        ("Path(__file__).with_name('factor.txt'), Path(__file__).with_suffix('.json')", ["factor.txt", "m.json"]),
        ("def load(self):\n    self.root = self.directory\n    open(self.root / 'factor.txt')", ["factor.txt"]),
        ("def read(name):\n    return Path(__file__).parent / 'data' / name", ["data/words.txt"]),
        ("open(Path(__file__).parent / 'made.txt', 'w'), open('factor.txt', 'a')", []),
        ("x = 1; import helper", ["helper.py", "factor.txt"]),
        ("sys.path.insert(0, str(Path(__file__).parent))\nimportlib.import_module('plain')", ["plain.py"]),
        ("from space import part", ["space/part.py", "plain.py"]),
        ("if __name__ == '__main__':\n    import helper\n    open('factor.txt')", []),
    ],
)
def test_just_what_the_code_needs_is_packed(tmp_path, code, packed):
    assert export_code(tmp_path, code) == {"m.py", *packed}


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("Path(__file__).parent.glob('*.txt')", "line 3 of m.py can reach any file"),
        ("def load(self):\n    open(self.directory / self.settings['file'])", "line 4 of m.py can reach any file"),
        ("open(__file__.replace('.py', '.json'))", "can reach any file"),
        ("open(os.path.splitext(__file__)[0] + '.json')", "can reach any file"),
        ("open(str(Path(__file__).parent / 'factor') + os.environ['SUFFIX'])", "can reach any file"),
        ("importlib.import_module(os.environ['NAME'])", "can reach any file"),
        ("from helper import HERE\nopen(HERE / 'm.json')", "can reach any file"),
        ("open(Path(__file__).parent.parent / 'up.txt')", "outside its folder"),
        ("open('factor.txt')", "names factor.txt by a path that will not hold"),
        ("open(Path(__file__).parent / '.hidden')", "bundles leave out such names"),
        ("open(Path(__file__).parent / 'weights.joblib')", "weights.joblib, which would be taken for the model"),
        ("import other", "other.py, which would be taken for the model"),
    ],
)
def test_an_export_that_might_not_work_is_refused_with_the_remedy(tmp_path, code, cause):
    error = export_code(tmp_path, code)
    assert (cause in error, "as m/model.py" in error) == (True, True), error


def test_code_that_can_reach_any_file_is_exported_if_there_is_no_other(tmp_path):
    folder = write_files(tmp_path / "loose", {"m.py": f"{IMPORTS}Path(__file__).parent.glob('*')\n{PREDICT}"})
    assert export(folder / "m.py") == {"m.py"}


def test_a_server_exports_a_lone_file_that_works_after_its_import(tmp_path):
    source = "import helper\n\ndef predict(x: int) -> int:\n    return x * int(helper.TEXT)"
    folder, key = write_files(tmp_path / "loose", NEIGHBOURS | {"m.py": source}), {"INFERRY_ADMIN_KEY": "key"}
    with serve(folder / "m.py", env=key) as server:
        run_inferry("export", server.http, "m", "-o", tmp_path / "out.tar.gz", env=key).check_returncode()
    run_inferry("import", tmp_path / "out.tar.gz", tmp_path / "models").check_returncode()
    with serve(tmp_path / "models") as server:
        assert server.predict("m", [2]).json == {"predictions": [6]}


@pytest.mark.parametrize("definition", ["from steps import double", DOUBLE], ids=["module", "script"])
def test_a_pickle_takes_the_module_that_it_needs_however_it_was_saved(tmp_path, definition):
    saves = {
        "plain.joblib": "joblib.dump(model, {!r})",
        "zlib.joblib": "joblib.dump(model, {!r}, compress=3)",
        "xz.joblib": "joblib.dump(model, {!r}, compress=('xz', 1))",
        "old.pkl": "pickle.dump(model, open({!r}, 'wb'), 2)",
        "safe.skops": "skops.io.dump(model, {!r})",
    }
    script = TRAINING.format(definition=definition, save="\n".join(save.format(name) for name, save in saves.items()))
    folder = write_files(tmp_path / "loose", NEIGHBOURS | {"steps.py": f"import plain\n{DOUBLE}", "train.py": script})
    (folder / "json.py").unlink()
    subprocess.run([sys.executable, "train.py"], cwd=folder, check=True)
    for name in reversed(saves):
        assert export(folder / name) == {name, "steps.py", "plain.py"}
    run_inferry("import", tmp_path / "out.tar.gz", tmp_path / "models").check_returncode()
    with serve(tmp_path / "models") as server:
        assert server.predict("plain", [[2.0]]).json["predictions"] == [pytest.approx(10)]


def test_an_onnx_file_whose_external_data_is_missing_is_refused(tmp_path):
    weights = onnx.numpy_helper.from_array(np.ones(1024, np.float32), "w")
    graph = onnx.helper.make_graph([], "net", [], [], [weights])
    (folder := tmp_path / "loose").mkdir()
    onnx.save(onnx.helper.make_model(graph), folder / "net.onnx", save_as_external_data=True, location="w.bin")
    (folder / "w.bin").unlink()
    assert "its tensors are in w.bin, which is not a file" in export(folder / "net.onnx")
