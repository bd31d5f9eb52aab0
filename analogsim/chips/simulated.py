"""The simulator: a back end made from a profile and a seed."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from analogsim.checks import Floats
from analogsim.chips import circuit
from analogsim.chips.backend import ChipSpec, Grid
from analogsim.chips.cells import Cells
from analogsim.kernels import analog, fixed
from analogsim.kernels.cells import sigmas
from analogsim.kernels.converters import NOT_FINITE, InputRanging
from analogsim.kernels.streams import Source, draw
from analogsim.kernels.threads import MIN_PRODUCTS_PER_THREAD, share_rows
from device_profiles import Curve, Profile

_PRODUCTS_PER_CONVERSION = 100  # what an output's noise and ADC cost, for sharing among threads

KernelCall = tuple[Callable[..., tuple[int, int]], tuple[Any, ...]]


class SimulatedBackend:
    board = None

    def __init__(self, profile: Profile, seed: int) -> None:
        self._profile, self._seed = profile, seed
        self.spec = circuit.specification(profile)

    def block(self, grid: Grid) -> "SimulatedBlock":
        kind = AnalogBlock if self._profile.fixed_point is None else FixedPointBlock
        return kind(self._profile, self.spec, self._seed, grid)

    def close(self) -> None:
        """A simulated chip has no outputs to turn off."""


class SimulatedBlock(Cells, ABC):
    """Cells, with the circuits around them. A product may use fewer than all."""

    @abstractmethod
    def _kernel(self, inputs: int, outputs: int) -> KernelCall:
        """The kernel for a product of this size, and its last arguments."""

    def multiply(
        self,
        x: Floats,
        ranging: InputRanging,
        output_steps: NDArray[np.float64],
        first_sample: int,
        turn_stride: int,
        out: NDArray[Any],
        clipped: NDArray[np.int32],
    ) -> tuple[int, int]:
        kernel, chip = self._kernel(x.shape[1], out.shape[1])
        scaling = tuple(ranging), output_steps
        products = out.size * (x.shape[1] + _PRODUCTS_PER_CONVERSION)
        if products < 2 * MIN_PRODUCTS_PER_THREAD:
            return kernel(x, *scaling, first_sample, turn_stride, out, clipped, *chip)

        def run(part: slice) -> tuple[int, int]:
            at = first_sample + part.start, turn_stride
            return kernel(x[part], *scaling, *at, out[part], clipped[part], *chip)

        inputs, outputs = zip(*share_rows(run, len(x), products), strict=True)
        return NOT_FINITE if NOT_FINITE in inputs else sum(inputs), sum(outputs)


class FixedPointBlock(SimulatedBlock):
    def __init__(self, profile: Profile, spec: ChipSpec, seed: int, grid: Grid) -> None:
        super().__init__(profile, spec, seed, grid)
        self._record = circuit.IntegerPath(profile).record(seed, grid.shape[0], grid.tile_shape)

    def _kernel(self, inputs: int, outputs: int) -> KernelCall:
        return fixed.multiply, (self._record, self._grid.places, self.weights)


class AnalogBlock(SimulatedBlock):
    def __init__(self, profile: Profile, spec: ChipSpec, seed: int, grid: Grid) -> None:
        super().__init__(profile, spec, seed, grid)
        self._record = circuit.analog_record(profile, spec, seed, grid.tile_shape)
        self._codes_per_output = 1 / spec.output_step
        self._output_noise_varies = isinstance(profile.noise.output, Curve)
        self._output_noise_is_for: tuple[int, int, int] | None = None
        self._neurons = self._fabricate_neurons()

    def _kernel(self, inputs: int, outputs: int) -> KernelCall:
        state = self.changes, inputs, outputs
        if self._output_noise_varies and self._output_noise_is_for != state:
            self._set_output_noise(inputs, outputs)
            self._output_noise_is_for = state
        cells = self.weights, self.read_variances
        return analog.multiply, (self._record, self._grid.places, *cells, self._neurons)

    def _fabricate_neurons(self) -> Floats:
        profile, grid = self._profile, self._grid
        neurons = np.zeros((3, grid.places.shape[1], grid.shape[1]))
        neurons[analog.GAIN] = 1
        if not isinstance(profile.noise.output, Curve):
            neurons[analog.OUTPUT_SIGMA] = profile.noise.output
        for plane, source, sigma in (
            (analog.GAIN, Source.NEURON_GAIN, profile.neurons.gain_mismatch),
            (analog.OFFSET, Source.NEURON_OFFSET, profile.neurons.offset_mismatch),
        ):
            if sigma:
                for tile, _, (rows, columns) in grid.parts():
                    own = neurons[plane, rows.start // grid.tile_shape[0], columns]
                    own += sigma * draw((1, own.size), self._seed, source, tile, normal=True)[0]
        neurons[analog.GAIN] /= self._record["dac"]["full_scale"]
        return (neurons * self._codes_per_output).astype(np.float32)

    def _set_output_noise(self, inputs: int, outputs: int) -> None:
        """A curve for output noise is read at the mean size of the weights that feed the output."""
        curve = circuit.sigma_curve(self._profile.noise.output)
        sizes, rows = np.abs(self.read((inputs, outputs))), self._grid.tile_shape[0]
        for tile_row, top in enumerate(range(0, inputs, rows)):
            own = self._neurons[analog.OUTPUT_SIGMA, tile_row, :outputs]
            sigmas(curve, sizes[top : top + rows].mean(0, np.float64).astype(np.float32), own)
            own *= self._codes_per_output
