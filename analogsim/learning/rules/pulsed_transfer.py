"""Tiki-Taka, in its second version (Gokmen, 2021).

Pulse trains go to a fast array that takes no part in the network's products. Where they cancel,
asymmetry pulls its cells back to their symmetry points, so each cell's distance from that point is
a running mean of its gradient. The host reads the array a row at a time and adds up the readings.
A sum that reaches a threshold gives one pulse to the weight, on the slow array.
"""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from analogsim import checks
from analogsim.checks import Floats
from analogsim.chips.array import Array
from analogsim.chips.backend import ChipSpec, part_of, prefixed
from analogsim.chips.chip import Chip
from analogsim.kernels.trains import filter_rows, mean_peak
from analogsim.learning.learner import Learner, Setup, State
from analogsim.learning.mlp import MLP
from analogsim.learning.rules.pulsed import Factors, Moment, PulsedLearner
from analogsim.learning.rules.pulsed_sgd import Trains, TrainsRule

_USUAL_RATES = {"cross-entropy": 0.1, "squared-error": 0.01}  # saturated outputs never recover
_RECURRENT_RATE = 1.0
_SAMPLES_A_RANGE = 1000  # in which a reading of 1, at a rate of 1, moves a weight by full scale
_PEAK_MEMORY = 1000  # samples
_SWING = 0.25  # of full scale, in the search for the symmetry points
_SETTLING_SWINGS, _MEASURED_SWINGS = 8, 16
_COARSEST_OUTPUT_STEP = 0.125
_SAVED_AS = {"samples": "transfer_samples", "reads": "transfer_reads", "peak": "gradient_peaks"}


@dataclass(frozen=True, kw_only=True)
class TikiTaka(TrainsRule):
    """For asymmetric cells. Each layer takes a second array while it trains."""

    fast_pulses: float = 4.0
    """How many pulses an average sample gives to the cell of the fast array that gets most."""
    transfer_every: int = 1
    """Samples for each row that is read from the fast array."""
    name: ClassVar[str] = "tiki-taka"
    arrays_a_layer: ClassVar[int] = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        pulses = checks.number("fast_pulses", self.fast_pulses, 1e-3, self.train_length)
        every = checks.whole_number("transfer_every", self.transfer_every, 1, 10**6)
        object.__setattr__(self, "fast_pulses", pulses)
        object.__setattr__(self, "transfer_every", every)

    def learner(self, setup: Setup) -> Learner:
        return _TwoArrays(setup, self)


class _FastArray:
    """In shares of full scale."""

    def __init__(self, chip: Chip, shape: tuple[int, ...]) -> None:
        self._chip, self._by_product = chip, _shows_one_row(chip.spec)
        self._range = chip.spec.neuron_gain if chip.spec.neuron else 1.0
        self.reference = np.zeros(shape, np.float32)
        self.array = self._program(self.reference, None)

    def find_symmetry_points(self, step: float) -> None:
        """Pulses that swing evenly up and down take a cell there. Noise calls for a mean."""
        inputs, outputs = self.reference.shape
        half = min(max(1, round(_SWING / step / 2)), 2**13)
        counts = np.empty((inputs, 3, outputs), np.int16)
        counts[:] = np.array([half, -2 * half, half])[:, None]
        self.reference[:] = 0
        for swing in range(_SETTLING_SWINGS + _MEASURED_SWINGS):
            self.array.holding.pulse(np.arange(inputs), counts)
            np.negative(counts, out=counts)
            if swing >= _SETTLING_SWINGS:
                self.reference += self._read_back() / np.float32(_MEASURED_SWINGS)

    def offsets(self, rows: NDArray[np.int64], signs: Floats) -> Floats:
        """From the symmetry points. A row is driven with each sign in turn, to cancel offsets."""
        if not self._by_product:
            return np.subtract(self._read_back()[rows], self.reference[rows])
        drive = np.zeros((len(rows), len(self.reference)), np.float32)
        drive[np.arange(len(rows)), rows] = signs
        readings = checks.floats(self.array(drive))
        readings *= signs[:, None]
        readings -= self.reference[rows]
        return readings

    def state(self) -> State:
        own = {"levels": self._read_back(), "tiles": np.array(self.array.tiles)}
        return own | {"reference": self.reference} | prefixed("exact.", self.array.snapshot() or {})

    def restore(self, saved: State) -> None:
        self.reference[:] = saved["reference"]
        self.array = self._program(saved["levels"], saved["tiles"].tolist())
        if (snapshot := part_of("exact.", saved)) and self._chip.board is None:
            self.array.restore(snapshot)

    def _read_back(self) -> Floats:
        return self.array.read().T / np.float32(self._range)

    def _program(self, levels: Floats, tiles: list[int] | None) -> Array:
        array = self._chip.program(levels.T * self._range, weight_range=self._range, tiles=tiles)
        try:
            array.holding.pin("pulsed")
        except BaseException:
            array.release()
            raise
        return array


def _shows_one_row(spec: ChipSpec) -> bool:
    """Whether a product with one input on gives that row's weights well enough."""
    fine = spec.outputs is None or spec.output_step <= _COARSEST_OUTPUT_STEP
    return fine and not spec.neuron and not (spec.inputs and spec.inputs.is_sign_only)


class Transfer:
    """One layer's fast array, and the host's filter between it and the weights."""

    def __init__(
        self, chip: Chip, shape: tuple[int, ...], rule: TikiTaka, seed: int, layer: int
    ) -> None:
        self._rule, self._step = rule, rule.step_on(chip.spec)
        self._trains = Trains(shape, rule.train_length, self._step, seed, layer)
        self._sums: Floats = np.zeros(shape, np.float32)
        self._peak, self._samples, self._reads = 0.0, 0, 0
        self._fast = _FastArray(chip, shape)

    @property
    def tiles(self) -> list[int]:
        return self._fast.array.tiles

    def descend(
        self, array: Array, factors: Factors, rate: float, at: Moment, strength: float = 1.0
    ) -> None:
        """`strength` scales `fast_pulses`."""
        size, before = at.samples, self._samples
        if not before:
            self._fast.find_symmetry_points(self._step)
        self._samples += size
        share = size / min(before + size, max(size, _PEAK_MEMORY))
        self._peak += share * (mean_peak(*factors) - self._peak)
        if self._peak > 0:
            gain = strength * self._rule.fast_pulses / self._peak
            self._trains.give(self._fast.array, factors, gain, at)
        every = self._rule.transfer_every
        if due := (before + size) // every - before // every:
            self._transfer(array, due, rate)

    def _transfer(self, array: Array, due: int, rate: float) -> None:
        """Of the next rows. None is read twice in a step: its reading counts for more instead."""
        sums, first = self._sums, self._reads
        count = min(due, len(sums))
        self._reads += count
        sweeps, rows = np.divmod(np.arange(first, first + count), len(sums))
        offsets = self._fast.offsets(rows, (1 - sweeps % 2 * 2).astype(np.float32))
        samples_a_sweep = len(sums) * self._rule.transfer_every * due / count
        gain = rate * samples_a_sweep / (_SAMPLES_A_RANGE * self._step)
        counts = np.empty((count, 1, sums.shape[1]), np.int16)
        filter_rows(offsets, np.float32(gain), rows, sums, counts)
        array.holding.pulse(rows, counts)

    def state(self) -> State:
        counters = {"samples": self._samples, "reads": self._reads, "peak": self._peak}
        own = {name: np.array(value) for name, value in counters.items()}
        return own | {"sums": self._sums} | prefixed("fast.", self._fast.state())

    def restore(self, saved: State) -> None:
        """After `close`, so that the saved tiles are free."""
        self._samples, self._reads = int(saved["samples"]), int(saved["reads"])
        self._peak, self._sums[...] = float(saved["peak"]), saved["sums"]
        self._fast.restore(part_of("fast.", saved))

    def close(self) -> None:
        self._fast.array.release()


class _TwoArrays(PulsedLearner):
    def __init__(self, setup: Setup, rule: TikiTaka) -> None:
        super().__init__(setup, rule)
        usual = _USUAL_RATES[setup.settings.loss] if isinstance(setup.net, MLP) else _RECURRENT_RATE
        self._rate = setup.settings.optimizer.learning_rate or usual
        self._transfers: list[Transfer] = []
        try:
            for index, shape in enumerate(setup.net.shapes):
                self._transfers.append(Transfer(setup.chip, shape, rule, setup.seed, index))
        except BaseException:
            self.close()
            raise

    def update(self, index: int, factors: Factors, at: Moment) -> None:
        self._transfers[index].descend(self.placement.arrays[index], factors, self._rate, at)

    def state(self) -> State:
        each = [transfer.state() for transfer in self._transfers]
        state = {saved: np.array([own[name] for own in each]) for name, saved in _SAVED_AS.items()}
        for index, own in enumerate(each):
            state |= prefixed(f"fast.{index}.", part_of("fast.", own))
            state[f"transfer_sums.{index}"] = own["sums"]
        return state

    def restore(self, saved: State) -> None:
        self.close()
        for index, transfer in enumerate(self._transfers):
            own = {name: saved[key][index] for name, key in _SAVED_AS.items()}
            fast = prefixed("fast.", part_of(f"fast.{index}.", saved))
            transfer.restore(own | fast | {"sums": saved[f"transfer_sums.{index}"]})

    def close(self) -> None:
        for transfer in self._transfers:
            transfer.close()
