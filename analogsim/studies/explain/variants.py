"""A simulated chip with some of its sources turned off.

The host is shown the real design. So it takes the same tiles, scales and splits values in the same
way and counts the same vectors and writes, and each source that is left meets the same draws.
Removing a converter's keys would change all of that; its rounding or clipping is lifted instead.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from analogsim import checks
from analogsim.checks import Floats
from analogsim.chips.array import Array
from analogsim.chips.backend import Block, Grid
from analogsim.chips.chip import Chip
from analogsim.chips.simulator.backend import SimulatedBackend, SimulatedBlock
from analogsim.chips.simulator.blocks import AnalogBlock, Path
from analogsim.chips.simulator.circuit import profile_crc, specification
from analogsim.chips.simulator.slicing import SlicedBlock
from analogsim.kernels.converters import InputRanging, converter, encode_inputs, encode_weights
from analogsim.kernels.jit import Values
from analogsim.kernels.matmul import matmul
from analogsim.studies.explain.sources import (
    ADC_CLIPPING,
    INPUT_CLIPPING,
    INPUT_ROUNDING,
    OUTPUT_ROUNDING,
    OVERFLOW,
    WEIGHT_CLIPPING,
    WEIGHT_ROUNDING,
    Source,
    changed,
    without,
)
from device_profiles import Profile
from firmware_bridge.device import CodeFormat, Feature, Rounding

_FINEST_BITS, _WIDEST_BITS, _FAR = 24, 48, 2**62


def variant(profile: Profile, seed: int, off: Collection[Source]) -> Chip:
    """Weights may be left unclipped only where their ranges are fixed."""
    return Chip(_Backend(profile, seed, off), profile.name, seed, profile)


def program(
    chip: Chip,
    weights: Floats,
    weight_range: float | None,
    frozen_range: float | None,
    tiles: Sequence[int] | None,
) -> Array:
    """On a variant."""
    array = chip.program(weights, weight_range=weight_range, tiles=tiles)
    if frozen_range:
        array.holding.forward.freeze(frozen_range)
    return array


@dataclass(frozen=True)
class _Codes(CodeFormat):
    """A format whose ends and full scale need not follow from its bits."""

    low: int = 0
    high: int = 0
    full_scale: int = 0
    is_sign_only: bool = False


class _Backend:
    board = None

    def __init__(self, profile: Profile, seed: int, off: Collection[Source]) -> None:
        self.real, self.seed, self.off = specification(profile), seed, off
        self.crc, self.is_chained = profile_crc(profile), profile.neurons.chained
        lessened = without(profile, off)
        if off and profile.ageing.given():
            # Cells that age are stored differently, and the real chip has checked the age.
            lessened = changed(lessened, "ageing", longest_s=math.inf)
        if profile.fixed_point is not None:
            lessened = self._widened(lessened)
        self._inner = SimulatedBackend(lessened, seed)
        self.wait, self.close = self._inner.wait, self._inner.close
        weights, self.steps_a_code = self._weight_codes()
        self.spec = replace(self.real, weights=weights, output_step=self._inner.spec.output_step)
        if self.steps_a_code > 1:  # or the host would ask for sums in float64
            self.spec = replace(self.spec, features=self.spec.features & ~Feature.EXACT)

    @property
    def cells_written(self) -> int:
        return self._inner.cells_written

    def block(self, grid: Grid) -> "_Block":
        return _Block(self, self._inner.block(grid), int(grid.places[0, 0, 0]))

    def chain(self, blocks: Sequence[Block], *call: Any, **named: Any) -> int:
        """The blocks may be of several variants."""
        return self._inner.chain([cast(_Block, block).inner for block in blocks], *call, **named)

    def _weight_codes(self) -> tuple[CodeFormat | None, int]:
        """What the host encodes weights in, and how many of its steps make a real code."""
        form = self.real.weights
        rounds, clips = WEIGHT_ROUNDING not in self.off, WEIGHT_CLIPPING not in self.off
        if clips and (rounds or form is None):
            return form, 1
        rounds, form = rounds and form is not None, form or CodeFormat(2)  # from -1 to 1
        steps = 1 if rounds else 2 ** (_FINEST_BITS - form.bits)
        low, high = (form.low * steps, form.high * steps) if clips else (-_FAR, _FAR)
        rounding, sign_only = (form.rounding, form.is_sign_only) if rounds else (Rounding(0), False)
        scale = form.full_scale * steps
        return _Codes(form.bits, form.coding, rounding, low, high, scale, sign_only), steps

    def _widened(self, profile: Profile) -> Profile:
        """A fixed-point design with room for the bits that it would drop."""
        real, bits = self.real, profile.adc.bits
        assert real.weights and real.inputs  # the schema requires them
        shift = round(
            math.log2(real.output_step * real.weights.full_scale * real.inputs.full_scale)
        )
        if OUTPUT_ROUNDING in self.off:
            profile = changed(profile, "adc", bits=bits and bits + shift, rounding="nearest")
            shift = 0
        if OVERFLOW in self.off:
            profile = changed(profile, "adc", bits=_WIDEST_BITS, coding="twos-complement")
            profile = changed(profile, "fixed_point", accumulator_bits=_WIDEST_BITS)
        return changed(profile, "fixed_point", output_shift=shift)


class _Block:
    """Digits and integers need whole codes, so there the host adds what a converter took away."""

    def __init__(self, backend: _Backend, inner: SimulatedBlock, tile: int) -> None:
        self.inner, self._backend, self._tile = inner, backend, tile
        self.set_removed, self.pulse_rows = inner.set_removed, inner.pulse_rows
        self.read, self.snapshot, self.restore = inner.read, inner.snapshot, inner.restore
        self.check_wait, self.unverified = inner.check_wait, inner.unverified
        self.approximation_error = inner.approximation_error
        self._remainders: Floats | None = None
        off, is_whole = backend.off, not isinstance(inner, AnalogBlock)
        self._lifted_dac, self._is_whole = converter(backend.real.inputs), is_whole
        dacs = [self._lifted_dac]
        self._mends_weights = backend.spec.weights != backend.real.weights and (
            backend.real.slices > 1 or (is_whole and not isinstance(inner, SlicedBlock))
        )
        for record in _circuits(inner, chained=backend.is_chained):
            _lift(record["adc"], OUTPUT_ROUNDING in off, ADC_CLIPPING in off)
            if not is_whole:
                dacs.append(record["dac"])
        self._dacs = [(dac, dac.copy()) for dac in dacs]
        self._lift_dacs(is_fixed=True)  # as in a chain

    def _lift_dacs(self, *, is_fixed: bool) -> bool:
        """Automatic ranges, which probes for drift always have, are chosen from the DAC's ends."""
        off = self._backend.off
        lifts = INPUT_ROUNDING in off, INPUT_CLIPPING in off and is_fixed
        for dac, real in self._dacs:
            dac[:] = real
            _lift(dac, *lifts)
        return any(lifts)

    def profile_crc(self) -> int:
        """The real design's, so that what pulses left in its cells can be restored."""
        return self._backend.crc

    def write(self, codes: Floats, write_index: int) -> None:
        backend = self._backend
        codes = codes / np.float32(backend.steps_a_code)
        if self._mends_weights:
            cell, wanted = converter(backend.real.weights), codes.copy()
            full_scale, at = float(cell["full_scale"][0]), (backend.seed, self._tile, write_index)
            encode_weights(wanted, False, full_scale, cell, at, codes, np.empty(codes.shape[1]))
            self._remainders = checks.floats((wanted - codes) / full_scale)
        self.inner.write(codes, write_index)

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
    ) -> tuple[int, int]:
        assert not transposed  # a score needs only forward products
        mends_inputs = self._lift_dacs(is_fixed=bool(ranging.fixed_range)) and self._is_whole
        counts = self.inner.multiply(
            x, ranging, output_steps, first_sample, turn_stride, out, clipped
        )
        if self._remainders is None and not mends_inputs:
            return counts
        backend, scale = self._backend, output_steps / self._backend.spec.output_step
        at = backend.seed, self._tile, first_sample
        wanted = given = _converted(x, ranging, converter(backend.real.inputs), at)
        if mends_inputs:
            wanted = _converted(x, ranging, self._lifted_dac, at)
            out += matmul(wanted - given, checks.floats(self.inner.read())) * scale
        if self._remainders is not None:
            out += matmul(wanted, self._remainders) * scale
        return counts


def _converted(x: Floats, ranging: InputRanging, dac: Values, at: tuple[int, int, int]) -> Floats:
    """The inputs that this converter's codes stand for."""
    codes, ranges = np.empty_like(x), np.empty(len(x))
    encode_inputs(x, tuple(ranging), dac, at, codes, ranges)
    return checks.floats(codes * (ranges[:, None] / dac["full_scale"]))


def _circuits(block: SimulatedBlock, *, chained: bool) -> list[Values]:
    """The records that hold a block's analog converters, for every way forward through it."""
    ends = product((True, False), repeat=2) if chained else [(True, True)]
    paths = [Path(has_dac=dac, has_adc=adc) for dac, adc in ends]
    parts = block._slices if isinstance(block, SlicedBlock) else [block]
    analog = [part for part in parts if isinstance(part, AnalogBlock)]
    return [part._periphery(path).record for part in analog for path in paths]


def _lift(form: Values, rounding: bool, clipping: bool) -> None:
    if rounding:
        form["rounds"] = form["sign_only"] = False
    if clipping:
        form["low"], form["high"] = -np.inf, np.inf
