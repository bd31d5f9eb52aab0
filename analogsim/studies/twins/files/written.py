"""Files with a row for each reading of a written cell: write error, retention, repeated reads."""

import numpy as np

from analogsim.studies.twins.files import identity
from analogsim.studies.twins.files.columns import Roles
from analogsim.studies.twins.files.conductances import (
    conductances,
    read_source,
    stated_unit,
    with_targets,
)
from analogsim.studies.twins.files.rows import Rows
from analogsim.studies.twins.files.table import Codes, Mask, Table
from analogsim.studies.twins.measurements import Readings, Values

_CLOCK_S = 1e9  # 32 years: no experiment's age, and any date's Unix time


def read_cells(table: Table, roles: Roles, role: str, rows: Rows) -> Readings:
    aims, timed = roles.get("target", []), roles.get("time", [])
    naming = roles["cell"] + roles.get("group", []) if "cell" in roles else []
    cells, names = identity.named_cells(table, naming)
    numbers = {column: table.numbers(column, rows.is_read) for column in aims + timed}
    for column in aims:
        if (unit := stated_unit(table, column, "target_unit")) and unit.quantity == "resistance":
            numbers[column][numbers[column] == 0] = np.inf
    if rows.is_write.any():
        _apply_writes(table, numbers, aims, timed, cells, rows)
        cells = identity.numbered(cells, identity.counted(rows.is_write, cells))
    source, kept = read_source(table, roles, role, rows, numbers | names)
    ages_s = read_ages_s(table, timed[0], numbers[timed[0]], kept) if timed else None
    targets = None
    if aims:
        is_young = kept[kept] if ages_s is None else ages_s <= np.quantile(ages_s, 0.1)
        ends = {column: numbers[column][kept] for column in aims}
        values, targets, scale = with_targets(table, source, ends, is_young)
    else:
        values, scale = conductances(table, source)
    cells = identity.numbered(cells[kept])
    # A column that is found by its name may only count the rows, or give the kind of device.
    tells_cells = naming and len(values) > cells.max() + 1 > (1 if aims else 0)
    if tells_cells or "cell" in table.used:
        cells = identity.each_write(table, cells, targets, ages_s)
        _note_repeats(table, naming, cells, ages_s)
    else:
        cells = _unnamed_cells(table, roles, kept, values, targets, ages_s)
    if ages_s is not None:
        identity.note_absences(table, np.flatnonzero(kept), cells, ages_s)
    return Readings(table.path.name, scale, cells, values, targets, ages_s, lines=table.lines[kept])


def _apply_writes(
    table: Table,
    numbers: dict[int, Values],
    aims: list[int],
    timed: list[int],
    cells: Codes,
    rows: Rows,
) -> None:
    """A log may give the target only with the write, and times by one clock."""
    for column in aims:
        if np.isnan(numbers[column][rows.is_read]).all():
            numbers[column] = identity.carried(numbers[column], cells)
    for column in timed:
        times = numbers[column]
        written = identity.carried(np.where(rows.is_write, times, np.nan), cells)
        written[~np.isfinite(written)] = 0
        if written.any() and not (times < written)[rows.is_read].any():
            numbers[column] = times - written
            table.note("ages are counted from the time of each cell's last write.")


def read_ages_s(table: Table, column: int, times: Values, kept: Mask) -> Values:
    unit = stated_unit(table, column, "time_unit")
    if unit is None:
        table.note(f"{table.label(column)} has no unit; it is taken to be seconds.")
    ages_s = unit.to_si(times) if unit else times
    is_clock = ages_s[kept].min() > _CLOCK_S
    if (wrong := kept & ((ages_s < 0) | is_clock)).any():
        row = int(wrong.argmax())
        raise table.error(
            f"has the time {times[row]:g} at {table.place(row, column)}, which is "
            f"{'a date' if is_clock else 'negative'}; give the time since each cell was written, "
            "or --ignore that column"
        )
    return ages_s[kept]


def _note_repeats(table: Table, naming: list[int], cells: Codes, ages_s: Values | None) -> None:
    pairs = cells if ages_s is None else identity.numbered(cells, ages_s)
    if pairs.max() + 1 < len(cells):
        table.note(
            f"a cell's rows (by {table.label(*naming)}) with one target and age are taken as "
            "repeated reads of one write. If they are not, add to --cell what tells them apart."
        )


def _unnamed_cells(
    table: Table,
    roles: Roles,
    kept: Mask,
    values: Values,
    targets: Values | None,
    ages_s: Values | None,
) -> Codes:
    orders = [(roles["time"][0], ages_s)] if ages_s is not None else []
    for column in roles.get("repeat", ()):
        counts = table.numbers(column, np.zeros_like(kept))[kept]
        orders += [(column, counts)] if np.isfinite(counts).all() else []
    for column, order in orders:
        if found := identity.inferred_cells(order, values, targets):
            reason = found[1].format(table.label(column))
            table.note(f"no column names the cells, so {reason} is taken as one cell.")
            return found[0]
    if targets is None:
        raise table.error(
            "has no targets, and does not show which rows are of the same cell; name a column "
            "with --target or --cell, or for pulse traces with --pulse or --direction. It has "
            f"{table.label(*range(table.width))}"
        )
    table.note(
        "each row is taken as a separate cell, so read noise cannot be told from write error. If "
        "cells were read more than once, name their column with --cell."
    )
    return np.arange(len(targets))
