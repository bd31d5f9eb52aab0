"""A whole board, where one call covers many tiles, so that a link can keep its wire busy."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from firmware_bridge.device import Codes, Description, Device, Patch


class Product(NamedTuple):
    """Vectors of input codes, through a grid of tiles that may be a single one.

    Neighbours along the outputs differ by 1 in their numbers, and along the inputs by `stride`.
    """

    tile: int
    stride: int
    codes: Codes
    outputs: int
    first_sample: int


class Sums(NamedTuple):
    codes: Codes
    """For each vector and output, added up over the tiles."""
    clipped: Codes
    """For each vector, how many conversions clipped."""

    @classmethod
    def zeros(cls, product: Product) -> "Sums":
        vectors = len(product.codes)
        return cls(np.zeros((vectors, product.outputs), np.int64), np.zeros(vectors, np.int64))


class Region(NamedTuple):
    tile: int
    first_row: int
    rows: int
    columns: int


class Traffic(NamedTuple):
    """What has crossed a link."""

    bytes_sent: float = 0
    bytes_received: float = 0
    round_trips: float = 0
    """How often the host waited for the board to finish all that it had been sent."""
    frames_lost: float = 0


class Board(Protocol):
    """No two patches of one call cover the same cell."""

    @property
    def description(self) -> Description: ...

    @property
    def traffic(self) -> Traffic | None:
        """None where no frames are exchanged."""

    def write(self, patches: Sequence[Patch], write_index: int) -> None: ...

    def multiply(self, products: Sequence[Product]) -> list[Sums]: ...

    def read(self, regions: Sequence[Region]) -> list[Codes]: ...

    def pulse(self, patches: Sequence[Patch]) -> None: ...

    def close(self) -> None:
        """Turn every output off, and let go of the link if there is one."""


class LocalBoard:
    """A device in this process, tile by tile."""

    traffic = None

    def __init__(self, device: Device) -> None:
        self._device, self.description = device, device.description

    def write(self, patches: Sequence[Patch], write_index: int) -> None:
        for patch in patches:
            self._device.write(patch, write_index)

    def multiply(self, products: Sequence[Product]) -> list[Sums]:
        return [self.product(product) for product in products]

    def read(self, regions: Sequence[Region]) -> list[Codes]:
        return [self._device.read(*region) for region in regions]

    def pulse(self, patches: Sequence[Patch]) -> None:
        for patch in patches:
            self._device.pulse(patch)

    def close(self) -> None:
        self._device.close()

    def product(self, product: Product) -> Sums:
        rows, columns = self.description.tile_inputs, self.description.tile_outputs
        totals, clipped = Sums.zeros(product)
        for band, top in enumerate(range(0, product.codes.shape[1], rows)):
            codes, first = product.codes[:, top : top + rows], product.tile + band * product.stride
            for tile, left in enumerate(range(0, product.outputs, columns), first):
                own = totals[:, left : left + columns]
                sums, counts = self._device.multiply(
                    tile, codes, own.shape[1], product.first_sample
                )
                own += sums
                clipped += counts
        return Sums(totals, clipped)
