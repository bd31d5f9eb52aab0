"""Which rows are reads, where a log has writes between them."""

import re
from dataclasses import dataclass

import numpy as np

from analogsim.errors import AnalogsimError
from analogsim.studies.twins.files.columns import Roles
from analogsim.studies.twins.files.table import Mask, Table
from analogsim.studies.twins.files.units import ADVICE, voltage_unit
from analogsim.studies.twins.measurements import Values

_UP = re.compile(r"up|set|pot|potentiat\w+|ltp|inc(reas\w+)?|pos(itive)?|rise")
_DOWN = re.compile(r"down|dn|reset|rst|dep|depress\w*|ltd|dec(reas\w+)?|neg(ative)?|fall|erase")
_READ = re.compile(r"read\w*|rd|r|meas(ure\w*)?|verify|sense")
_WRITE = re.compile(r"writ\w+|wr|w|prog(ram\w*)?|pgm|pulse|form(ing)?")
_IDLE = re.compile(r"wait|idle|delay|rest|bake")
_ZERO_V, _READ_V = 0.005, 0.5  # the most that is no voltage, and that is surely no write
_SAME = 0.1  # the share by which one voltage, as measured, may differ


@dataclass
class Rows:
    is_read: Mask
    is_write: Mask
    signs: Values
    """1 or -1 where a write's word or voltage gives it a direction, and otherwise 0."""
    volts: Values | None = None


def direction_of(text: str) -> int:
    """1 or -1 if a word of it names a direction."""
    words = re.findall(r"[a-z]+", text)
    up, down = (any(map(form.fullmatch, words)) for form in (_UP, _DOWN))
    return {"+": 1, "p": 1, "-": -1, "d": -1}.get(text, up - down)


def _operation_of(text: str) -> str | None:
    for word in re.findall(r"[a-z]+", text):
        for name, form in ("read", _READ), ("write", _WRITE), ("idle", _IDLE):
            if form.fullmatch(word):
                return name
    return "write" if direction_of(text) else None


def sort_rows(table: Table, roles: Roles) -> Rows:
    """It also gives a role to a column that only its contents explain."""
    rows = Rows(np.ones(len(table), bool), np.zeros(len(table), bool), np.zeros(len(table)))
    _find_operations(table, roles)
    if "operation" in roles:
        _by_words(table, roles["operation"][0], rows)
    if "voltage" in roles:
        _by_voltage(table, roles, rows)
    if not rows.is_read.any():
        raise table.error("has no rows that are reads; name another column with --operation")
    if count := int((~rows.is_read).sum()):
        by = roles.get("operation") or roles["voltage"]
        place = table.place(int(rows.is_read.argmin()), *by)
        table.note(f"{count:,} rows are not reads, and are not fitted; the first is at {place}.")
    return rows


def _find_operations(table: Table, roles: Roles) -> None:
    open_to = ("repeat", "pulse", "direction")
    taken = {c for role, columns in roles.items() if role not in open_to for c in columns}
    for column in range(table.width):
        if column in taken or not table.is_text(column):
            continue
        words = table.words(column)[1][1:]
        kinds = list(map(_operation_of, words)) if len(words) <= 32 else [None]
        # Unknown words in such a column may be writes, so they are refused and not passed over.
        is_doubtful = table.names[column] in ("op", "operation", "action") and len(words) > 1
        if ("read" in kinds and "write" in kinds) or (is_doubtful and None in kinds):
            roles.setdefault("operation", [column])
        elif None not in kinds and all(map(direction_of, words)) and "target" not in roles:
            roles.setdefault("direction", [column])
    for role in open_to:
        if role in roles and roles[role] == roles.get("operation"):
            del roles[role]


def _by_words(table: Table, column: int, rows: Rows) -> None:
    codes, words = table.words(column)
    kinds = np.array([_operation_of(word) or "" for word in words])[codes]
    if (kinds == "").any():
        row = int((kinds == "").argmax())
        raise AnalogsimError(
            f'{table.name}, {table.place(row, column)}: "{words[codes[row]]:.40}" is no known '
            "operation; use read, write, set, reset or wait, or --ignore the column"
        )
    rows.is_read, rows.is_write = kinds == "read", kinds == "write"
    rows.signs = np.array(list(map(direction_of, words)), float)[codes] * rows.is_write


def _by_voltage(table: Table, roles: Roles, rows: Rows) -> None:
    (column,) = roles["voltage"]
    unit = voltage_unit(table.units[column] or "V")
    if unit is None:
        raise table.error(f"has an unknown unit in {table.label(column)}; use {ADVICE['voltage']}")
    volts = unit.to_si(table.numbers(column, rows.is_read))
    sizes, given = np.abs(volts), table.options.read_voltage
    seen = volts[rows.is_read & np.isfinite(volts)]
    if "pulse" not in roles and _is_swept(seen):
        raise table.error(
            f"looks like an I-V sweep: {table.label(column)} steps through {seen.min():g} to "
            f"{seen.max():g} V. fit takes readings at one voltage, after writes or pulses"
        )
    levels = np.unique(np.abs(seen[np.abs(seen) > _ZERO_V]))
    is_of_reads = "read" in table.names[column] or "voltage" in table.used
    if len(levels) and not is_of_reads and "operation" not in roles and "target" not in roles:
        # Where no row is at a read's voltage, each is a pulse with the reading that followed it.
        has_read = levels[0] <= _READ_V if given is None else _is_near(levels, given).any()
        is_pulsed = "pulse" in roles or seen.min() < 0 < seen.max()
        if is_pulsed and not has_read and not (given is None and "current" in roles and _one(seen)):
            roles.setdefault("direction", roles.pop("voltage"))
            return
    rows.volts = volts
    if given is not None:
        table.used.add("read_voltage")
        is_read = _is_near(sizes, given)
        if not (is_read & rows.is_read).any():
            raise table.error(
                f"has no row at --read-voltage {given:g} in {table.label(column)}; leave it out"
            )
    elif "operation" in roles or not len(levels):
        is_read = rows.is_read
    else:
        is_read = (sizes > _ZERO_V) & (sizes <= _highest_read(table, column, levels, is_of_reads))
    is_read = is_read | ~np.isfinite(volts)  # to be named as missing
    if "operation" not in roles:
        rows.is_write = ~is_read & (sizes > sizes[is_read & np.isfinite(volts)].max(initial=0))
    rows.is_read = rows.is_read & is_read
    signs = np.sign(np.nan_to_num(volts)) * rows.is_write
    rows.signs = np.where(rows.signs == 0, signs, rows.signs)


def _one(volts: Values) -> bool:
    return bool(np.ptp(volts) <= _SAME * np.abs(volts).max())


def _is_near(sizes: Values, volts: float) -> Mask:
    return np.abs(sizes - abs(volts)) <= _SAME * abs(volts)


def _highest_read(table: Table, column: int, levels: Values, is_of_reads: bool) -> float:
    gaps = np.flatnonzero((levels[1:] >= 2 * levels[:-1]) & (levels[1:] > _READ_V))
    if len(gaps):
        return float(levels[gaps[0]])
    if not (is_of_reads or levels[-1] <= _READ_V or _one(levels)):
        raise table.error(
            f"has {levels[0]:g} to {levels[-1]:g} V in {table.label(column)}, so its reads cannot "
            "be told from its writes; give --read-voltage"
        )
    return float(levels[-1])


def _is_swept(volts: Values) -> bool:
    if len(volts) < 5 or _one(np.abs(volts)):
        return False
    steps = np.abs(np.diff(volts)) / np.ptp(volts)
    return bool(np.mean((steps > 0) & (steps < 0.26)) > 0.7 and np.mean(steps < 0.26) > 0.9)
