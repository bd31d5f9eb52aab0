"""Which column holds what: as the options say, or else as the header does."""

import re
from collections.abc import Callable

from analogsim.errors import AnalogsimError
from analogsim.learning.data.csv_layout import find_column
from analogsim.studies.twins.files.options import COLUMN_OPTIONS, FileOptions, flag
from analogsim.studies.twins.files.table import Table
from analogsim.studies.twins.files.units import reading_unit, split_name, time_unit

type Roles = dict[str, list[int]]
"""The columns that have each role. The roles are the options that name columns, and a few more."""

QUANTITIES = ("conductance", "resistance", "current", "reading")
"""A file's reading is the first of these that it has. The last is whichever its unit says."""

_NUMBERED = "( ?(id|number|num|no|nr|index|idx|count))?"
_MEASURED = "(measured|meas|read|actual|programmed|final)"
_AIM = "(target|desired|setpoint)"
_ABOUT = "(conductance|resistance|current|value|level|weight|g|r|i)"
_PATTERNS = {
    "conductance": f"({_MEASURED} )?conductance|(conductance|g) ?{_MEASURED}|{_MEASURED} g",
    "resistance": f"({_MEASURED} )?resistance|(resistance|r) ?{_MEASURED}",
    "current": f"({_MEASURED} )?current|(current|i) ?{_MEASURED}",
    "reading": f"reading|value|{_MEASURED.replace('read|', '')}( value)?",
    "target": f"{_AIM}( ?{_ABOUT})?|{_ABOUT} ?{_AIM}",
    "window": f"{_AIM} ?(min|max|low|high|lo|hi)|(min|max|low|high) {_AIM}",
    "time": "(elapsed |retention |read |bake )?time|age|elapsed|t|time (since|after) writ(e|ing)",
    "voltage": "(read ?)?(voltage|bias|v)|(voltage|v) ?read",
    "pulse": f"pulses?{_NUMBERED}|(n|num|number of) ?pulses?",
    "direction": "(pulse )?(direction|dir|polarity|sign)|pulse (type|amplitude)"
    "|(pulse|write) ?(voltage|v)|(voltage|v) ?(pulse|write)",
    "cell": f"(cell|device|dev|dut|synapse|address|addr){_NUMBERED}|id",
    "line": "row|wl|word ?line|col|column|bl|bit ?line",
    "group": f"(chip|die|wafer|array|tile|cycle|ramp|trace|run|trial|iteration|attempt){_NUMBERED}",
    "repeat": f"(read|repeat|rep){_NUMBERED}",
}
_LETTERS = {"g": "conductance", "r": "resistance", "i": "current"}
_SEVERAL = {"target": 2, "cell": 16, "up": 10_000, "down": 10_000, "ignore": 10_000}


def known_names(options: FileOptions) -> Callable[[list[str]], int]:
    """Counts the cells of a row that name a column which has a role."""
    named = {each.casefold() for option in COLUMN_OPTIONS for each in options.columns(option)}

    def count(cells: list[str]) -> int:
        # One number means data, or a setting above the header, such as "Read voltage,0.1".
        if any(re.fullmatch(r"[-+\d.,]+([eE][-+]?\d+)?", cell) for cell in cells):
            return 0
        names = (split_name(cell)[0] for cell in cells)
        is_unit = ("v", "g", "read", "cell", "device")  # as a row of units or of data may hold
        found = sum(name in named or bool(role_of(name)) for name in names if name not in is_unit)
        return found or sum(cell.casefold() in named for cell in cells)

    return count


def role_of(name: str) -> str | None:
    return next((role for role, form in _PATTERNS.items() if re.fullmatch(form, name)), None)


def find_roles(table: Table, *, is_alone: bool) -> Roles:
    """A file that `is_alone` must have every column that an option names."""
    roles: Roles = {}
    for option in COLUMN_OPTIONS:
        if columns := _named(table, option, is_alone):
            roles[option] = columns
            table.used.add(option)
    taken = [column for columns in roles.values() for column in columns]
    if twice := [column for column in set(taken) if taken.count(column) > 1]:
        raise table.error(f"has its {table.label(twice[0])} named twice; give each one role")
    if len(readings := [flag(role) for role in QUANTITIES if role in roles]) > 1:
        raise table.error(f"has one reading a row; leave out {' or '.join(readings)}")
    if "up" in roles or "down" in roles:
        readings = ["ramps"]
    found = _found(table, [column for column in range(table.width) if column not in taken])
    first = next((role for role in QUANTITIES if role in found), None)
    for role, columns in found.items():
        if role in roles or (role in QUANTITIES and (readings or role != first)):
            continue
        if len(columns) > 1 and role in ("target", "time", "voltage", "pulse", "direction"):
            raise table.error(f"has {table.label(*columns)}; choose one with {flag(role)}")
        roles[role] = columns
    window, lines = roles.pop("window", []), roles.pop("line", [])
    if len(window) == 2:
        roles.setdefault("target", window)
    if "cell" in table.used:
        roles.pop("group", None)
    elif len(lines) > 1:
        roles["cell"] = roles.get("cell", []) + lines
    return roles


def _named(table: Table, option: str, is_alone: bool) -> list[int]:
    wanted, whole = table.options.columns(option), getattr(table.options, option)
    headers = [header.casefold() for header in table.headers]
    if isinstance(whole, str) and whole.casefold() in headers:
        wanted = [whole]
    if len(wanted) > (most := _SEVERAL.get(option, 1)):
        raise AnalogsimError(f"{flag(option)} names {len(wanted)} columns; name at most {most}")
    columns = []
    for each in wanted:
        plain = split_name(each)[0]
        if each.casefold() not in headers and plain and table.names.count(plain) == 1:
            each = table.headers[table.names.index(plain)]
        try:
            names = table.headers if table.has_header else None
            columns.append(find_column(table.name, names, table.width, each))
        except AnalogsimError:
            if is_alone or columns:
                raise
            return []
    return columns


def _found(table: Table, free: list[int]) -> Roles:
    found: Roles = {}
    others = []
    for column in free:
        name, unit = table.names[column], table.units[column]
        role = role_of(name)
        if name in ("seconds", "minutes", "hours", "days") and time_unit(name):
            role, table.units[column] = "time", name
        if role:
            found.setdefault(role, []).append(column)
        elif (parsed := reading_unit(unit)) and parsed.quantity and not re.fullmatch(".?s", unit):
            others.append(column)
    if not any(role in found for role in QUANTITIES):
        # A bare letter may be anything, such as an index, unless the columns beside it agree.
        beside = {"g": ("target", "pulse", "time"), "r": ("target", "pulse"), "i": ("voltage",)}
        for column in free:
            name = table.names[column]
            if name in _LETTERS and (column in others or found.keys() & set(beside[name])):
                found.setdefault(_LETTERS[name], []).append(column)
    if others and not any(role in found for role in QUANTITIES):
        found["reading"] = others
    return found


def reading_role(roles: Roles) -> str | None:
    """None if the file has no column of readings, or several of a kind."""
    return next((role for role in QUANTITIES if len(roles.get(role, ())) == 1), None)
