"""Share the rows of a job among threads.

Plain threads over kernels that release the GIL, rather than numba's `prange`: they compile in
half the time, survive a fork, and bring no second OpenMP runtime into the process.
"""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple

from numba import config

MIN_PRODUCTS_PER_THREAD = 2_500_000
"""Multiplications below which waking a thread costs more than it saves."""


@cache
def _pool(_process_id: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(config.NUMBA_NUM_THREADS, thread_name_prefix="analogsim")


def own_threads[Result](job: Callable[[int, int], Result], turns: int) -> list[Result]:
    futures = [_pool(os.getpid()).submit(job, turn, turns) for turn in range(1, turns)]
    try:
        return [job(0, turns), *(future.result() for future in futures)]
    except BaseException:
        wait(futures)  # they write into the caller's arrays
        raise


class Team(NamedTuple):
    """Threads that a job can be shared among."""

    size: int
    run: Callable[[Callable[[int, int], Any], int], list[Any]]


_team: ContextVar[Team] = ContextVar("team")


@contextmanager
def working_with(team: Team) -> Iterator[None]:
    """Use another library's threads, in place of ours."""
    token = _team.set(team)
    try:
        yield
    finally:
        _team.reset(token)


def take_turns[Result](job: Callable[[int, int], Result], most: int, products: int) -> list[Result]:
    """Run `job(turn, turns)` on up to `most` threads. Their number must not affect its results."""
    size, run = _team.get((most, own_threads))
    turns = min(config.NUMBA_NUM_THREADS, size, most, products // MIN_PRODUCTS_PER_THREAD)
    return run(job, turns) if turns > 1 else [job(0, 1)]


def share_rows[Result](job: Callable[[slice], Result], rows: int, products: int) -> list[Result]:
    """Run `job` on slices that cover `rows`."""
    if products < 2 * MIN_PRODUCTS_PER_THREAD:
        return [job(slice(0, rows))]
    return take_turns(
        lambda turn, turns: job(slice(rows * turn // turns, rows * (turn + 1) // turns)),
        rows,
        products,
    )
