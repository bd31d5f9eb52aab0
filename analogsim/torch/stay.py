"""A converted model's stay on a chip."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NoReturn
from weakref import WeakKeyDictionary

from analogsim.chips.chip import Chip
from analogsim.errors import AnalogsimError
from analogsim.learning.noise import WeightNoise

if TYPE_CHECKING:
    from analogsim.torch.layer import Layer
    from analogsim.torch.matrix import Matrix


class Stay:
    """The modules own it, and it refers to them weakly, so a dropped model frees its tiles."""

    def __init__(self, chip: Chip, noise: WeightNoise | None = None) -> None:
        self.chip, self.noise = chip, noise
        self.layers: WeakKeyDictionary[Layer, None] = WeakKeyDictionary()
        self.is_rehearsing = False
        """If so, layers are being called only for the weights that they compute."""
        self.note_use()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Stay":
        return Stay(self.chip, self.noise)

    def __reduce__(self) -> NoReturn:
        raise AnalogsimError(
            "a converted model holds a chip, which cannot be pickled; save model.state_dict(), "
            "and load that into the original or into a new conversion"
        )

    @property
    def matrices(self) -> list["Matrix"]:
        held = {each for layer in self.layers for each in layer.matrices.values() if each}
        return sorted(held, key=lambda matrix: matrix.number)

    def note_use(self) -> None:
        self.chip.followers.pop(self, None)
        self.chip.followers[self] = None

    def follow(self) -> None:
        """Write whichever matrices differ from the parameters."""
        for matrix in self.matrices:
            matrix.follow()

    def prepare_to_age(self) -> None:
        """Aged weights cannot take turns on a tile, so a copy and its original part company."""
        self.follow()
        if any(matrix.shares_tiles for matrix in self.matrices):
            for matrix in self.matrices:
                if not matrix.is_pinned:
                    matrix.release(forget_tiles=True)
            self.follow()

    def serves(self, network: object) -> bool:
        return any(layer.module is network for layer in self.layers)

    def release(self) -> None:
        for matrix in self.matrices:
            matrix.release()
        self.chip.followers.pop(self, None)

    @contextmanager
    def rehearsing(self) -> Iterator[None]:
        self.is_rehearsing = True
        try:
            yield
        finally:
            self.is_rehearsing = False
