"""A fitted model's numbers as profile keys, with their intervals."""

from decimal import ROUND_CEILING, Context
from typing import Any

import numpy as np

from analogsim.studies.twins.findings import Finding
from analogsim.studies.twins.fitting.bins import Bins
from analogsim.studies.twins.fitting.likelihood import Likelihood
from analogsim.studies.twins.fitting.model import LOGARITHMS, POSITIVE, SIGMAS, Model
from analogsim.studies.twins.fitting.selection import jackknife_margin
from analogsim.studies.twins.measurements import Values

_END_GAP = 0.002  # the schema needs points at 0 and 1, and none very near another


class Estimates:
    def __init__(self, model: Model, bins: Bins) -> None:
        self.model, self.bins = model, bins
        likelihood = Likelihood(model, bins)
        self.numbers, self._limits = likelihood.fitted(), likelihood.limits
        self.mean, self.variance = (each[0] for each in likelihood.moments(self.numbers[None]))
        """Of a visit in each bin."""
        has_intervals = model.count and len(bins.sums) > 1
        self._replicates = likelihood.replicates(self.numbers) if has_intervals else None

    def at(self, name: str, sizes: Values, age_s: float = 0) -> Values:
        """A term's values, and if there are any, rows of their intervals' lower and upper ends."""
        basis, part = self.model.basis(name, sizes, sizes * 0 + age_s), self.model.parts[name]
        values = basis @ self.numbers[part]
        if self._replicates is None:
            return np.asarray(values[None])
        margins = jackknife_margin(self._replicates.steps[:, part] @ basis.T)
        low, high = values - margins, values + margins
        if name in SIGMAS:
            # It is the variance whose error is near normal, but for a long upper tail.
            slack = 2 * margins * (basis @ self._replicates.around[part])
            low, high = (np.sqrt(np.maximum(values**2 + side, 0)) for side in (-slack, slack))
            seen = margins < values
            high[seen] = values[seen] * np.exp(margins[seen] / values[seen])
        least, most = self._limits[:, part.start]
        ends = np.clip([values, low, high], 0 if name in POSITIVE else least, most)
        return np.asarray(ends)

    def finding(self, name: str) -> Finding:
        ends = self.at(name, points := self.model.points[name])
        return Finding(*curves(points, np.exp(ends) if name in LOGARITHMS else ends))

    def relaxation(self) -> Finding:
        """Shift and spread may have different ages; each gets the other's too."""
        model = self.model
        tables: list[list[dict[str, Any]]] = [[] for _ in range(3 if self._replicates else 1)]
        for number, age_s in enumerate(np.unique(np.concatenate([*model.rows.values()]))):
            for table in tables:
                table.append({"age_s": rounded_up(age_s)})
            for name in model.rows if number or not model.domain.is_anchored else ():
                points = model.points[name]
                ends = curves(points, self.at(name, points, age_s + model.origin_s))
                for table, end in zip(tables, ends, strict=True):
                    table[-1][name] = end
        return Finding(*tables)  # type: ignore[arg-type]


def curves(points: Values, rows: Values) -> list[Any]:
    """For each row, a number, or a curve that is level beyond its outer points."""
    if points.size == 1:
        return [float(row[0]) for row in rows]
    sizes = np.r_[0, points[(points > _END_GAP) & (points < 1 - _END_GAP)], 1]
    return [{"points": np.c_[sizes, np.interp(sizes, points, row)].tolist()} for row in rows]


def rounded_up(age_s: float) -> float:
    """To fewer digits than a profile keeps, so that it does not refuse the oldest age measured."""
    return float(Context(5, ROUND_CEILING).create_decimal(f"{age_s:.12g}"))
