"""A matrix's cells: their tiles, codes and ranges. `Array` is its face to users.

Matrices here are of cells, with a row for each input. Arguments have been checked.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from analogsim.checks import Floats
from analogsim.chips import ranging
from analogsim.chips.backend import Block, Inspectable, PulseCounts, Snapshot, part_of, prefixed
from analogsim.chips.compensation import Baseline, Measure
from analogsim.chips.route import Route
from analogsim.chips.state import ChipState
from analogsim.chips.tiles import Lease
from analogsim.errors import AnalogsimError
from analogsim.kernels.converters import NOT_FINITE, converter, encode_weights
from analogsim.kernels.pulses import tally
from firmware_bridge.device import Feature

_CELLS = "cells."


class Holding:
    def __init__(
        self,
        state: ChipState,
        shape: tuple[int, int],
        weight_range: float,
        input_range: float,
        tiles: Sequence[int] | None,
    ) -> None:
        """A range of zero is automatic."""
        self.state, self.spec, self.shape = state, state.backend.spec, shape
        self.weight_range, self.input_range = weight_range, input_range
        self.ranges = np.empty(shape[1])
        """The weight that is full scale in each column."""
        self.gain = self._measured_gain = 1.0
        """In use against drift. The measured one is kept while compensation is off."""
        self.weights_clipped = 0
        self._converter, self._codes = converter(self.spec.weights), np.empty(shape, np.float32)
        self._column_sizes, self._half_written = (0.0, 0.0), False
        self._baseline: Baseline | None = None
        self.is_pinned = False
        """Whether its cells hold what a rewrite would lose."""
        lease = state.pool.lease(shape, tiles)
        try:
            self._held: tuple[Lease, Block] | None = lease, state.backend.block(lease.grid)
        except BaseException:
            lease.end()
            raise
        self._rows_a_write = min(shape[0], lease.grid.tile_shape[0]) * lease.grid.turns
        self.forward = Route(state, lease.grid, input_range, transposed=False)
        self.backward: Route | None = None
        self._backward_shares: Floats | None = None

    @property
    def is_released(self) -> bool:
        return self._held is None

    def lease(self) -> Lease:
        return self._open()[0]

    def block(self) -> Block:
        """With these weights in it."""
        lease, block = self._open()
        if self._half_written:
            raise AnalogsimError("the last write to this array did not finish; write it again")
        if lease.displaced:
            self._store()
        return block

    def write(self, cells: Floats) -> bool:
        """In C or Fortran order. Returns false, with nothing changed, if one is not finite."""
        given = (cells, False) if cells.flags.c_contiguous else (cells.T, True)
        rounding = self.state.seed, int(self.lease().grid.places[0, 0, 0]), self.state.writes
        was_half_written, self._half_written = self._half_written, True
        clipped, rms, mean = encode_weights(
            *given, self.weight_range, self._converter, rounding, self._codes, self.ranges
        )
        if clipped == NOT_FINITE:
            self._half_written = was_half_written
            return False
        self.weights_clipped = clipped
        self._start_afresh(rms, mean, 1.0, 1.0)
        self._store()
        return True

    def pulse(self, rows: NDArray[np.int64], counts: PulseCounts) -> None:
        """No row may be listed twice."""
        if not self.is_pinned:
            self.pin("pulsed")
        pulses, rounds = tally(counts)
        if not pulses:
            return
        self._baseline = None
        self.block().pulse_rows(rows, counts)
        self.state.ledger.pulses += pulses
        self.state.ledger.pulse_rounds += rounds

    def set_removed(self, removed: NDArray[np.bool_] | None) -> None:
        self.block().set_removed(removed)
        self._baseline = None

    def transposed(self, batch: Floats, given: NDArray[Any]) -> NDArray[Any]:
        grid, block = self.lease().grid, self.block()
        route = self.backward or Route(self.state, grid, self.input_range, transposed=True)
        if self._backward_shares is None:
            # Each column has its own range, which going backwards is part of the input.
            largest, codes, full = self.ranges.max(), self._codes, self._converter["full_scale"][0]
            route.output_steps = np.full(len(codes), largest * self.spec.output_step * self.gain)
            rms = np.sqrt(np.einsum("io,io->i", codes, codes).max() / codes.shape[1])
            full = float(full) * self.gain
            route.fit(float(rms) / full, float(np.abs(codes.mean(1)).max()) / full)
            self.backward, self._backward_shares = route, (self.ranges / largest).astype(np.float32)
        return route.run(block, batch * self._backward_shares, "d", given)

    def check_unshared(self, what: str) -> None:
        if self.lease().shared:
            why = "has too few tiles to give this array its own"
            why = why if self.spec.tiles else "has another array or network on this one's tiles"
            raise AnalogsimError(
                f"{self.spec.name} {why}, and {what} weights would be lost; release another array "
                "or network, or use a smaller one"
            )

    def pin(self, what: str) -> None:
        """Keep other arrays off its tiles, until it is next written."""
        self.check_unshared(what)
        self.block()
        self.lease().pin()
        self.is_pinned = True

    def check_wait(self, seconds: float) -> None:
        self.check_unshared("aged")
        if isinstance(block := self.block(), Inspectable):
            block.check_wait(seconds)

    def prepare_to_age(self) -> None:
        self.pin("aged")
        is_raw = self.weight_range and self.input_range
        if self._baseline is None and not is_raw:
            density = ranging.probe_density(self.spec, self.shape[0], self._column_sizes[0])
            self._baseline = Baseline(self._measurer(), self.shape, density, self._measured_gain)

    def compensate(self, *, on: bool, has_aged: bool) -> None:
        # Measured even when off, since a removal or a pulse would leave no baseline for it.
        if self._baseline is not None and (on or has_aged):
            self._measured_gain = self._baseline.gain(self._measurer())
        self._set_gain(self._measured_gain if on else 1.0)

    def forget_drift(self) -> None:
        """Take the cells as they now are, so that products and `read` agree again."""
        rms, mean = self._column_sizes
        self._start_afresh(rms / self._measured_gain, mean / self._measured_gain, 1.0, 1.0)

    def snapshot(self) -> Snapshot | None:
        if not isinstance(block := self.block(), Inspectable):
            return None
        return prefixed(_CELLS, block.snapshot()) | {
            "design": self._design(block),
            "codes": self._codes.copy(),
            "ranges": self.ranges.copy(),
            "scales": np.array([*self._column_sizes, self.gain, self._measured_gain]),
        }

    def restore(self, snapshot: Snapshot) -> None:
        if not isinstance(block := self.block(), Inspectable):
            raise AnalogsimError(f"{self.spec.name} is a board, whose cells can only be written")
        mark = snapshot.get("design") if isinstance(snapshot, dict) else None
        if mark is None or not np.array_equal(mark, self._design(block)):
            raise AnalogsimError(
                "this is not a snapshot of such an array; take one from the same shape and profile"
            )
        self.pin("restored")
        block.restore(part_of(_CELLS, snapshot))
        self._codes[:], self.ranges[:] = snapshot["codes"], snapshot["ranges"]
        self._start_afresh(*snapshot["scales"].tolist())

    def release(self) -> None:
        if self._held is not None:
            self._held[0].end()
        self._held = None

    def require(self, feature: Feature, lack: str) -> None:
        if feature not in self.spec.features:
            raise AnalogsimError(f"{self.spec.name} {lack}")

    def _design(self, block: Inspectable) -> NDArray[np.int64]:
        return np.array([*self.shape, block.profile_crc()], np.int64)

    def _start_afresh(self, rms: float, mean: float, gain: float, measured_gain: float) -> None:
        self._baseline, self._column_sizes, self._measured_gain = None, (rms, mean), measured_gain
        self._set_gain(gain)

    def _set_gain(self, gain: float) -> None:
        self.gain, self._backward_shares = gain, None
        # Cells that have shrunk leave the ADC room for larger inputs.
        self.forward.fit(self._column_sizes[0] / gain, self._column_sizes[1] / gain)
        step = self.spec.output_step * gain
        if self.spec.neuron:  # an activation is not scaled back
            self.forward.output_steps = np.full(self.ranges.size, step / self.input_range)
        else:
            self.forward.output_steps = self.ranges * step

    def _measurer(self) -> Measure:
        """Products in codes, with automatic input ranges. Their clipping is not the user's."""
        block, route = self.block(), Route(self.state, self.lease().grid, 0.0, transposed=False)
        route.fit(*self._column_sizes)
        route.output_steps, route.warns = np.ones(self.ranges.size), False
        return lambda x: route.run(block, x, "a probe", x)

    def _store(self) -> None:
        (lease, block), state = self._open(), self.state
        index = state.writes
        state.writes += lease.grid.turns
        self.is_pinned = False
        lease.begin_write()
        block.write(self._codes, index)
        state.ledger.row_writes += self._rows_a_write
        lease.end_write()
        self._half_written = False

    def _open(self) -> tuple[Lease, Block]:
        if self.state.closed or self._held is None:
            self.state.check_open()
            raise AnalogsimError("this array was released; program the chip again")
        return self._held
