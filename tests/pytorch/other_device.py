"""A stand-in for a GPU: a device whose tensors NumPy cannot read, nor CPU tensors mix with.

Registering it changes PyTorch for good, so this runs as a process of its own.
"""

import torch
from models import Everything, randn
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

import analogsim as asim
from analogsim.torch import convert

_setup_privateuseone_for_python_backend("away")
AWAY = torch.device("away:0")


class Away(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        layout = held.shape, held.stride(), held.storage_offset()
        made = cls._make_wrapper_subclass(cls, *layout, dtype=held.dtype, device=AWAY)
        made.held = held
        return made

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return run(func, args, kwargs or {})


class Dispatch(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return run(func, args, kwargs or {})


def run(func, args, kwargs):
    given = [each for each in tree_leaves((args, kwargs)) if torch.is_tensor(each) and each.ndim]
    assert len({each.device for each in given}) < 2 or func is torch.ops.aten.copy_.default, func
    is_away = any(isinstance(each, Away) for each in tree_leaves(args))
    here, options = tree_map_only(Away, lambda each: each.held, (args, kwargs))
    if options.get("device") is not None:
        is_away, options["device"] = options["device"].type == AWAY.type, torch.device("cpu")
    result = func(*here, **options)
    if not is_away:
        return result
    return return_and_correct_aliasing(
        func, args, kwargs, tree_map_only(torch.Tensor, Away, result)
    )


def step(device):
    torch.manual_seed(0)
    model = Everything()
    analog = convert(model.to(device), "generic", noise=asim.WeightNoise(0.1))
    y = analog(randn(2, 2, 4).to(device))
    y.sum().backward()
    assert y.device.type == analog.last.weight.grad.device.type == device.type
    return [each.cpu() for each in (y, *(weight.grad for weight in analog.parameters()))], analog


expected, _ = step(torch.device("cpu"))
with Dispatch():
    found, analog = step(AWAY)
    torch.testing.assert_close(found, expected)
    try:
        analog(randn(2, 2, 4))
    except asim.AnalogsimError as error:
        print(error)
