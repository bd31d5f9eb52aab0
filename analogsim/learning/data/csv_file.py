"""Tables of text, as people and spreadsheets save them. No row of data is silently dropped."""

import gzip
from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import numpy as np
from numpy.typing import NDArray

from analogsim.errors import AnalogsimError
from analogsim.learning.data.csv_layout import (
    HEAD_LINES,
    SUMMARIES,
    Layout,
    Record,
    find_layout,
    records,
)
from analogsim.learning.data.csv_numbers import (
    MISSING,
    MarkNeeded,
    find_decimal_mark,
    is_number,
    read_numbers,
)
from analogsim.learning.data.dataset import MAX_VALUES, Rows

_LARGEST = 3e38


def open_text(path: Path) -> TextIO:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    return opener(path, "rt", encoding="utf-8-sig", newline="")


def read_csv(
    path: Path, name: str, label: str | None, ignore: list[str], decimal: str | None
) -> Rows:
    with open_text(path) as file:
        layout = find_layout(list(islice(file, HEAD_LINES)), name, label, ignore)
        try:
            return _read(file, layout, decimal)
        except MarkNeeded:
            return _read(file, layout, find_decimal_mark(name, _rows(file, layout)))


def _rows(file: TextIO, layout: Layout) -> Iterator[Record]:
    """Each row's input cells, and then its label."""
    file.seek(0)
    wanted = [*layout.features, layout.label]
    for line, cells in records(file, layout.separator):
        comment = cells[0].startswith("#") and not any(map(is_number, cells[1:]))
        if line < layout.first_line or (comment and len(cells) != layout.width):
            continue
        if len(cells) > layout.width:
            raise AnalogsimError(
                f"{layout.file}, line {line} has {len(cells)} cells where the others have "
                f"{layout.width}; look for a stray separator"
            )
        cells += [""] * (layout.width - len(cells))
        yield line, [cells[index] for index in wanted]


def _read(file: TextIO, layout: Layout, decimal: str | None) -> Rows:
    values, labels, lines = array("d"), [], []
    for line, cells in _rows(file, layout):
        labels.append(cells.pop().strip())
        lines.append(line)
        row = read_numbers(cells, decimal)
        if not -_LARGEST < sum(row) < _LARGEST:
            _refuse_bad_cell(layout, line, cells, row)
        values.extend(row)
        if len(values) > MAX_VALUES:
            raise AnalogsimError(f"{layout.file} has over {MAX_VALUES:,} values; use a part of it")
    x = np.frombuffer(values).reshape(len(labels), -1)
    rows = Rows.checked(layout.file, x, read_labels(layout, labels, lines, decimal))
    if layout.names is None:
        return rows
    names = tuple(layout.names[index] for index in layout.features)
    return replace(rows, feature_names=names, label_name=layout.names[layout.label])


def _refuse_bad_cell(layout: Layout, line: int, cells: list[str], row: list[float]) -> None:
    for index, cell, value in zip(layout.features, map(str.strip, cells), row, strict=True):
        if not abs(value) < _LARGEST:
            problem = (
                f'the value is missing ("{cell}"); fill it in or delete the row'
                if cell.casefold() in MISSING
                else f'"{cell:.40}" is not a usable number; correct it, ignore the column, or '
                "name it as the label"
            )
            raise AnalogsimError(f"{layout.place(line, index)}: {problem}")


def read_labels(
    layout: Layout, labels: list[str], lines: list[int], decimal: str | None
) -> NDArray[Any]:
    counts = Counter(labels)
    words = [label for label in counts if not is_number(label)]
    y = np.array(labels if words else read_numbers(labels, decimal))
    unusable = [] if words else [labels[row] for row in np.flatnonzero(~(np.abs(y) < _LARGEST))]
    problems = _label_problems(counts, words, unusable, has_header=bool(layout.names))
    if found := next(problems, None):
        label, problem = found
        raise AnalogsimError(f"{layout.place(lines[labels.index(label)], layout.label)}: {problem}")
    return y


def _label_problems(
    counts: Counter[str], words: list[str], unusable: list[str], *, has_header: bool
) -> Iterator[tuple[str, str]]:
    """Labels that would silently become classes of their own, each with what is wrong."""
    for label in counts:
        if label.casefold() in MISSING:
            yield label, f'the label is missing ("{label}"); fill it in or delete the row'
    for label in unusable:
        yield label, f'"{label:.40}" is not a usable number; correct it'
    if not words:
        return
    first, rows = next(iter(counts)), counts.total()
    if not has_header and first == words[0] and counts[first] == 1 and rows > 2 * len(counts):
        yield (
            first,
            f'"{first}" labels no other row, so it may be a header; if so, name it as label',
        )
    if counts[last := next(reversed(counts))] == 1 and last.casefold() in SUMMARIES:
        yield last, f'"{last}" looks like a summary of the rows above; delete it'
    numbers = list(filter(is_number, counts))
    # Digits beside letters can be classes, as in hexadecimal; 1.5 beside (2.5) is a bad number.
    like_classes = (
        all(map(str.isdecimal, numbers))
        and all(any(map(str.isalpha, word)) for word in words)
        and sum(counts[word] for word in words) >= max(2, 0.02 * rows)
    )
    if numbers and not like_classes:
        yield words[0], f'"{words[0]:.40}" stands among labels that are numbers; correct it'
    spellings: dict[str, str] = {}
    for label in sorted(words, key=counts.__getitem__, reverse=True):
        usual = spellings.setdefault(label.casefold(), label)
        # Single letters are left alone: "a" and "A" are different characters to recognise.
        if usual != label and len(label) > 1:
            advice = "spell them alike, or rename one if they are different classes"
            yield label, f'the labels "{label}" and "{usual}" differ only in case; {advice}'
