"""The training loop, for every rule. `learner.py` says what it asks of one.

A run is a function of its settings and of one checkpoint: the order of the rows and the injected
noise are addressed by the epoch and step, and the chip's noise by its counters.
"""

import math
import time
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple, Unpack

import numpy as np
from numpy.typing import NDArray

from analogsim import checks
from analogsim.chips.address import ChipOrAddress, opened
from analogsim.chips.array import Clipping
from analogsim.chips.chip import Chip
from analogsim.chips.counts import Counts
from analogsim.errors import AnalogsimError, NotFiniteError
from analogsim.files import user_path
from analogsim.learning import runs
from analogsim.learning.checkpoint import Checkpoint
from analogsim.learning.data.dataset import Data
from analogsim.learning.forward import outputs_on
from analogsim.learning.learner import Batch, Setup
from analogsim.learning.losses import right_rows
from analogsim.learning.matching import check_network, dataset_for
from analogsim.learning.network import Network
from analogsim.learning.neurons import takes_negative_inputs
from analogsim.learning.noise import Injector, WeightNoise
from analogsim.learning.recurrent import SecondOrderRNN
from analogsim.learning.rules.names import check_chip
from analogsim.learning.schedule import Schedule
from analogsim.learning.settings import (
    MAX_EPOCHS,
    Options,
    Settings,
    TrainingRows,
    checked_noise,
)
from analogsim.locks import locked
from analogsim.progress import Progress, silent
from firmware_bridge.board import Traffic
from firmware_bridge.device import Feature

_SAVE_INTERVAL_S = 1.0  # quick epochs are saved this often, and when training stops
_ONLY_MEMBER = np.zeros(1, np.int64)


@dataclass(frozen=True)
class History:
    epochs: int
    losses: list[float] = field(repr=False)
    """Each epoch's mean training loss, as measured through the chip and the injected noise."""
    clipped: Clipping
    weights_sha256: str
    converged: bool | None
    """Whether every training row came within the tolerance. None if there was no tolerance."""
    link_per_step: Traffic | None = field(compare=False)
    """The mean over this call's steps, on a serial or VISA board."""
    counts: Counts = field(repr=False, compare=False)
    """The chip's work in this call."""
    wire_error: float | None = field(compare=False)
    """How far the steps' quick model of the wires is from the exact one, at the final weights.

    It is the worst layer's relative error, or None if nothing was approximated.
    """
    dead_synapses: int
    """That the rule found, and held at zero."""


class _Plan(NamedTuple):
    settings: Settings
    rows: TrainingRows
    noise: WeightNoise | None
    seed: int
    epochs: int


def train(
    net: Network,
    data: Data,
    chip: ChipOrAddress = "ideal",
    *,
    noise: WeightNoise | None = None,
    epochs: int | None = None,
    seed: int = 0,
    out: str | Path | None = None,
    resume: bool = False,
    overwrite: bool = False,
    progress: Progress = silent,
    **options: Unpack[Options],
) -> History:
    """Train `net` in place, and leave its clean weights on the chip.

    The `options` are `batch_size`, `optimizer`, `loss`, `rule`, `shuffle`, `tolerance`,
    `working_set` and `growth`; docs/training.md gives their defaults. With a tolerance, training
    stops once every output for every training row is that close to its target.

    With `out`, finished epochs are saved there, and `resume` carries on from them up to `epochs`
    in all, by default as many as the resumed run was to have. If training is interrupted or fails,
    `net` holds the last finished epoch.
    """
    check_network(net)
    folder = None if out is None else user_path("out", out)
    run = _run_to_resume(folder, resume=resume, overwrite=overwrite)
    taught = net if run is None else run.net
    dataset = dataset_for(taught, data)
    settings, noise = Settings.checked(net, dataset, options), checked_noise(noise, net)
    epochs = _checked_epochs(epochs, settings.rule.defaults(net, dataset).epochs, run)
    settings.rule.check_settings(net, settings, noise)
    seed = checks.seed_number(seed)
    table = settings.as_table() | {"noise": noise and asdict(noise), "seed": seed}
    with opened(chip) as connected, ExitStack() as held:
        check_chip(settings.rule, net, connected.spec)
        rows = TrainingRows.of(taught, dataset, signed=takes_negative_inputs(connected.spec))
        held.enter_context(locked(folder, "training"))
        description = runs.describe(net, dataset, connected, table) if folder else {}
        if run is not None:
            runs.check_resumable(run, description)
            _check_nothing_is_lost(run, net, connected)
        trainer = _Trainer(net, connected, _Plan(settings, rows, noise, seed, epochs), run)
        held.callback(trainer.close)
        if folder is not None and run is None:
            runs.start(folder, description, dataset, trainer.finished, connected.profile)
        return trainer.run(folder, progress)


class _Trainer:
    def __init__(self, net: Network, chip: Chip, plan: _Plan, run: runs.Run | None) -> None:
        self._net, self._chip, self._plan = net, chip, plan
        settings, rows, noise, seed, _ = plan
        self._first_counts = chip.counts
        if run is not None:
            run.checkpoint.restore(net)
            chip.release(net)  # it may be on other tiles than the run's
        noisy_parts = list(net.blocks) if isinstance(net, SecondOrderRNN) else net.layers
        self._injector = Injector(noise, noisy_parts, seed) if noise else None
        self._learner = settings.rule.learner(
            Setup(net, chip, settings, rows, self._injector, seed)
        )
        self._placement = self._learner.placement
        self._earlier_epochs = net.epochs_trained - (run.epochs if run else 0)
        self._schedule = Schedule(settings, [noise], [seed], len(rows.targets))
        net.encoding, net.loss = rows.encoding, settings.loss
        self._losses: list[float] = []
        if run is not None:
            self._resume(run.checkpoint)
        self.finished = self._checkpoint()

    def close(self) -> None:
        self._learner.close()

    def run(self, folder: Path | None, progress: Progress) -> History:
        before, next_save, converged = self._placement.clipped(), 0.0, self._schedule.converged
        saved = self.finished
        traffic, first_step = self._chip.traffic, int(self._schedule.steps[0])
        try:
            while self.finished.epochs < self._plan.epochs and not converged[0]:
                self._losses.append(self._epoch(self.finished.epochs, progress))
                self.finished = self._checkpoint()
                if folder is not None and time.monotonic() >= next_save:
                    runs.save(folder, self.finished)
                    saved, next_save = self.finished, time.monotonic() + _SAVE_INTERVAL_S
        except NotFiniteError:
            settings, rows, noise = self._plan[:3]
            rate = settings.optimizer.suited_to(rows.inputs, settings.batch_size).learning_rate
            raise AnalogsimError(
                f"training diverged in epoch {self.finished.epochs + 1}; lower the learning rate "
                f"from {rate:g}"
                + (", or the cumulative noise" if noise and noise.cumulative else "")
            ) from None
        except AnalogsimError as error:
            resuming = f" The run can be resumed from {folder}." if folder else ""
            error.add_note(f"Training stopped in epoch {self.finished.epochs + 1}.{resuming}")
            raise
        finally:
            self.finished.restore(self._net)
            if folder is not None and self.finished is not saved:
                runs.save(folder, self.finished)
        link = _per_step(traffic, self._chip.traffic, int(self._schedule.steps[0]) - first_step)
        self._learner.finish()
        errors = [array.approximation_error() for array in self._placement.arrays]
        return History(
            self.finished.epochs,
            self._losses,
            self._placement.clipped(since=before),
            self._net.weights_sha256,
            bool(converged[0]) if self._plan.settings.tolerance else None,
            link,
            self._chip.counts - self._first_counts,
            max((error for error in errors if error is not None), default=None),
            self._learner.dead_synapses,
        )

    @np.errstate(over="ignore", invalid="ignore")  # divergence gets a message of its own
    def _epoch(self, epoch: int, progress: Progress) -> float:
        schedule, layers, (settings, _, noise, _, epochs) = (
            self._schedule,
            self._net.layers,
            self._plan,
        )
        age = self._earlier_epochs + epoch
        (order,) = schedule.orders(_ONLY_MEMBER, np.array([age], np.int64))
        if self._injector:
            self._injector.amplitude = schedule.amplitudes[0]
        starts, first_step = range(0, len(order), settings.batch_size), int(schedule.steps[0])
        total, worst_error = 0.0, np.zeros(1, np.float32)
        with self._chip.approximating():
            for step, start in enumerate(starts):
                rows = order[start : start + settings.batch_size]
                loss, errors = self._learner.step(Batch(rows, age, start, first_step + step))
                total += loss
                if noise and noise.anneal:
                    worst_error = np.maximum(worst_error, np.abs(errors).max())
                done = epoch * len(starts) + step + 1
                progress(f"epoch {epoch + 1} of {epochs}", done, epochs * len(starts))
        self._learner.end_epoch()
        if not (math.isfinite(total) and all(np.isfinite(layer).all() for layer in layers)):
            raise NotFiniteError
        if settings.tolerance:
            self._learner.load()
        learnt = np.array([settings.tolerance > 0 and not self._wrong(order).any()])
        schedule.end_epoch(
            _ONLY_MEMBER, worst_error, learnt, lambda _: self._wrong(slice(None))[None]
        )
        return total / len(order)

    def _wrong(self, rows: NDArray[np.int64] | slice) -> NDArray[np.bool_]:
        """Which of them the weights now on the chip leave outside the tolerance."""
        settings, (_, inputs, targets) = self._plan.settings, self._plan.rows
        outputs = outputs_on(self._net, self._placement, inputs[rows])
        return ~right_rows(settings.loss, outputs, targets[rows], settings.tolerance)

    def _resume(self, saved: Checkpoint) -> None:
        self._losses = saved.losses
        for name, values in self._schedule.state.items():
            values[...] = saved.state[name]
        for averages, kept in zip(self._learner.averages, saved.optimizer_state, strict=True):
            averages[...] = kept
        self._learner.restore(saved.state)
        self._chip.counters = saved.chip_counters

    def _checkpoint(self) -> Checkpoint:
        state = self._schedule.state | self._learner.state()
        return Checkpoint(
            layers=[layer.copy() for layer in self._net.layers],
            removed=self._net.removed,
            encoding=self._plan.rows.encoding,
            optimizer_state=[averages.copy() for averages in self._learner.averages],
            state={name: values.copy() for name, values in state.items()},
            losses=self._losses,
            epochs=len(self._losses),
            planned_epochs=self._plan.epochs,
            earlier_epochs=self._earlier_epochs,
            home=self._placement.home(self._net),
            chip_counters=self._chip.counters,
        )


def _per_step(before: Traffic | None, after: Traffic | None, steps: int) -> Traffic | None:
    if before is None or after is None or not steps:
        return None
    return Traffic(*((now - then) / steps for now, then in zip(after, before, strict=True)))


def _run_to_resume(folder: Path | None, *, resume: bool, overwrite: bool) -> runs.Run | None:
    if resume and overwrite:
        raise AnalogsimError("resume and overwrite contradict each other; choose one")
    if folder is None:
        if resume:
            raise AnalogsimError("resume needs out, the folder of the run to continue")
        return None
    if not resume:
        if not overwrite:
            runs.check_vacant(folder)
        return None
    return runs.load_run(folder)


def _check_nothing_is_lost(run: runs.Run, net: Network, chip: Chip) -> None:
    pulsed, theirs = run.checkpoint.home.pulsed, run.net.removed
    is_analog_board = chip.profile is None and Feature.EXACT not in chip.spec.features
    if pulsed is not None and pulsed.chip_digest and is_analog_board:
        raise AnalogsimError(
            f"cannot resume {run.folder}: it holds a simulated chip's pulsed cells, which a board "
            "cannot take over; start a new run from its weights"
        )
    if net.removed and not (theirs and all(map(np.array_equal, net.removed, theirs))):
        raise AnalogsimError(
            f"cannot resume {run.folder}: this network has lost weights that the run's had, and "
            "they would come back; train it in a new run"
        )


def _checked_epochs(epochs: int | None, default: int, run: runs.Run | None) -> int:
    if epochs is None:
        return default if run is None else run.checkpoint.planned_epochs
    epochs = checks.whole_number("epochs", epochs, 1, MAX_EPOCHS)
    if run is not None and run.epochs > epochs:
        raise AnalogsimError(
            f"{run.folder} has finished {run.epochs} epochs, more than the {epochs} asked for; "
            "epochs counts the whole run"
        )
    return epochs
