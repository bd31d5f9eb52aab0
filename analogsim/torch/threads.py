"""Run the kernels on PyTorch's own threads.

Those spin for some milliseconds after each operation, so a second pool would have to fight them
for the cores. Borrowing them also makes `torch.set_num_threads` hold for the chip.
"""

import ctypes
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from analogsim.kernels.threads import Team, own_threads, working_with

_Task = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
# Looked up through PyTorch's library, so that it is the OpenMP runtime that PyTorch is linked to.
_parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)


def torch_threads() -> AbstractContextManager[None]:
    return working_with(
        Team(torch.get_num_threads(), _openmp_threads if _parallel else own_threads)
    )


def _openmp_threads(job: Callable[[int, int], Any], turns: int) -> list[Any]:
    assert _parallel is not None
    waiting, results, errors = iter(range(turns)), dict[int, Any](), []

    def work(_: object) -> None:
        try:
            for turn in waiting:
                results[turn] = job(turn, turns)
        except BaseException as error:  # it cannot pass through C
            errors.append(error)

    # All of the team, since OpenMP would end any threads that a smaller one left out.
    _parallel(_Task(work), None, torch.get_num_threads(), 0)
    if errors:
        raise errors[0]
    return [results[turn] for turn in range(turns)]
