"""Reads a sheet of an .xlsx workbook as CSV, so that both follow the same rules.

openpyxl is the reader that `pandas.read_excel` uses. It streams a sheet, whereas readers that load a sheet's whole
range can be made to allocate billions of cells by a tiny file.
"""

import contextlib
import csv
import datetime
import io
import warnings
import zipfile
from collections.abc import Iterator
from typing import IO, Any

from inferry.core.errors import InvalidInput, TooLarge, Unsupported, show, suggest
from inferry.tables.csv import Dialect

ZIP_SIGNATURE = b"PK\x03\x04"
OLD_WORKBOOK_SIGNATURE = b"\xd0\xcf\x11\xe0"


def write_as_csv(
    workbook: IO[bytes], target: IO[bytes], dialect: Dialect, *, max_cells: float, max_bytes: float
) -> None:
    """Write the chosen sheet, or else the first visible one, with commas between the cells."""
    text = io.TextIOWrapper(target, "utf-8", newline="")
    writer, cells = csv.writer(text, lineterminator="\n"), 0
    with _open_sheet(workbook, dialect, max_bytes) as sheet:
        width = 0
        for row in sheet.iter_rows(values_only=True):
            filled = max((index + 1 for index, cell in enumerate(row) if cell is not None), default=0)
            width = max(width, filled)
            if (cells := cells + max(len(row), width, 1)) > max_cells or target.tell() > max_bytes:
                raise TooLarge("the sheet is too large for one request; send it in parts, as inferry batch does")
            writer.writerow([*(_cell_text(cell, dialect) for cell in row[:filled]), *[""] * (width - filled)])
    text.detach()
    target.seek(0)


@contextlib.contextmanager
def _open_sheet(file: IO[bytes], dialect: Dialect, max_bytes: float) -> Iterator[Any]:
    try:
        import openpyxl
    except ModuleNotFoundError:
        raise Unsupported("a workbook needs openpyxl; run: pip install 'inferry[batch]'") from None
    try:
        with zipfile.ZipFile(file) as archive:
            if sum(member.file_size for member in archive.infolist()) > max_bytes:
                raise TooLarge("the workbook is too large for one request; send it in parts, as inferry batch does")
        warnings.filterwarnings("ignore", module="openpyxl")  # openpyxl warns of each style or extension it skips.
        with contextlib.closing(openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)) as book:
            yield _choose_sheet(book.worksheets, dialect)
    except (InvalidInput, TooLarge, OSError):
        raise
    except Exception as error:  # A damaged file can make openpyxl raise any exception.
        raise InvalidInput(
            f"it is no readable .xlsx workbook ({type(error).__name__}); save it as .xlsx or CSV"
        ) from None


def _choose_sheet(sheets: list[Any], dialect: Dialect) -> Any:
    by_name = {sheet.title: sheet for sheet in sheets}
    visible = [sheet.title for sheet in sheets if sheet.sheet_state == "visible"] or list(by_name)
    name = visible[0] if dialect.sheet is None else dialect.sheet
    if name not in by_name:
        raise InvalidInput(f"there is no sheet {show(name)}; {suggest(name, by_name)}")
    if dialect.sheet is None and len(visible) > 1:
        dialect.note(
            "sheet", f"Only the first sheet, {show(name)}, is read. For another, give {dialect.spell('sheet', 'NAME')}."
        )
    by_name[name].reset_dimensions()  # Some programs record a range that leaves cells out.
    return by_name[name]


def _cell_text(cell: Any, dialect: Dialect) -> str:
    if isinstance(cell, float):
        return (
            str(int(cell))
            if cell.is_integer() and abs(cell) < 2**53
            else repr(cell).replace(".", dialect.decimal or ".")
        )
    if isinstance(cell, datetime.datetime):
        return str(cell.date() if cell.time() == datetime.time() else cell)
    return "" if cell is None else str(cell)
