"""From a column's numbers and unit to siemens, or to the file's own scale where it has no unit."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from analogsim.studies.twins.files.columns import Roles
from analogsim.studies.twins.files.options import flag
from analogsim.studies.twins.files.rows import Rows
from analogsim.studies.twins.files.table import Mask, Table
from analogsim.studies.twins.files.units import ADVICE, OWN, Unit, reading_unit, time_unit
from analogsim.studies.twins.measurements import Values

type Volts = Values | float | None

_BASE = {"resistance": Unit("resistance", 1.0, "ohm"), "current": Unit("current", 1.0, "A")}
_LIKELY = [unit for text in ("S", "mS", "uS", "nS", "ohm", "kohm") if (unit := reading_unit(text))]
_MOST_S = 0.1
_FEWEST_ROWS = 5
# How many times larger or smaller than their targets readings may be: with both units stated, with
# one taken to be the other's, and with one taken to be a third.
_STATED, _SHARED, _OTHER = 10.0, 2.0, 1.25


class Source(NamedTuple):
    """Readings as the file has them."""

    label: str
    numbers: Values
    unit: Unit | None
    role: str
    volts: Volts


def read_source(
    table: Table, roles: Roles, role: str, rows: Rows, needed: dict[int, Values]
) -> tuple[Source, Mask]:
    """The readings, and their rows: the reads in which they and the `needed` columns are whole."""
    (column,) = roles[role]
    unit = stated_unit(table, column, "unit", role)
    quantity, numbers = unit.quantity if unit else role, table.numbers(column, rows.is_read)
    if quantity == "resistance":
        numbers[numbers == 0] = np.inf
    volts = rows.volts if quantity in ("current", "reading") else None
    if volts is not None:
        needed = needed | {roles["voltage"][0]: np.where(volts == 0, np.nan, volts)}
    usable = table.usable({column: numbers} | needed, rows.is_read)
    kept = np.logical_and.reduce(list(usable.values()))
    if not kept.any():
        raise table.error("has no row that is whole; fill in its gaps")
    divisor = read_volts(table, role, unit) if volts is None else volts[kept]
    return Source(table.label(column), numbers[kept], unit, role, divisor), kept


def stated_unit(table: Table, column: int, option: str, role: str = "reading") -> Unit | None:
    """The header's, or else the option's."""
    read, kind = (time_unit, "time") if option == "time_unit" else (reading_unit, "")
    text, given = table.units[column], getattr(table.options, option)
    unit, offered = read(text), read(given or "")
    suits = offered is not None and offered.quantity in ("", kind, role)
    if offered and (offered[:2] == unit[:2] if unit else suits or role == "reading"):
        table.used.add(option)
        unit = offered
    if text and unit is None:
        raise table.error(
            f'has the unknown unit "{text:.20}" in {table.label(column)}; give {flag(option)}, '
            f"as {ADVICE[kind]}"
        )
    if unit and role != "reading" and unit.quantity not in ("", role):
        raise table.error(
            f"has a unit of {unit.quantity} in {table.label(column)}, which is taken as {role}; "
            f"correct it, or name the column with {flag(unit.quantity)}"
        )
    if unit and not unit.quantity and role == "resistance":
        return Unit(role, 1.0, OWN.text)
    return unit


def read_volts(table: Table, role: str, unit: Unit | None) -> float | None:
    """The option's, if the readings may be currents."""
    if (unit.quantity if unit else role) not in ("current", "reading"):
        return None
    table.used.add("read_voltage")
    return table.options.read_voltage


def _default_unit(role: str, volts: Volts) -> Unit:
    return _BASE.get("current" if role == "reading" and volts is not None else role, OWN)


def _converted(values: Values, unit: Unit, volts: Volts) -> Values:
    """Infinite for no resistance or no voltage."""
    values = unit.to_si(values)
    with np.errstate(divide="ignore", invalid="ignore"):
        if unit.quantity == "resistance":
            return 1 / values
        return values / volts if unit.quantity == "current" and volts is not None else values


def _scale_of(unit: Unit, volts: Volts) -> str:
    is_known = unit.quantity and unit.text != OWN.text
    return "S" if is_known and (unit.quantity != "current" or volts is not None) else ""


def conductances(table: Table, source: Source) -> tuple[Values, str]:
    """Of readings that have no targets to be checked against, with their scale."""
    label, values, unit, role, volts = source
    taken = unit or _default_unit(role, volts)
    result, scale = _upright(_converted(values, taken, volts), volts), _scale_of(taken, volts)
    if unit is None and scale:
        if (typical := np.median(result)) > _MOST_S:
            raise table.error(
                f"gives no unit for {label}, and in {taken.text} a cell would have "
                f"{typical:.3g} S; give --unit"
            )
        table.note(f"no unit is given for {label}; it is taken to be {taken.text}.")
    elif not scale:
        table.note(f"the numbers in {label} are taken to rise with conductance.")
    return result, scale


def _upright(values: Values, volts: Volts = None) -> Values:
    """A negative read voltage, or a meter's convention, leaves whole sets of readings negative."""
    signs = np.broadcast_to(np.sign(1.0 if volts is None else volts), values.shape)
    for part in signs > 0, signs < 0:
        if part.any() and np.quantile(values[part], 0.8) < 0:
            values = np.where(part, -values, values)
    return values


def with_targets(
    table: Table, source: Source, ends: dict[int, Values], is_young: Mask
) -> tuple[Values, Values, str]:
    """Readings and targets on one scale, and that scale. `ends` are a target or its window.

    Young readings are close to their targets, which is how a missing unit is found or a wrong one
    is seen.
    """
    label, numbers, unit, role, volts = source
    aims = [stated_unit(table, column, "target_unit") for column in ends]
    if len({aim[:2] for aim in aims if aim}) > 1:
        raise table.error(f"has different units in {table.label(*ends)}; use one")
    aim = aims[0] or aims[-1]
    for own, theirs, factor in _candidates(unit, aim, role, volts):
        values, scale = _converted(numbers, own, volts), _scale_of(own, volts)
        targets = np.mean([_converted(end, theirs, volts) for end in ends.values()], axis=0)
        if scale != _scale_of(theirs, volts) or not np.isfinite([values, targets]).all():
            continue
        targets = _upright(targets, volts) if theirs.quantity else targets
        values = _upright(values, volts) if targets.min() >= 0 or own.quantity else values
        if _agree(values[is_young], targets[is_young], factor):
            if _are_unrelated(values[is_young], targets[is_young]):
                raise table.error(
                    f"has readings in {label} that do not rise with the targets in "
                    f"{table.label(*ends)}; check that both are the right columns, and that "
                    "neither was sorted without the other"
                )
            for name, said, taken in (label, unit, own), (table.label(*ends), aim, theirs):
                if said is None and taken.quantity:
                    table.note(f"no unit is given for {name}; the sizes suit {taken.text}.")
            return values, targets, scale
    is_current = "current" in (role, unit and unit.quantity, aim and aim.quantity)
    raise table.error(
        f"has readings near {_size(numbers):.3g} {unit.text if unit else '(no unit)'} in {label} "
        f"that do not follow its targets, near {_size(ends[min(ends)]):.3g} "
        f"{aim.text if aim else '(no unit)'} in {table.label(*ends)}; "
        + (
            "give --read-voltage, to turn currents into conductances"
            if is_current and volts is None
            else "give both units in the header, or with --unit and --target-unit"
        )
    )


def _candidates(
    unit: Unit | None, aim: Unit | None, role: str, volts: Volts
) -> Iterator[tuple[Unit, Unit, float]]:
    """Units for the readings and the targets, likeliest first, with how closely they must agree."""
    if unit and aim:
        yield unit, aim, _STATED
        return
    own = unit or (aim if aim and role in (aim.quantity, "reading") else _default_unit(role, volts))
    yield own, aim or own, _SHARED
    for other in _LIKELY:
        if aim is None:
            yield own, other, _OTHER
        elif other.quantity == role:
            yield other, aim, _OTHER


def _size(values: Values) -> float:
    return float(np.quantile(np.abs(values), 0.75))


def _agree(values: Values, targets: Values, factor: float) -> bool:
    if np.ptp(targets) and np.ptp(values) and np.corrcoef(values, targets)[0, 1] < -0.5:
        return False
    aimed = np.abs(targets) >= _size(targets)
    wanted, seen = np.median(np.abs(targets[aimed])), np.median(np.abs(values[aimed]))
    return bool(not wanted or wanted / factor <= seen <= wanted * factor)


def _are_unrelated(values: Values, targets: Values) -> bool:
    """Whether the higher targets' readings surely rise by little of what those targets do."""
    is_high = targets > np.clip(targets.mean(), *np.quantile(targets, [0.1, 0.9]))
    if min(is_high.sum(), (~is_high).sum()) < _FEWEST_ROWS:
        return False
    # Clipped, so that no wild row counts for much.
    values, targets = (np.clip(v, *np.quantile(v, [0.05, 0.95])) for v in (values, targets))
    rise, due = (each[is_high].mean() - each[~is_high].mean() for each in (values, targets))
    error = np.sqrt(sum(values[half].var() / half.sum() for half in (is_high, ~is_high)))
    gain = min(1, _size(values) / (_size(targets) or 1))
    return bool(rise <= 3 * error and rise + 3 * error < gain * due)
