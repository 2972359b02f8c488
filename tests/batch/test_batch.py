"""`inferry batch`, as a command. The forms of a CSV file are in test_tables.py."""

import contextlib
import csv
import decimal
import gzip
import json
import os
import pty
import signal
import subprocess

import joblib
import numpy as np
import onnx.parser
import pandas as pd
import psutil
import pyarrow.parquet
import pytest
from click.testing import CliRunner
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from support.server import INFERRY, environment, serve, wait_for, write_files
from support.tables import customers

from inferry.cli.batch import batch as batch_command

TRITON = """
    import triton_python_backend_utils as pb_utils

    class TritonPythonModel:
        def execute(self, requests):
            arrays = [pb_utils.get_input_tensor_by_name(request, "IN").as_numpy() for request in requests]
            return [pb_utils.InferenceResponse([pb_utils.Tensor("OUT", 2 * array)]) for array in arrays]
"""
TENSORS = 'input { name: "IN" data_type: TYPE_INT32 dims: 2 } output { name: "OUT" data_type: TYPE_INT32 dims: 2 }\n'
STEP = """{{ model_name: "doubles" model_version: -1
    input_map {{ key: "IN" value: "{}" }} output_map {{ key: "OUT" value: "{}" }} }}"""
MODELS = {
    "echo/model.py": """
        import os, pathlib, time
        import inferry

        @inferry.batched(max_size=256)
        def predict(text: list[str], upper: bool = False) -> list[str]:
            if "crash" in text:
                os._exit(1)
            if "bad" in text:
                raise inferry.InvalidInput("=not that")
            if "hang" in text:
                (mark := pathlib.Path("hanging")).touch()
                while mark.exists():
                    time.sleep(0.01)
            return [each.upper() if upper else each for each in text]
    """,
    "caller/model.py": """
        import inferry

        echo = inferry.model("echo")

        def predict(text: str) -> int:
            return len(echo.predict(text=text)["output"][0])
    """,
    "once/inferry.toml": "repeatable = false",
    "once/model.py": """
        def predict(text: str) -> str:
            with open("calls", "a") as calls:
                calls.write(text)
            return text * (1 // (text != "b"))
    """,
    "order/model.py": """
        from typing import TypedDict

        class Order(TypedDict):
            items: list[str]

        class Bill(TypedDict):
            total: int
            parts: list[str]

        def predict(order: Order) -> Bill:
            return {"total": len(order["items"]), "parts": order["items"]}
    """,
    "spell/model.py": """
        from collections.abc import Iterator

        def generate(text: str) -> Iterator[str]:
            yield from text.strip("-").upper()
    """,
    "frame/model.py": """
        import inferry, pandas as pd

        @inferry.batched(max_size=1000)
        def predict(table: pd.DataFrame) -> pd.DataFrame:
            return pd.DataFrame({"gap": table["a"] - table["A"]})
    """,
    "width/model.py": """
        import inferry

        def predict(image: inferry.Image) -> int:
            return image.to_pil().width
    """,
    "doubles/config.pbtxt": f'backend: "python" max_batch_size: 4 {TENSORS}',
    "doubles/1/model.py": TRITON,
    "whole/config.pbtxt": f'backend: "python" max_batch_size: 0 {TENSORS}',
    "whole/1/model.py": TRITON,
    "twice/config.pbtxt": f'platform: "ensemble" max_batch_size: 4 {TENSORS}'
    f"ensemble_scheduling {{ step {STEP.format('IN', 'MID')} step {STEP.format('MID', 'OUT')} }}",
    "twice/1/.keep": "",
}
TABLE, LABELS = customers()
CLASSIFIER = make_pipeline(
    make_column_transformer((OneHotEncoder(sparse_output=False), ["country"]), remainder="passthrough"),
    HistGradientBoostingClassifier(max_iter=5),
)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = write_files(tmp_path_factory.mktemp("models"), MODELS)
    joblib.dump(CLASSIFIER.fit(TABLE, LABELS), folder / "customers.joblib")
    joblib.dump(LinearRegression(fit_intercept=False).fit(np.eye(3), [1, 10, 100]), folder / "unnamed.joblib")
    graph = '<ir_version: 8, opset_import: ["" : 17]> g (float[N, 2] x) => (float[N, 2] y) { y = Neg(x) }'
    onnx.save(onnx.parser.parse_model(graph), folder / "negate.onnx")
    return folder


@pytest.fixture(scope="module")
def server(models):
    with serve(models) as server:
        yield server


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def batch(*arguments, status=0, **more):
    """What it has said."""
    command = [INFERRY, "batch", *map(str, arguments)]
    run = subprocess.run(command, capture_output=True, env=environment(), timeout=170, check=False, **more)
    said = run.stderr.decode()
    assert (run.returncode, run.stdout) == (status, b""), said
    return said


@pytest.fixture
def remote(server):
    """The same against the server, from this process, which saves each run a second of imports."""

    def run(*arguments, status=0):
        result = CliRunner().invoke(batch_command, [*arguments, "--url", server.http], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.output

    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)}
    yield run
    for number, handler in handlers.items():
        signal.signal(number, handler)


def write(name, content):
    with open(name, "wb") as file:  # noqa: PTH123
        file.write(content.encode() if isinstance(content, str) else content)
    return name


def rows(name):
    with open(name, newline="", encoding="utf-8") as file:  # noqa: PTH123
        return list(csv.reader(file)) if name.endswith(".csv") else list(map(json.loads, file))


def column(name, key):
    return [row[key] for row in rows(name)]


def test_a_local_pipeline_answers_a_german_excel_file_as_it_answers_the_frame(models):
    table = TABLE.rename(columns=str.title).assign(Kunde=[f"00{row}é" for row in TABLE.index])
    write("in.csv", ("Kunden\r\n\r\n" + table.to_csv(sep=";", decimal=",", index=False)).encode("cp1252"))
    flags = ["--encoding", "cp1252", "--keep", "Kunde", "--select", "predict,predict_proba"]
    said = batch(models / "customers.joblib", "in.csv", "-o", "out.csv", *flags)
    got = pd.read_csv("out.csv")
    assert list(got) == ["Kunde", "predict", *(f"predict_proba_{label}" for label in CLASSIFIER.classes_)]
    assert (got.Kunde.tolist(), got.predict.tolist()) == (table.Kunde.tolist(), CLASSIFIER.predict(TABLE).tolist())
    np.testing.assert_allclose(got.iloc[:, 2:], CLASSIFIER.predict_proba(TABLE))
    assert "begins on line 3" in said
    assert "Scored 240 rows" in said


@pytest.mark.parametrize(("given", "made", "scheme"), [("parquet", "jsonl", "http"), ("jsonl", "parquet", "grpc")])
def test_a_server_answers_typed_files_as_the_direct_call_does(server, given, made, scheme):
    TABLE.astype({"country": "category"}).to_parquet("in.parquet")
    TABLE.to_json("in.jsonl", orient="records", lines=True)
    url = f"{scheme}://{getattr(server, scheme)}"
    batch("customers", f"in.{given}", "-o", f"out.{made}", "--keep", "visits", "--url", url)
    got = pd.read_parquet("out.parquet") if made == "parquet" else pd.DataFrame(rows("out.jsonl"))
    assert got.to_dict("list") == {"visits": TABLE.visits.tolist(), "predict": CLASSIFIER.predict(TABLE).tolist()}


def test_a_kept_column_is_an_unnamed_models_input_only_if_named_as_one(remote):
    write("in.csv", "id,a,b\n1,2,3\n")
    assert "takes 3 values a row, got 2" in remote("unnamed", "in.csv", "-o", "out.jsonl", "--keep", "id", status=1)
    remote("unnamed", "in.csv", "-o", "out.jsonl", "--keep", "id", "--column", "input=b,a,id")
    assert rows("out.jsonl") == [{"id": "1", "predict": pytest.approx(123)}]


@pytest.mark.parametrize("name", ["in.parquet", "in.jsonl"])
def test_truths_count_among_numbers_and_a_kept_decimal_is_written_as_one(remote, name):
    columns = {"id": [decimal.Decimal("1.50"), None], "a": [1, None], "b": [True, False], "c": [2, 2]}
    pyarrow.parquet.write_table(table := pyarrow.table(columns), "in.parquet")
    write("in.jsonl", "\n".join(json.dumps(row, default=str) for row in table.to_pylist()))
    remote("unnamed", name, "-o", "out.csv", "--keep", "id", status=3)
    assert [(kept, float(answer)) for kept, answer in rows("out.csv")[1:]] == [("1.50", pytest.approx(211))]


def test_a_file_with_no_header_has_its_columns_chosen_by_number(remote):
    said = remote("unnamed", write("in.csv", "1,2,3,4\n2,1,1,1\n"), "-o", "out.jsonl", "--keep", "1")
    assert "Input 'input' is taken from: '2', '3', '4'" in said
    assert column("out.jsonl", "predict") == pytest.approx([432, 111])


@pytest.mark.parametrize(("model", "factor"), [("doubles", 2), ("whole", 2), ("twice", 4)])
def test_a_triton_repositorys_models_take_rows_of_their_dims(models, model, factor):
    write("in.csv", "a,b\n" + "".join(f"{row},7\n" for row in range(11)))
    batch(models, "in.csv", "-o", "out.csv", "--model", model)
    expected = [[str(each) for each in (row + 1, factor * row, factor * 7)] for row in range(11)]
    assert rows("out.csv") == [["row", "OUT_0", "OUT_1"], *expected]


def test_an_onnx_graph_takes_lists_from_a_gzipped_pipe(models):
    batch(models / "negate.onnx", "-", "-o", "out.parquet", input=gzip.compress(b"[1, 2]\n[3, 0.5]\n"))
    assert [each.tolist() for each in pd.read_parquet("out.parquet").y] == [[-1, -2], [-3, -0.5]]


def test_a_local_model_can_call_another_of_its_repository(models):
    batch(models, "-", "-o", "out.jsonl", "--model", "caller", "--column", "text=word", input=b"word\nab\nabc\n")
    assert column("out.jsonl", "output") == [2, 3]


def test_a_model_that_is_not_repeatable_sees_each_row_once(models, here):
    said = batch(models / "once", write("in.csv", "text\na\nb\nc\n"), "-o", "out.jsonl", status=3)
    assert (here / "calls").read_text() == "abc"
    assert rows("out.jsonl") == [{"row": 1, "output": "a"}, {"row": 3, "output": "c"}]
    assert "line 3: " in said


def test_a_row_that_crashes_the_worker_costs_no_other_its_answer(models):
    batch(models / "echo", write("in.csv", "text\na\ncrash\nc\n"), "-o", "out.jsonl", "--set", "upper=true", status=3)
    assert column("out.jsonl", "output") == ["A", "C"]
    assert column("out.rejects.csv", 0) == ["line", "3"]


def test_whole_objects_are_a_structured_input_and_lists_are_json_in_csv(remote):
    write("in.jsonl", '{"id": 7, "items": ["a", "b"]}\n\n{"id": 8, "items": 1}\n{oops\n{"id": 9, "items": []}\n')
    remote("order", "in.jsonl", "-o", "out.csv", "--keep", "id", "--rejects", "bad.jsonl", status=3)
    assert rows("out.csv") == [["id", "total", "parts"], ["7", "2", '["a","b"]'], ["9", "0", "[]"]]
    assert [(row["line"], row["input"]) for row in rows("bad.jsonl")] == [(3, '{"id": 8, "items": 1}'), (4, "{oops")]


def test_a_stream_is_one_text_a_row_even_if_it_is_empty(remote):
    remote("spell", write("in.csv", "text\n-\nab\n"), "-o", "out.csv")
    assert rows("out.csv") == [["row", "output"], ["1", ""], ["2", "AB"]]


def test_a_frame_gets_each_key_of_json_lines_and_no_row_without_any(remote):
    write("in.jsonl", '{"a": 5, "A": 1}\n{}\n{"A": 2, "a": 9}\n')
    remote("frame", "in.jsonl", "-o", "out.jsonl", status=3)
    assert rows("out.jsonl") == [{"row": 1, "gap": 4}, {"row": 3, "gap": 7}]


def test_images_come_from_a_folder_or_by_their_paths_in_a_table(remote, here):
    files = {"b.pgm": b"P5 1 1 255 a", "a/c.pgm": b"P5 2 1 255 ab", "notes.txt": "no", ".DS_Store": "no"}
    write_files(here / "pictures", files | {".list.csv": "image\nb.pgm\ngone.png\na/c.pgm\n"})
    remote("width", "pictures", "-o", "out.csv", status=3)
    assert rows("out.csv") == [["file", "output"], ["a/c.pgm", "2"], ["b.pgm", "1"]]
    assert column("out.rejects.csv", 2) == ["input", "notes.txt"]
    assert "line 3: " in remote("width", "pictures/.list.csv", "-o", "out.jsonl", status=3)
    assert column("out.jsonl", "output") == [1, 2]


def test_rows_keep_their_order_and_rejects_their_lines_across_blocks(remote):
    lines, texts, bad = ["id,text"], {}, []
    for row in range(1, 5001):
        if row % 700 == 0:
            bad.append(str(len(lines) + 1))
            lines += [f"{row},bad" if row % 1400 else f"{row},one,too many", ""]
        else:
            texts[row] = f"{row}\n\n{'x' * 1000}"
            lines += f'{row},"{texts[row]}"'.split("\n")
    write("in.csv.gz", gzip.compress("\r\n".join(lines).encode()))
    assert "Rejected 7: out.rejects.csv" in remote("echo", "in.csv.gz", "-o", "out.jsonl", status=3)
    assert [tuple(row.values()) for row in rows("out.jsonl")] == list(texts.items())
    assert column("out.rejects.csv", 0)[1:] == bad


def test_what_may_surprise_in_the_reading_of_a_file_is_said(models):
    write("in.csv", "Export of May\n\ntext;n\na;1,5\n;\nb;2\n")
    assert "The table begins on line 3" in batch(models / "echo", "in.csv", "-o", "out.csv")
    assert column("out.csv", 0) == ["row", "1", "2", "3"]


def test_formulas_stay_text_in_cells_headers_and_rejects(remote):
    write("in.csv", "=id,text\n@a,=1+1\n-5,+cmd\n\t1, =x\n=1,2,3\n1,bad\n")
    remote("echo", "in.csv", "-o", "out.csv", "--keep", "=id", status=3)
    assert rows("out.csv") == [["'=id", "output"], ["'@a", "'=1+1"], ["-5", "'+cmd"], ["'\t1", "' =x"]]
    assert rows("out.rejects.csv")[1][2] == "'=1,2,3"
    assert not rows("out.rejects.csv")[2][1].startswith("=")


def test_a_clean_run_removes_earlier_rejects_and_keeps_the_outputs_mode(remote, here):
    write_files(here, {"in.csv": "text\n", "out.csv": "earlier", "out.rejects.csv": "earlier"})
    (here / "out.csv").chmod(0o600)
    remote("echo", "in.csv", "-o", "out.csv")
    assert (rows("out.csv"), (here / "out.csv").stat().st_mode & 0o777) == ([["row", "output"]], 0o600)
    assert not (here / "out.rejects.csv").exists()


def test_a_late_failure_leaves_the_earlier_output_and_nothing_else(remote, here):
    write_files(here, {"in.csv": "text\n" + f"{'x' * 9999}\n" * 1200 + '"open\nmore\n', "out.parquet": "earlier"})
    assert "line 1202 opens a quote" in remote("echo", "in.csv", "-o", "out.parquet", status=1)
    assert {path.name for path in here.iterdir()} == {"in.csv", "out.parquet"}
    assert (here / "out.parquet").read_text() == "earlier"


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGINT, 1)])
def test_a_signal_leaves_the_earlier_output_and_no_partial_file_or_worker(models, here, number, status):
    write_files(here, {"in.csv": "text\n" + "a\n" * 100 + "hang\n", "out.csv": "earlier"})
    command = [INFERRY, "batch", models / "echo", "in.csv", "-o", "out.csv"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, env=environment(), start_new_session=True) as process:
        try:
            wait_for((here / "hanging").exists)
            workers = psutil.Process(process.pid).children(recursive=True)
            os.killpg(process.pid, number)  # As a terminal does.
            wait_for(lambda: not any(here.glob("*.partial")), "the partial files to go")
            (here / "hanging").unlink()
            assert b"Traceback" not in process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert process.returncode == status
    assert workers
    assert not any(worker.is_running() for worker in workers)
    assert {path.name for path in here.iterdir()} == {"in.csv", "out.csv"}
    assert (here / "out.csv").read_text() == "earlier"


def test_a_terminal_gets_a_progress_bar(server):
    command = [INFERRY, "batch", "echo", write("in.csv", "text\na\n"), "-o", "out.csv", "--url", server.http]
    ours, theirs = pty.openpty()
    shown = b""
    with subprocess.Popen(command, stderr=theirs, env=environment()) as process, contextlib.suppress(OSError):
        os.close(theirs)
        while more := os.read(ours, 4096):
            shown += more
    os.close(ours)
    assert process.returncode == 0
    assert b"100%" in shown


@pytest.mark.parametrize(
    ("name", "content", "flags", "message"),
    [
        ("in.csv", "text\né\n".encode("cp1252"), [], "line 2 is not utf-8 text; if the file is text from Windows"),
        ("in.csv", "text\na\n", ["--keep", "txt"], "no column 'txt'; did you mean 'text'?"),
        ("in.csv", "text\na\n", ["--set", "uper=true"], "did you mean 'upper'?"),
        ("in.csv", "text\na\n", ["--set", "upper=7"], "'upper'"),
        ("in.csv", "text\na\n", ["--select", "score"], "has no output 'score'"),
        ("in.csv", "text\na\n", ["--rejects", "in.csv"], "three different files"),
        ("in.csv", "text\na\n", ["-o", "absent/out.csv"], "cannot write absent/out.csv"),
        ("in.jsonl", "", [], "it is empty"),
        ("in.xlsx", b"PK\3\4", [], "save it as .xlsx or CSV"),
        ("in.json", '[{"text": "a"}, {"text": "b"}]', [], "it is one JSON value"),
        ("in.csv.gz", gzip.compress(b"text\na\n")[:-9], [], "cannot read in.csv.gz"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_a_mistake_is_named_and_writes_nothing(remote, here, name, content, flags, message):
    assert message in remote("echo", write(name, content), "-o", "out.csv", *flags, status=1)
    assert [path.name for path in here.iterdir()] == [name]


def test_what_is_no_plain_file_is_never_replaced(remote, here):
    os.mkfifo("pipe")
    assert "no plain file" in remote("echo", write("in.csv", "text\na\n"), "-o", "o.csv", "--rejects", "pipe", status=1)
    assert (here / "pipe").is_fifo()
