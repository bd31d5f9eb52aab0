"""Vectors on their way through an array's cells, in one direction."""

import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray

from analogsim import checks
from analogsim.checks import Floats
from analogsim.chips import ranging
from analogsim.chips.backend import Block, Grid
from analogsim.chips.counts import Counts
from analogsim.chips.state import ChipState
from analogsim.kernels.converters import NOT_FINITE, InputRanging
from firmware_bridge.device import Feature

_WHOLE_IN_FLOAT32 = 2**23  # a sum below this can be recovered from its scaled float32


class Route:
    """It counts its work, and runs again at a smaller size any vector whose sums clip."""

    def __init__(self, state: ChipState, grid: Grid, input_range: float, transposed: bool) -> None:
        self._state, self._spec, self._transposed = state, state.backend.spec, transposed
        self._input_range, self._turns = input_range, grid.turns
        grid = grid.transposed() if transposed else grid
        self._tile_inputs = grid.tile_shape[0]
        self.inputs, self.outputs = grid.shape
        self._two_passes = not input_range and ranging.splits_inputs(self._spec)
        self._dtype = np.float64 if self._sums_outgrow_float32() else np.float32
        passes, (down, across) = self._spec.input_passes, grid.places.shape[1:]
        products = passes * self._spec.slices
        work = Counts(
            vectors=passes * grid.turns,
            multiplies=products * self.inputs * self.outputs,
            dac_conversions=passes * self.inputs * across,
            adc_conversions=products * self.outputs * down,
        )
        self._tally = state.ledger.tally(work)
        self.ranging, self.output_steps = InputRanging(input_range), np.empty(0)
        self.inputs_clipped = self.outputs_clipped = 0
        self.warns = True
        self.frozen: float | None = None
        self._unfrozen = self.ranging

    def fit(self, rms: float, mean: float) -> None:
        """To weights with this largest RMS and largest mean for an output, as shares."""
        if not self._input_range:
            sizes = self.inputs, self._tile_inputs
            self._unfrozen = ranging.automatic(self._spec, *sizes, rms, mean)
            self.freeze(self.frozen)

    def freeze(self, input_range: float | None) -> None:
        """One range for every vector. Signs are still split, and drift still compensated."""
        self.frozen = input_range
        self.ranging = InputRanging(input_range) if input_range else self._unfrozen

    def run(self, block: Block, batch: Floats, name: str, given: NDArray[Any]) -> NDArray[Any]:
        """`given` is what the user passed as `name`, for the place of any value not finite."""
        if self._two_passes:
            batch = np.stack([np.maximum(batch, 0), np.maximum(-batch, 0)], 1)
            batch = batch.reshape(-1, self.inputs)
        rows, first = len(batch), self._state.samples
        y, clipped = np.empty((rows, self.outputs), self._dtype), np.zeros(rows, np.int32)
        inputs_clipped, outputs_clipped = block.multiply(
            batch, self.ranging, self.output_steps, first, rows, y, clipped, self._transposed
        )
        if inputs_clipped == NOT_FINITE:
            checks.finite(name, given)
        self._state.samples += rows * self._turns
        self._tally[0] += rows
        self.inputs_clipped += inputs_clipped
        if outputs_clipped and not self._spec.neuron:  # a neuron is meant to saturate
            if not (self.ranging.fixed_range or ranging.is_unsigned(self._spec.outputs)):
                outputs_clipped = self._run_again_smaller(block, batch, first, y, clipped)
            self.outputs_clipped += outputs_clipped
        return y[0::2] - y[1::2] if self._two_passes else y

    def _run_again_smaller(
        self, block: Block, batch: Floats, first: int, y: NDArray[Any], clipped: NDArray[np.int32]
    ) -> int:
        """Halve each vector that clipped until it does not. Returns how many outputs still do."""
        smaller = self.ranging
        while smaller.extra_attenuation < smaller.max_attenuation and clipped.any():
            smaller = smaller._replace(extra_attenuation=2 * smaller.extra_attenuation)
            edges = np.flatnonzero(np.diff(clipped != 0, prepend=False, append=False))
            clipped[:] = 0
            # A vector keeps its sample index, so its noise does not depend on its neighbours.
            for start, stop in edges.reshape(-1, 2).tolist():
                run, how = slice(start, stop), (smaller, self.output_steps, first + start, len(y))
                block.multiply(batch[run], *how, y[run], clipped[run], self._transposed)
                self._tally[0] += stop - start
        if self.warns and clipped.any():
            warnings.warn(
                f"outputs clip on {self._spec.name} even with the inputs scaled down as far as "
                "its DAC allows; Array.clipped counts them",
                stacklevel=4,
            )
        return int(clipped.sum())

    def _sums_outgrow_float32(self) -> bool:
        weights, inputs = self._spec.weights, self._spec.inputs
        if Feature.EXACT not in self._spec.features or weights is None or inputs is None:
            return False
        largest_sum = self.inputs * weights.full_scale * inputs.full_scale
        # An unsigned output may wrap a small negative sum into a large one.
        return largest_sum >= _WHOLE_IN_FLOAT32 or ranging.is_unsigned(self._spec.outputs)
