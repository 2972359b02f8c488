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

#: By row, why its cell cannot be read.
Faults = dict[int, str]

#: The cells that `pandas.read_csv` reads as missing values. Letter case matters: `none` is an ordinary word.
MISSING_MARKERS = frozenset(
    {"", "NA", "N/A", "n/a", "#N/A", "#N/A N/A", "#NA", "<NA>", "NULL", "null", "None", "NaN", "nan", "-NaN", "-nan"}
    | {"1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN"}
)
#: Among numbers, they are missing values in any letter case.
_GAPS = frozenset(map(str.lower, MISSING_MARKERS))
_TRUTHS = {"true": True, "false": False, "yes": True, "no": False, "1": True, "0": False}
_CURRENCY = rf"\s*[{spelling.CURRENCY_SIGNS}]\s*"
_CURRENCY_BYTES = re.compile(b"|".join(re.escape(sign.encode()) for sign in spelling.CURRENCY_SIGNS))
#: Where these signs come before an amount, a comma separates thousands.
_DOLLARS = rf"^\s*-?[{spelling.POINT_CURRENCIES}]\d{{1,3}},\d{{3}}\s*$"
_OTHER_CURRENCY = f"[{''.join(sign for sign in spelling.CURRENCY_SIGNS if sign not in spelling.POINT_CURRENCIES)}]"
#: One thousand and more, or one and a bit.
_EITHER = r"^\s*[-+]?[1-9]\d{{0,2}}[{}]\d{{3}}\s*$"
#: A fraction; or millions, whose separator cannot be the mark.
_FRACTION = r"^\s*[-+]?([\d{other} ]*[{mark}]\d+([eE][-+]?\d+)?|[1-9]\d{{0,2}}([{other}]\d{{3}}){{2,}})\s*$"


class Numbers:
    def __init__(self, dialect: Dialect, delimiter: str) -> None:
        self.dialect = dialect
        self._delimiter = delimiter
        self._mark = dialect.decimal
        #: By column, the currency sign that its amounts have had.
        self._currencies: dict[int, str] = {}

    @property
    def mark(self) -> str:
        return self._mark or "."

    def learn(self, columns: Iterable[Any], lines: Array) -> None:
        """Settle the decimal mark by the first columns of numbers that show one."""
        if self._mark is not None:
            return
        written = [column for column in columns if re.search(b"[.,]", column.buffers()[2] or b"")]
        dollars = sum(_count(column, _DOLLARS) for column in written if _has_currency(column))
        marked = [pc.replace_substring_regex(each, _CURRENCY, "") if _has_currency(each) else each for each in written]
        for rows in (200, len(lines)):
            votes = {mark: sum(_shows(column[:rows], mark) for column in marked) for mark in ".,"}
            votes["."] += dollars
            if any(votes.values()):
                self._mark = max(votes, key=votes.__getitem__)
                other = ".,".replace(self._mark, "")
                doubtful = sum(_count(column[:rows], _EITHER.format(other)) for column in marked)
                # The mark may be a slip in a few cells.
                if all(votes.values()) or (self._mark == self._delimiter and votes[self._mark] <= 2 * doubtful):
                    self._refuse_doubt(marked, lines, other)
                if self._mark == ",":
                    self.dialect.note(
                        "decimal", "The file has decimal commas, so 1.250 is read as 1250; see --decimal."
                    )
                return
        # Where commas part the cells, a point is a point. Semicolons or euros are a sign that it may not be.
        has_euros = any(_count(column, _OTHER_CURRENCY) for column in written if _has_currency(column))
        self._refuse_doubt(marked, lines, ",." if self._delimiter == ";" or has_euros else ",")
        if any(pc.any(pc.match_substring_regex(column, _EITHER.format("."))).as_py() for column in marked):
            self._mark = "."

    def _refuse_doubt(self, columns: list[Any], lines: Array, marks: str) -> None:
        for column in columns:
            if (index := pc.index(pc.match_substring_regex(column, _EITHER.format(marks)), True).as_py()) >= 0:
                spell = self.dialect.spell
                raise InvalidInput(
                    f"line {lines[index]}: {show(column[index].as_py())} may have a decimal mark or a thousands "
                    f"separator; give {spell('decimal', ',')} or {spell('decimal', '.')}"
                )

    def read(self, column: Any, place: int, *, whole: bool = False, truths: bool = False) -> tuple[Any, Faults]:
        """Null where a cell is empty or has a fault. With `truths`, true and false count as 1 and 0."""
        kind, comma = pa.int64() if whole else pa.float64(), self._mark == ","
        if not comma:
            try:
                has_gaps = pc.min(pc.binary_length(column)).as_py() == 0
                return pc.cast(pc.if_else(pc.equal(column, ""), None, column) if has_gaps else column, kind), {}
            except pa.ArrowInvalid:
                pass
        plain = r"^-?\d{1,18}$" if whole else rf"^-?\d+([{self._mark or '.'}]\d+)?([eE][-+]?\d+)?$"
        is_plain = pc.fill_null(pc.match_substring_regex(column, plain), False)
        usual = pc.if_else(is_plain, pc.replace_substring(column, ",", ".") if comma else column, None)
        odd = pc.and_not(pc.fill_null(pc.not_equal(column, ""), False), is_plain)
        values, faults = [], {}
        for index, text in zip(pc.indices_nonzero(odd).to_pylist(), column.filter(odd).to_pylist(), strict=True):
            try:
                values.append(self._number(text, place, whole, truths))
            except BadValue as error:
                values.append(None)
                faults[index] = str(error)
        return pc.replace_with_mask(pc.cast(usual, kind), odd, pa.array(values, kind)), faults

    def _number(self, text: str, place: int, whole: bool, truths: bool) -> float | None:
        word = text.strip().lower()
        if word in _GAPS:
            return math.nan if word == "nan" and not whole else None  # As the cast of a whole column reads it.
        if truths and word in ("true", "false"):
            return int(word == "true")
        number = spelling.read_number(text, self.mark, whole=whole)
        if (sign := spelling.currency_of(text)) and sign != (usual := self._currencies.setdefault(place, sign)):
            raise BadValue(f"expected an amount in {usual}, like those above it, got {show(text)}")
        return number


def map_distinct(column: Any, read: Callable[[str], Any]) -> tuple[Array, Faults]:
    """An object array of each cell as `read` gives it, which is called once for each distinct text."""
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
    """The first cells are tried by themselves, which settles most columns at once."""
    return all(pc.all(pc.match_substring_regex(part, pattern)).as_py() is not False for part in (column[:10], column))


def truths(column: Any) -> tuple[Any, Faults]:
    texts = pc.utf8_lower(pc.utf8_trim_whitespace(column))
    values = pa.array(_TRUTHS.values()).take(pc.index_in(texts, pa.array(_TRUTHS)))
    odd = pc.and_not(pc.is_null(values), pc.is_in(pc.fill_null(texts, ""), pa.array(_GAPS)))
    indices = np.flatnonzero(odd.to_numpy(zero_copy_only=False)).tolist()
    return values, {index: f"expected true or false, got {show(column[index].as_py())}" for index in indices}


def _has_currency(column: Any) -> bool:
    return _CURRENCY_BYTES.search(column.buffers()[2] or b"") is not None


def _count(column: Any, pattern: str) -> int:
    return pc.sum(pc.match_substring_regex(column, pattern)).as_py() or 0


def _shows(column: Any, mark: str) -> int:
    """How many cells can only be read with that decimal mark."""
    fraction = pc.match_substring_regex(column, _FRACTION.format(mark=mark, other=".,".replace(mark, "")))
    return pc.sum(pc.and_not(fraction, pc.match_substring_regex(column, _EITHER.format(mark)))).as_py() or 0
