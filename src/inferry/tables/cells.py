"""Reads columns of text as numbers. A file has one decimal mark, which is never guessed."""

import math
import re
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from inferry.core import spelling
from inferry.core.errors import InvalidInput, show
from inferry.core.tensors import Array, BadValue, elements
from inferry.tables.csv import Dialect

#: This maps the index of each invalid row to the reason.
RowErrors = dict[int, str]

#: The cells that `pandas.read_csv` reads as missing values. Letter case matters: `none` is an ordinary word.
MISSING_MARKERS = frozenset(
    {"", "NA", "N/A", "n/a", "#N/A", "#N/A N/A", "#NA", "<NA>", "NULL", "null", "None", "NaN", "nan", "-NaN", "-nan"}
    | {"1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN"}
)
#: In a numeric column, the markers are missing values in any letter case.
_MISSING_LOWERCASE = frozenset(map(str.lower, MISSING_MARKERS))
_BOOLEANS = {"true": True, "false": False, "yes": True, "no": False, "1": True, "0": False}
_CURRENCY = rf"\s*[{spelling.CURRENCY_SIGNS}]\s*"
_CURRENCY_BYTES = re.compile(b"|".join(re.escape(sign.encode()) for sign in spelling.CURRENCY_SIGNS))
#: Where these signs come before an amount, a comma separates thousands.
_DOLLARS = rf"^\s*-?[{spelling.POINT_CURRENCIES}]\d{{1,3}},\d{{3}}\s*$"
_OTHER_CURRENCY = f"[{''.join(sign for sign in spelling.CURRENCY_SIGNS if sign not in spelling.POINT_CURRENCIES)}]"
#: A number such as 1,250 is ambiguous: the mark may be a thousands separator or a decimal mark.
_AMBIGUOUS = r"^\s*[-+]?[1-9]\d{{0,2}}[{}]\d{{3}}\s*$"
#: This matches a fraction, or a number in the millions, whose repeated separator cannot be the decimal mark.
_FRACTION = r"^\s*[-+]?([\d{other} ]*[{mark}]\d+([eE][-+]?\d+)?|[1-9]\d{{0,2}}([{other}]\d{{3}}){{2,}})\s*$"


class Numbers:
    """Parses the numeric columns of one file, and detects the file's decimal mark."""

    def __init__(self, dialect: Dialect, delimiter: str) -> None:
        self.dialect = dialect
        self._delimiter = delimiter
        self._mark = dialect.decimal
        #: The first currency sign that was seen in each column.
        self._currencies: dict[int, str] = {}

    @property
    def mark(self) -> str:
        return self._mark or "."

    def learn(self, columns: Iterable[Any], lines: Array) -> None:
        """Detect the decimal mark from the first block whose numeric columns show one."""
        if self._mark is not None:
            return
        written = [column for column in columns if re.search(b"[.,]", column.buffers()[2] or b"")]
        dollars = sum(_count(column, _DOLLARS) for column in written if _has_currency(column))
        marked = [pc.replace_substring_regex(each, _CURRENCY, "") if _has_currency(each) else each for each in written]
        for rows in (200, len(lines)):
            votes = {mark: sum(_count_evidence(column[:rows], mark) for column in marked) for mark in ".,"}
            votes["."] += dollars
            if any(votes.values()):
                self._mark = max(votes, key=votes.__getitem__)
                other = ".,".replace(self._mark, "")
                ambiguous = sum(_count(column[:rows], _AMBIGUOUS.format(other)) for column in marked)
                # The detected mark may be only a typo in a few cells.
                if all(votes.values()) or (self._mark == self._delimiter and votes[self._mark] <= 2 * ambiguous):
                    self._reject_ambiguous(marked, lines, other)
                if self._mark == ",":
                    other = self.dialect.spell("decimal", ".")
                    note = f"The file has decimal commas, so 1.250 is read as 1250. If it has not, give {other}"
                    self.dialect.note("decimal", note)
                return
        # With a comma delimiter, a point is the decimal mark. Semicolons or euros suggest that it may not be.
        has_euros = any(_count(column, _OTHER_CURRENCY) for column in written if _has_currency(column))
        self._reject_ambiguous(marked, lines, ",." if self._delimiter == ";" or has_euros else ",")
        if any(pc.any(pc.match_substring_regex(column, _AMBIGUOUS.format("."))).as_py() for column in marked):
            self._mark = "."

    def _reject_ambiguous(self, columns: list[Any], lines: Array, marks: str) -> None:
        for column in columns:
            if (index := pc.index(pc.match_substring_regex(column, _AMBIGUOUS.format(marks)), True).as_py()) >= 0:
                spell = self.dialect.spell
                raise InvalidInput(
                    f"line {lines[index]}: {show(column[index].as_py())} may have a decimal mark or a thousands "
                    f"separator; give {spell('decimal', ',')} or {spell('decimal', '.')}"
                )

    def read(self, column: Any, position: int, *, whole: bool = False, truths: bool = False) -> tuple[Any, RowErrors]:
        """Parse a column, with null for an empty or invalid cell. With `truths`, true and false count as 1 and 0."""
        kind, comma = pa.int64() if whole else pa.float64(), self._mark == ","
        if not comma:
            try:
                has_empty = pc.min(pc.binary_length(column)).as_py() == 0
                return pc.cast(pc.if_else(pc.equal(column, ""), None, column) if has_empty else column, kind), {}
            except pa.ArrowInvalid:
                pass
        plain = r"^-?\d{1,18}$" if whole else rf"^-?\d+([{self._mark or '.'}]\d+)?([eE][-+]?\d+)?$"
        is_plain = pc.fill_null(pc.match_substring_regex(column, plain), False)
        plain_cells = pc.if_else(is_plain, pc.replace_substring(column, ",", ".") if comma else column, None)
        unusual = pc.and_not(pc.fill_null(pc.not_equal(column, ""), False), is_plain)
        values, errors = [], {}
        indices = pc.indices_nonzero(unusual).to_pylist()
        for index, text in zip(indices, column.filter(unusual).to_pylist(), strict=True):
            try:
                values.append(self._number(text, position, whole, truths))
            except BadValue as error:
                values.append(None)
                errors[index] = str(error)
        return pc.replace_with_mask(pc.cast(plain_cells, kind), unusual, pa.array(values, kind)), errors

    def read_decimals(self, column: Any, position: int) -> tuple[Any, RowErrors]:
        """Parse a column as `read` does, but return each number as plain text, which keeps all its digits."""
        numbers, errors = self.read(column, position)
        valid = pc.if_else(pc.is_null(numbers, nan_is_null=True), None, column).to_pylist()
        return pa.array([text and spelling.plain_number(text, self.mark) for text in valid], pa.string()), errors

    def _number(self, text: str, position: int, whole: bool, truths: bool) -> float | None:
        word = text.strip().lower()
        if word in _MISSING_LOWERCASE:
            return math.nan if word == "nan" and not whole else None  # This matches Arrow's cast in `read`.
        if truths and word in ("true", "false"):
            return int(word == "true")
        number = spelling.read_number(text, self.mark, whole=whole)
        if (sign := spelling.currency_of(text)) and sign != (first := self._currencies.setdefault(position, sign)):
            raise BadValue(f"expected an amount in {first}, like those above it, got {show(text)}")
        return number


def map_distinct(column: Any, read: Callable[[str], Any]) -> tuple[Array, RowErrors]:
    """Return an object array of `read(cell)` for each cell, calling `read` once for each distinct text."""
    encoded = column.dictionary_encode()
    codes = pc.fill_null(encoded.indices, -1).to_numpy()
    values, causes = [], {}
    for code, text in enumerate(encoded.dictionary.to_pylist()):
        try:
            values.append(read(text))
        except BadValue as error:
            values.append(None)
            causes[code] = str(error)
    rows = np.flatnonzero(np.isin(codes, list(causes))).tolist() if causes else ()
    return elements([*values, None], (len(values) + 1,))[codes], {row: causes[codes[row]] for row in rows}


def all_match(column: Any, pattern: str) -> bool:
    """Return whether every cell matches. The first cells are tried first, which rules out most columns quickly."""
    return all(pc.all(pc.match_substring_regex(part, pattern)).as_py() is not False for part in (column[:10], column))


def read_booleans(column: Any) -> tuple[Any, RowErrors]:
    texts = pc.utf8_lower(pc.utf8_trim_whitespace(column))
    values = pa.array(_BOOLEANS.values()).take(pc.index_in(texts, pa.array(_BOOLEANS)))
    unusual = pc.and_not(pc.is_null(values), pc.is_in(pc.fill_null(texts, ""), pa.array(_MISSING_LOWERCASE)))
    indices = np.flatnonzero(unusual.to_numpy(zero_copy_only=False)).tolist()
    return values, {index: f"expected true or false, got {show(column[index].as_py())}" for index in indices}


def _has_currency(column: Any) -> bool:
    return _CURRENCY_BYTES.search(column.buffers()[2] or b"") is not None


def _count(column: Any, pattern: str) -> int:
    return pc.sum(pc.match_substring_regex(column, pattern)).as_py() or 0


def _count_evidence(column: Any, mark: str) -> int:
    """Count the cells that can be read only with this decimal mark."""
    fraction = pc.match_substring_regex(column, _FRACTION.format(mark=mark, other=".,".replace(mark, "")))
    return pc.sum(pc.and_not(fraction, pc.match_substring_regex(column, _AMBIGUOUS.format(mark)))).as_py() or 0
