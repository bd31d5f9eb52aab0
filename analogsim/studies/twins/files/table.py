"""A file as columns. It keeps the place of every cell, and says what is left out or assumed."""

import csv
import re
import warnings
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from analogsim.errors import AnalogsimError
from analogsim.learning.data.csv_file import open_text
from analogsim.learning.data.csv_layout import HEAD_LINES, SUMMARIES, find_header, split_head
from analogsim.learning.data.csv_numbers import MISSING, find_decimal_mark, is_number, read_numbers
from analogsim.studies.twins.files.options import FileOptions
from analogsim.studies.twins.files.units import is_unit, split_name
from analogsim.studies.twins.measurements import Values

MAX_BYTES = 2**29
MAX_ROWS = 5_000_000
MAX_VALUES = 50_000_000
MAX_COLUMNS = 10_000
OVERLOAD = 1e30
"""Instruments send 9.9e37 for an overload and 9.91e37 for no reading."""

type Mask = NDArray[np.bool_]
type Codes = NDArray[np.int64]

_BLOCK = 2**20
_WHOLE = re.compile(r"\d{0,15}")
_GAPS = MISSING | {"-", "--", "none", "-nan", "+nan", "#value!", "#div/0!", "#num!"}
_OVERLOADS = {"inf", "infinity", "∞", "ol", "ovl", "ovld", "over", "overload", "overflow"}
_NOT_TABLES = {
    (".toml",): "a profile or other settings",
    (".xlsx", ".xlsm", ".xls", ".ods"): "a spreadsheet",
    (".json", ".html", ".npz", ".npy", ".mat", ".h5", ".parquet", ".zip", ".pdf"): "no text table",
}
_SAVE = 'save the measurements as "CSV UTF-8"'


class Table:
    """Making one reads the header; `load` reads the rest."""

    def __init__(
        self, path: Path, name: str, options: FileOptions, known: Callable[[list[str]], int]
    ) -> None:
        self.path, self.name, self.options = path, name, options
        self.notes: list[str] = []
        self.used: set[str] = set()
        """The options that had a use."""
        with self._explaining_failure():
            self._lines = _count_lines(path, name)
            with open_text(path) as file:
                head = file.readlines(_BLOCK)[:HEAD_LINES]
            self._read_head(head, known)

    def _read_head(self, head: list[str], known: Callable[[list[str]], int]) -> None:
        self._separator, rows, width = split_head(head)
        if self._separator == " ":  # the space before a unit parts no columns
            rows = [(line, re.split(r" (?![(\[])", " ".join(cells))) for line, cells in rows]
        if not width:
            raise self.error(
                "has no rows of numbers; it needs a row for each reading, with commas, "
                "semicolons or tabs between the columns"
            )
        names, start, under = find_header(rows, width, self._separator, known)
        units = [cell.strip("#()[] ") for cell in rows[under][1]] if under else []
        if under and not any(map(is_unit, units)) and set(units) - {"", "-"}:
            units, start = [], under
        self.head = [row for row in rows[start:] if not _is_comment(row[1][0])]
        if not self.head:
            raise self.error("has a header and no rows under it")
        self._first_line = rows[start][0] - "".join(rows[start][1]).count("\n")
        self.width = len(names) if names else max(width, *(len(cells) for _, cells in self.head))
        self.has_header, self.headers = bool(names), names or [""] * self.width
        self.names, self.units = map(list, zip(*map(split_name, self.headers), strict=True))
        for column, unit in enumerate(units[: self.width]):
            self.units[column] = self.units[column] or unit.strip("-")
        # One spare column catches a stray separator, which would shift the cells after it.
        lines = [] if self._separator == " " else head[self._first_line - 1 :]
        self._fields = 1 + max([self.width, *(line.count(self._separator) + 1 for line in lines)])
        if self.width > MAX_COLUMNS or self._lines * (self._fields - 1) > MAX_VALUES:
            raise self.error(
                f"has {self._lines:,} lines of {self._fields - 1:,} columns; the most is "
                f"{MAX_COLUMNS:,} columns and {MAX_VALUES:,} values, so use a part of it"
            )
        self._decimal = self.options.decimal or self._mark(self.head)
        self.used.add("decimal")

    def _mark(self, rows: list[tuple[int, list[str]]]) -> str | None:
        has_comma = any("," in cell and is_number(cell) for _, cells in rows for cell in cells)
        return find_decimal_mark(self.name, rows) if has_comma else None

    def load(self, naming: Collection[int] = ()) -> None:
        """In the `naming` columns 1.1 and 1.10 differ, so only whole numbers are parsed."""
        as_text = [c for c in naming if not all(map(_WHOLE.fullmatch, self._first_cells(c)))]
        with self._explaining_failure(), open_text(self.path) as file, warnings.catch_warnings():
            warnings.simplefilter("ignore", pd.errors.DtypeWarning)
            list(islice(file, self._first_line - 1))
            frame = pd.read_csv(
                file,
                sep=r"\s+" if self._separator == " " else self._separator,
                names=range(self._fields),
                index_col=False,
                dtype=dict.fromkeys(as_text, object),
                decimal=self._decimal or ".",
                skipinitialspace=True,
                skip_blank_lines=False,  # so that the index counts lines
                keep_default_na=False,
                na_values=[""],
            )
        filled = frame.notna().to_numpy()
        self._frame, self.lines = frame, np.arange(len(frame)) + self._first_line
        codes, words = self.words(0) if frame[0].dtype.kind == "O" else (0, [""])
        header = self.headers[0].casefold() or None
        is_remark = np.array([_is_comment(word) or word == header for word in words])[codes]
        kept = filled.any(axis=1) & ~is_remark
        if (stray := filled[:, self.width :].any(axis=1) & kept).any():
            raise self._too_wide(self.lines[stray.argmax()])
        if (summary := np.array([word in SUMMARIES for word in words])[codes] & kept).any():
            place = self.place(int(summary.argmax()), 0)
            raise self.error(f"has a summary of other rows at {place}; delete it")
        if not kept.all():
            self._frame, self.lines = frame[kept], self.lines[kept]

    def __len__(self) -> int:
        return len(self.lines)

    def words(self, column: int) -> tuple[Codes, list[str]]:
        """For each row, an index into the column's distinct texts. The first of those is ""."""
        codes, found = pd.factorize(self._frame[column].to_numpy())
        texts = [f"{each:.17g}" if isinstance(each, float) else str(each) for each in found]
        texts = ["", *(text.strip().casefold() for text in texts)]
        same, distinct = pd.factorize(np.array(texts, object))
        return same[codes + 1].astype(np.int64), list(distinct)

    def identities(self, column: int) -> Values:
        """A number for each distinct name, and NaN where there is none."""
        if self._frame[column].dtype.kind in "if":
            return self._frame[column].to_numpy(np.float64)
        codes, words = self.words(column)
        return np.where(np.array([word in _GAPS for word in words])[codes], np.nan, codes)

    def _first_cells(self, column: int) -> list[str]:
        return [cells[column] for _, cells in self.head if len(cells) > column]

    def is_text(self, column: int) -> bool:
        """Whether most of its first cells are words."""
        cells = [cell for cell in self._first_cells(column) if _special(cell) is None]
        return 2 * sum(map(is_number, cells)) < len(cells)

    def numbers(self, column: int, rows: Mask | None = None) -> Values:
        """NaN where one is missing, and infinity for an overload. `rows` may hold nothing else."""
        cells = self._frame[column].to_numpy()
        if cells.dtype.kind in "iuf":
            values = cells.astype(np.float64)
        else:
            values = self._parse(cells.astype(object), column, rows)
        values[np.abs(values) >= OVERLOAD] = np.inf
        return values

    def _parse(self, cells: NDArray[np.object_], column: int, rows: Mask | None) -> Values:
        # pandas has made numbers of the stretches that hold nothing else.
        is_read = np.array([type(cell) in (int, float) for cell in cells], bool)
        values = np.where(is_read, cells, np.nan).astype(np.float64)
        places = np.flatnonzero(~is_read)
        texts = list(map(str, cells[places]))
        is_plain = np.array(list(map(is_number, texts)), bool)
        plain = [text for text, is_so in zip(texts, is_plain, strict=True) if is_so]
        decimal = self._decimal
        if decimal is None and "," in "".join(plain):
            lines = self.lines[places[is_plain]]
            decimal = self._mark([(n, [text]) for n, text in zip(lines, plain, strict=True)])
        values[places[is_plain]] = read_numbers(plain, decimal)
        for row in places[np.isnan(values[places])]:
            if (special := _special(str(cells[row]))) is not None:
                values[row] = special
            elif rows is None or rows[row]:
                raise AnalogsimError(
                    f'{self.name}, {self.place(row, column)}: "{cells[row]!s:.40}" is not a '
                    "number; correct it, delete the row, or name another column"
                )
        return values

    def usable(self, columns: dict[int, Values], rows: Mask | dict[int, Mask]) -> dict[int, Mask]:
        """Where each column has a number, among `rows`. The others are counted and named."""
        among = rows if isinstance(rows, dict) else dict.fromkeys(columns, rows)
        for kind, test in ("overload", np.isinf), ("missing", np.isnan):
            bad = {column: test(values) & among[column] for column, values in columns.items()}
            if count := sum(int(each.sum()) for each in bad.values()):
                row, column = min((int(m.argmax()), c) for c, m in bad.items() if m.any())
                cell = self._frame[column].iloc[row]
                text = "empty" if pd.isna(cell) else str(cell).replace("e+", "e")
                found = (
                    f"{count:,} {kind} value{'s' * (count > 1)}, the first at "
                    f"{self.place(row, column)} ({text:.20})"
                )
                if 2 * count > max(int(each.sum()) for each in among.values()) * (
                    len(columns) if isinstance(rows, dict) else 1
                ):
                    raise self.error(
                        f"has {found}. That is most of them; name another column, or delete "
                        "those rows to fit the rest"
                    )
                self.note(f"left out {found}.")
                warnings.warn(self.notes[-1], stacklevel=2)
        return {column: np.isfinite(values) & among[column] for column, values in columns.items()}

    def label(self, *columns: int) -> str:
        names = (f'"{self.headers[c]:.60}"' if self.headers[c] else str(c + 1) for c in columns)
        more = f" and {len(columns) - 12:,} more" if len(columns) > 12 else ""
        return f"column{'s' * (len(columns) > 1)} {', '.join(islice(names, 12))}{more}"

    def place(self, row: int, *columns: int) -> str:
        return f"line {self.lines[row]}" + (f", {self.label(*columns)}" if columns else "")

    def note(self, text: str) -> None:
        self.notes.append(f"{self.path.name}: {text}")

    def error(self, text: str) -> AnalogsimError:
        return AnalogsimError(f"{self.name} {text}")

    def _too_wide(self, line: int) -> AnalogsimError:
        return AnalogsimError(
            f"{self.name}, line {line} has more than the {self.width} cells of the table's first "
            "rows; look for a stray separator, or a column with no name"
        )

    @contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except UnicodeDecodeError:
            raise self.error(f"is binary, or text that is not UTF-8; {_SAVE}") from None
        except (OSError, EOFError, zlib.error, csv.Error, pd.errors.ParserError) as error:
            if found := re.search(r"fields in line (\d+)", str(error)):
                raise self._too_wide(int(found[1]) + self._first_line - 1) from None
            raise self.error(f"cannot be read ({error}); check that it is whole") from None


def _is_comment(first_cell: str) -> bool:
    """Not "#N/A", nor a cell called "#3"."""
    is_marked = first_cell.startswith("#") and not first_cell[1:2].isdigit()
    return is_marked and first_cell.casefold() not in _GAPS


def _special(cell: str) -> float | None:
    word = cell.strip().casefold()
    return np.nan if word in _GAPS else np.inf if word.lstrip("+-") in _OVERLOADS else None


def _count_lines(path: Path, name: str) -> int:
    """Refuses what is no table of text, or is too large, before any of it is parsed."""
    if not path.is_file():
        problem = "is a folder; name the files in it" if path.is_dir() else "is no file that exists"
        raise AnalogsimError(f"{name} {problem}")
    for suffixes, kind in _NOT_TABLES.items():
        if path.suffix.lower() in suffixes:
            raise AnalogsimError(f"{name} is {kind}, which fit does not read; {_SAVE}")
    size, lines, ends = path.stat().st_size, 0, True
    with open_text(path) as file:
        while size <= MAX_BYTES and lines <= MAX_ROWS + HEAD_LINES and (block := file.read(_BLOCK)):
            found = block.count("\n") or block.count("\r")
            if "\0" in block or (not found and len(block) == _BLOCK):
                raise AnalogsimError(f"{name} is binary, or is not in lines; {_SAVE}")
            size, lines, ends = max(size, file.buffer.tell()), lines + found, block[-1] in "\r\n"
    if size > MAX_BYTES or lines > MAX_ROWS + HEAD_LINES:
        raise AnalogsimError(
            f"{name} has over {MAX_ROWS:,} rows or {MAX_BYTES >> 20} MiB; fit a sample of its cells"
        )
    return lines + (not ends)
