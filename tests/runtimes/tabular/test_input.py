"""Rows as people have them give a tabular model's own answers, or a message that names the cause."""

import datetime
import io
import json
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from support.server import run_inferry, serve, write_files
from support.tables import assert_same, save

import inferry
from inferry.core import spelling
from inferry.core.tensors import BadValue
from inferry.tables.cells import MISSING_MARKERS

HOMES = pd.DataFrame(
    {
        "id": ["007", "b", "c", "d", "e", "f"],
        "price": [1250.5, 980, np.nan, 15000, 42.25, 3100],
        "fence": ["wood", np.nan, "wire", np.nan, "wood", "none"],
        "sold": pd.to_datetime(["2024-03-25", "2024-04-03"] * 3),
    }
)
TARGET = [110, 220, 350, 420, 510, 650]


def pipeline(texts, numbers, *more):
    encoder = make_pipeline(SimpleImputer(strategy="constant"), OneHotEncoder(handle_unknown="ignore"))
    return make_pipeline(make_column_transformer((encoder, texts), (SimpleImputer(), numbers), *more), Ridge())


MODEL = pipeline(["fence"], ["price"], (OneHotEncoder(handle_unknown="ignore"), ["sold"])).fit(HOMES, TARGET)
EXPECTED = MODEL.predict(HOMES)
CLEAN = HOMES.to_csv(index=False)
STRICT = LinearRegression().fit(pd.DataFrame({"a": [0, 1, 0], "b": [0, 0, 1]}), [0, 1, 10])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_files(
        tmp_path_factory.mktemp("models"), {"plain.py": "def predict(x: float) -> float:\n    return x"}
    )
    write_files(folder, {"parts.toml": "max_batch_size = 2"})
    for name, model in {"homes": MODEL, "strict": STRICT, "parts": STRICT}.items():
        save(model, folder / f"{name}.joblib")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with serve(folder) as server:
        yield server


def post(server, body, content_type="application/x-www-form-urlencoded", model="homes"):
    data = body.encode() if isinstance(body, str) else body
    return server.post(f"/v1/models/{model}:predict", data, {"Content-Type": content_type})


def answers(reply):
    assert reply.status == 200, reply.body
    return np.array(reply.json["predictions"])


def workbook(rows, before=()):
    book = openpyxl.Workbook()
    for name in before:
        book.create_sheet(name, 0).append(["notes"])
    for row in rows:
        book["Sheet"].append([None if pd.isna(cell) else cell for cell in row])
    book.save(file := io.BytesIO())
    return file.getvalue()


SHEET = [list(HOMES.columns), *HOMES.to_numpy().tolist()]


def test_the_missing_markers_are_those_of_pandas():
    assert pd._libs.parsers.STR_NA_VALUES == MISSING_MARKERS


@pytest.mark.parametrize("marker", sorted(MISSING_MARKERS - {""}))
def test_each_marker_is_missing_among_categories_and_among_numbers(server, marker):
    assert_same(answers(post(server, HOMES.to_csv(index=False, na_rep=marker))), EXPECTED)


def test_a_marker_that_the_model_knows_is_a_category_and_free_text_stays_text(load):
    table = pd.DataFrame({"country": ["NA", np.nan, "DE", "None"], "note": ["NA", "null", "", "None"], "n": 1.0})
    model = pipeline(["country"], ["n"], (CountVectorizer(), "note")).fit(table, TARGET[:4])
    assert_same(load(model).csv("country,note,n\nNA,NA,1\nN/A,null,1\nDE,,1\nNone,None,1\n"), model.predict(table))


@pytest.mark.parametrize("text", ["NA", "None", "", " wood"])
def test_a_json_string_is_taken_as_it_is(server, text):
    row = {"price": 1.0, "fence": text, "sold": "2024-03-25"}
    expected = MODEL.predict(pd.DataFrame([row]).assign(id="", sold=HOMES.sold[0]))
    assert_same(answers(server.predict("homes", [row])), expected)
    with inferry.Client(server.http) as client:
        assert_same(client.model("homes").predict(pd.DataFrame([row]))["predict"], expected)


SPACED = "age, work\n30, Private\n40, State\n50, NA\n60, Private\n"


@pytest.mark.parametrize("trained_on", [SPACED, SPACED.replace(", ", ",")], ids=["spaced", "plain"])
@pytest.mark.parametrize("sent", [SPACED, SPACED.replace(", ", ","), SPACED.replace(", ", " , ")], ids=ascii)
def test_cells_and_names_are_matched_whatever_the_space_around_them(load, trained_on, sent):
    table = pd.read_csv(io.StringIO(trained_on))
    model = pipeline([table.columns[1]], ["age"]).fit(table, TARGET[:4])
    loaded = load(model)
    assert_same(loaded.csv(sent), model.predict(table))
    assert_same(loaded.json([{"age ": 30, "work": table.iloc[0, 1]}]), model.predict(table[:1]))


def test_an_exact_match_comes_first_and_an_ambiguous_one_is_refused(load):
    table = pd.DataFrame({"n": [1.0, 2, 3], " n": [5.0, 1, 9], "work": [" a", "a ", "b"]})
    model = pipeline(["work"], ["n", " n"]).fit(table, TARGET[:3])
    assert_same(load(model).csv(table.to_csv(index=False)), model.predict(table))
    with pytest.raises(inferry.InvalidInput, match="line 2: column 'work': 'a' may be the category ' a' or 'a '"):
        load(model).csv("n, n,work\n1,2,a\n")


def test_a_model_that_was_trained_with_a_saved_index_gets_that_column(load):
    table = pd.read_csv(io.StringIO(text := HOMES[["price"]].fillna(0).to_csv()))
    model = Ridge().fit(table, TARGET)
    assert_same(load(model).csv(text), model.predict(table))


@pytest.mark.parametrize("empty", [",,,", ",", '"","","",""'])
def test_a_row_of_empty_cells_keeps_its_place_unless_it_trails(server, empty):
    header, first, *rest = CLEAN.splitlines()
    text = "\n".join([header, empty, first, "", empty, *rest, empty, "", empty])
    assert_same(answers(post(server, text)), MODEL.predict(HOMES.reindex([9, 0, 9, 1, 2, 3, 4, 5])))


@pytest.mark.parametrize(
    "prices",
    [
        ["$1,250.50", "$980", "", "$15,000", "$42.25", " $ 3,100.00 "],
        ["1.250,50 €", "980 €", "", "15.000 €", "42,25 €", "3 100,00 €"],
    ],
    ids=["dollars", "euros"],
)
@pytest.mark.parametrize(
    "days", [("03/25/2024", "4/3/2024"), ("25.03.2024", "03.04.2024"), ("25 Mar 2024", "April 3, 2024")]
)
def test_amounts_and_dates_are_read_as_people_write_them(server, prices, days):
    assert_same(answers(post(server, HOMES.assign(price=prices, sold=days * 3).to_csv(index=False))), EXPECTED)


@pytest.mark.parametrize(
    ("column", "cells", "message"),
    [
        ("price", ["12%", "1"], "line 2: column 'price': '12%' could be 12 or 0.12"),
        ("price", ["$1.50", "€2.50"], "line 3: column 'price': expected an amount in $"),
        ("sold", ["03/04/2024", "05/05/2024"], "line 2: '03/04/2024' may begin with the day or with the month; give"),
        ("sold", ["25/03/2024", "03/04/2024", "03/26/2024"], "line 3: '03/04/2024' may begin with the day"),
        ("sold", ["2024-03-25", "03/25/24"], "line 3: column 'sold': '03/25/24' does not show its century"),
        ("sold", ["2024-03-25", "31/02/2024"], "line 3: column 'sold': expected a date"),
    ],
)
def test_a_cell_that_could_mean_two_things_is_refused(server, column, cells, message):
    reply = post(server, HOMES[: len(cells)].assign(**{column: cells}).to_csv(index=False))
    assert reply.status == 400
    assert message in reply.error


def test_the_content_type_settles_the_order_of_dates(server):
    for order, day in (("dmy", "03/04/2024"), ("mdy", "04/03/2024")):
        text = HOMES[1:2].assign(sold=day).to_csv(index=False)
        assert_same(answers(post(server, text, f"text/csv; dates={order}")), EXPECTED[1:2])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("3/25/2024 1:05 PM", "2024-03-25T13:05:00"),
        ("25-Mar-2024 00:30:15", "2024-03-25T00:30:15"),
        ("2024/3/5 12:00 am", "2024-03-05T00:00:00"),
        ("March 1st, 2024", "2024-03-01T00:00:00"),
        ("5.5.2024", "2024-05-05T00:00:00"),
    ],
)
def test_other_spellings_of_dates(text, expected):
    assert spelling.read_date(text, None) == expected


@pytest.mark.parametrize(("text", "expected"), [("-$5", -5), ("($1,200.00)", -1200), ("£0.5", 0.5), ("1e3", 1000)])
def test_other_spellings_of_numbers(text, expected):
    assert spelling.read_number(text) == expected


@pytest.mark.parametrize(
    "text", ["1$2", "$", "$$1", "(5)", "1,250", "€1.250", "1,250 €", "1,5", "NA", "nan", "", "1_000", "0x10", "5 kg"]
)
def test_text_that_is_no_certain_number(text):
    with pytest.raises(BadValue):
        spelling.read_number(text)


@pytest.mark.parametrize(
    ("closing", "name"),
    [
        ("Total,20372.75,,", "'Total'"),
        ("GRAND TOTAL:,999,,", "'GRAND TOTAL:'"),
        (",20372.75,Summe,", "'Summe'"),
        ("Total,,,", "'Total'"),
        ("**Total**,1,all fences,", "'**Total**'"),
        ("Q1 total,20372.75,,", "'Q1 total'"),
        ("Avg,4074.55,,", "'Avg'"),
        ("Everything,20372.75,,", "its numbers are the sums"),
        (",20372.75,,", "its numbers are the sums"),
        (",,,\nTotal,20372.75,,\nAverage,4074.55,,\n,,,", "'Total'"),
    ],
)
def test_a_closing_row_of_totals_is_refused_by_name(server, closing, name):
    reply = post(server, CLEAN + closing)
    assert reply.status == 400
    assert f"this is a row of totals ({name}" in reply.error


def test_a_last_record_that_only_resembles_totals_is_scored(server):
    for closing in ("Total,12.5,wood,2024-03-25", "g,20372.75,wood,2024-03-25", ",12.5,,"):
        assert len(answers(post(server, CLEAN + closing))) == 7
    assert len(answers(post(server, "a,b\n1,2\n2,4\n3,6\n", model="strict"))) == 3


def test_json_may_have_numbers_as_strings_and_extra_keys(server):
    rows = [
        {"price": "$1,250.50", "fence": "wood", "sold": "03/25/2024", "customer_id": 17},
        {"price": "980", "fence": None, "sold": "04/03/2024", "id": {"any": "thing"}},
        {"fence": "wire", "sold": "2024-03-25"},
    ]
    assert_same(answers(server.predict("homes", rows)), EXPECTED[:3])
    assert_same(answers(server.predict("strict", [["1", 2], [0, "1.5"]])), np.array([21.0, 15]))


@pytest.mark.parametrize(
    ("model", "rows", "message"),
    [
        ("strict", [{"a": 1, "bb": 2}], "input 'bb', while the model's column 'b' is absent; did you mean 'b'?"),
        ("strict", [{"a": 1, "b": 2}, {"a": 1, "id": 1, "B": 2}], "instance 1: unexpected inference input 'B'"),
        ("strict", [{"aa": 1}], "input 'aa', while the model's column 'a' is absent"),
        ("strict", [{"a": 1}], "missing input 'b'"),
        ("strict", [{"a": 1, "b": "NA"}], "input 'b': expected a number, got 'NA'"),
        ("strict", [{"a": 1, "b": "12%"}], "input 'b': '12%' could be 12 or 0.12"),
        ("homes", [{"price": 1, "fence": "wood", "sold": "03/04/2024"}], "may begin with the day or with the month"),
        ("plain", [{"x": 1, "customer_id": 17}], "unexpected inference input 'customer_id'"),
        ("plain", [{"x": "1"}], "expected a number"),
    ],
)
def test_json_that_may_be_a_mistake_is_refused(server, model, rows, message):
    reply = server.predict(model, rows)
    assert reply.status == 400
    assert message in reply.error


def test_tensors_stay_strict(server):
    def infer(**columns):
        inputs = [
            {"name": name, "datatype": kind, "shape": [1], "data": [value]} for name, (kind, value) in columns.items()
        ]
        return server.post("/v2/models/strict/infer", {"inputs": inputs}).status

    assert infer(a=("FP64", 1), b=("FP64", 1)) == 200
    assert infer(a=("FP64", 1), b=("FP64", "1")) == infer(a=("FP64", 1), b=("BYTES", "1")) == 400
    assert infer(a=("FP64", 1), b=("FP64", 1), customer_id=("FP64", 1)) == 400


@pytest.mark.parametrize("model", ["strict", "parts"])
def test_a_row_that_the_estimator_refuses_is_named_with_its_column(server, model):
    cause = "input 'b': the value is missing"
    assert f"instance 3: {cause}" in server.predict(model, [[1, 2], [1, 2], [1, 2], [1, None], [None, 2]]).error
    assert f"line 6: {cause}" in post(server, "a,b\n1,2\n\n3,4\n5,6\n7,NA\n", model=model).error
    inputs = [
        {"name": name, "datatype": "FP64", "shape": [1], "data": [value]} for name, value in (("a", 1), ("b", None))
    ]
    reply = server.post(f"/v2/models/{model}/infer", {"inputs": inputs})
    assert (reply.status, cause in reply.error) == (400, True)


@pytest.mark.parametrize("row", ["007,1250.5,wood,2024-03-25", "1250.5;wood;2024-03-25\n", ",1250.5,wood,03/25/2024"])
def test_one_row_needs_no_header(server, row):
    assert_same(answers(post(server, row)), EXPECTED[:1])


def test_one_row_of_only_categories_needs_no_header(load):
    table = pd.DataFrame({"colour": ["red", "blue"], "size": ["S", "L"]})
    model = make_pipeline(OneHotEncoder(), Ridge()).fit(table, [1, 2])
    assert_same(load(model).csv("blue,L"), model.predict(table[1:]))


@pytest.mark.parametrize("file", [CLEAN.encode(), workbook(SHEET)], ids=["csv", "xlsx"])
def test_a_file_may_be_the_one_part_of_a_form(server, file):
    head = b'--e\r\nContent-Disposition: form-data; name="file"; filename="rows"\r\n\r\n'
    assert_same(answers(post(server, head + file + b"\r\n--e--\r\n", "multipart/form-data; boundary=e")), EXPECTED)


def test_a_workbook_is_read_like_a_csv_file(server):
    titled = workbook([["Sales of May"], [], *SHEET, [None] * 4, [None] * 4])
    assert_same(answers(post(server, titled)), EXPECTED)
    assert "line 8: this is a row of totals" in post(server, workbook([*SHEET, ["Total", 20372.75]])).error
    second = workbook(SHEET, before=["About"])
    assert "no column 'price'" in post(server, second).error
    assert_same(answers(post(server, second, "application/octet-stream; sheet=Sheet")), EXPECTED)
    precise = workbook([["a", "b"], [0.1234567890123456, 1.234]])
    assert answers(post(server, precise, model="strict")) == pytest.approx(12.4634567890123456, rel=1e-15)


def test_a_workbook_that_is_damaged_or_unpacks_to_too_much_is_refused(server):
    assert "no readable .xlsx workbook" in post(server, workbook(SHEET)[:900]).error
    book = openpyxl.Workbook()
    book.active["XFD1"], book.active["XFD1048576"] = "a", 1
    book.save(file := io.BytesIO())
    assert post(server, file.getvalue()).status == 413
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("xl/sharedStrings.xml", bytes(257 << 20))
    assert post(server, file.getvalue()).status == 413


def scored(folder, tmp_path, name, content, *flags):
    write_files(tmp_path, {name: content})
    ended = run_inferry("batch", folder / "homes.joblib", tmp_path / name, "-o", tmp_path / "out.csv", *flags)
    rejects = pd.read_csv(tmp_path / "out.rejects.csv") if ended.returncode == 3 else None
    assert ended.returncode in (0, 3), ended.stderr
    return pd.read_csv(tmp_path / "out.csv", dtype={"id": str}), rejects


def test_inferry_batch_scores_a_workbook_and_rejects_its_totals(folder, tmp_path):
    scores, rejects = scored(
        folder,
        tmp_path,
        "in.xlsx",
        workbook([*SHEET, ["Total", 20372.75]], ["About"]),
        "--keep",
        "id",
        "--sheet",
        "Sheet",
    )
    assert scores.id.tolist() == HOMES.id.tolist()
    assert_same(scores.predict.to_numpy(), EXPECTED)
    assert rejects.line.tolist() == [8]
    assert "row of totals" in rejects.cause[0]


def test_inferry_batch_reads_json_lines_by_the_rules_for_json(folder, tmp_path):
    rows = [
        {"price": "1250.5", "fence": "wood", "sold": "2024-03-25", "customer_id": 1},
        {"price": 980, "fense": "wood", "sold": "2024-04-03"},
        {"price": 980, "sold": datetime.date(2024, 4, 3).isoformat()},
    ]
    scores, rejects = scored(folder, tmp_path, "in.jsonl", "\n".join(map(json.dumps, rows)))
    assert_same(scores.predict.to_numpy(), EXPECTED[:2])
    assert "did you mean 'fence'" in rejects.cause[0]


def test_inferry_batch_points_out_a_category_in_another_letter_case(folder, tmp_path):
    shouted = HOMES.assign(fence=HOMES["fence"].str.upper())
    write_files(tmp_path, {"homes.csv": shouted.to_csv(index=False)})
    done = run_inferry("batch", folder / "homes.joblib", tmp_path / "homes.csv", "-o", tmp_path / "scores.csv")
    assert "the model knows 'wood', and takes 'WOOD' for an unknown category" in done.stderr
    assert_same(pd.read_csv(tmp_path / "scores.csv")["predict"].to_numpy(), MODEL.predict(shouted))


def test_totals_are_recognised_by_a_column_that_the_model_does_not_read(server):
    reply = post(server, "name,a,b,price\nx,1,0,10\ny,0,1,20\nTotal,,,30\n", model="strict")
    assert (reply.status, "row of totals ('Total')" in reply.error) == (400, True)


def test_euros_with_three_digits_after_a_point_are_ambiguous(server):
    reply = post(server, "a,b\n€1.250,0\n€80,1\n", model="strict")
    assert (reply.status, "decimal mark or a thousands separator" in reply.error) == (400, True)
