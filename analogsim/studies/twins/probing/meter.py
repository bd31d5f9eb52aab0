"""The one way that probes reach a chip: raw writes and products, counted."""

import warnings
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from analogsim.chips.array import Array
from analogsim.chips.chip import Chip
from analogsim.studies.twins.measurements import Values
from analogsim.studies.twins.probing.declared import Declared
from analogsim.studies.twins.probing.regions import Region
from firmware_bridge.device import Feature, Rounding

_VECTORS_AT_A_TIME = 1024


class Effort(NamedTuple):
    reads: int = 0
    """Input vectors."""
    writes: int = 0
    """Of one cell each."""

    def plus(self, *others: "Effort") -> "Effort":
        return Effort(*map(sum, zip(self, *others, strict=True)))

    def times(self, count: int) -> Self:
        return type(self)(self.reads * count, self.writes * count)

    def is_within(self, budget: "Effort") -> bool:
        return self.reads <= budget.reads and self.writes <= budget.writes


class Meter:
    def __init__(self, chip: Chip, watch: Callable[[Effort], None] = lambda _: None) -> None:
        self.chip, self.declared, self._watch = chip, Declared(chip.spec), watch
        self.spent = Effort()
        self._array: Array | None = None
        outputs = chip.spec.outputs
        truncates = outputs is not None and outputs.rounding is Rounding.TRUNCATE
        self._rounding_bias = self.declared.step / 2 if truncates else 0.0

    @property
    def array(self) -> Array:
        assert self._array is not None
        return self._array

    def write(self, region: Region, weights: Values) -> None:
        # A new array, since a board rewrites an old one's cells only where their codes change.
        self.close()
        with warnings.catch_warnings():
            # A bench would name its stuck cells at every write, and the map will have them.
            warnings.filterwarnings("ignore", module="firmware_bridge")
            self._array = self.chip.program(
                weights, weight_range=1, input_range=1, tiles=[region.tile]
            )
        self._spend(Effort(writes=region.cells))

    def read(self, vectors: Values) -> Values:
        """Outputs, at the middle of what each code stands for."""
        parts, chained = [], Feature.CHAINED in self.chip.spec.features
        for first in range(0, len(vectors), _VECTORS_AT_A_TIME):
            part = vectors[first : first + _VECTORS_AT_A_TIME]
            parts.append(self.chip.chain([self.array], part) if chained else self.array(part))
            self._spend(Effort(reads=len(part)))
        return np.concatenate(parts).astype(np.float64) + self._rounding_bias

    def close(self) -> None:
        if self._array is not None:
            self._array.release()
        self._array = None

    def _spend(self, effort: Effort) -> None:
        self.spent = self.spent.plus(effort)
        self._watch(self.spent)
