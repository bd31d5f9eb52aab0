"""How long jobs tell their caller where they are."""

from collections.abc import Callable

type Progress = Callable[[str, int, int], None]
"""Called with what is being done, the steps finished, and the steps in all."""


def silent(_what: str, _done: int, _total: int) -> None:
    """The default: show nothing."""
