"""What the two kinds of network share."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from analogsim.checks import Floats
from analogsim.chips.backend import Snapshot
from analogsim.learning.encoding import Encoding, Inputs

type Product = Callable[[Floats], Any]
"""A layer's weights applied to rows of inputs, as by an `Array`."""


class PulsedCells(NamedTuple):
    """What pulses left in the cells, which writing `layers` would not put back."""

    weight_ranges: list[float]
    layers: list[Floats]
    """As they were read from the cells."""
    chip_digest: str
    """Of a simulated chip's seed and cells. For a board it is empty, as are the snapshots."""
    snapshots: list[Snapshot]


class Home(NamedTuple):
    """Where a network was last trained. It has learnt those tiles' mismatch, and goes back."""

    chip_name: str
    tiles: list[list[int]]
    pulsed: PulsedCells | None = None


class Network(ABC):
    output: str
    """The activation of its outputs."""

    def __init__(self, layers: list[Floats], seed: int) -> None:
        self.layers = layers
        """One matrix for each array on a chip, of (inputs, outputs) as on a crossbar."""
        self.shapes = tuple(layer.shape for layer in layers)
        self.seed = seed
        self.removed: list[NDArray[np.bool_]] | None = None
        """Synapses that are gone for good, in the shapes of `layers`."""
        self.encoding: Encoding | None = None
        """Set by the first training, and then kept."""
        self.loss: str | None = None
        """What it was last trained to minimise."""
        self.home: Home | None = None
        self.epochs_trained = 0
        """In all its trainings, so that a new one does not repeat an earlier one's draws."""

    @property
    @abstractmethod
    def design(self) -> dict[str, Any]:
        """The arguments that make it, less the seed."""

    @abstractmethod
    def outputs(
        self, arrays: Sequence[Product], inputs: Inputs, *, activated: bool = False
    ) -> Floats:
        """(rows, outputs), with an array for each layer. `activated` ones apply the neurons."""

    @property
    def output_count(self) -> int:
        return int(self.layers[-1].shape[1])

    @property
    def weight_count(self) -> int:
        """Biases included."""
        return sum(layer.size for layer in self.layers)

    @property
    def weights_sha256(self) -> str:
        """Of `layers` in order, as little-endian float32."""
        data = b"".join(layer.astype("<f4").tobytes() for layer in self.layers)
        return hashlib.sha256(data).hexdigest()

    @property
    def threshold(self) -> float:
        """Where a lone output changes from the first class to the second."""
        return 0.0 if self.loss == "cross-entropy" else 0.5

    def pulsed_on(self, chip_name: str) -> PulsedCells | None:
        """If pulses set its weights on a chip of that name, and only removal has changed any."""
        home = self.home
        if home is None or home.pulsed is None or home.chip_name != chip_name:
            return None
        changed = [now != then for now, then in zip(self.layers, home.pulsed.layers, strict=True)]
        self.zero_removed(changed)
        return None if any(mask.any() for mask in changed) else home.pulsed

    def zero_removed(self, matrices: Sequence[Floats]) -> None:
        """Zero, in matrices shaped like `layers`, the entries of the synapses that are gone."""
        if self.removed is not None:
            for matrix, gone in zip(matrices, self.removed, strict=True):
                matrix[gone] = 0

    def as_layers(self, flat: NDArray[Any]) -> list[NDArray[Any]]:
        """A value for each weight, cut into the shapes of `layers`."""
        parts, start = [], 0
        for layer in self.layers:
            parts.append(flat[start : start + layer.size].reshape(layer.shape))
            start += layer.size
        return parts
