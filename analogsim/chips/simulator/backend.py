"""The simulator: a back end made from a profile and a seed."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakSet

import numpy as np
from numpy.typing import NDArray

from analogsim.checks import Floats
from analogsim.chips.backend import Block, Grid
from analogsim.chips.simulator import circuit
from analogsim.chips.simulator.ageing import AgeingModel
from analogsim.chips.simulator.blocks import AnalogBlock, FixedPointBlock, Path
from analogsim.chips.simulator.cells import Shared
from analogsim.chips.simulator.slicing import SlicedBlock
from analogsim.kernels.converters import NOT_FINITE, InputRanging
from device_profiles import Profile

SimulatedBlock = AnalogBlock | FixedPointBlock | SlicedBlock


class SimulatedBackend:
    board = None

    def __init__(self, profile: Profile, seed: int) -> None:
        # Or a twin would share its draws with the simulated chip that it was measured from.
        salt = int(profile.chip_map.sha256[:15], 16) if profile.chip_map else 0
        self._profile, self._seed = profile, seed ^ salt
        self._blocks: WeakSet[SimulatedBlock] = WeakSet()
        self.spec = circuit.specification(profile)
        self.shared = Shared(AgeingModel(profile) if circuit.is_stored(profile) else None)

    @property
    def cells_written(self) -> int:
        return self.shared.cells_written

    def block(self, grid: Grid) -> SimulatedBlock:
        profile, design = self._profile, (self._profile, self.spec, self._seed, grid, self.shared)
        block: SimulatedBlock
        if profile.fixed_point is not None:
            block = FixedPointBlock(*design)
        elif profile.cells.slices > 1 or profile.dac.serial:
            block = SlicedBlock(*design)
        else:
            block = AnalogBlock(*design)
        self._blocks.add(block)
        return block

    def wait(self, seconds: float, write_index: int) -> None:
        for block in self._blocks:
            block.wait(seconds, write_index)

    def chain(
        self,
        blocks: Sequence[Block],
        x: Floats,
        ranging: InputRanging,
        output_steps: NDArray[np.float64],
        first_sample: int,
        out: NDArray[Any],
        hidden_sizes: Sequence[int] | None = None,
    ) -> int:
        """`hidden_sizes` are the outputs in use of each block but the last: by default, all."""
        clipped, counts = np.zeros(len(x), np.int32), []
        for index, block in enumerate(blocks):
            assert isinstance(block, AnalogBlock)  # the schema keeps neurons from the others
            path = Path(has_dac=index == 0, has_adc=index == len(blocks) - 1)
            steps, y = output_steps, out
            if not path.has_adc:
                size = hidden_sizes[index] if hidden_sizes else block.shape[1]
                steps, y = np.ones(size), np.empty((len(x), size), np.float32)
            if path.has_dac and not path.has_adc:
                # The kernel multiplies by the first inputs' range, which is the last block's to do.
                steps, output_steps = steps / ranging[0], output_steps * ranging[0]
            counts.append(block.multiply(x, ranging, steps, first_sample, 0, y, clipped, path=path))
            if counts[0][0] == NOT_FINITE:
                break
            x, ranging = np.hstack([y, np.ones((len(y), 1), np.float32)]), InputRanging(1.0)
        return counts[0][0]

    def close(self) -> None:
        """A simulated chip has no outputs to turn off."""
