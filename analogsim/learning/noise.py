"""Noise that a training run injects into its weights, as opposed to a chip's own."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from analogsim import checks
from analogsim.checks import Floats
from analogsim.kernels.learning import perturb

MAX_AMPLITUDE = 4


@dataclass(frozen=True)
class WeightNoise:
    """w * (1 + delta) or w + delta, on every weight and bias, while training.

    A uniform delta lies within `amplitude` of zero; a normal one has it as its standard deviation.
    `draw` says whether a batch or each sample gets its own delta.

    In a recurrent network `per` says whether each step or each string does, and with `cumulative`
    each step's noise goes on top of the last's. A feedforward sample is one step long, and there
    `cumulative` builds up over a batch (Jim, Giles and Horne 1996, table 1 and appendix B).

    With `anneal` the amplitude falls towards 1% as the worst output error does.
    """

    amplitude: float
    kind: str = "multiplicative"
    distribution: str = "uniform"
    draw: str = "batch"
    per: str = "step"
    cumulative: bool = False
    anneal: bool = False

    def __post_init__(self) -> None:
        amplitude = checks.number(
            "noise amplitude", self.amplitude, 0, MAX_AMPLITUDE, is_share=True
        )
        object.__setattr__(self, "amplitude", amplitude)
        checks.choice("noise kind", self.kind, ("multiplicative", "additive"))
        checks.choice("noise distribution", self.distribution, ("uniform", "normal"))
        checks.choice("noise draw", self.draw, ("batch", "sample"))
        checks.choice("noise per", self.per, ("step", "sequence"))
        for name in "cumulative", "anneal":
            object.__setattr__(self, name, checks.flag(name, getattr(self, name)))

    @property
    def variance(self) -> float:
        """Of one delta."""
        return self.amplitude**2 / (3 if self.distribution == "uniform" else 1)

    def apply(
        self,
        weights: Floats,
        at: tuple[int, int, int, int],
        amplitude: np.float32,
        applied: Floats,
        noisy: Floats,
        *,
        accumulate: bool,
    ) -> None:
        """Set each weight's factor or offset, and the weights with it. See `perturb`."""
        how = self.distribution == "normal", self.kind == "multiplicative", accumulate
        perturb(weights.ravel(), at, amplitude, how, applied.ravel(), noisy.ravel())


class Injector:
    """Draws noisy copies of a network's layers, and carries gradients back to the clean ones."""

    def __init__(self, noise: WeightNoise, layers: Sequence[Floats], seed: int) -> None:
        self.noise, self.amplitude = noise, np.float32(noise.amplitude)
        self._layers, self._seed = layers, seed
        self._applied = [np.empty_like(layer) for layer in layers]
        self._noisy = [np.empty_like(layer) for layer in layers]
        self.factors = self._applied if noise.kind == "multiplicative" else None
        """What the last draw multiplied each weight by."""

    def draw(self, epoch: int, number: int, *, afresh: bool) -> list[Floats]:
        """The layers under that epoch's draw `number`, valid until the next draw.

        Cumulative noise goes on top of the last draw's, unless it starts `afresh`.
        """
        accumulate = self.noise.cumulative and not afresh
        for index, layer in enumerate(self._layers):
            at, results = (
                (self._seed, index, epoch, number),
                (self._applied[index], self._noisy[index]),
            )
            self.noise.apply(layer, at, self.amplitude, *results, accumulate=accumulate)
        return self._noisy

    def to_clean(self, gradients: Sequence[Floats]) -> None:
        """The chain rule through w * (1 + delta). The papers' penalty terms follow from it."""
        if self.factors is not None:
            for gradient, factor in zip(gradients, self.factors, strict=True):
                gradient *= factor
