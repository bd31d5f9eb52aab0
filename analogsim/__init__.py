"""Train neural networks through simulated analog chips and real boards."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from analogsim.errors import AnalogsimError

if TYPE_CHECKING:
    from analogsim.chips.address import connect
    from analogsim.chips.array import Array
    from analogsim.chips.boards.conformance import check_board
    from analogsim.chips.boards.served import serve
    from analogsim.chips.chip import Chip
    from analogsim.chips.profiles import load_profile
    from analogsim.learning.data.automata import Automaton, random_automaton
    from analogsim.learning.data.dataset import Dataset
    from analogsim.learning.data.eyes import load_eyes
    from analogsim.learning.data.loading import load_dataset
    from analogsim.learning.ensemble import evaluate_ensemble, train_ensemble
    from analogsim.learning.evaluation import evaluate, predict
    from analogsim.learning.mlp import MLP
    from analogsim.learning.noise import WeightNoise
    from analogsim.learning.optimizers import SGD, Adam
    from analogsim.learning.recurrent import SecondOrderRNN
    from analogsim.learning.rules.backprop import Backprop
    from analogsim.learning.rules.node_perturbation import NodePerturbation
    from analogsim.learning.rules.perturbation import SPSA, WeightPerturbation
    from analogsim.learning.rules.pulsed_mixed import MixedPrecision
    from analogsim.learning.rules.pulsed_sgd import PulsedSGD
    from analogsim.learning.rules.pulsed_transfer import TikiTaka
    from analogsim.learning.rules.virtual_targets import VirtualTargets
    from analogsim.learning.runs import load_run
    from analogsim.learning.training import train
    from analogsim.studies.explain.networks import explain
    from analogsim.studies.faults import fault_sweep, remove_weights
    from analogsim.studies.input_noise import input_noise_sweep
    from analogsim.studies.papers.reproduce import reproduce
    from analogsim.studies.plots import plot_faults
    from analogsim.studies.theory import penalty_terms, saliency, saturation
    from analogsim.studies.twins.characterize import characterize
    from analogsim.studies.twins.fit import fit

# Imported on first use, so that `analogsim --help` does not wait for numba and pandas.
_HOMES = {
    "connect": "chips.address",
    "load_profile": "chips.profiles",
    "Array": "chips.array",
    "Chip": "chips.chip",
    "check_board": "chips.boards.conformance",
    "serve": "chips.boards.served",
    "Dataset": "learning.data.dataset",
    "load_dataset": "learning.data.loading",
    "evaluate": "learning.evaluation",
    "predict": "learning.evaluation",
    "MLP": "learning.mlp",
    "WeightNoise": "learning.noise",
    "SGD": "learning.optimizers",
    "Adam": "learning.optimizers",
    "load_run": "learning.runs",
    "train": "learning.training",
    "fault_sweep": "studies.faults",
    "remove_weights": "studies.faults",
    "plot_faults": "studies.plots",
    "SecondOrderRNN": "learning.recurrent",
    "Backprop": "learning.rules.backprop",
    "WeightPerturbation": "learning.rules.perturbation",
    "SPSA": "learning.rules.perturbation",
    "NodePerturbation": "learning.rules.node_perturbation",
    "PulsedSGD": "learning.rules.pulsed_sgd",
    "TikiTaka": "learning.rules.pulsed_transfer",
    "MixedPrecision": "learning.rules.pulsed_mixed",
    "VirtualTargets": "learning.rules.virtual_targets",
    "train_ensemble": "learning.ensemble",
    "evaluate_ensemble": "learning.ensemble",
    "Automaton": "learning.data.automata",
    "random_automaton": "learning.data.automata",
    "load_eyes": "learning.data.eyes",
    "penalty_terms": "studies.theory",
    "saliency": "studies.theory",
    "saturation": "studies.theory",
    "input_noise_sweep": "studies.input_noise",
    "reproduce": "studies.papers.reproduce",
    "characterize": "studies.twins.characterize",
    "fit": "studies.twins.fit",
    "explain": "studies.explain.networks",
}

__all__ = [
    "MLP",
    "SGD",
    "SPSA",
    "Adam",
    "AnalogsimError",
    "Array",
    "Automaton",
    "Backprop",
    "Chip",
    "Dataset",
    "MixedPrecision",
    "NodePerturbation",
    "PulsedSGD",
    "SecondOrderRNN",
    "TikiTaka",
    "VirtualTargets",
    "WeightNoise",
    "WeightPerturbation",
    "characterize",
    "check_board",
    "connect",
    "evaluate",
    "evaluate_ensemble",
    "explain",
    "fault_sweep",
    "fit",
    "input_noise_sweep",
    "load_dataset",
    "load_eyes",
    "load_profile",
    "load_run",
    "penalty_terms",
    "plot_faults",
    "predict",
    "random_automaton",
    "remove_weights",
    "reproduce",
    "saliency",
    "saturation",
    "serve",
    "train",
    "train_ensemble",
]

__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'analogsim' has no attribute {name!r}")
    return getattr(import_module(f"analogsim.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
