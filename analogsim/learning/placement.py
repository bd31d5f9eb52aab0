"""A network's stay on a chip."""

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from analogsim import checks
from analogsim.checks import Floats
from analogsim.chips.array import Array, Clipping
from analogsim.chips.chip import Chip
from analogsim.chips.simulator.circuit import profile_crc
from analogsim.learning.network import Home, Network, PulsedCells
from analogsim.learning.neurons import check_fits
from firmware_bridge.device import Feature

_NOTHING_REMOVED = np.empty(0, np.bool_)


class Placement:
    """One array for each layer, and a note of what is in them, so that nothing is rewritten.

    A note is None while its array is being changed, so an interruption leaves no false one.
    """

    def __init__(self, net: Network, chip: Chip, weight_ranges: list[float] | None = None) -> None:
        self.chip: Chip = weakref.proxy(chip)  # the chip holds its placements
        self.weight_ranges = weight_ranges
        """Fixed ones, for as long as the weights are those of pulses."""
        self.arrays: list[Array] = []
        self._earlier_clipping = Clipping()
        needed = [chip.tiles_needed(layer.T.shape) for layer in net.layers]
        wanted = tiles_for(net, chip, needed)
        _make_room(chip, wanted, pulsed=weight_ranges is not None)
        chip.check_room(sum(needed), "the network")
        try:
            self._program(net, wanted)
        except BaseException:
            self.release()
            raise
        self._held: list[Floats | None] = [layer.copy() for layer in net.layers]
        self._removed: list[NDArray[np.bool_] | None] = [_NOTHING_REMOVED] * len(self.arrays)

    def home(self, net: Network) -> Home:
        """For a network that the cells now hold."""
        pulsed = None
        if self.weight_ranges is not None:
            layers = [layer.copy() for layer in net.layers]
            snapshots = [array.snapshot() or {} for array in self.arrays]
            pulsed = PulsedCells(self.weight_ranges, layers, chip_digest(self.chip), snapshots)
        return Home(self.chip.spec.name, [array.tiles for array in self.arrays], pulsed)

    def holds(self, net: Network) -> bool:
        return all(map(_is_noted, self._held, net.layers))

    def note(self, layers: Sequence[Floats] | None) -> None:
        """What pulses have left in the cells, or None while they are being given."""
        self._held = [w.copy() for w in layers] if layers else [None] * len(self.arrays)

    def is_replaceable(self, net: Network) -> bool:
        """Whether placing the network again would give cells as good as these."""
        if self.weight_ranges is None:
            return not any(array.holding.is_pinned for array in self.arrays)
        saved = _own_cells(net, self.chip)
        return saved is not None and all(
            now.keys() == then.keys() and all(np.array_equal(now[k], then[k]) for k in now)
            for now, then in zip(
                (array.snapshot() or {} for array in self.arrays), saved.snapshots, strict=True
            )
        )

    def follow(self, net: Network) -> None:
        """Write whichever layers differ from the network's."""
        for index, layer in enumerate(net.layers):
            if not _is_noted(self._held[index], layer):
                self.write_layer(index, layer, remember=True)
        self.set_removed(net.removed)

    def write(self, layers: Sequence[Floats], *, remember: bool) -> None:
        """Write every layer. A training step's weights are not worth remembering."""
        for index, layer in enumerate(layers):
            self.write_layer(index, layer, remember=remember)

    def write_layer(self, index: int, layer: Floats, *, remember: bool) -> None:
        if self.weight_ranges is not None:
            self._free_the_ranges()
        self._held[index] = None
        self.arrays[index].write(layer.T)
        self._held[index] = layer.copy() if remember else None

    def set_removed(self, masks: Sequence[NDArray[np.bool_]] | None) -> None:
        for index, array in enumerate(self.arrays):
            mask = masks[index] if masks is not None and masks[index].any() else _NOTHING_REMOVED
            if not _is_noted(self._removed[index], mask):
                self._removed[index] = None
                array.set_removed(mask.T if mask.size else None)
                self._removed[index] = mask.copy()

    def clipped(self, since: Clipping | None = None) -> Clipping:
        """Summed over the layers, less the inputs and outputs that were counted `since`."""
        each = self._earlier_clipping, *(array.clipped for array in self.arrays)
        weights, inputs, outputs = map(sum, zip(*each, strict=True))
        since = since or Clipping()
        return Clipping(weights, inputs - since.inputs, outputs - since.outputs)

    def release(self) -> None:
        for array in self.arrays:
            array.release()

    def _program(self, net: Network, wanted: Sequence[list[int] | None]) -> None:
        saved, ranges = _own_cells(net, self.chip), self.weight_ranges
        for index, (layer, tiles) in enumerate(zip(net.layers, wanted, strict=True)):
            fixed = None if ranges is None else ranges[index]
            self.arrays.append(array := self.chip.program(layer.T, weight_range=fixed, tiles=tiles))
            if ranges is not None:
                array.holding.pin("pulsed")
            if saved is not None and saved.weight_ranges == ranges:
                array.restore(saved.snapshots[index])

    def _free_the_ranges(self) -> None:
        """Written weights may outgrow the ranges that pulses had."""
        self._earlier_clipping = self.clipped()._replace(weights=0)
        held, masks = self._held, self._removed
        self.note(None)
        for index, (array, layer, mask) in enumerate(zip(self.arrays, held, masks, strict=True)):
            weights, tiles = array.read() if layer is None else layer.T, array.tiles
            array.release()
            self.arrays[index] = self.chip.program(weights, tiles=tiles)
            if mask is not None and mask.size:
                self.arrays[index].set_removed(mask.T)
        self.weight_ranges, self._held = None, held


def place(net: Network, chip: Chip) -> Placement:
    """Make sure that the network, as it now is, is on the chip.

    One that pulses trained meets the same cells, if this is the simulated chip that had them.
    """
    resident = chip.residents.get(net)
    if resident is not None and (resident.weight_ranges is None or resident.holds(net)):
        return place_with(net, chip, resident.weight_ranges)
    pulsed = net.pulsed_on(chip.spec.name)
    repeats = Feature.EXACT in chip.spec.features and chip.board is not None
    exact = pulsed is not None and (repeats or _own_cells(net, chip))
    return place_with(net, chip, pulsed.weight_ranges if pulsed and exact else None)


def place_with(net: Network, chip: Chip, weight_ranges: list[float] | None) -> Placement:
    """With automatic ranges, or for pulses with fixed ones and tiles of its own."""
    for index, layer in enumerate(net.layers):
        checks.finite(f"the network's layers[{index}]", layer)
    check_fits(net, chip.spec)
    placement: Placement | None = chip.residents.get(net)
    if (
        placement is None
        or placement.weight_ranges != weight_ranges
        or (weight_ranges is not None and not placement.holds(net))
    ):
        chip.release(net)
        placement = chip.residents[net] = Placement(net, chip, weight_ranges)
    if weight_ranges is None:
        placement.follow(net)
    else:
        placement.set_removed(net.removed)
    return placement


def clear_for_ageing(net: Network, chip: Chip) -> None:
    """Aged weights cannot take turns on a tile, so other networks that can come back make way."""
    for other, placement in list(chip.residents.items()):
        shares = any(array.holding.lease().shared for array in placement.arrays)
        if other is not net and shares and placement.is_replaceable(other):
            chip.release(other)


def _own_cells(net: Network, chip: Chip) -> PulsedCells | None:
    """Those that pulses left on this very chip, if it is simulated."""
    pulsed = net.pulsed_on(chip.spec.name)
    return (
        pulsed
        if pulsed and pulsed.chip_digest and pulsed.chip_digest == chip_digest(chip)
        else None
    )


def chip_digest(chip: Chip) -> str:
    if chip.profile is None:
        return ""
    return f"{chip.seed:016x}{profile_crc(chip.profile):08x}"


def _make_room(chip: Chip, wanted: Sequence[list[int] | None], *, pulsed: bool) -> None:
    """Pulsed weights cannot take turns on a tile, so a network that can come back makes way."""
    tiles = {tile for layer in wanted for tile in layer or ()}
    for other, placement in list(chip.residents.items()):
        clashes = (pulsed or placement.weight_ranges is not None) and any(
            tiles.intersection(array.tiles) for array in placement.arrays
        )
        if clashes and placement.is_replaceable(other):
            chip.release(other)


def tiles_for(net: Network, chip: Chip, needed: list[int]) -> Sequence[list[int] | None]:
    """The tiles whose mismatch the network has learnt, if this chip has them."""
    home = net.home
    if home is not None and home.chip_name == chip.spec.name:
        exist = chip.spec.tiles is None or max(map(max, home.tiles)) < chip.spec.tiles
        if exist and needed == [len(tiles) for tiles in home.tiles]:
            return home.tiles
    return [None] * len(net.layers)


def _is_noted(note: NDArray[Any] | None, values: NDArray[Any]) -> bool:
    return note is not None and np.array_equal(note, values)
