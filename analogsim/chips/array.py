"""A matrix on a chip, as users see it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from analogsim import checks
from analogsim.checks import Floats
from analogsim.chips import ranging
from analogsim.chips.backend import ChipSpec, Inspectable, Snapshot
from analogsim.chips.holding import Holding
from analogsim.chips.state import ChipState
from analogsim.errors import AnalogsimError
from firmware_bridge.device import Feature
from firmware_bridge.messages import PULSE_COUNTS

MAX_WEIGHTS = 2**30
MAX_SIDE = 2**22


class Clipping(NamedTuple):
    """How many values went past full scale."""

    weights: int = 0
    inputs: int = 0
    outputs: int = 0


class Array:
    """Weights that stay on their tiles until they are changed or released. See `Chip.program`."""

    def __init__(
        self,
        state: ChipState,
        weights: ArrayLike,
        weight_range: float | None,
        input_range: float | None,
        tiles: Sequence[int] | None,
    ) -> None:
        matrix, spec = checks.numbers("w", weights), state.backend.spec
        _check_size(matrix, spec)
        outputs, inputs = matrix.shape
        self.shape: tuple[int, int] = outputs, inputs
        if spec.neuron:
            weight_range = spec.neuron_gain if weight_range is None else weight_range
            input_range = 1.0 if input_range is None else input_range
        ranges = (
            _fixed_range("weight_range", weight_range),
            _fixed_range("input_range", input_range),
        )
        self._name, self._is_chained = spec.name, Feature.CHAINED in spec.features
        self._paired = weight_range is None and ranging.splits_weights(spec)
        self.holding = Holding(state, (inputs, outputs * (1 + self._paired)), *ranges, tiles)
        """For the rest of the package."""
        try:
            self.write(matrix)
        except BaseException:
            self.release()
            raise

    def __repr__(self) -> str:
        return f"<Array of {self.shape[0]} outputs by {self.shape[1]} inputs on {self._name}>"

    @property
    def tiles(self) -> list[int]:
        """The physical tiles that it occupies, row by row of its grid."""
        return list(self.holding.lease().tiles.tolist())

    @property
    def clipped(self) -> Clipping:
        """Weights clipped by the last write, and inputs and outputs clipped by all calls."""
        routes = [route for route in (self.holding.forward, self.holding.backward) if route]
        inputs, outputs = [r.inputs_clipped for r in routes], [r.outputs_clipped for r in routes]
        return Clipping(self.holding.weights_clipped, sum(inputs), sum(outputs))

    @property
    def compensation(self) -> float:
        """The gain that `Chip.wait` set against drift. Products have it, and `read` does not."""
        return self.holding.gain

    @property
    def unverified(self) -> list[tuple[int, int]]:
        """The (output, input) of each weight that the last write left out of tolerance."""
        block = self.holding.block()
        wrong = block.unverified() if isinstance(block, Inspectable) else None
        if wrong is None:
            raise AnalogsimError(
                f"{self._name} does not say which writes failed; compare read() with the "
                "weights, or simulate a profile that has cells.verify_tolerance"
            )
        either = wrong.T.reshape(-1, *self.shape).any(0)
        return [(output, place) for output, place in np.argwhere(either).tolist()]

    def __call__(self, x: ArrayLike) -> NDArray[Any]:
        """`x @ w.T` on the chip, and then any neuron, for x of (inputs,) or (batch, inputs).

        The result is float32, or float64 where a fixed-point sum has more bits than float32 holds.
        """
        if self._is_chained:
            raise AnalogsimError(
                f"{self._name} shows only a whole network's output; use chip.chain"
            )
        (outputs, inputs), holding = self.shape, self.holding
        given, batch = checks.vectors("x", x, inputs)
        y = holding.forward.run(holding.block(), batch, "x", given)
        if self._paired:
            y = y[:, :outputs] - y[:, outputs:]
        return y[0] if given.ndim == 1 else y

    def transposed(self, d: ArrayLike) -> NDArray[Any]:
        """`d @ w` on the chip, for d of (outputs,) or (batch, outputs)."""
        self.holding.require(Feature.TRANSPOSE, "has no transposed product")
        given, batch = checks.vectors("d", d, self.shape[0])
        y = self.holding.transposed(np.hstack([batch, -batch]) if self._paired else batch, given)
        return y[0] if given.ndim == 1 else y

    def write(self, weights: ArrayLike) -> None:
        """Replace the weights, on the same tiles. Automatic ranges are chosen afresh."""
        matrix = self._same_shape("w", weights)
        cells = np.hstack([matrix.T] * 2) if self._paired else matrix.T
        # Either order is taken as it is, since NumPy is slow to change it.
        cells = checks.floats(cells.T).T if cells.flags.f_contiguous else checks.floats(cells)
        if self._paired:
            cells[:, self.shape[0] :] *= -1
            np.maximum(cells, 0, out=cells)
        if not self.holding.write(cells):
            checks.finite("w", matrix)

    def read(self) -> Floats:
        """The weights that the cells now give, with write noise, age, mismatch and faults."""
        self.holding.require(Feature.READ, "cannot read its weights back")
        weights = self.holding.block().read()
        weights *= self.holding.ranges.astype(np.float32)
        outputs = self.shape[0]
        return (weights[:, :outputs] - weights[:, outputs:] if self._paired else weights).T

    def pulse(self, counts: ArrayLike) -> None:
        """Give each cell a whole number of pulses: up if positive, down if negative."""
        self.holding.require(Feature.PULSE, "takes no pulses; a profile gets them from pulse.step")
        pulses, most = self._same_shape("counts", counts), PULSE_COUNTS.high
        if not (-most <= pulses.min() <= pulses.max() <= most and (pulses % 1 == 0).all()):
            raise AnalogsimError(f"counts must be whole numbers from {-most} to {most}")
        if self._paired:
            raise AnalogsimError("pulses need one cell a weight; program with weight_range=")
        self.holding.pulse(
            np.arange(self.shape[1]), np.ascontiguousarray(pulses.T[:, None], np.int16)
        )

    def set_removed(self, removed: ArrayLike | None) -> None:
        """Remove the synapses where `removed` is true, and restore all others.

        They stay removed through later writes, pulses and waits. Ranges are left as they were.
        """
        mask = None
        if removed is not None:
            given = self._same_shape("removed", removed)
            if given.dtype != np.bool_ and not np.isin(given, (0, 1)).all():
                raise AnalogsimError("removed must be true or false for each synapse")
            mask = given.T != 0
            mask = np.ascontiguousarray(np.hstack([mask, mask]) if self._paired else mask)
        self.holding.set_removed(mask if mask is not None and mask.any() else None)

    def approximation_error(self) -> float | None:
        """The relative error of a product under `Chip.approximating`. None if it has none."""
        block = self.holding.block()
        return block.approximation_error() if isinstance(block, Inspectable) else None

    def snapshot(self) -> Snapshot | None:
        """All that a simulated array's cells hold, for `restore`. None on a board."""
        return self.holding.snapshot()

    def restore(self, snapshot: Snapshot) -> None:
        """From an array with the same shape, ranges and tiles, on the same chip."""
        self.holding.restore(snapshot)

    def release(self) -> None:
        """Give the tiles back. Dropping the last reference to the array does so too."""
        self.holding.release()

    def _same_shape(self, name: str, values: ArrayLike) -> NDArray[Any]:
        matrix = checks.numbers(name, values)
        if matrix.shape != self.shape:
            raise AnalogsimError(f"{name} has shape {matrix.shape}; this array is {self.shape}")
        return matrix


def _check_size(matrix: NDArray[Any], spec: ChipSpec) -> None:
    if matrix.ndim != 2 or not matrix.size:
        raise AnalogsimError(f"w has shape {matrix.shape}; use a matrix of (outputs, inputs)")
    if matrix.size > MAX_WEIGHTS or max(matrix.shape) > MAX_SIDE:
        raise AnalogsimError(
            f"w has shape {matrix.shape}; use at most {MAX_WEIGHTS:,} weights, "
            f"and {MAX_SIDE:,} a side"
        )
    outputs, inputs = matrix.shape
    if spec.neuron and inputs > (spec.tile_inputs or inputs):
        raise AnalogsimError(
            f"w has {inputs} inputs, any bias included, and a neuron of {spec.name} takes "
            f"{spec.tile_inputs}; sums cannot be added after the neuron, so use fewer"
        )
    if Feature.CHAINED in spec.features and outputs > (spec.tile_outputs or outputs):
        raise AnalogsimError(
            f"w has {outputs} outputs, and a layer of {spec.name} has {spec.tile_outputs}; "
            "use fewer"
        )


def _fixed_range(name: str, value: float | None) -> float:
    """The kernels take zero to mean automatic."""
    return 0.0 if value is None else checks.number(name, value, 1e-30, 1e30)
