"""Reads columns of text as numbers. A file has one decimal mark, which is never guessed."""

import math
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from inferry.core.errors import InvalidInput, show
from inferry.core.tensors import Array
from inferry.tables.csv import Dialect

#: By row, why its cell cannot be read.
Faults = dict[int, str]

_GAPS = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "none", "<na>"})
_TRUTHS = {"true": True, "false": False, "yes": True, "no": False, "1": True, "0": False}
_SPACES = "[ '\u2019\u00a0\u202f]"
#: One thousand and more, or one and a bit.
_EITHER = r"^\s*[-+]?[1-9]\d{{0,2}}[{}]\d{{3}}\s*$"
#: A fraction; or millions, whose separator cannot be the mark.
_FRACTION = r"^\s*[-+]?([\d{other} ]*[{mark}]\d+([eE][-+]?\d+)?|[1-9]\d{{0,2}}([{other}]\d{{3}}){{2,}})\s*$"


class Numbers:
    def __init__(self, dialect: Dialect, delimiter: str) -> None:
        self.dialect = dialect
        self._delimiter = delimiter
        self._mark = dialect.decimal

    def learn(self, columns: Iterable[Any], lines: Array) -> None:
        """Settle the decimal mark by the first columns of numbers that show one."""
        if self._mark is not None:
            return
        marked = [column for column in columns if re.search(b"[.,]", column.buffers()[2] or b"")]
        for rows in (200, len(lines)):
            votes = {mark: sum(_shows(column[:rows], mark) for column in marked) for mark in ".,"}
            if any(votes.values()):
                self._mark = max(votes, key=votes.__getitem__)
                if all(votes.values()) or self._mark == self._delimiter:  # It may be a slip in a few cells.
                    self._refuse_doubt(marked, lines, ".,".replace(self._mark, ""))
                if self._mark == ",":
                    self.dialect.note(
                        "decimal", "The file has decimal commas, so 1.250 is read as 1250; see --decimal."
                    )
                return
        # Where commas part the cells, a point is a point. Semicolons are a sign that it may not be.
        self._refuse_doubt(marked, lines, ",." if self._delimiter == ";" else ",")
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

    def read(self, column: Any, *, whole: bool = False, truths: bool = False) -> tuple[Any, Faults]:
        """Null where a cell is empty or has a fault. With `truths`, true and false count as 1 and 0."""
        kind, comma = pa.int64() if whole else pa.float64(), self._mark == ","
        if not comma:
            try:
                return pc.cast(column, kind), {}
            except pa.ArrowInvalid:
                pass
        plain = r"^-?\d{1,18}$" if whole else rf"^-?\d+([{self._mark or '.'}]\d+)?([eE][-+]?\d+)?$"
        is_plain = pc.fill_null(pc.match_substring_regex(column, plain), False)
        usual = pc.if_else(is_plain, pc.replace_substring(column, ",", ".") if comma else column, None)
        odd = pc.and_not(pc.fill_null(pc.not_equal(column, ""), False), is_plain)
        values, faults = [], {}
        for index, text in zip(pc.indices_nonzero(odd).to_pylist(), column.filter(odd).to_pylist(), strict=True):
            try:
                values.append(self._number(text, whole, truths))
            except ValueError:
                values.append(None)
                mark = " with a decimal comma" * (comma and "." in text)
                faults[index] = f"expected a {'whole ' * whole}number{mark}, got {show(text)}"
        return pc.replace_with_mask(pc.cast(usual, kind), odd, pa.array(values, kind)), faults

    def _number(self, text: str, whole: bool, truths: bool) -> float | None:
        text = text.strip().lower().replace("\u2212", "-")
        if text in _GAPS and (whole or text != "nan"):  # As the cast of a whole column reads it.
            return None
        if truths and text in ("true", "false"):
            return int(text == "true")
        mark, other = (",", ".") if self._mark == "," else (".", ",")
        if re.fullmatch(rf"[-+]?[1-9]\d{{0,2}}((?:[{other}]|{_SPACES})\d{{3}})+([{mark}]\d*)?", text):
            text = re.sub(f"[{other}]|{_SPACES}", "", text)
        if other in text or "_" in text:
            raise ValueError(text)
        number = int(text) if whole and mark not in text and "e" not in text else float(text.replace(mark, "."))
        if whole and not (math.isfinite(number) and number == int(number) and -(2**63) <= number < 2**63):
            raise ValueError(text)
        return int(number) if whole else number


def truths(column: Any) -> tuple[Any, Faults]:
    texts = pc.utf8_lower(pc.utf8_trim_whitespace(column))
    values = pa.array(_TRUTHS.values()).take(pc.index_in(texts, pa.array(_TRUTHS)))
    odd = pc.and_not(pc.is_null(values), pc.is_in(pc.fill_null(texts, ""), pa.array(_GAPS)))
    indices = np.flatnonzero(odd.to_numpy(zero_copy_only=False)).tolist()
    return values, {index: f"expected true or false, got {show(column[index].as_py())}" for index in indices}


def _shows(column: Any, mark: str) -> int:
    """How many cells can only be read with that decimal mark."""
    fraction = pc.match_substring_regex(column, _FRACTION.format(mark=mark, other=".,".replace(mark, "")))
    return pc.sum(pc.and_not(fraction, pc.match_substring_regex(column, _EITHER.format(mark)))).as_py() or 0
