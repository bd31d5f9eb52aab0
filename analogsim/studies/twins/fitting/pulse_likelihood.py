"""Fitting one response to blocks of readings.

No step is regressed on a noisy level, which would bias it: readings are compared with noiseless
paths. Each block's error, less the part carried over from the last, has a tridiagonal covariance,
so the likelihood takes linear time. The cells' own offsets are integrated out. Gauss-Newton steps
for the paths alternate with restricted-likelihood steps for the variances.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.linalg.lapack import dpttrf, dtbtrs

from analogsim.studies.twins.fitting.pulse_model import (
    ASYMMETRY,
    BOUNDS,
    GAIN,
    NO_VARIANCE,
    OWN,
    STARTS,
    Fit,
    first_guess,
    paths,
)
from analogsim.studies.twins.fitting.pulse_ramps import Blocks
from analogsim.studies.twins.measurements import Values

_SPREADS = slice(2, 3), slice(3, 4), BOUNDS
_LEAST_READING = 1e-4**2  # so that rounding in clean data decides nothing
_START_VARIANCE, _BOUND_VARIANCE, _TABLE_VARIANCE = 100.0, 0.1**2, 2.0**2
"""Weak priors, which hold what the data leave loose. The last is on neighbours' logarithms."""
_NUDGE = 1e-6
_MOST_ROUNDS = 20
_STRETCHES, _FEWEST_CELLS_TO_HOLD_OUT = 16, 6


def refined(fit: Fit, blocks: Blocks, are_paired: bool) -> Fit:
    free = np.array([True, are_paired, blocks.bounded.any()]) & (len(fit.own) > 1)
    fit = replace(fit, spreads=np.where(free, np.maximum(fit.spreads, 1e-6), NO_VARIANCE))
    if blocks.lowest is None and not fit.response.is_soft:
        bounds = np.where(blocks.bounded, fit.bounds, 1)
        fit = replace(fit, shared=np.append(fit.shared[:-2], bounds))
    # A variance too small to matter would have no slope to climb, so each starts where it shows.
    samples, gaps = (np.median(each[blocks.present]) for each in (blocks.samples, blocks.gaps))
    a_block = fit.step**2 * gaps * samples
    walk = max(fit.walk, 0.02 * fit.reading / a_block)
    fit = replace(fit, walk=walk, reading=max(fit.reading, 0.2 * fit.walk * a_block))
    last = np.inf
    for _ in range(_MOST_ROUNDS):
        problem = _Linearised(fit, blocks)
        fit, solved = problem.with_variances(free)
        fit = problem.stepped(fit, solved)
        if abs(last - solved.deviance) < 0.1 + 2e-5 * problem.rows:
            break
        last = solved.deviance
    return fit


def refitted(fit: Fit, blocks: Blocks, are_paired: bool) -> Fit:
    """To other cells."""
    return refined(replace(fit, own=first_guess(fit.response, blocks).own), blocks, are_paired)


def held_out_losses(fit: Fit, blocks: Blocks) -> Values:
    """Minus the log likelihood of each cell, or each stretch where cells are few.

    The fit that leaves one out is a Gauss-Newton step away from the fit to all.
    """
    problem = _Linearised(fit, blocks)
    solved = problem.solve(fit)
    if holds_out_cells(blocks):
        grams, penalties, prior = solved.reduced, solved.log_dets, problem.prior
    else:
        grams, penalties, prior = problem.stretches(fit, solved)
    others = grams.sum(0) + prior - grams
    moves = np.linalg.solve(others[:, :-1, :-1], others[:, :-1, -1:])[..., 0]
    errors = np.append(-moves, np.ones((len(moves), 1)), 1)
    return np.asarray((np.einsum("fi,fij,fj->f", errors, grams, errors) + penalties) / 2)


def holds_out_cells(blocks: Blocks) -> bool:
    return bool(blocks.present.sum(0).min() >= _FEWEST_CELLS_TO_HOLD_OUT)


class _Solved(NamedTuple):
    """Gram matrices end with a row and a column for the residual."""

    whiten: "_Whitener"
    reduced: Values
    """For each cell, of the shared numbers, with its own integrated out."""
    log_dets: Values
    shared_move: Values
    own_moves: Values
    own_variances: Values
    misfit: float
    deviance: float
    """Twice minus the restricted log likelihood, at the best common scale of the variances."""


class _Whitener:
    def __init__(self, diagonal: Values, beside: Values) -> None:
        variances, lower, _ = dpttrf(diagonal.ravel(), beside.ravel()[1:])
        self._band = np.array([np.ones_like(variances), np.append(lower, 0)], order="F")
        self.variances = variances.reshape(diagonal.shape)

    def __call__(self, columns: Values) -> Values:
        """Of (columns, cells, up and down, blocks)."""
        flat = columns.reshape(len(columns), -1).T
        solved = dtbtrs(self._band, flat, uplo="L", diag="U")[0]
        return np.asarray(solved.T.reshape(columns.shape) / np.sqrt(self.variances))


class _Linearised:
    def __init__(self, fit: Fit, blocks: Blocks) -> None:
        self._fit, self._blocks, self.rows = fit, blocks, int(blocks.valid.sum())
        at = paths(fit, blocks)
        moving = blocks.valid & (at.free < at.limits)
        # A walk is carried along in proportion to the step, and a bound wipes it out.
        growth = np.diff(at.log_steps, prepend=at.log_steps[..., :1]).clip(-30, 1)
        self._carried = np.exp(growth) * moving
        self._carried[..., 0] = 0
        fading = np.minimum(2 * growth, -1e-9)
        usual = at.gains * fit.steps_at(np.zeros(1))
        self._walks = usual**2 * blocks.gaps * np.expm1(fading) / fading * moving
        # When a cell meets its bound is as unsure as its walk so far.
        steps = at.gains * np.exp(at.log_steps)
        walked = fit.walk * np.minimum(steps, usual) ** 2 * blocks.pulses
        corners = (steps * blocks.gaps * (1 - 1 / blocks.samples) / 4) ** 2
        nearness = np.exp(-((at.free - at.limits) ** 2) / (2 * walked + 4 * corners + 1e-12))
        self._meetings = (walked + corners / 4) * nearness
        self._columns, self._placing = self._derivatives(at.levels)
        self.prior = self._shared_prior(fit)

    def _innovations(self, columns: Values) -> Values:
        fresh = columns.copy()
        fresh[..., 1:] -= self._carried[..., 1:] * columns[..., :-1]
        return np.asarray(fresh * self._blocks.valid)

    def _derivatives(self, levels: Values) -> tuple[Values, Values]:
        """Columns that serve both ramps of a cell, and each ramp's map from them to the numbers."""
        fit, blocks, points = self._fit, self._blocks, self._fit.response.points
        count, ways = len(fit.shared), np.arange(2)
        columns = np.zeros((5 + points, *levels.shape))
        placing = np.zeros((len(levels), 2, len(columns), OWN + count + 1))

        def slope(
            own: slice | int | None = None, shared: NDArray[np.int64] | None = None
        ) -> Values:
            nudged = replace(fit, own=fit.own.copy(), shared=fit.shared.copy())
            if own is None:
                nudged.shared[shared] += _NUDGE
            else:
                nudged.own[:, own] += _NUDGE
            return (paths(nudged, blocks).levels - levels) / _NUDGE

        columns[0], placing[:, ways, 0, ways] = slope(STARTS), 1
        if len(levels) > 1:
            columns[1], placing[:, :, 1, GAIN] = slope(GAIN), 1
            tilts = np.maximum(1 + fit.own[:, ASYMMETRY, None] * fit.leverage(), 0.01)
            placing[:, :, 1, ASYMMETRY] = (1 + fit.own[:, GAIN, None]) * fit.leverage() / tilts
        for end in np.flatnonzero(blocks.bounded | fit.response.is_soft).tolist():
            columns[2 + end] = slope(BOUNDS.start + end)
            placing[:, :, 2 + end, BOUNDS.start + end] = blocks.bounded[end]
            placing[:, :, 2 + end, end - 3] = blocks.lowest is None
        for point in range(points):
            columns[4 + point] = slope(shared=ways * points + point)
            placing[:, ways, 4 + point, OWN + ways * points + point] = 1
        columns[-1], placing[:, :, -1, -1] = blocks.levels - levels, 1
        return self._innovations(columns), placing

    @staticmethod
    def _shared_prior(fit: Fit) -> Values:
        points, count = fit.response.points, len(fit.shared)
        rows = np.zeros((2 * points, count))
        rows[:-2, :-2] = np.kron(np.eye(2), np.diff(np.eye(points), axis=0)) / _TABLE_VARIANCE**0.5
        rows[-2:, -2:] = np.eye(2) / (1 if fit.response.is_soft else _BOUND_VARIANCE**0.5)
        wanted = np.append(np.zeros(count - 2), [1, 1]) - fit.shared
        whole = np.column_stack([rows, rows @ wanted])
        return np.asarray(whole.T @ whole + np.diag(np.append(np.full(count, 1e-6), 0)))

    def _own_precisions(self, fit: Fit) -> Values:
        return 1 / np.append([_START_VARIANCE] * 2, fit.spreads[[0, 1, 2, 2]])

    def _whitener(self, fit: Fit) -> _Whitener:
        blocks, carried = self._blocks, self._carried
        walks, readings = fit.walk * self._walks, fit.reading / blocks.samples + _LEAST_READING
        shared = (1 - blocks.samples**-2) / 6  # of a block's walk, with the next block's mean
        diagonal = walks * (1 - 2 * shared) + (1 + carried**2) * readings
        diagonal += self._meetings
        overlap = shared * np.sqrt(walks * np.roll(walks, 1, -1))
        beside = np.minimum(carried, 1) * overlap - carried * readings
        return _Whitener(np.where(blocks.valid, diagonal, 1), beside)

    def solve(self, fit: Fit) -> _Solved:
        whiten, precisions = self._whitener(fit), self._own_precisions(fit)
        white = np.moveaxis(whiten(self._columns), 0, 2)
        grams = (self._placing.swapaxes(2, 3) @ (white @ white.swapaxes(2, 3)) @ self._placing).sum(
            1
        )
        inner, outer = grams[:, :OWN, :OWN] + np.diag(precisions), grams[:, :OWN, OWN:]
        outer[..., -1] -= precisions * fit.own
        grams[:, -1, -1] += fit.own**2 @ precisions
        inverse = np.linalg.inv(inner)
        following = inverse @ outer
        reduced = grams[:, OWN:, OWN:] - outer.swapaxes(1, 2) @ following
        total = reduced.sum(0) + self.prior
        covariance = np.linalg.inv(total[:-1, :-1])
        move = covariance @ total[:-1, -1]
        links = following[..., :-1]
        variances = np.einsum("cii->ci", inverse) + ((links @ covariance) * links).sum(2)
        log_dets = np.linalg.slogdet(inner / precisions)[1] + np.log(whiten.variances).sum((1, 2))
        misfit = max(float(total[-1, -1] - total[-1, :-1] @ move), 1e-9)
        freedom = max(self.rows - self._blocks.present.sum() - len(move) + 2, 1)
        deviance = freedom * np.log(misfit) + log_dets.sum() - np.linalg.slogdet(covariance)[1]
        moves = following[..., -1] - links @ move
        return _Solved(whiten, reduced, log_dets, move, moves, variances, misfit, float(deviance))

    def with_variances(self, free: NDArray[np.bool_]) -> tuple[Fit, _Solved]:
        """A Newton step in the ratio of the two noises; then their size; then the spreads."""
        fit = self._fit

        def tilted(by: float) -> Fit:
            return replace(fit, walk=fit.walk * np.exp(by), reading=fit.reading * np.exp(-by))

        less, solved, more = (self.solve(tilted(by)) for by in (-0.25, 0, 0.25))
        slope = (more.deviance - less.deviance) / 0.5
        bend = (more.deviance + less.deviance - 2 * solved.deviance) / 0.25**2
        if abs(slope) > 0.02:
            fit = tilted(-slope / max(bend, abs(slope)))
            solved = self.solve(fit)

        own, precisions = fit.own + solved.own_moves, self._own_precisions(fit)
        learnt = (1 - solved.own_variances * precisions).clip(0, 1)
        freedom = max(self.rows - learnt.sum() - len(fit.shared) + 2, 1)
        scale = np.clip((solved.misfit - (own**2 @ precisions).sum()) / freedom, 1e-3, 1e3)
        spreads = fit.spreads.copy()
        for number in np.flatnonzero(free):
            shares, offsets = learnt[:, _SPREADS[number]], own[:, _SPREADS[number]]
            old = spreads[number]
            change = (offsets**2 - old * shares).sum() / ((shares**2).sum() + 1e-20)
            most = min(max(100 * old, 1e-3), 1)
            spreads[number] = np.clip(old + change, max(old / 10, NO_VARIANCE), most)
        walk, reading = np.clip(fit.walk * scale, 1e-8, 1e6), max(fit.reading * scale, 1e-12)
        return replace(fit, spreads=spreads, walk=float(walk), reading=float(reading)), solved

    def stepped(self, fit: Fit, solved: _Solved) -> Fit:
        """The step is halved until it helps, and a cell that it fails keeps its old numbers."""
        precisions = self._own_precisions(self._fit)

        def misfits(trial: Fit) -> Values:
            errors = self._innovations(self._blocks.levels - paths(trial, self._blocks).levels)
            return np.asarray(
                np.square(solved.whiten(errors[None])).sum((0, 2, 3)) + trial.own**2 @ precisions
            )

        before = misfits(fit).sum() + self.prior[-1, -1]
        longest = 1 / max(1, np.abs(solved.shared_move).max())
        for length in longest * 0.5 ** np.arange(6):
            shared = fit.shared + length * solved.shared_move
            shared[-2:] = np.maximum(shared[-2:], 0.1)
            owns = fit.own + np.array([1, 0.3, 0])[:, None, None] * length * solved.own_moves
            scores = np.array([misfits(replace(fit, shared=shared, own=own)) for own in owns])
            best = owns[scores.argmin(0), np.arange(len(fit.own))]
            trial = replace(fit, shared=shared, own=best)
            if scores.min(0).sum() + self._shared_prior(trial)[-1, -1] < before:
                return trial
        return fit

    def stretches(self, fit: Fit, solved: _Solved) -> tuple[Values, Values, Values]:
        """Each stretch's Gram matrix over all numbers and its log variances; and the priors'."""
        blocks, cells = self._blocks, len(fit.own)
        rows = np.moveaxis(solved.whiten(self._columns), 0, 3) @ self._placing
        own = np.einsum("cwbo,cd->cwbdo", rows[..., :OWN], np.eye(cells))
        design = np.concatenate([own.reshape(*rows.shape[:3], -1), rows[..., OWN:]], 3)
        # A first block only says where its ramp starts, so it is never held out.
        later = blocks.valid.copy()
        later[..., 0] = False
        parts = np.array_split(np.arange(later.sum()), _STRETCHES)
        kept, variances = design[later], np.log(solved.whiten.variances[later])
        firsts, precisions = design[..., 0, :][blocks.present], self._own_precisions(fit)
        offsets = np.zeros((cells * OWN, design.shape[3]))
        offsets[:, : cells * OWN], offsets[:, -1] = np.eye(cells * OWN), -fit.own.ravel()
        prior = firsts.T @ firsts + offsets.T * np.tile(precisions, cells) @ offsets
        prior[cells * OWN :, cells * OWN :] += self.prior
        grams = np.array([kept[part].T @ kept[part] for part in parts])
        return grams, np.array([variances[part].sum() for part in parts]), prior
