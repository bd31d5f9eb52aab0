"""Between tensors, on any device, and the host's arrays that chips take."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from analogsim.checks import Floats
from analogsim.errors import AnalogsimError


def to_host(tensor: Tensor) -> Floats:
    """It shares the memory of a tensor that is on the CPU."""
    return tensor.numpy(force=True) if tensor.is_cpu else tensor.detach().cpu().numpy()


def from_host(values: NDArray[Any], like: Tensor) -> Tensor:
    tensor = torch.from_numpy(values.astype(np.float32, copy=False))
    return tensor if like.is_cpu else tensor.to(like.device)


def check_tensor(what: str, tensor: Tensor) -> None:
    if tensor.dtype != torch.float32:
        raise AnalogsimError(
            f"{what} is {tensor.dtype}, and chips take torch.float32; call .float() on the model "
            "and its inputs"
        )
    if tensor.is_meta:
        raise AnalogsimError(
            f"{what} is on the meta device, and so has no values; load it onto the CPU or a GPU"
        )
    if tensor.is_nested or tensor.layout != torch.strided:
        kind = "nested" if tensor.is_nested else "sparse"
        raise AnalogsimError(f"{what} is a {kind} tensor; give the chip a dense, padded one")


def checked_input(name: str, x: Tensor, weight: Tensor) -> Tensor:
    """Under autocast the digital layers give narrower floats, which lose nothing by widening."""
    if x.dtype in (torch.float16, torch.bfloat16) and torch.is_autocast_enabled(x.device.type):
        x = x.float()
    check_tensor(f"the input of {name}", x)
    if x.device != weight.device:
        raise AnalogsimError(
            f"{name} is on {weight.device} and its input on {x.device}; move one with .to()"
        )
    return x
