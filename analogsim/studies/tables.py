"""Results as rows of text, the headings first, for a terminal or a report."""

import json
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from device_profiles import Profile

if TYPE_CHECKING:
    import pandas as pd

type Table = list[list[str]]


def fault_rows(tables: Mapping[str, "pd.DataFrame"]) -> Table:
    """Sweeps over the same fractions, side by side."""
    first = next(iter(tables.values()))
    shares = [f"{100 * f:g}% ({n})" for f, n in zip(first.fraction, first.removed, strict=True)]
    columns = [
        [_estimate(*row) for row in table[["metric", "mean", "low", "high"]].to_numpy()]
        for table in tables.values()
    ]
    return [["weights removed", *tables], *map(list, zip(shares, *columns, strict=True))]


def _estimate(metric: str, mean: float, low: float, high: float) -> str:
    return interval_text(mean, low, high, "{:.1%}" if metric == "accuracy" else "{:.4g}")


def interval_text(mean: float, low: float, high: float, form: str | None = None) -> str:
    """By default, to the second digit of the interval's width."""
    if math.isnan(mean):
        return "none"
    if form is None:
        decimals = max(0, 1 - math.floor(math.log10(high - low))) if high > low else None
        form = "{:.4g}" if decimals is None else f"{{:z,.{decimals}f}}"
    interval = "" if math.isnan(low) else f" ({form.format(low)} to {form.format(high)})"
    return form.format(mean) + interval


def profile_rows(profile: Profile) -> Table:
    rows = [["key", "value", "where from"]]
    for key, value in profile.stated().items():
        origin = profile.provenance.get(key)
        words = (origin.kind, origin.source) if origin else ("not stated",)
        source = ": ".join(filter(None, words))
        if origin and isinstance(origin.low, float | int):
            source += f" (95% interval {origin.low} to {origin.high})"
        for name, part in _parts(key, value):
            text = part.get("formula") if isinstance(part, dict) else None
            rows.append([name, text or json.dumps(part), source])
            source = "as above"
    return rows


def _parts(key: str, value: Any) -> list[tuple[str, Any]]:
    """Relaxation takes a row for each curve at each age."""
    if key != "ageing.relaxation":
        return [(key, value)]
    return [
        (f"{key}, {name} at {row['age_s']:g} s", row.get(name, 0.0))
        for row in value
        for name in [name for name in row if name != "age_s"] or ["spread"]
    ]
