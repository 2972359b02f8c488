"""CSV, as `inferry batch` and a request's body read it."""

import contextlib
import csv
import io
from unittest import mock

from fuzz.registry import target
from inferry.core.errors import Error
from inferry.core.signature import Field, Signature
from inferry.engine.checks import Checker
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
]


@target(
    b'text/csv\nx,y\n"a\n\nb",1\n\n"[1,2]",true\n',
    b"text/csv; charset=cp1252\nTitle\r\n\r\nX; Y;\r\n1.234,5; \xe9;\r\n2,5; 3\r\n",
    b'text/csv; decimal=","\n\xef\xbb\xbf1,5\t2\nnan\t1e3\n',
)
def csv_body(data):
    content_type, _, text = data.partition(b"\n")
    for signature in _SIGNATURES:
        with contextlib.suppress(Error):
            Checker(signature).check(body.read(text, content_type, signature))


@target(b'a,"b\n\nc"\n\n1,2,3\n"d""",e\n', b"\xef\xbb\xbf\n,\na\rb,c")
def csv_rows(data):
    """Also, wherever the blocks end, the rows and their lines are those that Python's own reader finds."""
    text = b"x,y\n" + data
    with mock.patch.object(reader, "_BLOCK", 16):
        file = reader.CsvFile(
            io.BufferedReader(io.BytesIO(text)), reader.Dialect("{} {}".format, None, ","), Expected("xy")
        )
        found = {}
        for table, lines, misfits, _ in file.blocks():
            found |= zip(lines.tolist(), ([*row.values()] for row in table.to_pylist()), strict=True)
            found |= {misfit.line: None for misfit in misfits}
    if file.start.names == ["x", "y"] and file.start.skipped == 1 and not file.start.spaced:
        rows, line, expected = csv.reader(io.StringIO(data.decode(), None)), 2, {}
        for cells in rows:
            if "".join(cells).strip():
                expected[line] = cells if len(cells) == 2 else None
            line = rows.line_num + 2
        assert expected.items() <= found.items()
        assert not any("".join(found[line] or "?").strip() for line in found.keys() - expected.keys())
