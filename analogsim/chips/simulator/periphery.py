"""The converters and neurons around a simulated analog block, as the product kernel takes them."""

import numpy as np

from analogsim.checks import Floats
from analogsim.chips.backend import ChipSpec, Grid
from analogsim.chips.simulator import temperature
from analogsim.chips.simulator.curves import curve_values, sigma_curve
from analogsim.kernels import analog
from analogsim.kernels.converters import converter
from analogsim.kernels.streams import Source, draw
from device_profiles import Curve, Profile

_NEURON_SCALES = {None: 0.0, "sigmoid": 0.5, "tanh": 1.0}


class Periphery:
    """For products in one direction. A transposed product has its own neurons, on the rows."""

    def __init__(
        self, profile: Profile, spec: ChipSpec, seed: int, grid: Grid, *, transposed: bool
    ) -> None:
        self.grid = grid.transposed() if transposed else grid
        self.record = np.zeros(1, analog.CIRCUIT)
        heat = temperature.noise_scale(profile)
        fields = {
            "dac": converter(spec.inputs),
            "adc": converter(spec.outputs, clips=spec.output_limit is not None),
            "seed": seed,
            "tile_inputs": self.grid.tile_shape[0],
            "tile_outputs": self.grid.tile_shape[1],
            "input_bow": profile.dac.nonlinearity,
            "input_compression": temperature.compression(
                profile.multiplier.input_compression, profile
            ),
            "cell_nonlinearity": profile.cells.nonlinearity or 0,
            "neuron_scale": _NEURON_SCALES[profile.neurons.curve],
            "output_bow": profile.adc.nonlinearity,
            "read_sigma": 0 if isinstance(profile.noise.read, Curve) else profile.noise.read * heat,
            "has_output_noise": bool(profile.noise.output),
        }
        for name, value in fields.items():
            self.record[name] = value
        self._codes_per_output = 1 / spec.output_step
        self._output_noise = sigma_curve(profile.noise.output, heat)
        self.neurons = self._fabricate(profile, seed, lane=int(transposed))

    def set_output_noise(self, weights: Floats) -> None:
        """A curve for output noise is read at the mean size of the weights that feed the output."""
        sizes, rows = np.abs(weights), self.grid.tile_shape[0]
        for tile_row, top in enumerate(range(0, len(sizes), rows)):
            means = sizes[top : top + rows].mean(0, np.float64).astype(np.float32)
            own = self.neurons[analog.OUTPUT_SIGMA, tile_row, : means.size]
            own[:] = curve_values(self._output_noise, means) * self._codes_per_output

    def _fabricate(self, profile: Profile, seed: int, lane: int) -> Floats:
        grid, keys = self.grid, profile.neurons
        neurons = np.zeros((4, grid.places.shape[1], grid.shape[1]))
        gains, offsets, sigmas, heights = neurons
        gains[:] = heights[:] = 1
        if not isinstance(profile.noise.output, Curve):
            sigmas[:] = profile.noise.output * temperature.noise_scale(profile)
        for plane, source, key in (
            (analog.GAIN, Source.NEURON_GAIN, "gain_mismatch"),
            (analog.OFFSET, Source.NEURON_OFFSET, "offset_mismatch"),
            (analog.HEIGHT, Source.NEURON_HEIGHT, "height_mismatch"),
        ):
            if sigma := getattr(keys, key):
                for tile, _, (rows, columns) in grid.parts():
                    own = neurons[plane, rows.start // grid.tile_shape[0], columns]
                    draws = draw((lane + 1, own.size), seed, source, tile, normal=True)[lane]
                    if profile.chip_map is not None and not lane:
                        profile.chip_map.overlay(tile, key, draws)
                    own += sigma * draws
        gains *= 1 + keys.gain_error
        offsets += keys.offset
        gains /= self.record["dac"]["full_scale"]
        neurons[: analog.OUTPUT_SIGMA] *= keys.gain if keys.curve else self._codes_per_output
        neurons[analog.OUTPUT_SIGMA :] *= self._codes_per_output
        return neurons.astype(np.float32)
