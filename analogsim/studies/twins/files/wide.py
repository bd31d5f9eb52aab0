"""Files of pulse traces with a column for each ramp. Any table of numbers has that shape, so one
is taken for ramps only if its numbers plainly are."""

import re

import numpy as np

from analogsim.errors import AnalogsimError
from analogsim.learning.data.csv_layout import ROW_NUMBER_NAMES
from analogsim.studies.twins.files.columns import QUANTITIES, Roles
from analogsim.studies.twins.files.conductances import Source, conductances, read_volts, stated_unit
from analogsim.studies.twins.files.pulsed import as_traces, given_interval, without_wild
from analogsim.studies.twins.files.ramps import MOST_UNCLEAR, Ramp, ramps_in, trend
from analogsim.studies.twins.files.rows import direction_of
from analogsim.studies.twins.files.table import Mask, Table
from analogsim.studies.twins.files.units import OWN
from analogsim.studies.twins.measurements import Traces, Values

_LABELS = {"label", "labels", "class", "species", "category", "y"}
_REMARKS = re.compile("(remark|comment|note)s?")
_FEWEST_MOVES = 4


def refuse_other_tables(table: Table, roles: Roles) -> None:
    """From the header alone."""
    if "up" in roles or "down" in roles:
        return
    labels = [column for column, name in enumerate(table.names) if name in _LABELS]
    if labels := [column for column in labels if column not in roles.get("ignore", ())]:
        raise _unknown(table, f"with its {table.label(labels[0])}, it looks like training data")
    for role in "target", "voltage", "time", "cell", "direction":
        if role in roles and not (role == "time" and "pulse" in roles):
            several = next((roles[each] for each in QUANTITIES if each in roles), None)
            reason = f"{table.label(*several)} could each be it" if several else ""
            raise _unknown(table, reason or f"only {table.label(*roles[role])} is known, as {role}")


def _unknown(table: Table, reason: str) -> AnalogsimError:
    found = table.label(*range(table.width)) + ("" if table.has_header else ", with no header")
    return table.error(
        f"has no column that is known to hold the readings: {reason}. Found: {found}. Needed: a "
        "conductance, resistance or current, with a target, time, cell or pulse number; name them "
        "with --conductance, --target, --time and so on. For a column a ramp, use --up and --down. "
        "For retention with a column a cell, call those cell 1, cell 2 and so on, beside the time"
    )


def read_ramps(table: Table, roles: Roles) -> Traces:
    told = {c: sign for sign, role in ((1, "up"), (-1, "down")) for c in roles.get(role, ())}
    interval, columns = _ramp_columns(table, roles, list(told))
    has_data = {c: ~np.isnan(values) for c, values in columns.items()}
    if empty := [column for column in told if not has_data[column].any()]:
        raise table.error(f"has no numbers in {table.label(*empty)}")
    # A ramp's empty end is no gap: the columns are ragged.
    spans = {c: np.maximum.accumulate(has[::-1])[::-1] for c, has in has_data.items()}
    if not table.has_header and [each[0] for each in columns.values()] == [*range(len(columns))]:
        for span in spans.values():  # pandas' names for the columns of an array
            span[0] = False
    values, scale = converted_columns(table, columns, spans)
    places = [(c, np.flatnonzero(spans[c])) for c in values]
    values = dict(zip(values, without_wild(table, list(values.values()), places), strict=True))
    named = {c: told.get(c) or direction_of(table.names[c]) for c in values}
    if not all(named.values()):
        _refuse_settings(table, values)
    ramps = _ramps(table, values, named)
    return as_traces(table, ramps, scale, interval)


def _ramp_columns(table: Table, roles: Roles, told: list[int]) -> tuple[int, dict[int, Values]]:
    """The pulses between readings, and the columns that are neither empty nor a count of rows."""
    counters = roles.get("pulse", [])
    remarks = [column for column, name in enumerate(table.names) if _REMARKS.fullmatch(name)]
    others = {*counters, *roles.get("time", ()), *roles.get("ignore", ()), *remarks}
    chosen = told or [column for column in range(table.width) if column not in others]
    if not told and (text := [column for column in chosen if table.is_text(column)]):
        raise _unknown(table, f"{table.label(text[0])} holds words, as training data may")
    columns = {column: table.numbers(column) for column in chosen}
    if not told:
        columns = {c: values for c, values in columns.items() if not np.isnan(values).all()}
        if empty := [
            column for column in chosen if column not in columns and table.headers[column]
        ]:
            table.note(f"there are no readings in {table.label(*empty)}.")
        if 0 in columns and len(columns) > 1 and counts_rows(table):
            counters = counters or [0]
            del columns[0]
    if not columns:
        raise _unknown(table, "none is left beside the pulse number")
    interval = 0
    for column in counters:
        if not (interval := _count_step(table, column)):
            raise table.error(f"has uneven steps in {table.label(column)}; keep rows that are even")
    # A column that only numbers the rows leaves the pulses between them open.
    return interval if interval > 1 or "pulse" in roles else given_interval(table), columns


def _count_step(table: Table, column: int) -> int:
    """What it counts in, or 0 if it does not count."""
    values = table.numbers(column, np.zeros(len(table), bool))
    if not np.isfinite(values).all():
        return 0
    steps = np.unique(np.diff(values))
    return int(steps[0]) if len(steps) == 1 and steps[0] >= 1 and not steps[0] % 1 else 0


def counts_rows(table: Table) -> bool:
    """Whether the first column does."""
    is_named = table.headers[0].casefold() in ("", "n", "step", *ROW_NUMBER_NAMES)
    if not is_named or table.is_text(0) or not (step := _count_step(table, 0)):
        return False
    return table.numbers(0)[0] in (0, 1, step)


def converted_columns(
    table: Table, columns: dict[int, Values], spans: dict[int, Mask], label: str = "the ramps"
) -> tuple[dict[int, Values], str]:
    """Each column without its empty end, and with NaN for each reading that is left out."""
    kinds = {kind for c in columns for kind in QUANTITIES[:3] if re.search(kind, table.names[c])}
    role = kinds.pop() if len(kinds) == 1 else "reading"
    units = {c: stated_unit(table, c, "unit", role) for c in columns}
    if len({unit and unit.quantity for unit in units.values()}) > 1:
        raise _unknown(table, "they are not all in units of one quantity")
    unit = next(iter(units.values()))
    if (unit.quantity if unit else role) == "resistance":
        columns = {c: np.where(values == 0, np.inf, values) for c, values in columns.items()}
    good = table.usable(columns, spans)
    if not any(each.any() for each in good.values()):
        raise table.error("has no usable readings; fill in its gaps")
    raw = [(units[c] or OWN).to_si(columns[c][good[c]]) for c in columns]
    base, volts = unit and unit._replace(size=1.0), read_volts(table, role, unit)
    joined, scale = conductances(table, Source(label, np.concatenate(raw), base, role, volts))
    ramps = {}
    parts = np.split(joined, np.cumsum([len(each) for each in raw])[:-1])
    for column, part in zip(columns, parts, strict=True):
        if not len(part):
            continue
        ramps[column] = np.full(spans[column].sum(), np.nan)
        ramps[column][good[column][spans[column]]] = part
    return ramps, scale


def _refuse_settings(table: Table, columns: dict[int, Values]) -> None:
    """A sweep's voltage, a sorted target or label and a time all rise as a ramp does."""
    is_set = {column: _is_set(values[np.isfinite(values)]) for column, values in columns.items()}
    if any(is_set.values()) and not all(is_set.values()):
        column = next(filter(is_set.__getitem__, columns))
        raise _unknown(
            table,
            f"{table.label(column)} has no noise, like an I-V sweep's voltage, a target, a time or "
            "a label of training data",
        )
    ends = np.array([(np.nanmin(values), np.nanmax(values)) for values in columns.values()])
    sizes = np.abs(ends).max(axis=1)
    if sizes.max() > 100 * sizes.min() or (len(ends) == 2 and ends[:, 0].max() > ends[:, 1].min()):
        raise _unknown(table, "the columns cover different ranges, so they are not ramps of a cell")


def _is_set(values: Values) -> bool:
    """Whether it moves in even steps or ratios, or in a few steps of one direction."""
    steps = np.diff(values)
    moves = steps[steps != 0]
    turns = int(np.count_nonzero(np.diff(np.sign(moves))))
    if len(moves) < _FEWEST_MOVES or 2 * len(moves) < len(steps):
        return bool(len(moves) and not turns)
    ratios = np.diff(np.log(values[values > 0]))
    return turns < len(moves) / 10 and (_is_even(moves) or _is_even(ratios))


def _is_even(steps: Values) -> bool:
    if len(steps) < _FEWEST_MOVES:
        return False
    low, high = np.quantile(np.abs(steps), [0.1, 0.9])
    return bool(high < 1.01 * low)


def _ramps(table: Table, columns: dict[int, Values], named: dict[int, int]) -> list[Ramp]:
    if against := [c for c, sign in named.items() if sign and trend(columns[c]) == -sign]:
        raise table.error(
            f"has readings that go against their direction in {table.label(*against)}; if they "
            "are resistances, give --unit ohm"
        )
    found = {c: [(named[c], v)] if named[c] else ramps_in(v) for c, v in columns.items()}
    ramps = [ramp for each in found.values() for ramp in each or ()]
    if unclear := [column for column, each in found.items() if each is None]:
        ways = {sign for sign, _ in ramps}
        if len(ways) != 1 or len(unclear) > MOST_UNCLEAR * len(columns):
            raise _unknown(
                table,
                f"they are not pulse ramps either, with no plain rise or fall in "
                f"{table.label(*unclear)}. It may be training data",
            )
        table.note(f"with no plain direction, the others' is taken for {table.label(*unclear)}.")
        ramps += [(min(ways), columns[column]) for column in unclear]
    if not all(named.values()):
        table.note("each column is taken as pulses in the direction in which its readings move.")
    return ramps
