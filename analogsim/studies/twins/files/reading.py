"""From labs' files to measurements."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from analogsim.errors import AnalogsimError
from analogsim.files import user_path
from analogsim.studies.twins.files.columns import (
    QUANTITIES,
    Roles,
    find_roles,
    known_names,
    reading_role,
    role_of,
)
from analogsim.studies.twins.files.devices import device_columns, read_devices
from analogsim.studies.twins.files.identity import numbered
from analogsim.studies.twins.files.options import COLUMN_OPTIONS, FileOptions, flag
from analogsim.studies.twins.files.pulsed import holds_pulses, read_traces
from analogsim.studies.twins.files.rows import sort_rows
from analogsim.studies.twins.files.table import Table
from analogsim.studies.twins.files.units import time_unit
from analogsim.studies.twins.files.wide import counts_rows, read_ramps, refuse_other_tables
from analogsim.studies.twins.files.written import read_cells
from analogsim.studies.twins.fitting.rows import means
from analogsim.studies.twins.measurements import Readings, Traces

type Files = str | Path | Sequence[str | Path]

_ROWS_PER_LEVEL, _LEAST_LEFT = 5, 0.5  # with so many rows, chance explains a fifth of the variance
_ROLES_OF = {
    read_cells: ("target", "time", "cell", "operation", "voltage"),
    read_traces: ("pulse", "direction", "cell", "group", "operation", "voltage"),
}
_NO_USE = {
    "read_voltage": "it is for currents",
    "pulses_per_reading": "it is for pulse traces that do not number their pulses",
    "unit": "it is for readings that have no unit in the header, and of their quantity",
    "target_unit": "it is for targets that have no unit in the header",
    "time_unit": "it is for times that have no unit in the header",
}


def read_measurements(files: Files, options: FileOptions | None = None) -> list[Readings | Traces]:
    """One for each file. An option that no file has a use for is refused."""
    options = options or FileOptions()
    listed = list(files) if isinstance(files, list | tuple) else [files]
    paths = [user_path("the file", each) for each in listed]
    if not paths:
        raise AnalogsimError("no files are named; name at least one file of measurements")
    if len({path.resolve() for path in paths}) < len(paths):
        raise AnalogsimError("a file is named twice, and would count twice; name each once")
    found, used = [], set[str]()
    for path in paths:
        table = Table(path, str(path), options, known_names(options))
        measured = _read(table, find_roles(table, is_alone=len(paths) == 1))
        found.append(replace(measured, notes=tuple(table.notes)))
        used |= table.used
    for name in options.given():
        if name not in used:
            reason = _NO_USE.get(name, "no file has that column and is of a kind that needs it")
            raise AnalogsimError(
                f"{flag(name)} {getattr(options, name)} would do nothing, as {reason}; leave it out"
            )
    return found


def _read(table: Table, roles: Roles) -> Readings | Traces:
    role = reading_role(roles)
    if role is None and (devices := device_columns(table, roles)):
        return read_devices(table, roles["time"][0], devices)
    if role is None or "up" in roles or "down" in roles:
        refuse_other_tables(table, roles)
        table.load()
        table.used -= set(COLUMN_OPTIONS) - {"up", "down", "pulse", "ignore"}
        return read_ramps(table, roles)
    table.load(naming=roles.get("cell", ()))
    rows = sort_rows(table, roles)
    known = {column for columns in roles.values() for column in columns}
    known |= {0} if 0 not in known and counts_rows(table) else set()
    unknown = [column for column in range(table.width) if column not in known]
    # A lone column may be a trace. Beside an unknown one it may follow a target, or a time.
    is_lone = not unknown and not roles.keys() & {"target", "time", "cell", "repeat"}
    read = read_traces if is_lone or holds_pulses(table, roles, rows) else read_cells
    measured = read(table, roles, role, rows)
    if isinstance(measured, Readings):
        _refuse_missed(table, measured, unknown)
        _refuse_false_repeats(table, measured, unknown)
    needed = {role, "repeat", "ignore", *_ROLES_OF[read], *(["group"] if "cell" in roles else [])}
    table.used -= set(COLUMN_OPTIONS) - needed
    taken = {column for each in needed for column in roles.get(each, ())}
    if spare := [c for c in range(table.width) if c not in taken and table.headers[c]]:
        table.note(f"not used: {table.label(*spare)}.")
    return measured


def _refuse_missed(table: Table, found: Readings, unknown: list[int]) -> None:
    """Without its ages or targets, a cell's readings would pass for repeats."""
    if found.cells.max() + 1 == len(found.cells):
        return
    for column in unknown:
        name, unit = table.names[column], time_unit(table.units[column])
        is_time = re.search(r"time(?! ?stamp)|\bage\b", name) or (unit and unit.size >= 1)
        for role, has, seems in [
            ("time", found.ages_s, is_time),
            ("target", found.targets, "target" in name),
        ]:
            if has is None and seems:
                raise table.error(
                    f"has {table.label(column)}, which may be the {role}; name it with --{role}, "
                    "or with --ignore if it is not"
                )


def _refuse_false_repeats(table: Table, found: Readings, unknown: list[int]) -> None:
    """Readings that follow a column of any name are no repeats, and their spread is no noise."""
    # Another form of the reading follows it too.
    columns = [c for c in unknown if role_of(table.names[c]) not in QUANTITIES]
    if not columns or found.lines is None:
        return
    visits = found.cells if found.ages_s is None else numbered(found.cells, found.ages_s)
    gaps = found.values - means(visits, found.values)[visits]
    freedom, rows = len(visits) - visits.max() - 1, np.searchsorted(table.lines, found.lines)
    for column in columns:
        levels = numbered(table.identities(column)[rows])
        if freedom < _ROWS_PER_LEVEL * max(int(levels.max()), 4):
            continue
        left = np.sum((gaps - means(levels, gaps)[levels]) ** 2)
        if left < _LEAST_LEFT * (total := np.sum(gaps**2)):
            raise table.error(
                f"has {table.label(column)}, which explains {1 - left / total:.0%} of the "
                "variance among a cell's readings, so they are not repeated reads. If it holds "
                "the targets or times, name it with --target or --time; if it tells writes apart, "
                "add it to --cell; or pass over it with --ignore"
            )
