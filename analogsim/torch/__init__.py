"""Run a PyTorch model's matrix products on a chip. It needs the `torch` extra."""

from importlib.util import find_spec

if not (find_spec("torch") and find_spec("xxhash")):
    raise ModuleNotFoundError(
        'analogsim.torch needs PyTorch and xxhash: pip install "analogsim[torch]"', name="torch"
    )

from analogsim.torch.conversion import chip_of, convert, set_noise
from analogsim.torch.summary import Summary, summary

__all__ = ["Summary", "chip_of", "convert", "set_noise", "summary"]
