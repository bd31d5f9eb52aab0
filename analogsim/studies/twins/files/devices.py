"""Retention files with a column of times, and one for each cell."""

import re

import numpy as np

from analogsim.studies.twins.files.columns import QUANTITIES, Roles
from analogsim.studies.twins.files.options import COLUMN_OPTIONS
from analogsim.studies.twins.files.table import Table
from analogsim.studies.twins.files.wide import converted_columns
from analogsim.studies.twins.files.written import read_ages_s
from analogsim.studies.twins.measurements import Readings

_CELL = re.compile(
    r"(cell|device|dev|dut|sample|conductance|resistance|current|[cdg])( ?\d.*| [a-z]( ?\d+)?)"
)
_NUMBERED = re.compile(r"[a-z]+ ?\d.*")


def device_columns(table: Table, roles: Roles) -> list[int]:
    """All but the time, if they are named as cells are; with a unit, any numbered name will do."""
    if roles.keys() - {"ignore", *QUANTITIES} != {"time"}:
        return []
    others = {*roles["time"], *roles.get("ignore", ())}
    columns = [c for c in range(table.width) if c not in others and table.headers[c]]
    forms = {c: _NUMBERED if c in roles.get("reading", ()) else _CELL for c in columns}
    are_cells = all(form.fullmatch(table.names[c]) for c, form in forms.items())
    return columns if are_cells and len(columns) > 1 else []


def read_devices(table: Table, time: int, devices: list[int]) -> Readings:
    table.load()
    table.used -= set(COLUMN_OPTIONS) - {"time", "ignore"}
    times = table.numbers(time)
    is_timed = table.usable({time: times}, np.ones(len(table), bool))[time]
    ages_s = read_ages_s(table, time, times, is_timed)
    numbers = {column: table.numbers(column) for column in devices}
    spans = dict.fromkeys(devices, is_timed)
    columns, scale = converted_columns(table, numbers, spans, "the cells' columns")
    values = np.array([*columns.values()])
    cells, rows = np.nonzero(np.isfinite(values))
    table.note(
        "each column is taken as one cell, read at those times with no pulses between. If they "
        "are pulse ramps, name them with --up and --down."
    )
    lines = table.lines[is_timed][rows]
    return Readings(
        table.path.name, scale, cells, values[cells, rows], None, ages_s[rows], (), lines
    )
