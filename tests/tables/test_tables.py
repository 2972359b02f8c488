"""CSV as people save it, sent as a request's body. `inferry batch` has the same reader."""

import base64
import csv
import io
import re

import joblib
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LinearRegression
from support.server import serve, write_files

from inferry.tables import csv as reader
from inferry.tables.layout import Expected

MODELS = {
    "named.py": """
        def predict(name: str, unit_price: float, count: int, sign: str = "") -> str:
            return f"{sign}{name} {unit_price} {count}"
    """,
    "text.py": "def predict(text: str) -> str:\n    return text",
    "number.py": "def predict(x: float) -> float:\n    return x",
    "cased.py": "def predict(x: int, X: int) -> int:\n    return x - X",
    "record.py": "def predict(tags: list[str], on: bool) -> int:\n    return len(tags) * on",
    "picture.py": "import inferry\ndef predict(image: inferry.Image, n: int) -> int:\n    return len(image.data)",
    "frame.py": """
        import pandas as pd

        def predict(table: pd.DataFrame) -> pd.Series:
            return table.apply(lambda column: column.map(str)).apply(" ".join, axis=1)
    """,
}
CLEAN = "name,unit_price,count\nJosé,1234.5,2\nAnn,-0.25,3000\n"
ANSWERS = ["José 1234.5 2", "Ann -0.25 3000"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = write_files(tmp_path_factory.mktemp("models"), MODELS)
    joblib.dump(LinearRegression(fit_intercept=False).fit(np.eye(3), [1, 10, 100]), folder / "unnamed.joblib")
    with serve(folder) as server:
        yield server


def post(server, model, body, content_type="text/csv", query=""):
    data = body.encode() if isinstance(body, str) else body
    return server.post(f"/v1/models/{model}:predict{query}", data, {"Content-Type": content_type})


def answers(*arguments, **more):
    reply = post(*arguments, **more)
    assert reply.status == 200, reply.body
    return reply.json["predictions"]


@pytest.mark.parametrize(
    "body",
    [
        CLEAN,
        CLEAN.rstrip(),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\n\n \n") + ",,\n,\n\n,,\n",
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("\n", ",\n").replace(",\n", "\n", 1),
        CLEAN.replace("count", "count,,"),
        CLEAN.replace(",", ", ").replace("2\n", '"2"\n'),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace(",", "|"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("name,unit_price", " NAME ,Unit Price"),
        "Sales, by name\nExported,2024\n\n" + CLEAN,
        "Name\n" + CLEAN,
        "sep=;\nname;unit_price;count\nJosé;1.234,50;2\nAnn;\u22120,25;3.000\n",
        'count,note,name,unit_price\n2.0,"a\n\nb",José,"1,234.5"\n"3,000",,Ann,-2.5e-1\n',
        CLEAN.partition("\n")[2],
    ],
    ids=ascii,
)
def test_a_saved_file_gives_the_clean_files_answers(server, body):
    assert answers(server, "named", body) == ANSWERS


@pytest.mark.parametrize(
    "body",
    [
        "a,b,c\n1.5,2,3\n4,5,6\n",
        "1.5,2,3\n4,5,6\n",
        "1,5;2;3\n4;5;6\n",
        "1.5,2,3,\n4,5,6,\n",
        ",1.5,2,3\n,4,5,6\n",
        "0,1,2\n1.5,2,3\n4,5,6\n",
        ",0,1,2\n0,1.5,2,3\n1,4,5,6\n",
        "Readings of May, 2024\n\na;b;c\n1,5;2;3\n4;5;6\n",
        "Readings,,\na,b,c\n1.5,2,3\n4,5,6\n",
        "Readings\n1.5,2,3\n4,5,6\n",
        "Report,2024\na,b,c\n1.5,2,3\n4,5,6\n",
        '"[1.5,2,3]"\n"[4,5,6]"\n',
    ],
    ids=ascii,
)
def test_columns_with_no_known_names_go_side_by_side(server, body):
    assert answers(server, "unnamed", body) == pytest.approx([321.5, 654])


@pytest.mark.parametrize(
    ("model", "body", "expected"),
    [
        ("text", "text\nwell, yes\nno; never, ever\n007\ntext\n", ["well, yes", "no; never, ever", "007", "text"]),
        ("text", "Text\nid,text\n1,a\n2,b\n", ["a", "b"]),
        ("text", 'id,text\n1,"a\n\n""b"""\n2,5" nail\n3,NA\n4,\n', ['a\n\n"b"', '5" nail', "NA", ""]),
        ("text", 'id, text\n1, "a, b"\n2, "5"" nail"\n3, c""\n4, "d, ""e"""\n', ["a, b", '5" nail', 'c""', 'd, "e"']),
        ("text", '"id", "text"\n1, "a,"\n2, "Hello, Bob\nthanks, ""Ann"""\n', ["a,", 'Hello, Bob\nthanks, "Ann"']),
        ("text", 'id, "x, y", text, note\n1, "p,", "a, b", "n"\n', ["a, b"]),
        ("text", 'id, text, \n1, "a, b", \n2, c, \n3, "d, e"\n', ["a, b", "c", "d, e"]),
        ("number", "x\n1,5\n2,25\n", [1.5, 2.25]),
        ("number", "x\n1.234\n5.678\n", [1.234, 5.678]),
        ("number", "id\tx\na\t1.234\nb\t1.234.567\n", [1234, 1234567]),
        ("text", 'text\na\n""\n\nb\n', ["a", "", "b"]),
        ("number", "price\n1.5\n2\n", [1.5, 2]),
        ("cased", "X,x\n1,5\n", [4]),
        ("record", 'tags,on\n"[""a"",""b""]",TRUE\n[],no\n', [2, 0]),
        ("frame", "a,b,c,d\n1,1.5,x,true\n2,,,False\n", ["1 1.5 x True", "2 nan nan False"]),
        ("frame", "zip,n\n94107,1\n01234,0\n", ["94107 1", "01234 0"]),
        ("frame", "a,b\n1,x\n,\n2,y\n,\n", ["1.0 x", "nan nan", "2.0 y"]),
        ("frame", "a,b\n" + "1,\n" * 1500 + "2,x\n", ["1 nan"] * 1500 + ["2 x"]),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_cells_are_read_as_the_model_declares(server, model, body, expected):
    assert answers(server, model, body) == expected


@pytest.mark.parametrize(
    ("model", "body", "message"),
    [
        ("named", CLEAN + "\nBo,free,1\n", "line 5: column 'unit_price': expected a number, got 'free'"),
        ("named", CLEAN + "Bo,1,1.5\n", "line 4: column 'count': expected a whole number, got '1.5'"),
        ("named", CLEAN + "Bo,,1\n", "line 4: column 'unit_price': expected a value, got none"),
        ("named", CLEAN + ",,\nBo,1,1\n", "line 4: column 'unit_price': expected a value, got none"),
        ("named", CLEAN + "Total,1234.25,3002\n", r"line 4: this is a row of totals \('Total'\)"),
        ("named", CLEAN + "Bo,12%,1\n", "line 4: column 'unit_price': '12%' could be 12 or 0.12"),
        ("named", CLEAN + "Bo,1\n", "line 4: expected 3 cells, got 2"),
        ("text", "id, text\n1, a\n2, b\n3, c, d\n", "line 4: expected 2 cells, got 3"),
        ("text", 'id, text\n1, x\n2, "a, b\n3, y\n', "line 3 opens a quote that is never closed"),
        ("text", 'id, text, note\n1, x, y\n2, "a, b"\n', "line 3: expected 3 cells, got 2"),
        ("named", CLEAN + "Bo,1,5,\n", "line 4: expected 3 cells, got 4"),
        ("named", CLEAN + '"Bo,1,1\nCy,1,1\n', "line 4 opens a quote that is never closed"),
        ("named", CLEAN + '"Bo,1,1\nCy,1,1\n"Di",1,1\n', "line 4 opens a quote that is never closed"),
        ("named", "name;unit_price;count\nBo;1.234;1\n", "line 2: '1.234' may have a decimal mark or a thousands"),
        ("named", 'name,unit_price,count\nBo,1.234,1\nCy,"1,5",1\n', "line 2: '1.234' may have a decimal mark"),
        ("named", "name;unit_price;count\nBo;1,5;1\nCy;2,5;1\nDi;2.5;1\n", "line 4: .*with a decimal comma"),
        ("named", CLEAN.encode("cp1252"), 'line 2 is not utf-8 text; .*charset="cp1252"'),
        ("named", CLEAN.encode("utf-16-le"), 'line 1 holds a NUL.*charset="utf-16-le"'),
        ("named", CLEAN.replace("count", "number"), "no column 'count'; the columns are 'name', 'unit_price', 'num"),
        ("named", "name,unit_price,count,count\na,1,2,3\n", "columns 3 and 4 are both named 'count'"),
        ("named", "name,unit_price,count,sign\na,1,2,+\n", "column 'sign' is an option"),
        ("named", "name,unit_price,count\n", "a header and no rows"),
        ("named", "\n,,\n", "no column"),
        ("cased", "x,y\n1,5\n", "no column 'X'"),
        ("text", "good film\nbad film\n", "'good film' may be a header or a row; head the column with 'text'"),
        ("text", "id,review\n1,good\n2,text\n3,bad\n", "no column 'text'; the columns are 'id', 'review'"),
        ("text", "id,kind,body\na,image,hello\nb,text,bye\nc,image,x\n", "no column 'text'"),
        ("text", "hello\nworld\ntext\nmore\n", "'hello' may be a header or a row"),
        ("unnamed", "NA,NA,NA\n4,5,6\n", "NaN"),
        ("unnamed", "0,1,2\n3,4,5\n", "line 1: '0,1,2' may be a header or a row"),
        ("unnamed", "1,?,3\n4,5,6\n", "line 1: column '2': expected a number"),
        ("unnamed", "1\n4,5,6\n7,8,9\n", "line 1: expected 3 cells, got 1"),
        ("unnamed", "id,a,b,c\n1,2,3,4\n", "takes 3 values a row, got 4"),
    ],
    ids=lambda value: ascii(value)[-40:],
)
def test_a_file_that_cannot_be_read_for_sure_is_refused_with_the_cause(server, model, body, message):
    reply = post(server, model, body)
    assert reply.status == 400
    assert re.search(message, reply.error), reply.error


def test_the_content_type_settles_what_the_file_cannot(server):
    assert answers(server, "named", CLEAN.encode("cp1252"), "text/csv; charset=windows-1252") == ANSWERS
    assert answers(server, "named", CLEAN.encode("utf-8-sig"), "text/csv; charset=windows-1252") == ANSWERS
    assert answers(server, "number", "x;y\n1.234;1\n", 'text/csv; decimal=","') == [1234]
    assert answers(server, "number", "x;y\n1.234;1\n", "text/csv; decimal=.") == [1.234]


@pytest.mark.parametrize("setting", ["charset=nonesuch", "charset=hex", "charset=utf-7", "charset=idna", "decimal=x"])
def test_a_setting_that_does_not_fit_is_the_callers_error(server, setting):
    assert post(server, "text", "text\n+2AA-\n", f"text/csv; {setting}").status == 400


def test_a_body_that_curl_labels_as_a_form_is_read_and_takes_options_from_the_query(server):
    got = answers(server, "named", CLEAN, "application/x-www-form-urlencoded", "?sign=!")
    assert got == [f"!{each}" for each in ANSWERS]


def test_a_body_can_be_a_job(server):
    assert server.request("PUT", "/v1/models/named/jobs/a", CLEAN.encode(), {"Content-Type": "text/csv"}).status == 202
    assert server.get("/v1/models/named/jobs/a?wait=60").json["result"] == {"predictions": ANSWERS}


def test_a_cell_never_names_a_file_of_the_servers(server, tmp_path):
    (path := tmp_path / "a.ppm").write_bytes(b"P5 1 1 255 a")
    assert answers(server, "picture", f"image,n\n{base64.b64encode(path.read_bytes()).decode()},1\n") == [12]
    for cell in (path, f"@{path}", path.as_uri()):
        assert post(server, "picture", f"image,n\n{cell},1\n").status in (400, 403)


def test_a_wide_header_over_empty_and_short_lines_takes_no_memory_for_them(server):
    assert answers(server, "text", "text" + "," * 60_000 + "\n" * 500_000 + "a\n" * 20) == ["a"] * 20


def test_a_body_of_several_blocks_is_answered_in_order(server):
    texts = [f"{row}\n{'x' * 10_000}" for row in range(500)]
    assert answers(server, "text", "text,n\n" + "".join(f'"{text}",1\n' for text in texts)) == texts


@given(st.lists(st.lists(st.text('a,"\n;é', max_size=6), max_size=3), max_size=12), st.integers(4, 40))
def test_rows_and_their_lines_are_the_same_wherever_a_block_ends(rows, size):
    text, expected, found = io.StringIO(), {}, {}
    text.write("x,y\nfirst,row\n")
    last_filled = max((index for index, cells in enumerate(rows) if "".join(cells).strip()), default=-1)
    for index, cells in enumerate(rows):
        line = text.getvalue().count("\n") + 1
        if "".join(cells).strip():
            expected[line] = cells if len(cells) == 2 else None
        elif len(cells) > 1 and index < last_filled:
            expected[line] = cells if len(cells) == 2 else ["", ""]
        csv.writer(text, lineterminator="\n").writerow(cells)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reader, "_BLOCK", size)
        file = io.BufferedReader(io.BytesIO(text.getvalue().encode()))
        blocks = list(reader.CsvFile(file, reader.Dialect("{} {}".format), Expected({"x", "y"})).blocks())
    for table, lines, malformed_rows, _ in blocks:
        found |= zip(lines.tolist(), ([*row.values()] for row in table.to_pylist()), strict=True)
        found |= {misfit.line: None for misfit in malformed_rows}
    assert found == {2: ["first", "row"], **expected}
    assert [block.is_last for block in blocks] == [False] * (len(blocks) - 1) + [True]
