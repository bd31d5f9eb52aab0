"""From files of measurements to one profile."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from string import ascii_letters
from typing import Any

import numpy as np

from analogsim import checks
from analogsim.errors import AnalogsimError
from analogsim.studies.twins.files.options import FileOptions
from analogsim.studies.twins.files.reading import Files, read_measurements
from analogsim.studies.twins.files.units import OWN, reading_unit
from analogsim.studies.twins.findings import Findings
from analogsim.studies.twins.fitting.cells import fit_cells
from analogsim.studies.twins.fitting.pulses import fit_pulses
from analogsim.studies.twins.measurements import Readings, Traces, Values
from analogsim.studies.twins.twin import Twin

_MOST_RATIO = 100  # between files that give no unit; a prefix is a factor of 1,000
_NAMED_FILES = 5


def fit(
    files: Files,
    *,
    name: str | None = None,
    full_scale: float | str | None = None,
    mapping: str | None = None,
    seed: int = 0,
    **options: Any,
) -> Twin:
    """Fit a profile to write errors, retention, repeated reads and pulse traces, in CSV files.

    `full_scale` is a cell's largest conductance: siemens, a text such as "25uS", or a number on the
    files' own scale. By default it is the largest target. `mapping`, "pair" or "offset", builds
    signed weights from the cells. `seed` chooses those that are held out. `options` name columns
    and units where a file does not, as the command's do: `conductance="lvl"`, `time_unit="h"`.
    """
    known = [each.name for each in fields(FileOptions)]
    if unknown := [option for option in options if option not in known]:
        raise AnalogsimError(f"fit has no option {unknown[0]}; use any of {', '.join(known)}")
    if name is not None and not isinstance(name, str):
        raise AnalogsimError(f"name is {name!r}; use text")
    seed = checks.seed_number(seed)
    measured = read_measurements(files, FileOptions(**options))
    readings = [each for each in measured if isinstance(each, Readings)]
    traces = [each for each in measured if isinstance(each, Traces)]
    _check_scales(readings)
    _check_scales(traces)
    found = Findings(notes=[note for each in measured for note in each.notes])
    for option, value in ("--full-scale", full_scale), ("--mapping", mapping):
        if value is not None and not readings:
            raise AnalogsimError(
                f"{option} would do nothing, as pulse traces are scaled to the range that they "
                "cover; leave it out"
            )
    largest = _largest(full_scale, readings[0]) if isinstance(full_scale, str) else full_scale
    if readings:
        found.add(fit_cells(readings, full_scale=largest, mapping=mapping, seed=seed))
    if traces:
        pulsed = fit_pulses(traces, seed=seed)
        if readings:
            _leave_noises_to_cells(pulsed)
            pulsed.unresolved.append(_two_scales(readings, traces, largest, found.values()))
        found.add(pulsed)
    return Twin(name or Path(measured[0].source).stem, _listed(measured), found)


def _largest(text: str, readings: Readings) -> float:
    number = text.rstrip(f"{ascii_letters}µμ ")
    suffix = text.removeprefix(number)
    unit = reading_unit(suffix) if suffix else OWN
    with suppress(ValueError):
        if unit is OWN or (unit and unit.quantity == "conductance" and readings.unit):
            return float(unit.to_si(np.array(float(number))))
    advice = (
        "siemens, as in 25uS" if readings.unit else f"a plain number, as {readings.source} does"
    )
    raise AnalogsimError(f'--full-scale is "{text}"; give {advice}')


def _leave_noises_to_cells(pulsed: Findings) -> None:
    """The written cells' keys hold their read noise and mismatch already, on their own scale."""
    for key, name in ("noise.read", "read noise"), ("noise.mismatch", "mismatch"):
        pulsed.bounds.pop(key, None)
        if noise := pulsed.keys.pop(key, None):
            pulsed.notes.append(
                f"The traces' {name}, {noise.value:.2g} on their scale, is not used: the profile "
                "has the written cells'."
            )


def _values(measured: Readings | Traces) -> Values:
    if isinstance(measured, Traces):
        return np.concatenate(measured.up + measured.down)
    return measured.values if measured.targets is None else measured.targets


def _check_scales(measured: Sequence[Readings | Traces]) -> None:
    """Files of one kind are fitted as one, so they must be on one scale."""
    stated, own = ([each for each in measured if each.unit == unit] for unit in ("S", ""))
    if stated and own:
        raise AnalogsimError(
            f"{stated[0].source} gives siemens, and {own[0].source} has numbers on a scale of its "
            "own; give its unit with --unit, and for currents --read-voltage"
        )
    sizes = sorted((float(np.quantile(np.abs(_values(each)), 0.9)), each.source) for each in own)
    if sizes and sizes[-1][0] > _MOST_RATIO * sizes[0][0]:
        raise AnalogsimError(
            f"{sizes[0][1]} has numbers near {sizes[0][0]:.3g} and {sizes[-1][1]} near "
            f"{sizes[-1][0]:.3g}, so their units seem to differ; put each one's in its header"
        )


def _two_scales(
    readings: list[Readings], traces: list[Traces], full_scale: float | None, keys: dict[str, Any]
) -> str:
    lead = (
        "The pulse keys take the range of the traces as -1 to 1, and the other keys are in shares "
        "of the written cells' full scale."
    )
    if not readings[0].unit == traces[0].unit == "S":
        return f"{lead} Not every file gives siemens, so the two scales could not be compared."
    low, high = np.quantile(np.concatenate(list(map(_values, traces))), [0.01, 0.99])
    largest = full_scale or max(np.abs(_values(each)).max() for each in readings)
    # A weight of 1 is this much in the cells' keys, and half of the traces' range in the pulses'.
    weight = largest * (1 - 1 / keys.get("cells.on_off_ratio", np.inf))
    weight /= 2 if keys.get("cells.mapping") == "offset" else 1
    return (
        f"{lead} The traces cover {low:.3g} to {high:.3g} S, which is {low / largest:.0%} to "
        f"{high / largest:.0%} of that full scale, so beside a pulse the cells' errors are really "
        f"{2 * weight / (high - low):.2g} times as large as in the profile."
    )


def _listed(measured: Sequence[Readings | Traces]) -> str:
    more = len(measured) - _NAMED_FILES
    names = ", ".join(each.source for each in measured[:_NAMED_FILES])
    return f"{names} and {more:,} more" if more > 0 else names
