"""Files of pulse traces with a row for each reading."""

import numpy as np

from analogsim.errors import AnalogsimError
from analogsim.studies.twins.files import identity
from analogsim.studies.twins.files.columns import Roles
from analogsim.studies.twins.files.conductances import conductances, read_source
from analogsim.studies.twins.files.options import MOST_PULSES_PER_READING
from analogsim.studies.twins.files.ramps import MOST_UNCLEAR, Ramp, ramps_in, tamed, trend, unbroken
from analogsim.studies.twins.files.rows import Rows, direction_of
from analogsim.studies.twins.files.table import Codes, Mask, Table
from analogsim.studies.twins.files.units import voltage_unit
from analogsim.studies.twins.measurements import Traces, Values


def holds_pulses(table: Table, roles: Roles, rows: Rows) -> bool:
    if table.used & {"pulse", "direction"}:
        return True
    if "target" in roles:
        return False
    is_after_write = rows.is_write[:-1] & rows.is_read[1:]
    return bool(
        roles.keys() & {"pulse", "direction"} or 2 * is_after_write.sum() > rows.is_read.sum()
    )


def read_traces(table: Table, roles: Roles, role: str, rows: Rows) -> Traces:
    _settle_pulse_column(table, roles, rows)
    (reading,) = roles[role]
    cells, _ = identity.named_cells(table, roles.get("cell", []) + roles.get("group", []))
    counts = _pulse_counts(table, roles, rows, cells)
    source, good = read_source(
        table, roles, role, rows, dict.fromkeys(roles.get("pulse", ()), counts)
    )
    values = np.full(len(table), np.nan)
    values[good], scale = conductances(table, source)
    signs, is_named = _signs(table, roles, rows, cells)
    is_counted = "pulse" in roles or bool(rows.is_write.any())
    order = _order(table, np.flatnonzero(rows.is_read & np.isfinite(counts)), cells, signs, counts)
    cells, signs, counts, values = cells[order], signs[order], counts[order], values[order]
    interval, follows = _interval(table, cells, counts, is_counted)
    runs = np.flatnonzero(~follows)[1:]
    series = [(reading, rows) for rows in np.split(order, runs)]
    values = np.concatenate(without_wild(table, np.split(values, runs), series))
    if signs.any():
        ramps = _oriented(table, _directed(values, signs, follows, is_counted), is_named)
    else:
        ramps = _undirected(table, roles, reading, values, follows, order)
    return as_traces(table, ramps, scale, interval)


def without_wild(
    table: Table, series: list[Values], places: list[tuple[int, Codes]]
) -> list[Values]:
    """`places` has the column and the rows of each series of readings."""
    found = list(map(tamed, series))
    wild = [
        (row, column)
        for (_, at), (column, rows) in zip(found, places, strict=True)
        for row in rows[at]
    ]
    if wild:
        table.note(
            f"left out wild readings, far from those on both sides: {len(wild):,}, the first at "
            f"{table.place(*min(wild))}. The mean of its neighbours stands for each."
        )
    return [values for values, _ in found]


def as_traces(table: Table, ramps: list[Ramp], scale: str, interval: int) -> Traces:
    pieces = unbroken(ramps)
    up, down = (tuple(values for sign, values in pieces if sign == way) for way in (1, -1))
    if not pieces:
        raise table.error("has no two readings in a row with pulses of one direction between them")
    each = "each pulse" if interval == 1 else f"every {interval:,} pulses"
    table.note(f"ramps: {len(up):,} up and {len(down):,} down, with a reading after {each}.")
    return Traces(table.path.name, scale, up, down, interval)


def given_interval(table: Table) -> int:
    table.used.add("pulses_per_reading")
    return table.options.pulses_per_reading or 1


def _settle_pulse_column(table: Table, roles: Roles, rows: Rows) -> None:
    """One called "pulse" may hold each pulse's sign or voltage, and not its number."""
    for column in roles.get("pulse", ()):
        if (
            table.is_text(column)
            or voltage_unit(table.units[column])
            or (table.numbers(column, rows.is_read) < 0).any()
        ):
            roles.setdefault("direction", roles.pop("pulse"))


def _pulse_counts(table: Table, roles: Roles, rows: Rows, cells: Codes) -> Values:
    if "pulse" in roles:
        counts = table.numbers(roles["pulse"][0], rows.is_read)
        return identity.carried(counts, cells) if np.isnan(counts[rows.is_read]).all() else counts
    events = rows.is_write if rows.is_write.any() else rows.is_read
    return identity.counted(events, cells).astype(np.float64)


def _signs(table: Table, roles: Roles, rows: Rows, cells: Codes) -> tuple[Values, bool]:
    """Of the pulses before each reading, and whether words gave them; a polarity may be either."""
    signs, is_named = rows.signs, rows.volts is None
    for column in roles.get("direction", ()):
        if is_named := table.is_text(column):
            codes, words = table.words(column)
            signs = np.array(list(map(direction_of, words)), float)[codes]
            is_idle = np.array([word[:4] in ("", "read", "init", "none") for word in words])[codes]
            if (unknown := (signs == 0) & ~is_idle).any():
                row = int(unknown.argmax())
                raise AnalogsimError(
                    f'{table.name}, {table.place(row, column)}: "{words[codes[row]]:.40}" is no '
                    "direction; use up and down, set and reset, or signed numbers"
                )
        else:
            signs = _polarities(table, column, rows)
    if rows.is_write.any() and not signs[rows.is_read].any():
        signs = np.nan_to_num(identity.carried(np.where(rows.is_write, signs, np.nan), cells))
    return signs, is_named


def _polarities(table: Table, column: int, rows: Rows) -> Values:
    numbers = table.numbers(column, rows.is_read)
    has_any = np.isfinite(numbers[rows.is_read]).any()
    table.usable({column: numbers}, rows.is_read if has_any else rows.is_write)
    numbers = np.nan_to_num(numbers, posinf=0)
    if not rows.is_write.any() and set(np.unique(numbers)) == {0, 1} and numbers.mean() < 0.8:
        return 2 * numbers - 1
    for sizes in numbers[numbers > 0], -numbers[numbers < 0]:
        if len(sizes) and np.ptp(sizes) > 0.1 * sizes.max():
            table.note(
                f"pulses of one sign range from {sizes.min():g} to {sizes.max():g} in "
                f"{table.label(column)}, but a profile has one size of pulse each way."
            )
            break
    return np.sign(numbers)


def _order(table: Table, rows: Codes, cells: Codes, signs: Values, counts: Values) -> Codes:
    """The reads cell by cell: by pulse number if that orders them, and otherwise as they stand."""
    rows = rows[np.argsort(cells[rows], kind="stable")]
    again = np.logical_and.reduce([np.diff(key[rows]) == 0 for key in (cells, signs, counts)])
    if again.any():
        place = table.place(rows[1 + again.argmax()])
        table.note(f"left out {again.sum():,} reads with no pulse before them, from {place}.")
        rows = rows[np.r_[True, ~again]]
    for keys in (counts, cells), (counts, signs, cells):
        if identity.numbered(*(key[rows] for key in keys)).max() + 1 == len(rows):
            return rows[np.lexsort([key[rows] for key in keys])]
    return rows


def _interval(table: Table, cells: Codes, counts: Values, is_counted: bool) -> tuple[int, Mask]:
    """The pulses between readings, and whether each reading is that many after the one before."""
    steps = np.r_[0, np.where(np.diff(cells) == 0, np.diff(counts), 0)]
    sizes, times = np.unique(steps[steps > 0], return_counts=True)
    if not len(sizes):
        raise table.error("has no two readings of one cell with pulses between them")
    usual = sizes[times.argmax()]
    if times.max() < 0.7 * times.sum() or usual % 1 or usual > MOST_PULSES_PER_READING:
        raise table.error(
            f"has from {sizes[0]:g} to {sizes[-1]:g} pulses between readings; fit needs the same "
            "whole number throughout, so keep the readings that are evenly spaced"
        )
    if skips := times.sum() - times.max():
        table.note(f"ramps are cut at {skips:,} places where pulse numbers are missing.")
    return int(usual) if is_counted else given_interval(table), steps == usual


def _directed(values: Values, signs: Values, follows: Mask, is_counted: bool) -> list[Ramp]:
    starts = np.flatnonzero(~follows | np.r_[True, np.diff(signs) != 0])
    # Where the count runs on, a ramp starts from the last reading of the one before.
    is_joined = follows[starts] & (is_counted | (signs[starts - 1] == 0))
    ends = np.r_[starts[1:], len(values)]
    spans = zip(signs[starts], starts - is_joined, ends, strict=True)
    return [(int(sign), values[start:end]) for sign, start, end in spans if sign]


def _oriented(table: Table, ramps: list[Ramp], is_named: bool) -> list[Ramp]:
    """Whether a positive pulse raises a cell depends on how the cell is wired."""
    steps = np.concatenate([sign * np.diff(values) for sign, values in ramps])
    if np.nansum(steps) >= 0:
        return ramps
    if not is_named:
        table.note("positive pulses lower the conductance, so they are taken as down.")
        return [(-sign, values) for sign, values in ramps]
    if any(trend(values) == -sign for sign, values in ramps):
        raise table.error(
            "has readings that fall with up pulses and rise with down; if they are resistances, "
            "name their column with --resistance"
        )
    return ramps


def _undirected(
    table: Table, roles: Roles, reading: int, values: Values, follows: Mask, rows: Codes
) -> list[Ramp]:
    starts = np.flatnonzero(~follows)
    found = list(map(ramps_in, np.split(values, starts[1:])))
    is_unclear = np.array([each is None for each in found])
    if count := np.diff(starts, append=len(values))[is_unclear].sum():
        place = table.place(rows[starts[is_unclear.argmax()]], reading)
        if count > MOST_UNCLEAR * len(values):
            advice = (
                "name a column of directions with --direction"
                if "pulse" in roles
                else "name more columns with --target, --time, --cell or --direction"
            )
            raise table.error(
                f"does not plainly rise or fall from {place}; {advice}. It has "
                f"{table.label(*range(table.width))}"
            )
        table.note(f"left out {count:,} readings that do not plainly rise or fall, from {place}.")
    table.note("no column gives the pulses' direction, so it is taken from the readings.")
    return [ramp for each in found for ramp in each or ()]
