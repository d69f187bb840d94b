"""Cells to numbers, truth values and dates, however a spreadsheet spelled them.

A spelling with two readings is settled by an option or by the first rows, or else refused.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from datetime import date, datetime, time
from decimal import Decimal, InvalidOperation
from functools import partial
from typing import Any, NamedTuple

import numpy as np

_TRUTHS = dict.fromkeys(("true", "t", "yes", "y", "1"), True)
_TRUTHS |= dict.fromkeys(("false", "f", "no", "n", "0"), False)
TRUTHS = {spelled: v for k, v in _TRUTHS.items() for spelled in (k, k.upper(), k.title())}
# As R, SQL, spreadsheets, pandas, MySQL and the UCI data sets write it. A dash may mean zero.
MISSING = ["", "NA", "N/A", "n/a", "#N/A", "#NA", "<NA>", "NULL", "null", "None", "NaT", "\\N", "?"]
_MISSING = frozenset(map(str.lower, MISSING))
_SPACES = " \u00a0\u202f'\u2019"  # Between thousands.
_GROUPED = {
    point: re.compile(
        rf"[-+]?(?:[1-9]\d{{0,2}}(?:[{group}{_SPACES}]\d{{3}})+|\d*)(?:[{point}]\d*)?(?:[eE][-+]?\d+)?"
    )
    for point, group in (".,", ",.")
}
_PLAIN = {
    point: str.maketrans(point, ".", group + _SPACES) for point, group in (".,", ",.")
}  # fmt: skip
_FULL_WIDTH = str.maketrans("\uff0e\uff0c\uff0d\u2212", ".,--")  # And the typeset minus.
_EITHER = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_PAIR_OF_IDS = re.compile(r"[1-9]\d*(?:,[1-9]\d*)?")
_ROUNDED_FROM = 10**11  # Spreadsheets save longer integers with an exponent and few digits.

_MONTHS = "january february march april may june july august september october november december"
_MONTH_NUMBERS = {
    name[:size]: number for number, name in enumerate(_MONTHS.split(), 1) for size in (3, 4, 9)
}
_DATE = re.compile(r"(\d{1,4}|[a-z]+)[-/., ]+(\d{1,2}|[a-z]+)[-/., ]+(\d{1,4})(?:[t, ]+(.+))?")
_CLOCK = re.compile(r"(\d{1,2})(:[^ap]+?) ?(?:([ap])m)?")
_UTC = re.compile(r" ?(?:UTC|GMT)$")
# fromisoformat alone takes 10.30 for 0.3 s past ten, and a date's +01:00 for its time.
_ISO_TIME = re.compile(r"\d\d(?::?\d\d(?::?\d\d(?:[.,]\d+)?)?)?(?: ?(?:Z|[-+][\d:.]+))?")
_ISO = re.compile(rf"\d{{4}}-?(?:\d\d-?\d\d|W\d\d-?\d?)(?:[Tt _]{_ISO_TIME.pattern})?")


class Spelling(NamedTuple):
    """None where the file has not shown its habit."""

    decimal: str | None
    day_first: bool | None
    hint_of_commas: bool = False  # Too weak to settle the mark, but 1.234 may then be 1234.

    def learn(
        self,
        numbers: Iterable[str],
        dates: Iterable[str],
        others: Iterable[Iterable[str]],
        delimiter: str,
    ) -> "Spelling":
        """Fills the gaps from cells that have only one reading. `others` are any columns."""
        orders = [_only((True, False), _is_date, cell) for cell in dates]
        decimal = self.decimal or next(_marks(numbers), None)
        hints = set() if decimal else {mark for column in others for mark in _hints(column)}
        known = (order for order in (self.day_first, *orders) if order is not None)
        commas = not decimal and ("," in hints or (delimiter == ";" and not hints))
        return Spelling(decimal, next(known, None), commas)


def _marks(cells: Iterable[str]) -> Iterator[str]:
    return filter(None, (_only(_GROUPED, _is_number, cell.strip()) for cell in cells))


def _hints(column: Iterable[str]) -> set[str]:
    """The decimal marks of a column that may hold anything, such as lists of ids: 1,5 and 3,12."""
    cells = [cell.strip() for cell in column if not is_missing(cell)]
    places = {len(cell.partition(",")[2]) for cell in cells if "," in cell}
    has_lists = any(cell.count(",") > 1 and not _is_number(cell, ".") for cell in cells)
    may_be_ids = has_lists or (len(places) > 1 and all(map(_PAIR_OF_IDS.fullmatch, cells)))
    return set() if may_be_ids else set(_marks(cells))


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in _MISSING


def _only(choices: Iterable[Any], works: Callable[[str, Any], bool], cell: str) -> Any:
    working = [choice for choice in choices if works(cell, choice)]
    return working[0] if len(working) == 1 else None


def _is_number(cell: str, decimal: str) -> bool:
    return bool(_GROUPED[decimal].fullmatch(cell))


def _is_date(cell: str, day_first: bool) -> bool:
    try:
        return bool(_datetime(cell.strip(), Spelling(None, day_first)))
    except ValueError:
        return False


def _decimal(text: str, spelling: Spelling) -> Decimal:
    point, text = spelling.decimal or ".", text.translate(_FULL_WIDTH)
    doubtful = spelling.hint_of_commas or (spelling.decimal is None and "," in text)
    if doubtful and _EITHER.fullmatch(text):
        raise ValueError(_TWO_NUMBERS)
    if _GROUPED[point].fullmatch(text):
        text = text.translate(_PLAIN[point])
    elif _GROUPED[other := "," if point == "." else "."].fullmatch(text):
        raise ValueError(f"has {other!r} as its decimal mark. If all do, pass decimal={other!r}")
    try:
        return Decimal(text.replace("_", "?"))  # Python alone reads 2024_01 as a number.
    except InvalidOperation:
        raise ValueError(f"is not a number. {_OWN_WAY}") from None


def _float(text: str, spelling: Spelling) -> float:
    return float(_decimal(text, spelling))


def _int(text: str, spelling: Spelling) -> int:
    if spelling.decimal is None and _EITHER.fullmatch(text):
        raise ValueError(_TWO_NUMBERS)
    number = _decimal(text, spelling)
    if not number.is_finite() or number != number.to_integral_value():
        raise ValueError("is not a whole number. Read the column as float")
    if "e" in text.lower() and not -_ROUNDED_FROM < number < _ROUNDED_FROM:
        raise ValueError("may have lost digits in a spreadsheet. Save the column as text")
    return int(number)


def _bool(text: str, spelling: Spelling) -> bool:
    if (truth := _TRUTHS.get(text.lower())) is None:
        raise ValueError(f"is none of true, false, yes, no, 1 and 0. {_OWN_WAY}")
    return truth


def _iso_datetime(text: str) -> datetime:
    if not _ISO.fullmatch(text):
        raise ValueError(text)
    return datetime.fromisoformat(text)


def _datetime(text: str, spelling: Spelling) -> datetime:
    text = _UTC.sub("Z", text)
    try:
        return _iso_datetime(text)
    except ValueError:
        found = _DATE.fullmatch(text.lower())
    if found is None or 4 not in (len(found[1]) * found[1].isdigit(), len(found[3])):
        serial = " It may be a spreadsheet's day count: format the column as dates."
        raise ValueError(
            f"is not a date with a four-digit year.{serial * text[:5].isdigit()} {_OWN_WAY}"
        )
    day, month, year, clock = found.groups()
    if len(year) != 4:
        day, year = year, day
    elif day.isalpha():
        day, month = month, day
    elif month.isdigit():
        day_first = spelling.day_first
        if day_first is None and (found.string[len(day)] == "." or int(day) > 12):
            day_first = True
        if day_first is None and 12 >= int(month) != int(day):
            raise ValueError("may have the day or the month first. Pass day_first=True or False")
        if not day_first:
            day, month = month, day
    try:
        when = date(int(year), _MONTH_NUMBERS.get(month) or int(month), int(day))
        return datetime.combine(when, _time(clock) if clock else time())
    except ValueError:
        raise ValueError(
            f"is not a date, has day and month in another order, or an unusual time. {_OWN_WAY}"
        ) from None


def _time(text: str) -> time:
    found = _CLOCK.fullmatch(text)
    if found is None:
        raise ValueError(text)
    hour = int(found[1]) if not found[3] else int(found[1]) % 12 + 12 * (found[3] == "p")
    if not _ISO_TIME.fullmatch(text := f"{hour:02}{found[2].upper()}"):
        raise ValueError(text)
    return time.fromisoformat(text)


def _date(text: str, spelling: Spelling) -> date:
    moment = _datetime(text, spelling)
    if moment.time() != time():
        raise ValueError("has a time of day. Read the column as datetime")
    return moment.date()


_TWO_NUMBERS = "may have a decimal mark or a thousands separator. Pass decimal='.' or decimal=','"
_OWN_WAY = "To read such cells your own way, give types= a function for the column"

NUMBERS: dict[Any, Callable[[str, Spelling], Any]] = {int: _int, float: _float, Decimal: _decimal}
DATES: dict[Any, Callable[[str, Spelling], Any]] = {date: _date, datetime: _datetime}
KNOWN = {**NUMBERS, **DATES, bool: _bool, np.bool_: _bool}
_DTYPES = {int: "i8", float: "f8", bool: "?", np.bool_: "?", date: "M8[D]", datetime: "M8[us]"}
_QUICK: dict[Any, Callable[[str], Any]] = {
    int: int,
    float: float,
    bool: TRUTHS.__getitem__,
    date: date.fromisoformat,
    datetime: _iso_datetime,
}


def packed(values: list[Any], kind: Any, failed: Iterable[int]) -> Any:
    """The array that pyarrow would have given, if one holds the values, or else the list.

    One block of objects among arrays would turn a whole shuffle buffer into objects.
    """
    if kind not in _DTYPES:
        return values
    if kind in DATES:
        if kind is datetime and any(value and value.tzinfo for value in values):
            return values
        # None becomes NaT. NumPy is slow at this, and from a list would hold the GIL throughout.
        return np.fromiter((value for value in values), _DTYPES[kind], len(values))
    for index in failed:  # These rows are dropped, and their None need not spoil the array.
        values[index] = 0
    if None in values:
        return values
    try:
        return np.array(values, _DTYPES[kind])
    except OverflowError:
        return values


def _without_underscores(kind: Callable[[str], Any], cell: str) -> Any:
    return kind(cell.replace("_", "?"))


def convert(
    cells: list[str], kind: Callable[[str], Any], spelling: Spelling
) -> tuple[list[Any], dict[int, Exception]]:
    """A column's values, and the errors by row. A missing value of a known type is None."""
    careful = KNOWN.get(kind)
    quick = _QUICK.get(kind)
    commas = spelling.decimal == "," or spelling.hint_of_commas
    if kind is float and commas:
        quick = None
    elif kind in (int, float) and "_" in "".join(cells):
        quick = partial(_without_underscores, kind)
    values: list[Any] = []
    errors: dict[int, Exception] = {}
    while len(values) < len(cells):
        rest = map(cells.__getitem__, range(len(values), len(cells))) if values else cells
        if quick is not None:
            try:
                values.extend(map(quick, rest))  # What it has appended stays if it fails.
                break
            except (ValueError, KeyError):
                pass
        cell = cells[len(values)]
        try:
            if careful is None:
                values.append(kind(cell))
            elif is_missing(cell) or (kind not in (float, Decimal) and cell.lower() == "nan"):
                values.append(None)
            else:
                values.append(careful(cell.strip(), spelling))
        except Exception as error:
            errors[len(values)] = error
            values.append(None)
    return values, errors
