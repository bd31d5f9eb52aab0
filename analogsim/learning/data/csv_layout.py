"""Work out, from a table's first lines, its separator, header and columns."""

import csv
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from analogsim.errors import AnalogsimError
from analogsim.learning.data.csv_numbers import TRUTH, is_number

HEAD_LINES = 200

type Record = tuple[int, list[str]]
"""A line number, and that row's cells."""

SEPARATORS = ("\t", ";", ",", "|", " ")
ROW_NUMBER_NAMES = ("id", "index", "row", "no", "no.", "unnamed: 0")
SUMMARIES = {"total", "sum", "mean", "average"}


@dataclass(frozen=True)
class Layout:
    file: str
    separator: str
    first_line: int
    width: int
    names: list[str] | None
    label: int
    features: list[int]

    def place(self, line: int, column: int) -> str:
        named = self.names and self.names[column]
        return f"{self.file}, line {line}, column " + (f'"{named}"' if named else f"{column + 1}")


class Header(NamedTuple):
    """The columns' names, and places among the rows: where data starts, and any row of units."""

    names: list[str] | None
    start: int
    units: int | None = None


def records(lines: Iterable[str], separator: str) -> Iterator[Record]:
    """The rows that hold anything, without the empty cells at their ends."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    for cells in reader:
        while cells and not cells[-1].strip():
            cells.pop()
        if cells:
            yield reader.line_num, cells


def split_head(head: list[str]) -> tuple[str, list[Record], int]:
    """The separator, the rows, and how many cells most rows of numbers have."""
    separator = max(SEPARATORS, key=lambda candidate: _fit(head, candidate))
    rows = [(line, [cell.strip() for cell in cells]) for line, cells in records(head, separator)]
    widths = Counter(len(cells) for _, cells in rows if any(map(_is_value, cells)))
    return separator, rows, max(widths, key=lambda size: (widths[size], size), default=0)


def find_layout(head: list[str], name: str, label: str | None, ignore: list[str]) -> Layout:
    separator, rows, width = split_head(head)
    if width < 2:
        raise AnalogsimError(
            f"{name} has no rows of numbers in two or more columns; each row needs its inputs and "
            "a label, separated by commas, semicolons or tabs"
        )
    wanted = (label or "label").strip().casefold()
    header = find_header(
        rows,
        width,
        separator,
        lambda cells: not is_number(wanted) and wanted in map(str.casefold, cells),
    )
    names, start = header.names, header.start
    if start == len(rows):
        raise AnalogsimError(f"{name} has a header and no rows under it")
    width = max(width, len(names or ()))
    names = names and names + [""] * (width - len(names))
    unused = {find_column(name, names, width, column) for column in ignore}
    for index in range(width):
        empty = not any(index < len(cells) and cells[index] for _, cells in rows[start:])
        if empty and not (names and names[index]):  # spreadsheets leave these
            unused.add(index)
    # A row's number is no input, and in a sorted file it gives the label away.
    if names and numbers_the_rows(names[0], rows[start:]):
        unused.add(0)
    used = [index for index in range(width) if index not in unused]
    has_label = label is not None or "label" in map(str.casefold, names or ())
    target = (
        find_column(name, names, width, label or "label") if has_label else max(used, default=0)
    )
    features = [index for index in used if index != target]
    if not features:
        raise AnalogsimError(f"{name} has no columns of inputs left beside the label")
    return Layout(name, separator, rows[start][0], width, names, target, features)


def numbers_the_rows(name: str, rows: list[Record]) -> bool:
    """Whether the first column does. pandas and R leave it without a name."""
    numbers = [cells[0] for _, cells in rows]
    distinct = all(map(str.isdecimal, numbers)) and len(set(numbers)) == len(numbers) > 2
    return not name or (distinct and name.casefold() in ROW_NUMBER_NAMES)


def _fit(head: list[str], separator: str) -> tuple[int, int]:
    """The characters in cells that are numbers: in rows of several cells, and in rows of one."""
    counts = [0, 0]
    for _, cells in records(head, separator):
        counts[len(cells) == 1] += sum(len(cell.strip()) for cell in filter(_is_value, cells))
    return counts[0], counts[1]


def find_header(
    rows: list[Record], width: int, separator: str, known: Callable[[list[str]], int]
) -> Header:
    """`known` says how many of a row's cells are names that a header is expected to hold."""

    def as_names(cells: list[str]) -> list[str]:
        if separator == " " and cells[0] == "#":
            return cells[1:]
        return [cells[0].lstrip("# "), *cells[1:]]

    def is_full(cells: list[str]) -> bool:
        return sum(map(bool, cells)) > width / 2 or len(cells) == width

    def is_data(cells: list[str]) -> bool:
        values = sum(map(_is_value, cells))
        return bool(values) and (is_full(cells) or values == len(cells) > 1)

    candidates = [as_names(cells) for _, cells in rows]
    named = (i for i, cells in enumerate(candidates) if len(cells) >= width and known(cells))
    header = max(named, key=lambda index: known(candidates[index]), default=None)
    after = 0 if header is None else header + 1
    start = next((i for i in range(after, len(rows)) if is_data(rows[i][1])), len(rows))
    if header is None:
        if start < len(rows) and _counts_columns(candidates[start]):
            return Header(candidates[start], start + 1)
        full = (index for index in range(start) if len(candidates[index]) >= width)
        header = next(full, None)
        if header is None and start and len(rows[start - 1][1]) == width - 1 > 1:
            # R leaves out the row names' header
            return Header(["", *candidates[start - 1]], start)
    if header is None:
        return Header(None, start)
    # Under a header, one row of units may be passed over. Anything more is data, good or bad.
    below = [index for index in range(header + 1, start) if not rows[index][1][0].startswith("#")]
    if below and start < len(rows):
        seen_later = {cell for _, cells in rows[start:] for cell in cells if cell}
        is_units = seen_later.isdisjoint(rows[below[0]][1])
        data_rows = below[1:] if is_units else below
        start = min(data_rows, default=start)
    return Header(candidates[header], start, header + 1 if header + 1 < start else None)


def _is_value(cell: str) -> bool:
    """Whether it is what a column of inputs holds: a number, a truth, or a mark for a gap."""
    word = cell.strip()
    return is_number(word) or word == "NA" or word.casefold() in (*TRUTH, "nan", "?")


def _counts_columns(cells: list[str]) -> bool:
    """Whether these are the names 0, 1, 2... that pandas gives to a plain array's columns."""
    numbered = cells[1:-1] if not cells[0] else cells[:-1]
    counts = len(numbered) > 2 and numbered == [str(index) for index in range(len(numbered))]
    return counts and (cells[-1] == str(len(numbered)) or not is_number(cells[-1]))


def find_column(name: str, names: list[str] | None, width: int, wanted: str) -> int:
    """By name in any case, or by number from 1."""
    folded = wanted.strip().casefold()
    matches = [index for index, column in enumerate(names or ()) if column.casefold() == folded]
    if len(matches) > 1:
        raise AnalogsimError(
            f'{name} has {len(matches)} columns called "{wanted}"; rename all but one'
        )
    if matches:
        return matches[0]
    if wanted.isdecimal() and 1 <= int(wanted) <= width:
        return int(wanted) - 1
    known = (
        f"one of {', '.join(filter(None, names)):.300}" if names else f"a number from 1 to {width}"
    )
    raise AnalogsimError(f'{name} has no column "{wanted}"; use {known}')
