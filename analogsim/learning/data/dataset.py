"""Rows of inputs and labels: checked, told apart as classes or numbers, and split."""

import hashlib
import re
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from analogsim import checks
from analogsim.errors import AnalogsimError
from analogsim.kernels.orders import permutation
from analogsim.kernels.streams import Source

type Label = int | str

TASKS = ("classification", "regression", "strings")
MAX_VALUES = 2**29
MAX_CLASSES = 10_000

_SURELY_CLASSES = 30  # whole-number labels with no more values than this
_AMOUNT = re.compile(r"[-+$€£]{0,2}\d[\d.,]* ?\D{0,5}")


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """What `load_dataset` returns. Values are as the file had them; networks do their own scaling.

    `x` is (rows, inputs). `y` is a label for each row, or for regression (rows, targets).
    """

    name: str
    x_train: NDArray[Any]
    y_train: NDArray[Any]
    x_test: NDArray[Any]
    y_test: NDArray[Any]
    classes: tuple[Label, ...] | None
    """In the order of the network's outputs. None for regression."""
    feature_names: tuple[str, ...] | None = None
    label_name: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    """What `load_dataset` was given, beside the source."""

    def __repr__(self) -> str:
        return f"<Dataset {self.summary}>"

    @property
    def summary(self) -> str:
        """What was taken for inputs and for labels, in a line."""
        named = f' in "{self.label_name}"' if self.label_name else ""
        labels = f"{self.outputs} numeric target{'s' * (self.outputs > 1)}{named}"
        if self.classes:
            labels = f"{self.outputs} classes{named}{_first_few(self.classes)}"
        return (
            f"{self.name}: {len(self.x_train)} training and {len(self.x_test)} test rows; "
            f"{self.inputs} inputs{_first_few(self.feature_names)}; {labels}"
        )

    @property
    def inputs(self) -> int:
        return int(self.x_train.shape[1])

    @property
    def outputs(self) -> int:
        return len(self.classes) if self.classes else int(self.y_train.shape[1])

    @property
    def scored_split(self) -> str:
        """The rows that are scored by default."""
        return "test" if len(self.x_test) else "train"

    def rows(self, split: str) -> tuple[NDArray[Any], NDArray[Any]]:
        checks.choice("split", split, ("test", "train"))
        return (self.x_test, self.y_test) if split == "test" else (self.x_train, self.y_train)

    def sha256(self) -> str:
        digest = hashlib.sha256()
        for part in self.stored(self.x_train), self.y_train, self.stored(self.x_test), self.y_test:
            digest.update(f"{part.shape}{part.dtype}".encode())
            digest.update(np.ascontiguousarray(part).data)
        return digest.hexdigest()

    @staticmethod
    def stored(x: NDArray[Any]) -> NDArray[Any]:
        """Inputs as plain numbers, from which `restored` gives them back."""
        return np.ascontiguousarray(x)

    @staticmethod
    def restored(stored: NDArray[Any]) -> NDArray[Any]:
        return stored


def _first_few(names: tuple[Label, ...] | None) -> str:
    return f" ({', '.join(map(str, names[:4]))}{', ...' * (len(names) > 4)})" if names else ""


type Data = Dataset | tuple[ArrayLike, ArrayLike]


@dataclass(frozen=True)
class Rows:
    """What a reader returns. `y` is text or numbers, with one column or several."""

    name: str
    x: NDArray[Any]
    y: NDArray[Any]
    feature_names: tuple[str, ...] | None = None
    label_name: str | None = None

    @classmethod
    def checked(cls, name: str, x: ArrayLike, y: ArrayLike) -> Self:
        feature_names = column_names(x)
        x, y = feature_matrix(f"{name}: x", x), label_array(f"{name}: y", y)
        if len(x) != len(y):
            raise AnalogsimError(f"{name} has {len(x)} rows of inputs but {len(y)} labels")
        return cls(name, x, y, feature_names)


def column_names(x: object) -> tuple[str, ...] | None:
    """Those of a pandas table."""
    names = tuple(getattr(x, "columns", ()))
    return names if names and all(isinstance(name, str) for name in names) else None


def feature_matrix(name: str, x: ArrayLike) -> NDArray[Any]:
    """(rows, inputs): images are flattened, and a vector is one input."""
    values = checks.numbers(name, x)
    if not values.ndim or not 0 < values.size <= MAX_VALUES:
        raise AnalogsimError(
            f"{name} has shape {values.shape}; use (rows, inputs), with 1 to {MAX_VALUES:,} values"
        )
    if values.dtype.kind == "f":
        checks.finite(name, values)
    return values.reshape(len(values), -1).astype(values.dtype.newbyteorder("="), copy=False)


def label_array(name: str, y: ArrayLike) -> NDArray[Any]:
    labels = np.asarray(y, dtype=object) if isinstance(y, list | tuple) else np.asarray(y)
    if labels.dtype.kind in "OT" and any(isinstance(label, str) for label in labels.flat):
        for row, label in enumerate(labels.flat):
            if not isinstance(label, str):
                raise AnalogsimError(
                    f"{name}[{row}] is {label!r} among text labels; label each row"
                )
        labels = np.array(labels.tolist(), str)
    elif labels.dtype.kind in "US":
        labels = np.strings.decode(labels, errors="replace") if labels.dtype.kind == "S" else labels
    else:
        labels = checks.numbers(name, labels).astype(np.float64)
        checks.finite(name, labels)
    labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
    if labels.ndim not in ((1,) if labels.dtype.kind == "U" else (1, 2)) or not labels.size:
        raise AnalogsimError(
            f"{name} has shape {labels.shape}; use a label for each row, or (rows, targets)"
        )
    return labels


def split(
    rows: Rows, task: str | None, test_fraction: float, seed: int, test: Rows | None = None
) -> Dataset:
    """Hold out `test` if there is one, or else a share of each class."""
    x, y = rows.x, rows.y
    if test is not None:
        x, y = _joined(rows, test)
    y, classes = _interpret(rows.name, y, task)
    if test is not None:
        held_out = np.arange(len(x)) >= len(rows.x)
    else:
        held_out = _hold_out(y if classes else np.zeros(len(y)), test_fraction, seed)
        if test_fraction and not held_out.any():
            raise AnalogsimError(
                f"{rows.name} has too few rows to hold any out for testing; "
                "set the test fraction to 0 to train on them all"
            )
    parts = x[~held_out], y[~held_out], x[held_out], y[held_out]
    return Dataset(rows.name, *parts, classes, rows.feature_names, rows.label_name)


def in_order(data: Dataset, names: tuple[str, ...] | None) -> Dataset:
    """With its columns put in the order of `names`."""
    order = column_order(data.name, data.feature_names, names)
    if order is None:
        return data
    x_train, x_test = data.x_train[:, order], data.x_test[:, order]
    return replace(data, x_train=x_train, x_test=x_test, feature_names=names)


def column_order(
    name: str, found: tuple[str, ...] | None, wanted: tuple[str, ...] | None
) -> list[int] | None:
    """None if the columns are to be taken as they stand."""
    have, want = ([column.casefold() for column in names or ()] for names in (found, wanted))
    if not have or not want or have == want:
        return None
    places = {column: index for index, column in enumerate(have)}
    if sorted(have) != sorted(want) or len(places) != len(have):
        raise AnalogsimError(
            f"{name} has the columns {', '.join(have):.100}, and the training data had "
            f"{', '.join(want):.100}; name them alike"
        )
    return [places[column] for column in want]


def _joined(rows: Rows, test: Rows) -> tuple[NDArray[Any], NDArray[Any]]:
    def form(part: Rows) -> str:
        labels = "text" if part.y.dtype.kind == "U" else f"{part.y[0].size} numeric"
        return f"{part.x.shape[1]} inputs and {labels} labels a row"

    if form(rows) != form(test):
        raise AnalogsimError(
            f"the test rows of {test.name} have {form(test)}, and the training rows have "
            f"{form(rows)}; make them alike"
        )
    order = column_order(test.name, test.feature_names, rows.feature_names) or slice(None)
    return np.concatenate([rows.x, test.x[:, order]]), np.concatenate([rows.y, test.y])


def _interpret(
    name: str, y: NDArray[Any], task: str | None
) -> tuple[NDArray[Any], tuple[Label, ...] | None]:
    if y.dtype.kind == "U":
        if task == "regression":
            raise AnalogsimError(
                f'{name} has text labels, such as "{y[0]}"; regression needs numbers'
            )
        if task is None:
            _check_text_classes(name, y)
    else:
        one_hot = y.ndim == 2 and np.isin(y, (0, 1)).all() and (y.sum(1) == 1).all()
        if one_hot and task != "regression":
            y, task = y.argmax(1), "classification"
        if (task or _task_of(name, y)) == "regression":
            return y.reshape(len(y), -1), None
        if y.ndim == 2:
            raise AnalogsimError(
                f"{name} has several targets a row; classification needs one label"
            )
        y = y.astype(np.int64) if _are_whole(y) else y.astype(str)
    classes = np.unique(y).tolist()
    if len(classes) > MAX_CLASSES:
        raise AnalogsimError(
            f"{name} has {len(classes):,} different labels, and {MAX_CLASSES:,} is the most; "
            "check that the right column is the label"
        )
    return y, tuple(sorted(classes, key=str.casefold) if y.dtype.kind == "U" else classes)


def _check_text_classes(name: str, y: NDArray[Any]) -> None:
    labels = np.unique(y)
    if labels.size > _SURELY_CLASSES:
        amounts = all(map(_AMOUNT.fullmatch, labels))
        if amounts or labels.size > len(y) / 2:
            problem = (
                "look like amounts; remove the unit"
                if amounts
                else "hardly repeat; check that the right column is the label"
            )
            raise AnalogsimError(
                f'{name} has text labels, such as "{y[0]}", that {problem}, or set the task to '
                "classification"
            )


def _are_whole(y: NDArray[Any]) -> bool:
    return bool((y % 1 == 0).all() and np.abs(y).max() < 2**53)


def _task_of(name: str, y: NDArray[Any]) -> str:
    if y.ndim == 2 or not _are_whole(y):
        return "regression"
    values = np.unique(y)
    if values.size > max(len(y) / 2, 2):
        return "regression"
    numbered = values[0] in (0, 1) and values[-1] - values[0] == values.size - 1
    if values.size <= _SURELY_CLASSES or numbered:
        return "classification"
    raise AnalogsimError(
        f"{name} has {values.size} different whole-number labels, from {values[0]:g} to "
        f"{values[-1]:g}, which could be classes or amounts; set the task to classification or "
        "regression"
    )


def _hold_out(groups: NDArray[Any], fraction: float, seed: int) -> NDArray[np.bool_]:
    """Evenly spaced rows of a shuffle sorted by group. Every group keeps a training row."""
    _, first_rows, group = np.unique(groups, return_index=True, return_inverse=True)
    order = permutation(len(groups), seed, Source.SPLIT)
    # Groups are ranked by first appearance, so that respelling the labels changes nothing.
    order = order[np.argsort(first_rows[group][order], kind="stable")]
    held_out = np.zeros(len(groups), np.bool_)
    held_out[order] = np.diff(np.floor(np.arange(len(groups) + 1) * fraction + 0.5)) > 0
    has_training_row = np.bincount(group, ~held_out) > 0
    held_out[first_rows[~has_training_row]] = False
    return held_out
