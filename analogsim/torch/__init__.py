"""Run a PyTorch model's matrix products on a chip. It needs the `torch` extra."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if not (find_spec("torch") and find_spec("xxhash")):
    raise ModuleNotFoundError(
        'analogsim.torch needs PyTorch and xxhash: pip install ".[torch]"', name="torch"
    )

from analogsim.torch.calibration import calibrate, input_ranges, set_input_ranges
from analogsim.torch.conversion import chip_of, convert, set_noise
from analogsim.torch.optimizers import MixedPrecision, PulsedSGD, TikiTaka
from analogsim.torch.summary import Summary, summary

if TYPE_CHECKING:
    from analogsim.torch.explaining import explain
    from analogsim.torch.faults import fault_sweep, remove_weights

# The studies load pandas and SciPy, which a training script should not wait for.
_STUDIES = {"explain": "explaining", "fault_sweep": "faults", "remove_weights": "faults"}

__all__ = [
    "MixedPrecision",
    "PulsedSGD",
    "Summary",
    "TikiTaka",
    "calibrate",
    "chip_of",
    "convert",
    "explain",
    "fault_sweep",
    "input_ranges",
    "remove_weights",
    "set_input_ranges",
    "set_noise",
    "summary",
]


def __getattr__(name: str) -> Any:
    if name not in _STUDIES:
        raise AttributeError(f"module 'analogsim.torch' has no attribute {name!r}")
    return getattr(import_module(f"analogsim.torch.{_STUDIES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
