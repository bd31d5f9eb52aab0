"""From readings of single cells to a profile's keys for writes, reads, faults and time."""

from collections.abc import Sequence

import numpy as np

from analogsim import checks
from analogsim.errors import AnalogsimError
from analogsim.studies.twins.findings import Finding, Findings
from analogsim.studies.twins.fitting.cell_fit import WRITE_KEYS, CellFit
from analogsim.studies.twins.fitting.estimates import curves
from analogsim.studies.twins.fitting.rows import Rows, first_of, gathered, grid_step
from analogsim.studies.twins.fitting.stuck import find_stuck
from analogsim.studies.twins.fitting.wild import screened
from analogsim.studies.twins.measurements import Readings

MAPPINGS = ("pair", "offset")


def fit_cells(
    readings: Sequence[Readings],
    *,
    full_scale: float | None = None,
    mapping: str | None = None,
    seed: int = 0,
) -> Findings:
    """`full_scale` is a cell's largest value, in the readings' unit: by default the largest target.

    With no `mapping`, the profile has one of these cells for each weight.
    """
    if mapping is not None:
        checks.choice("mapping", mapping, MAPPINGS)
    found = Findings()
    readings = [screened(each, found.notes) for each in readings]
    rows, scale = gathered(readings, full_scale)
    if mapping and (lowest := rows.targets[rows.baselines == 0].min(initial=0)) < 0:
        raise AnalogsimError(
            f"mapping is {mapping!r}, which needs conductances, and a target is "
            f"{lowest * scale:g}; omit it for signed cells"
        )
    step, unit = grid_step(rows.values), f" {readings[0].unit}".rstrip()
    is_stuck, stuck = find_stuck(rows, step)
    for number, each in enumerate(readings):
        if (chosen := is_stuck & (rows.sources == number)).any():
            first = first_of(each, rows.places[chosen])
            stuck.notes.append(
                f"{each.source}: stuck cells, {np.unique(rows.cells[chosen]).size:,} in all, were "
                f"left out of the other fits; the first is at {first}."
            )
    rows = rows.where(~is_stuck)
    last_s = max((each.ages_s.max() for each in readings if each.ages_s is not None), default=0)
    fit = CellFit(rows, checks.seed_number(seed), has_floor=mapping is not None, last_s=last_s)
    found.notes.append(_range_note(rows, scale, unit))
    for part in fit.writing(), stuck, fit.ageing(), fit.quality([r.source for r in readings], step):
        found.add(part)
    found.add(_mapped(fit, mapping, found))
    if step:
        found.unresolved.append(
            f"The readings come in steps of {step * scale:.3g}{unit}. That rounding, "
            f"{step / np.sqrt(12):.2g} of full scale, cannot be told from the cells' own noise, "
            "and is counted in it."
        )
    return found


def _range_note(rows: Rows, scale: float, unit: str) -> str:
    least, most = (each * scale for each in np.quantile(np.abs(rows.targets), [0, 1]))
    if least == most:
        extent = f"Only {most:.3g}{unit} was measured, and other targets are taken to be alike."
    else:
        extent = f"The cells run from {least:.3g} to {most:.3g}{unit}; curves are level beyond."
    return f"Full scale is {scale:.5g}{unit}. {extent}"


def _mapped(fit: CellFit, mapping: str | None, so_far: Findings) -> Findings:
    """The keys that build a weight from these cells."""
    found, lowest = Findings(), float(fit.rows.targets.min())
    if mapping is None:
        if lowest >= 0:
            found.unresolved.append(
                "Single cells do not show how a chip makes signed weights of them, so the profile "
                "has one cell a weight. For a chip that subtracts a second cell, with errors of "
                "its own, fit again with the mapping pair or offset."
            )
        return found
    found.keys["cells.mapping"] = Finding(mapping, kind="assumed", source="chosen for the fit")
    has_errors = any(key.startswith(("ageing.", *WRITE_KEYS.values())) for key in so_far.keys)
    if has_errors and 1e-9 < lowest < 0.9:
        source = "full scale over the lowest target"
        found.keys["cells.on_off_ratio"] = Finding(1 / lowest, kind="derived", source=source)
    else:
        lowest = 0
    if fit.read is not None and fit.read.model.count:
        # The profile's read noise is that of a whole weight, on the weight's scale.
        points = fit.read.model.points["write"].size
        sizes, is_pair = np.linspace(0, 1, 2 * points - 1), mapping == "pair"
        span = (1 - lowest) / (1 if is_pair else 2)
        zero = lowest if is_pair else lowest + span
        levels = zero + span * sizes, zero + span * sizes * (1 if is_pair else -1), zero + 0 * sizes
        up, down, idle = (fit.read.at("write", each) ** 2 for each in levels)
        sigmas = np.minimum(np.sqrt((up + down) / 2 + idle) / span, 1)
        found.keys["noise.read"] = Finding(*curves(sizes, sigmas))
    return found
