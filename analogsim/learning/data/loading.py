"""From a name, a path or arrays to a data set."""

import csv
import zipfile
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

import analogsim
from analogsim import checks
from analogsim.errors import AnalogsimError
from analogsim.files import user_path
from analogsim.learning.data.automata import GRAMMARS
from analogsim.learning.data.csv_file import read_csv
from analogsim.learning.data.dataset import TASKS, Dataset, Rows, split
from analogsim.learning.data.idx_file import is_idx, read_idx
from analogsim.learning.data.letters import load_letters
from analogsim.learning.data.npz_file import read_npz
from analogsim.learning.data.parity import BITS, load_parity
from analogsim.learning.data.strings import is_column, split_strings, string_rows
from analogsim.learning.data.strings_file import holds_strings, read_strings

type Origin = str | Path | tuple[ArrayLike, ArrayLike]

BUILT_IN = {"digits": Path(__file__).with_name("digits.csv.gz")}
READY_SPLIT: dict[str, Callable[[], Dataset]] = {
    "letters": load_letters,
    "eyes": lambda: analogsim.load_eyes(),
    **{f"parity-{bits}": partial(load_parity, bits) for bits in BITS},
    **{name: grammar.dataset for name, grammar in GRAMMARS.items()},
}
DEFAULT_TEST_FRACTION = 0.2
MAX_FILE_BYTES = 2**32

_OTHER_FORMATS = (".xlsx", ".xls", ".ods", ".npy", ".mat", ".json", ".parquet", ".h5", ".zip")


def load_dataset(
    source: Origin,
    *,
    label: str | Path | None = None,
    task: str | None = None,
    test: Origin | None = None,
    test_fraction: float | None = None,
    seed: int = 0,
    ignore: Sequence[str] = (),
    decimal: str | None = None,
) -> Dataset:
    """Load a built-in name such as "digits", a CSV, NPZ or IDX file, or a pair of arrays `(x, y)`.

    `label` names a CSV's label column, an NPZ's label array or an IDX labels file. `task` is
    "classification", "regression" or "strings", where the data leave it open. Test rows come from
    `test` or with the source; otherwise `test_fraction` (0.2) of each class is held out, chosen by
    `seed`. For a CSV, `ignore` names columns to leave out and `decimal` ("." or ",") settles
    numbers such as 1,234.
    """
    if task is not None:
        checks.choice("task", task, TASKS)
    if decimal is not None:
        checks.choice("decimal", decimal, (".", ","))
    seed = checks.seed_number(seed)
    label = None if label is None else str(label)
    ignore = [str(column) for column in np.ravel(ignore)]
    if test_fraction is not None:
        test_fraction = checks.number("the test fraction", test_fraction, 0, 0.9, is_share=True)
    if isinstance(source, str) and source.lower() in READY_SPLIT:
        if label or ignore or decimal or test is not None or test_fraction is not None:
            raise AnalogsimError(f"{source} comes ready split; leave out the options for files")
        return READY_SPLIT[source.lower()]()
    rows, test_rows = _read(source, task, label, ignore, decimal)
    task = "strings" if rows.x.dtype == object else task
    if test is not None:
        idx_labels = isinstance(test, str | Path) and is_idx(Path(test))
        test_rows = _read(test, task, None if idx_labels else label, ignore, decimal)[0]
    if test_rows is not None and test_fraction is not None:
        raise AnalogsimError(
            f"{rows.name} comes with its own test rows; leave out the test fraction"
        )
    fraction = DEFAULT_TEST_FRACTION if test_fraction is None else test_fraction
    options: dict[str, Any] = {
        "label": label,
        "task": task,
        "test": str(test) if isinstance(test, str | Path) else None,
        "test_fraction": test_fraction,
        "seed": seed,
        "ignore": ignore,
        "decimal": decimal,
    }
    return replace(_split(rows, task, fraction, seed, test_rows), options=options)


def load_test_rows(
    source: str,
    task: str,
    label: str | None = None,
    ignore: Sequence[str] = (),
    decimal: str | None = None,
) -> Dataset:
    """A file's own test rows if it has any, or else all of its rows, as test rows."""
    if source.lower() in READY_SPLIT:
        data = READY_SPLIT[source.lower()]()
    else:
        rows, test_rows = _read(source, task, label, list(ignore), decimal)
        data = _split(test_rows or rows, task, 0, 0, None)
    x, y = data.rows(data.scored_split)
    return replace(data, x_train=x[:0], y_train=y[:0], x_test=x, y_test=y)


def _split(rows: Rows, task: str | None, fraction: float, seed: int, test: Rows | None) -> Dataset:
    if task == "strings":
        return split_strings(rows, fraction, seed, test)
    return split(rows, task, fraction, seed, test)


def _read(
    source: Origin, task: str | None, label: str | None, ignore: list[str], decimal: str | None
) -> tuple[Rows, Rows | None]:
    """The rows, and the test rows if the source has its own."""
    if isinstance(source, tuple) and len(source) == 2:
        if label or ignore or decimal:
            raise AnalogsimError(
                "label, ignore and decimal are for files; leave them out for arrays"
            )
        strings = task == "strings" or (task is None and _holds_text(source[0]))
        return (string_rows if strings else Rows.checked)("the data", *source), None
    if not isinstance(source, str | Path):
        raise AnalogsimError(
            f"the data source is {source!r:.60}; use a name, a path, or a pair of arrays (x, y)"
        )
    name = str(source)
    path = BUILT_IN.get(name.lower(), user_path("the data source", source))
    suffix = path.suffix.lower()
    try:
        if not (path.is_file() or path.is_dir()):
            raise AnalogsimError(
                f'there is no data set "{name}"; name a CSV, NPZ or IDX file, or one of '
                f"{', '.join([*BUILT_IN, *READY_SPLIT])}"
            )
        if path.stat().st_size > MAX_FILE_BYTES:
            raise AnalogsimError(f"{name} is over {MAX_FILE_BYTES:,} bytes; use a part of it")
        if suffix in _OTHER_FORMATS:
            raise AnalogsimError(f"{name}: {suffix} files are not read; save it as CSV or NPZ")
        if suffix != ".npz" and not is_idx(path):
            if task == "strings" or (task is None and holds_strings(path, label, ignore)):
                return read_strings(path, name, label, ignore), None
            return read_csv(path, name, label, ignore, decimal), None
        if task == "strings":
            raise AnalogsimError(f"strings are read from CSV files, and {name} is not one")
        if ignore or decimal:
            raise AnalogsimError(f"ignore and decimal are for CSV files; leave them out for {name}")
        return read_npz(path, name, label) if suffix == ".npz" else read_idx(path, label)
    except UnicodeDecodeError:
        raise AnalogsimError(f'{name} is not UTF-8 text; save it as "CSV UTF-8"') from None
    except (OSError, EOFError, zlib.error, zipfile.BadZipFile, csv.Error) as error:
        raise AnalogsimError(f"{name} cannot be read ({error}); check that it is whole") from None


def _holds_text(x: Any) -> bool:
    """Whether it is a vector, or one column, that begins with a string."""
    x = np.ravel(x) if is_column(x) else x
    is_vector = isinstance(x, list | tuple) or getattr(x, "ndim", 0) == 1
    return is_vector and isinstance(next(iter(x), None), str)
