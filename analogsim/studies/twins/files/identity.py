"""Which rows are of the same cell, and of the same write to it."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from analogsim.studies.twins.files.table import Codes, Mask, Table
from analogsim.studies.twins.measurements import Values


def numbered(*keys: Codes | Values | Mask) -> Codes:
    """A number from 0 for each distinct combination, in the order in which they first appear."""
    codes = pd.factorize(keys[0], use_na_sentinel=False)[0]
    for key in keys[1:]:
        own, distinct = pd.factorize(key, use_na_sentinel=False)
        codes = pd.factorize(codes * len(distinct) + own)[0]
    return codes.astype(np.int64, copy=False)


def named_cells(table: Table, columns: list[int]) -> tuple[Codes, dict[int, Values]]:
    """Each row's cell, and each column as numbers, with NaN where it names none."""
    names = {column: table.identities(column) for column in columns}
    return numbered(*names.values()) if names else np.zeros(len(table), np.int64), names


def carried(values: Values, cells: Codes) -> Values:
    """Each NaN takes the last number above it in its cell."""
    return np.array(pd.Series(values).groupby(cells, sort=False).ffill(), np.float64)


def counted(events: Mask, cells: Codes) -> Codes:
    """How many events each row's cell has had, that row's included."""
    return pd.Series(events).groupby(cells, sort=False).cumsum().to_numpy(np.int64)


def previous(values: Values, cells: Codes) -> Values:
    """The value in the cell's row before, or NaN."""
    return np.array(pd.Series(values).groupby(cells, sort=False).shift(), np.float64)


def each_write(table: Table, cells: Codes, targets: Values | None, ages: Values | None) -> Codes:
    """A cell with another target, or whose ages start again, has been written again."""
    if targets is not None:
        # With ages, the rows may be in the order of those, and not of the writes.
        is_new = previous(targets, cells) != targets
        cells = numbered(cells, counted(is_new, cells) if ages is None else targets)
    if ages is None:
        return cells
    falls = ages < previous(ages, cells)
    if falls.any():
        first = pd.Series(ages).groupby(cells, sort=False).transform("first").to_numpy()
        if (ages[falls] == first[falls]).all():
            table.note("where a cell's ages start again, it is taken to have been written again.")
            return numbered(cells, counted(falls, cells))
    return cells


def inferred_cells(
    order: Values, values: Values, targets: Values | None
) -> tuple[Codes, str] | None:
    """From rows' ages or read numbers, with the reason, if the rows can be read in only one way."""
    starts = np.r_[True, order[1:] <= order[:-1]]
    runs = np.cumsum(starts) - 1
    lengths = np.bincount(runs)
    usual = np.bincount(lengths).argmax()
    keeps_target = targets is None or not (np.diff(targets) != 0)[~starts[1:]].any()
    restarts = (np.diff(order) < 0)[starts[1:]].all()
    if keeps_target and restarts and usual > 1 and np.mean(lengths == usual) >= 0.5:
        return runs.astype(np.int64), "each run of rows in which {} rises"
    if targets is not None:
        cells = numbered(targets)
        is_once = numbered(cells, order).max() + 1 == len(order)
        if is_once and cells.any() and 1 < np.bincount(cells).max() == numbered(order).max() + 1:
            return cells, "each target, which has one row for each value of {},"
        if (places := _places_in_passes(order, values, targets)) is not None:
            return places, "each place in the list of targets that is repeated as {} rises"
    return None


def _places_in_passes(order: Values, values: Values, targets: Values) -> Codes | None:
    """If the same targets are listed at each age, and each place keeps its error."""
    passes = numbered(order)
    places, count = counted(np.ones(len(order), bool), passes) - 1, passes.max() + 1
    if count < 2 or np.ptp(np.bincount(passes)) or numbered(places, targets).max() > places.max():
        return None
    if 2 * len(np.unique(targets)) > places.max() + 1:  # no other cells would have this list
        return places
    shares = pd.Series(values).groupby([passes, targets]).rank(pct=True)
    ranks = (shares - shares.groupby([passes, targets]).transform("mean")).to_numpy()
    kept = (ranks * previous(ranks, places))[passes > 0]
    return places if kept.mean() > (0.2 + 3 / np.sqrt(kept.size)) * np.mean(ranks**2) else None


def note_absences(table: Table, rows: NDArray[np.intp], cells: Codes, ages: Values) -> None:
    pairs, stages = numbered(cells, ages), numbered(ages)
    is_first = np.r_[True, np.diff(np.maximum.accumulate(pairs)) > 0]
    counts = np.bincount(cells[is_first])
    is_short = counts < counts.max()
    if is_short.any():
        cell, when = is_short.argmax(), "at fewer ages than others"
        if stages.max() + 1 == counts.max():
            absent = np.setdiff1d(ages, ages[cells == cell])
            when = f"at only some ages: the first is missing at {absent[0]:g} s"
        table.note(
            f"{is_short.sum():,} of {len(counts):,} cells were read {when} (see "
            f"{table.place(rows[np.argmax(cells == cell)])})."
        )
