"""CSV, workbooks, numbers and dates, as `inferry batch` and a request's body read it."""

import contextlib
import csv
import datetime
import io
import zipfile
from unittest import mock

import openpyxl

from fuzz.registry import target
from inferry.core import spelling
from inferry.core.errors import Error
from inferry.core.signature import DATETIME, Field, Signature
from inferry.core.tensors import BadValue
from inferry.engine.requests.validation import RequestValidator
from inferry.tables import body
from inferry.tables import csv as reader
from inferry.tables.layout import Expected

_FEATURES = Field("features", "features", "FP64", (-1, 2))
_SIGNATURES = [
    Signature("predict", (_FEATURES,), (), features=_FEATURES),
    Signature("predict", (Field("x", "text", "BYTES", (-1,)), Field("y", "scalar", "INT8", (-1,))), ()),
    Signature("predict", (Field("x", "json", "BYTES", (-1,), schema={}), Field("y", "scalar", "BOOL", (-1,))), ()),
    Signature("predict", (Field("x"),), ()),
    Signature("predict", (), (), open_inputs=True),
    Signature("predict", (), (), open_inputs=True, tabular=True),
    Signature(
        "predict",
        (
            Field("x", "category", "BYTES", (-1,), nullable=True, categories=("a", " a", "NA")),
            Field("y", "scalar", "FP64", (-1,), nullable=True),
        ),
        (),
        tabular=True,
    ),
    Signature(
        "predict",
        (Field("x", "text", "BYTES", (-1,), nullable=True, schema=DATETIME), Field("y", "scalar", None, (-1,))),
        (),
        tabular=True,
    ),
]
_SHEET = "xl/worksheets/sheet1.xml"


def _workbook_parts():
    book, file = openpyxl.Workbook(), io.BytesIO()
    for row in (["x", "y"], [datetime.date(2024, 3, 25), 1.5], [None, True], ["#N/A", "=1+1"]):
        book.active.append(row)
    book.save(file)
    with zipfile.ZipFile(file) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


_WORKBOOK_PARTS = _workbook_parts()


@target(
    b'text/csv\nx,y\n"a\n\nb",1\n\n"[1,2]",true\n',
    b"text/csv; charset=cp1252\nTitle\r\n\r\nX; Y;\r\n1.234,5; \xe9;\r\n2,5; 3\r\n",
    b'text/csv; decimal=","\n\xef\xbb\xbf1,5\t2\nnan\t1e3\n',
    b'text/csv; dates=dmy\nx,y\n03/04/2024,"$1,250.50"\n,\nNA,01234\nTotal,2484.5\n',
)
def csv_body(data):
    content_type, _, text = data.partition(b"\n")
    for signature in _SIGNATURES:
        with contextlib.suppress(Error):
            RequestValidator(signature).validate(body.read(text, content_type, signature))


@target(_WORKBOOK_PARTS[_SHEET])
def workbook_body(data):
    """The data is the sheet's XML, since a changed byte of the archive would only fail its checksum."""
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in (_WORKBOOK_PARTS | {_SHEET: data}).items():
            archive.writestr(name, content)
    with mock.patch.object(body, "MAX_VALUES", 10_000):
        csv_body(b"application/octet-stream\n" + file.getvalue())


@target(b"$1,250.50", b"(1.250,5 \xe2\x82\xac)", b"1e3", b"12%")
def written_number(data):
    """Also, what Python reads as a number is read as the same number or refused."""
    text = data.decode(errors="replace")
    for mark, whole in ((None, False), (".", True), (",", False)):
        with contextlib.suppress(BadValue):
            number = spelling.read_number(text, mark, whole=whole)
            with contextlib.suppress(ValueError):
                assert mark == "," or float(number) == float(text)


@target(b"25.03.2024 1:05 pm", b"March 3rd, 2024", b"2024/3/4 10:00:00.5+01:00", b"03/04/2024")
def written_date(data):
    """Also, the result is an ISO date."""
    for order in (None, *spelling.DATE_ORDERS):
        try:
            date = spelling.read_date(data.decode(errors="replace"), order)
        except BadValue:
            continue
        datetime.datetime.fromisoformat(date)


@target(b'a,"b\n\nc"\n\n1,2,3\n"d""",e\n', b"\xef\xbb\xbf\n,\na\rb,c")
def csv_rows(data):
    """Also, wherever the blocks end, the rows and their lines are those that Python's own reader finds."""
    text = b"x,y\n" + data
    with mock.patch.object(reader, "_BLOCK", 16):
        file = reader.CsvFile(
            io.BufferedReader(io.BytesIO(text)), reader.Dialect("{} {}".format, None, ","), Expected("xy")
        )
        found = {}
        for table, lines, malformed_rows, _ in file.blocks():
            found |= zip(lines.tolist(), ([*row.values()] for row in table.to_pylist()), strict=True)
            found |= {misfit.line: None for misfit in malformed_rows}
    if file.start.names == ["x", "y"] and file.start.skipped == 1 and not file.start.spaced:
        rows, line, expected = csv.reader(io.StringIO(data.decode(), None)), 2, {}
        for cells in rows:
            if "".join(cells).strip():
                expected[line] = cells if len(cells) == 2 else None
            line = rows.line_num + 2
        assert expected.items() <= found.items()
        assert not any("".join(found[line] or "?").strip() for line in found.keys() - expected.keys())
