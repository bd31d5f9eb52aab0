"""Whether a twin's residuals are what its own noise would leave, and if not, what they follow.

Limits come from the twin, and never from the residuals' own scatter: a fault in a few outputs would
widen such a limit by as much as it passed it.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import fdtri

from analogsim.studies.statistics import mean_interval
from analogsim.studies.twins.findings import Finding, Findings
from analogsim.studies.twins.measurements import Values
from analogsim.studies.twins.probing.estimates import CHANCE, SMALLEST, Spread

TWIN_RUNS = 8

# Between which the residuals' variance may lie, as a multiple of what the twin expects.
_RATIOS, _SHARED_RATIOS = (0.6, 1.25), (0.4, 2.5)
_TILE_SLACK, _OUTPUT_SLACK = 1.2, 1.6
# Of the products' RMS.
_HARMLESS, _HARMLESS_IN_ONE_OUTPUT = 0.005, 0.3
# Of the residuals' variance.
_MOST_PATTERN, _MOST_SHARED = 0.1, 0.1
_MOST_NAMED = 3


def _neighbours(values: Values) -> Values:
    padded = np.pad(values, ((0, 0), (1, 1)))
    return padded[:, :-2] + padded[:, 2:]


_PATTERNS: dict[str, Callable[[Values, Values], Values]] = {
    "the neighbouring outputs, as with crosstalk": lambda x, w: _neighbours(x @ w.T),
    "the neighbouring inputs, as with crosstalk or resistive wires": lambda x, w: (
        _neighbours(x) @ w.T
    ),
    "the vector before, as when outputs settle slowly": lambda x, w: np.roll(x @ w.T, 1, 0),
    "the inputs' size, as when their two signs differ": lambda x, w: np.abs(x) @ w.T,
    "the weights' size, as when their two signs differ": lambda x, w: x @ np.abs(w).T,
    "the sums themselves, as when a supply sags or the cells drift": lambda x, w: x @ w.T,
    "the square of the sums, as with an uneven output stage": lambda x, w: np.square(x @ w.T),
}


class HeldOut(NamedTuple):
    """Products on one tile. Matrices of outputs are (vectors, outputs)."""

    tile: int
    weights: Values
    vectors: Values
    slopes: Values
    nominal: Values
    measured: Values
    runs: Values
    """Of the twin, each written afresh."""
    variances: Values
    """Of the residuals, if the twin is right."""

    @property
    def predicted(self) -> Values:
        return np.asarray(self.runs.mean(0))

    @property
    def residuals(self) -> Values:
        return self.measured - self.predicted


class _Powers(NamedTuple):
    """For each of some outputs."""

    found: Values
    expected: Values
    df: float

    def passes(self, ratio: float, chance: float, harmless: float) -> bool:
        """Whether they are past that multiple of the expected: above it, unless it is under 1."""
        df = self.df * self.expected.sum() ** 2 / (np.square(self.expected).sum() or 1) or 1
        side = 1 if ratio > 1 else -1
        luck = fdtri(df, (TWIN_RUNS - 1) * df, 1 - chance if ratio > 1 else chance)
        return bool(side * (self.found.mean() - ratio * luck * self.expected.mean()) > harmless)


def judge(tiles: Sequence[HeldOut], *, is_digital: bool) -> Findings:
    findings, signal = Findings(), float(np.hstack([each.nominal for each in tiles]).std()) or 1.0
    harmless, df = ((SMALLEST if is_digital else _HARMLESS) * signal) ** 2, _df_of_an_output(tiles)
    parts = [_Powers(np.square(t.residuals).mean(0), t.variances.mean(0), df) for t in tiles]
    whole = _Powers(np.hstack([p.found for p in parts]), np.hstack([p.expected for p in parts]), df)
    own = whole._replace(found=np.hstack([np.square(_own(t.residuals)).mean(0) for t in tiles]))
    shared, total = whole.found.mean() - own.found.mean(), whole.found.mean()
    is_large = shared > max(harmless, total * (_MOST_SHARED + 2 * len(tiles) / own.found.size))
    is_shared = is_large and not own.passes(_RATIOS[1], CHANCE, harmless)
    # What outputs share is drawn few times, so that its size varies much from check to check.
    least, most = _SHARED_RATIOS if is_shared else _RATIOS

    def sizes(powers: _Powers) -> str:
        found, expected = (np.sqrt(each.mean()) / signal for each in powers[:2])
        return f"by {found:.1%} of their RMS, where its noise accounts for {expected:.1%}."

    is_off = any(whole.passes(ratio, CHANCE, harmless) for ratio in (least, most))
    sentence = f"The twin misses held-out products {sizes(whole)}"
    (findings.problems if is_off else findings.notes).append(sentence)
    findings.problems += _pattern(tiles, harmless, "")
    bad_tiles = [
        [f"On tile {tile.tile} it misses them {sizes(part)}", *_pattern([tile], harmless, " there")]
        for tile, part in zip(tiles, parts, strict=True)
        if part.passes(most * _TILE_SLACK, CHANCE / len(tiles), harmless)
    ]
    if len(bad_tiles) < len(tiles):
        findings.problems += [text for each in bad_tiles[:_MOST_NAMED] for text in each]
    grave = max(harmless, (_HARMLESS_IN_ONE_OUTPUT * signal) ** 2 * (not is_digital))
    bad_outputs = [
        f"Output {output} of tile {tile.tile} misses them {sizes(one)}"
        for tile, part in zip(tiles, parts, strict=True)
        for output in np.flatnonzero(part.found > part.expected + grave)
        if (one := _Powers(part.found[[output]], part.expected[[output]], df)).passes(
            most * _OUTPUT_SLACK, CHANCE / whole.found.size, grave
        )
    ]
    if len(bad_outputs) <= _MOST_NAMED or not findings.problems:
        findings.problems += bad_outputs[:_MOST_NAMED]
    if is_shared and not findings.problems:
        findings.unresolved.append(
            f"A tile's outputs share {shared / total:.0%} of their noise, as with a reference "
            "column. The twin has as much noise, but each output has its own."
        )
    findings.derived["effective bits of a product"] = _effective_bits(tiles, signal)
    return findings


def _df_of_an_output(tiles: Sequence[HeldOut]) -> float:
    """Fewer than its vectors, which share their cells' write noise."""
    powers = np.hstack([np.square(each.runs - each.predicted).mean(1) for each in tiles])
    means, vectors = powers.mean(0), len(tiles[0].vectors)
    scatter = powers.var(0, ddof=1).sum() / (np.square(means).sum() or 1)
    return float(min(vectors, 2 / scatter) if scatter else vectors)


def _own(values: Values) -> Values:
    """Less what a tile's outputs share."""
    return np.asarray(values - values.mean(1, keepdims=True))


def _pattern(tiles: Sequence[HeldOut], harmless: float, where: str) -> list[str]:
    """What outputs share is left out, as it would give each of them the same evidence."""
    residuals, shares = np.hstack([_own(each.residuals) for each in tiles]), {}
    for name, pattern in _PATTERNS.items():
        values = np.hstack([_own(t.slopes * pattern(t.vectors, t.weights)) for t in tiles])
        pulls = (residuals * values).sum(0)
        _, low, high = mean_interval(pulls, 1 - CHANCE / len(_PATTERNS))
        if low > 0 or high < 0:
            shares[name] = pulls.sum() ** 2 / (np.square(values).sum() * np.square(residuals).sum())
    share, name = max(((share, name) for name, share in shares.items()), default=(0, ""))
    matters = share > _MOST_PATTERN and share * np.square(residuals).mean() > harmless
    return [f"{share:.0%} of the residuals' variance{where} follows {name}."] * bool(matters)


def _effective_bits(tiles: Sequence[HeldOut], signal: float) -> Finding:
    powers = np.hstack([np.square(each.measured - each.nominal).mean(0) for each in tiles])
    error = Spread.of(*mean_interval(powers), is_seen=True)
    bits, most, least = np.log2(signal / np.maximum(error[:3], signal * 2.0**-24)).tolist()
    ends = (least, most) if powers.size > 1 else (bits, bits)
    return Finding(bits, *ends, "measured")
