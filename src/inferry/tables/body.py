"""Reads a request body that is CSV or a workbook. One bad row fails the whole request, and the first is reported."""

import dataclasses
import io
from collections.abc import Sequence
from typing import IO, cast

import numpy as np
import pyarrow as pa

from inferry.core.binding import bind, reshape_rows
from inferry.core.errors import InvalidInput, TooLarge, show
from inferry.core.request import Request
from inferry.core.signature import Signature
from inferry.core.spelling import DATE_ORDERS
from inferry.core.tensors import Buffer
from inferry.tables import workbook
from inferry.tables.columns import Converter
from inferry.tables.csv import CsvFile, Dialect
from inferry.tables.layout import Names, expected_of
from inferry.tables.record_columns import map_columns_and_keys
from inferry.tables.records import Block
from inferry.wire.forms import header_parameter
from inferry.wire.json import MAX_VALUES

#: The limit on a workbook's uncompressed size.
_MAX_WORKBOOK_BYTES = 256 << 20


def read(body: Buffer, content_type: bytes, signature: Signature) -> Request:
    dialect = _dialect_of(content_type)
    file = open_table(body, dialect, signature)
    names = Names(file.names, file.start.written_names)
    sources = map_columns_and_keys(signature, names, None, file.start.header)
    block = _read_all(file)
    inputs, errors = Converter(signature, sources, names, dialect, file.start).convert(block)
    if bad := [misfit[:2] for misfit in block.malformed_rows] + [
        (block.lines[row], cause) for row, cause in errors.items()
    ]:
        raise InvalidInput("line {}: {}".format(*min(bad)))
    if not len(block.table):
        raise InvalidInput("the CSV has a header and no rows; curl -d removes line breaks, so use --data-binary")
    inputs |= {field.name: reshape_rows(inputs[field.name], field) for field, *_ in sources if field.name in inputs}
    return Request(bind(signature, inputs), lines=block.lines)


def open_table(body: Buffer, dialect: Dialect, signature: Signature) -> CsvFile:
    """A workbook is converted to CSV first."""
    text = io.BytesIO(body)
    if body[:4] == workbook.OLD_WORKBOOK_SIGNATURE:
        raise InvalidInput("it is an .xls workbook, or has a password; save it as .xlsx or CSV")
    if body[:4] == workbook.ZIP_SIGNATURE:
        source, text = text, io.BytesIO()
        workbook.write_as_csv(source, text, dialect, max_cells=MAX_VALUES, max_bytes=_MAX_WORKBOOK_BYTES)
        dialect = dataclasses.replace(dialect, encoding=None, delimiter=",")
    return CsvFile(cast(IO[bytes], io.BufferedReader(text)), dialect, expected_of(signature, None))


def _dialect_of(content_type: bytes) -> Dialect:
    charset, decimal, dates, sheet = (
        header_parameter(content_type, name, "utf-8") or None for name in ("charset", "decimal", "dates", "sheet")
    )
    if decimal not in (None, ".", ","):
        raise InvalidInput(f'Content-Type: expected decimal="," or decimal=".", got {show(decimal)}')
    if dates not in (None, *DATE_ORDERS):
        raise InvalidInput(f"Content-Type: expected dates=dmy or dates=mdy, got {show(dates)}")
    return Dialect(_as_header_advice, charset, None, decimal, dates, sheet)


def _read_all(file: CsvFile) -> Block:
    """Return all rows as one block, so that a column's type and date order are inferred from all of its cells."""
    blocks, cells = [], 0
    for block in file.blocks():
        if (cells := cells + len(block.table) * len(file.names)) > MAX_VALUES:
            raise TooLarge(f"the CSV has over {MAX_VALUES} cells; send it in parts, as inferry batch does")
        blocks.append(block)
        if block.malformed_rows:  # No later row can be the first bad one.
            break
    return joined(blocks)


def joined(blocks: Sequence[Block]) -> Block:
    table, lines = pa.concat_tables([each.table for each in blocks]), np.concatenate([each.lines for each in blocks])
    return Block(table, lines, [row for each in blocks for row in each.malformed_rows], blocks[-1].is_last)


def _as_header_advice(setting: str, value: str) -> str:
    return f"""the header 'Content-Type: text/csv; {"charset" if setting == "encoding" else setting}="{value}"'"""
