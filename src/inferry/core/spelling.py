"""Parses numbers and dates as people write them. Ambiguous text is rejected, never guessed at."""

import contextlib
import datetime
import decimal
import re
from collections.abc import Iterable
from typing import Literal, TypeAlias

from inferry.core.errors import show
from inferry.core.tensors import BadValue

#: Whether `03/04/2024` begins with the day or with the month.
DateOrder: TypeAlias = Literal["dmy", "mdy"]
DATE_ORDERS: tuple[DateOrder, ...] = ("dmy", "mdy")

CURRENCY_SIGNS = "$€£¥₹₩₽₺₪₴₫฿"
_CURRENCY = re.compile(rf"\s*([{CURRENCY_SIGNS}])\s*")
_SPACES = "[ '\u2019\u00a0\u202f]"
#: Where these signs are in use, the decimal mark is a point. With any other, it may be a comma.
POINT_CURRENCIES = "$£¥₹"
_THOUSANDS_OR_FRACTION = re.compile(r"\s*[-+]?[1-9]\d{0,2}([.,])\d{3}\s*")

_TIME = r"(?:(?:T|,?\s+)(?P<time>\d{1,2}:\d\d.*))?"
_YEAR_FIRST = re.compile(rf"(?P<year>\d{{4}})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?){_TIME}", re.ASCII)
_YEAR_LAST = re.compile(rf"(?P<first>\d\d?)[-/.] ?(?P<second>\d\d?)[-/.] ?(?P<year>\d{{4}}){_TIME}", re.ASCII)
_DAY, _MONTH = r"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?", r"(?P<month>[A-Za-z]{3,9})\.?"
_MONTH_NAMED = [
    re.compile(rf"{first}[- ]{second},?[- ](?P<year>\d{{4}}){_TIME}", re.ASCII)
    for first, second in ((_DAY, _MONTH), (_MONTH, _DAY))
]
_SHORT_YEAR = re.compile(rf"(\d\d?|[A-Za-z]+)[-/. ](\d\d?|[A-Za-z]+),?[-/. ]\d\d{_TIME}")
_MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
_CLOCK = re.compile(r"(?P<hour>\d\d?)(?P<rest>:[\d:.]+)\s*(?P<half>[ap]m)?\s*(?P<offset>Z|[-+][\d:]+)?", re.IGNORECASE)


def currency_of(text: str) -> str:
    return found[1] if (found := _CURRENCY.search(text)) else ""


def read_number(text: str, mark: str | None = None, *, whole: bool = False) -> float:
    """Parse a number that may have a decimal `mark`, thousands separators and a currency sign, or raise `BadValue`.

    If `mark` is `None`, the mark is a point, and `1,250` and `€1.250` are rejected as ambiguous.
    """
    if mark is None and _is_ambiguous(text):
        raise BadValue(f"{show(text)} may have a decimal mark or a thousands separator; leave the separator out")
    is_percentage = text.rstrip().endswith("%")
    try:
        plain = plain_number(text.rstrip().removesuffix("%"), mark or ".")
        number = _whole_number(plain) if whole and not is_percentage else float(plain)
    except (ValueError, decimal.InvalidOperation):
        about_mark = " with a decimal comma" * (mark == "," and "." in text)
        raise BadValue(f"expected a {'whole ' * whole}number{about_mark}, got {show(text)}") from None
    if is_percentage:
        meanings = f"{number:.12g} or {number / 100:.12g}"
        raise BadValue(f"{show(text)} could be {meanings}; write the number that the model was trained on")
    return number


def _is_ambiguous(text: str) -> bool:
    if (found := _THOUSANDS_OR_FRACTION.fullmatch(_CURRENCY.sub("", text))) is None:
        return False
    return sign not in POINT_CURRENCIES if (sign := currency_of(text)) else found[1] == ","


def plain_number(text: str, mark: str) -> str:
    """Rewrite a number with the same digits, a decimal point, and no currency sign or thousands separators."""
    text = text.strip().lower().replace("\u2212", "-")
    if found := _CURRENCY.search(text):
        before, after = text[: found.start()], text[found.end() :]
        if before.strip("-+(") and after.strip(")"):
            raise ValueError(text)
        text = before + after
        text = f"-{text[1:-1]}" if text[:1] + text[-1:] == "()" else text  # Accountants write a debit in brackets.
    other = ".,".replace(mark, "")
    if re.fullmatch(rf"[-+]?[1-9]\d{{0,2}}((?:[{other}]|{_SPACES})\d{{3}})+([{mark}]\d*)?", text):
        text = re.sub(f"[{other}]|{_SPACES}", "", text)
    if other in text or "_" in text or "nan" in text:
        raise ValueError(text)
    return text.replace(mark, ".")


def _whole_number(text: str) -> int:
    number = decimal.Decimal(text)  # A float would round 9007199254740993.0.
    if not (-(2**63) <= number < 2**63 and number == number.to_integral_value()):
        raise ValueError(text)
    return int(number)


def infer_date_orders(texts: Iterable[str]) -> set[DateOrder]:
    """Return the orders that the unambiguous dates have. For example, `25/03/2024` can only begin with the day."""
    orders: set[DateOrder] = set()
    for found in filter(None, (_YEAR_LAST.fullmatch(text.strip()) for text in texts)):
        first, second = int(found["first"]), int(found["second"])
        if (first > 12) != (second > 12):
            orders.add("dmy" if first > 12 else "mdy")
    return orders


def needs_date_order(text: str) -> bool:
    """Whether the text is two different dates, depending on the order."""
    found = _YEAR_LAST.fullmatch(text.strip())
    parts = {int(found["first"]), int(found["second"])} if found else set()
    return len(parts) == 2 and parts <= set(range(1, 13))


def read_date(text: str, order: DateOrder | None) -> str:
    """Convert a date, with or without a time, to ISO text, or raise `BadValue`."""
    plain = text.strip()
    with contextlib.suppress(ValueError):
        datetime.datetime.fromisoformat(plain)
        return plain
    if order is None and needs_date_order(plain):
        raise BadValue(f"{show(text)} may begin with the day or with the month; write it as an ISO date, year first")
    if _SHORT_YEAR.fullmatch(plain):
        raise BadValue(f"{show(text)} does not show its century, or which part is the year; write all four digits")
    try:
        return _parse_date(plain, order or next(iter(infer_date_orders([plain])), "dmy")).isoformat()
    except ValueError:
        like = {"dmy": "31/01/2025, like the others", "mdy": "01/31/2025, like the others", None: "2025-01-31"}
        shown = order if _YEAR_LAST.fullmatch(plain) else None
        raise BadValue(f"expected a date such as {like[shown]}, got {show(text)}") from None


def _parse_date(text: str, order: DateOrder) -> datetime.datetime:
    if found := _YEAR_LAST.fullmatch(text):
        day, month = found.group("first", "second") if order == "dmy" else found.group("second", "first")
    elif found := next(filter(None, (pattern.fullmatch(text) for pattern in (_YEAR_FIRST, *_MONTH_NAMED))), None):
        day, month = found["day"], found["month"].lower()
    else:
        raise ValueError(text)
    number = int(month) if month.isdigit() else [name.startswith(month) for name in _MONTHS].index(True) + 1
    date = datetime.date(int(found["year"]), number, int(day))
    return datetime.datetime.combine(date, _parse_time(found["time"] or "0:00"))


def _parse_time(text: str) -> datetime.time:
    if (found := _CLOCK.fullmatch(text)) is None or (found["half"] and int(found["hour"]) > 12):
        raise ValueError(text)
    hour = int(found["hour"])
    if found["half"]:
        hour = hour % 12 + 12 * (found["half"].lower() == "pm")
    return datetime.time.fromisoformat(f"{hour:02}{found['rest']}{found['offset'] or ''}")
