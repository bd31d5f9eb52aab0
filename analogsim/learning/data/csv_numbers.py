"""Numbers as they are written in tables, with a point or a comma for decimals."""

import math
import re
from collections.abc import Iterable

from analogsim.errors import AnalogsimError

_NUMBER = re.compile(r"\s*[-+\u2212]?(\d+([.,]\d+)*\.?|[.,]\d+)([eE][-+]?\d+)?\s*")
MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "?"}
TRUTH = {"true": 1.0, "false": 0.0}
_THOUSANDS_MARK = {".": ",", ",": "."}
_GROUPED = {
    decimal: re.compile(rf"[-+\u2212]?[1-9]\d{{0,2}}(\{thousands}\d{{3}})+(\{decimal}\d*)?")
    for decimal, thousands in _THOUSANDS_MARK.items()
}


class MarkNeeded(Exception):
    """A number has a comma in it, so the file's decimal mark must be settled first."""


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def read_numbers(cells: list[str], decimal: str | None) -> list[float]:
    """NaN stands for a cell that is not a number."""
    text = "".join(cells)
    if "_" not in text and not (decimal == "," and "." in text):
        try:
            return (
                [float(c.replace(",", ".")) for c in cells]
                if decimal == ","
                else [*map(float, cells)]
            )
        except ValueError:
            pass
    return [_read_number(cell.strip(), decimal) for cell in cells]


def _read_number(cell: str, decimal: str | None) -> float:
    if not is_number(cell):
        return TRUTH.get(cell.casefold(), math.nan)
    if decimal is None and "," in cell:
        raise MarkNeeded
    marks = _possible_marks(cell)
    if not marks:
        return math.nan
    mark = decimal if decimal in marks else marks[0]
    return float(cell.replace(_THOUSANDS_MARK[mark], "").replace(",", ".").replace("\u2212", "-"))


def _possible_marks(number: str) -> list[str]:
    """The decimal marks under which it can be read: both for 12, and for 1,234."""
    return [
        decimal
        for decimal, thousands in _THOUSANDS_MARK.items()
        if (
            _GROUPED[decimal].fullmatch(number)
            if thousands in number
            else number.count(decimal) < 2
        )
    ]


def find_decimal_mark(name: str, rows: Iterable[tuple[int, list[str]]]) -> str:
    """The mark that the file's other numbers show, if a number such as 1,234 depends on it."""
    shown: set[str] = set()
    in_doubt: tuple[int, str] | None = None
    for line, cells in rows:
        for cell in map(str.strip, cells):
            if ("," in cell or "." in cell) and is_number(cell):
                marks = _possible_marks(cell)
                if len(marks) == 2:
                    in_doubt = in_doubt or (line, cell)
                else:
                    shown.update(marks)
    if in_doubt and len(shown) != 1:
        raise AnalogsimError(
            f'{name}, line {in_doubt[0]}: the mark in "{in_doubt[1]}" could be for decimals or '
            'thousands; set decimal to "," or "." to say which marks decimals'
        )
    return min(shown, default=".")
