"""A request whose body is CSV. It is answered whole or not at all, so its first bad row is the error."""

import io

from inferry.core.binding import bind, fit_rows
from inferry.core.errors import InvalidInput, TooLarge, show
from inferry.core.request import Request
from inferry.core.signature import Signature
from inferry.core.tensors import Buffer
from inferry.tables.cells import Numbers
from inferry.tables.columns import Converter, join
from inferry.tables.csv import CsvFile, Dialect
from inferry.tables.layout import Names, expected_names, lay_out
from inferry.wire.forms import header_parameter
from inferry.wire.json import MAX_VALUES


def read(body: Buffer, content_type: bytes, signature: Signature) -> Request:
    charset, decimal = (header_parameter(content_type, name, "latin-1") or None for name in ("charset", "decimal"))
    if decimal not in (None, ".", ","):
        raise InvalidInput(f'Content-Type: expected decimal="," or decimal=".", got {show(decimal)}')
    dialect = Dialect(_spell, charset, None, decimal)
    file = CsvFile(io.BufferedReader(io.BytesIO(body)), dialect, expected_names(signature, None))
    sources = lay_out(signature, Names(file.names), None, file.start.header)
    converter = Converter(sources, file.names, Numbers(dialect, file.start.delimiter), typed=False)
    blocks, cells = [], 0
    for table, lines, misfits in file.blocks():
        if (cells := cells + len(table) * len(file.names)) > MAX_VALUES:
            raise TooLarge(f"the CSV has over {MAX_VALUES} cells; send it in parts, as inferry batch does")
        inputs, faults = converter.convert(table, lines)
        if bad := [misfit[:2] for misfit in misfits] + [(lines[row], cause) for row, cause in faults.items()]:
            raise InvalidInput("line {}: {}".format(*min(bad)))
        blocks += [inputs] * bool(len(table))
    if not blocks:
        raise InvalidInput("the CSV has a header and no rows")
    columns = {field.name: fit_rows(join([block[field.name] for block in blocks]), field) for field, _ in sources}
    return Request(bind(signature, columns))


def _spell(setting: str, value: str) -> str:
    return f"""the header 'Content-Type: text/csv; {"charset" if setting == "encoding" else setting}="{value}"'"""
