"""Simulated cells, with the circuits around them. A product may use fewer than all."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from analogsim.checks import Floats
from analogsim.chips.backend import ChipSpec, Grid
from analogsim.chips.simulator import circuit, wires
from analogsim.chips.simulator.cells import Cells, Shared
from analogsim.chips.simulator.crossbars import Crossbars
from analogsim.chips.simulator.periphery import Periphery
from analogsim.kernels import analog, fixed
from analogsim.kernels.converters import NOT_FINITE, InputRanging, encode_inputs
from analogsim.kernels.matmul import pack, transposed_panels
from analogsim.kernels.threads import MIN_PRODUCTS_PER_THREAD, share_rows
from device_profiles import Curve, Profile
from device_profiles.periphery import Adc, Dac

_PRODUCTS_PER_CONVERSION = 100  # what an output's noise and ADC cost, for sharing among threads
_PROBES = 16

KernelCall = tuple[Callable[..., tuple[int, int]], tuple[Any, ...]]


class Path(NamedTuple):
    """A way through a block. Inside a chain, signals are not converted."""

    transposed: bool = False
    has_dac: bool = True
    has_adc: bool = True


_PATHS = Path(), Path(transposed=True)


class SimulatedBlock(Cells, ABC):
    @abstractmethod
    def _kernel(self, inputs: int, outputs: int, path: Path) -> KernelCall:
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
        transposed: bool = False,
        path: Path | None = None,
    ) -> tuple[int, int]:
        kernel, chip = self._kernel(x.shape[1], out.shape[1], path or _PATHS[transposed])
        scaling = tuple(ranging), output_steps
        products = out.size * (x.shape[1] + _PRODUCTS_PER_CONVERSION)
        if products < 2 * MIN_PRODUCTS_PER_THREAD:
            return kernel(x, *scaling, first_sample, turn_stride, out, clipped, *chip)

        def run(part: slice) -> tuple[int, int]:
            at = first_sample + part.start, turn_stride
            return kernel(x[part], *scaling, *at, out[part], clipped[part], *chip)

        inputs, outputs = zip(*share_rows(run, len(x), products), strict=True)
        return NOT_FINITE if NOT_FINITE in inputs else sum(inputs), sum(outputs)

    def approximation_error(self) -> float | None:
        return None


class FixedPointBlock(SimulatedBlock):
    def __init__(
        self, profile: Profile, spec: ChipSpec, seed: int, grid: Grid, shared: Shared
    ) -> None:
        super().__init__(profile, spec, seed, grid, shared)
        self._record = circuit.IntegerPath(profile).record(seed, grid.shape[0], grid.tile_shape)

    def _kernel(self, inputs: int, outputs: int, path: Path) -> KernelCall:
        return fixed.multiply, (self._record, self._grid.places, self.weights)


class AnalogBlock(SimulatedBlock):
    def __init__(
        self, profile: Profile, spec: ChipSpec, seed: int, grid: Grid, shared: Shared
    ) -> None:
        super().__init__(profile, spec, seed, grid, shared)
        self._spec = spec
        self._is_wired = bool(profile.wires.resistance)
        if self._is_wired:
            rows, columns = map(min, grid.shape, grid.tile_shape)
            wires.check_size(rows, columns + (profile.cells.mapping == "offset"))
        self._output_noise_varies = isinstance(profile.noise.output, Curve)
        self._peripheries: dict[Path, Periphery] = {}
        self._calls: dict[Path, tuple[object, KernelCall]] = {}
        self._wired: tuple[object, Floats] | None = None

    def approximation_error(self) -> float | None:
        """For inputs of even chance from 0 to full scale, as a share of the exact sums' length."""
        if not self._is_wired:
            return None
        self._settle(steady=False)
        shape, curvature = self._grid.shape, self._profile.cells.nonlinearity
        volts = np.random.default_rng(0).random((_PROBES, shape[0]))
        crossbars = self._crossbars(shape)
        if curvature:
            exact = crossbars.sums(volts, transposed=False).sum(0)
            volts = np.sinh(curvature * volts) / np.sinh(curvature)
        else:
            exact = np.einsum("vi,io->vo", volts, self._through_wires(shape, approximate=False))
        error = np.einsum("vi,io->vo", volts, crossbars.matrix(approximate=True)) - exact
        return float(np.sqrt(np.square(error).sum() / (np.square(exact).sum() or 1)))

    def _kernel(self, inputs: int, outputs: int, path: Path) -> KernelCall:
        if self._storage is not None:
            self._settle(steady=False)
        state = self.changes, inputs, outputs, self._shared.approximating
        made_for, call = self._calls.get(path, (None, None))
        if call is None or made_for != state:
            call = self._prepare((outputs, inputs) if path.transposed else (inputs, outputs), path)
            self._calls[path] = state, call
        return call

    def _prepare(self, shape: tuple[int, int], path: Path) -> KernelCall:
        periphery, approximate = self._periphery(path), self._shared.approximating
        turned: Callable[[Floats], Floats] = np.transpose if path.transposed else np.asarray
        if self._output_noise_varies:
            periphery.set_output_noise(turned(self._exposed(shape)))
        weights, variances = self.weights, self.read_variances
        if path.transposed and variances.size:
            variances = transposed_panels(variances, *shape)
        if self._is_wired and self._profile.cells.nonlinearity and not approximate:
            return _solved_product, (periphery, self._crossbars(shape), path.transposed, variances)
        if self._is_wired:
            weights = pack(turned(self._through_wires(shape, approximate=approximate)))
        elif path.transposed:
            weights = transposed_panels(weights, *shape)
        chip = periphery.record, periphery.grid.places, weights, variances, periphery.neurons
        return analog.multiply, chip

    def _periphery(self, path: Path) -> Periphery:
        if path not in self._peripheries:
            profile, spec = self._profile, self._spec
            if not (path.has_dac and path.has_adc):
                dac, adc = profile.dac if path.has_dac else Dac(), profile.adc
                parts = {"dac": dac, "adc": adc if path.has_adc else Adc()}
                spec = circuit.specification(profile := profile.model_copy(update=parts))
            self._peripheries[path] = Periphery(
                profile, spec, self._seed, self._grid, transposed=path.transposed
            )
        return self._peripheries[path]

    def _through_wires(self, shape: tuple[int, int], *, approximate: bool) -> Floats:
        state = self.changes, shape, approximate
        if self._wired is None or self._wired[0] != state:
            matrix = self._crossbars(shape).matrix(approximate=approximate)
            if self._removed.size and self._profile.cells.mapping == "offset":
                # Its cell still conducts, and the wires keep the reference from cancelling that.
                matrix[self._removed[: shape[0], : shape[1]]] = 0
            self._wired = state, matrix
        return self._wired[1]

    def _crossbars(self, shape: tuple[int, int]) -> Crossbars:
        assert self._storage is not None  # the schema gives wires a mapping
        baselines = np.zeros(shape, np.float32)
        if self._baselines is not None:
            known = self._baselines[: shape[0], : shape[1]]
            baselines[: known.shape[0], : known.shape[1]] = known
        if self._removed.size and self._profile.cells.mapping == "pair":
            baselines[self._removed[: shape[0], : shape[1]]] = 0
        cells = self._exposed(shape), baselines, float(self._storage.span)
        return Crossbars(self._profile, self._grid.tile_shape, *cells)


def _solved_product(*arguments: Any) -> tuple[int, int]:
    """`analog.multiply` for nonlinear cells on resistive wires, where each vector is solved for."""
    *call, periphery, crossbars, transposed, variances = arguments
    x, ranging, _, first_sample = call[:4]
    record, places = periphery.record.copy(), periphery.grid.places
    drive, rounding = np.empty_like(x), (int(record["seed"][0]), int(places[0, 0, 0]), first_sample)
    dac = record["dac"].copy()
    if encode_inputs(x, ranging, dac, rounding, drive, np.empty(len(x))) == NOT_FINITE:
        return NOT_FINITE, 0
    analog.drive_rows(drive, record)
    full_scale = dac["full_scale"][0]
    sums = crossbars.sums(drive.astype(np.float64) / full_scale, transposed=transposed) * full_scale
    record["sums_given"] = True
    call += record, places, sums, variances, periphery.neurons
    return analog.multiply(*call)
