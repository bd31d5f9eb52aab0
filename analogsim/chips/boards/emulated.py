"""A simulated chip that plays the part of a board."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, wraps
from typing import cast
from weakref import WeakSet

import numpy as np
from numpy.typing import NDArray

from analogsim import checks
from analogsim.chips.backend import Grid
from analogsim.chips.profiles import load_profile
from analogsim.chips.simulator.backend import SimulatedBackend, SimulatedBlock
from analogsim.chips.simulator.blocks import FixedPointBlock
from analogsim.chips.simulator.circuit import specification
from analogsim.errors import AnalogsimError
from analogsim.kernels.converters import InputRanging
from device_profiles import Profile
from firmware_bridge.board import LocalBoard
from firmware_bridge.calls import Product, Sums
from firmware_bridge.device import CodeFormat, Codes, Description, Feature, Layer, Neuron, Patch
from firmware_bridge.errors import DeclinedError
from firmware_bridge.layout import MAX_PAYLOAD_BYTES
from firmware_bridge.messages import is_within, least_payload_bytes

# The wire has no floats and no infinities, so these stand in for what a profile leaves ideal.
_WIDE_OPERAND, _WIDE_RESULT, _WIDE_STEP = CodeFormat(24), CodeFormat(48), 2.0**-24
_WIDE_READING = CodeFormat(32)
_TILE_SIDE = 1024
_FEWEST_JOINED_TILES, _MOST_JOINED_GRIDS = 16, 16
_MOST_TILES, _MOST_CELLS = 65535, 2**27


@dataclass
class _Tile:
    block: SimulatedBlock
    codes: NDArray[np.float32]
    spared: NDArray[np.bool_]
    """The cells that have been pulsed or have aged, and have not been written since."""
    written: tuple[int, int] = 0, 0
    """The rows and columns that writes and pulses have reached."""
    write_index: int | None = None
    """Of a write that the cells have yet to get."""
    last_index: int | None = None
    """Of the last write that they got from this host. A removal repeats it."""
    has_aged: bool = False

    def part(self, patch: Patch) -> tuple[slice, slice]:
        rows, columns = patch.first_row + len(patch.values), patch.values.shape[1]
        self.written = max(self.written[0], rows), max(self.written[1], columns)
        return slice(patch.first_row, rows), slice(columns)

    def settled(self) -> SimulatedBlock:
        """A write may come in many frames, so the cells get it when they are next used."""
        if (index := self.write_index) is not None:
            part = slice(self.written[0]), slice(self.written[1])
            if self.has_aged and index != self.last_index and _is_corner(~self.spared[part]):
                # A new matrix. What is left of a larger one must not pass its age limit first.
                self.spared[:] = self.has_aged = False
            self.write_index, self.last_index = None, index
            spared = self.spared[part].copy()
            self.spared[part] |= self.has_aged
            self.block.write(checks.floats(self.codes[part]), index, spared)
        return self.block


def _is_corner(chosen: NDArray[np.bool_]) -> bool:
    """Whether just a rectangle in the top left is."""
    rows, columns = np.count_nonzero(chosen.any(1)), np.count_nonzero(chosen.any(0))
    return bool(rows and chosen[:rows, :columns].all())


def _declining[**Arguments, Result](
    method: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """What the simulator refuses, such as cells that are too old, is no fault of the board's."""

    @wraps(method)
    def call(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        try:
            return method(*arguments, **options)
        except AnalogsimError as error:
            raise DeclinedError(str(error)) from None

    return call


class SimulatedDevice:
    """A `firmware_bridge` device over simulated tiles, which are made as they are first used.

    The simulator programs every cell at every write, and the host sends only the changed ones. To
    give the same noise, this keeps a copy of the codes and programs the others again from that,
    unless they have been pulsed or have aged.
    """

    def __init__(self, profile: Profile, seed: int) -> None:
        self._spec = spec = specification(profile)
        # The host has rounded the inputs already.
        self.backend = SimulatedBackend(load_profile(profile, {"dac.rounding": None}), seed)
        self._tiles: dict[int, _Tile] = {}
        inputs, outputs = spec.tile_inputs or _TILE_SIDE, spec.tile_outputs or _TILE_SIDE
        weights = spec.weights or _WIDE_OPERAND
        exact = Feature.EXACT in spec.features
        self.description = Description(
            name=spec.name,
            tiles=spec.tiles or min(_MOST_TILES, max(1, _MOST_CELLS // (inputs * outputs))),
            tile_inputs=inputs,
            tile_outputs=outputs,
            weights=weights,
            inputs=spec.inputs or _WIDE_OPERAND,
            outputs=spec.outputs or _WIDE_RESULT,
            output_step=spec.output_step if spec.outputs else _WIDE_STEP,
            output_limit=spec.output_limit,
            readings=replace(weights, bits=max(weights.bits, 2)) if exact else _WIDE_READING,
            reading_step=1 / weights.full_scale if exact else _WIDE_STEP,
            features=spec.features,
            pulse_step=spec.pulse_step,
            neuron=Neuron.named(spec.neuron),
            neuron_gain=spec.neuron_gain,
            slices=spec.slices,
        )
        if least_payload_bytes(self.description) > MAX_PAYLOAD_BYTES:
            raise AnalogsimError(
                f"a row or vector of {spec.name}'s {inputs} x {outputs} tiles does not fit in a "
                "frame; lower array.inputs and array.outputs to 8192 or less"
            )

    def write(self, patch: Patch, write_index: int) -> None:
        part = (tile := self._tile(patch.tile)).part(patch)
        scale = 1 if self._spec.weights else self.description.weights.full_scale
        np.copyto(tile.codes[part], patch.values / scale, where=patch.chosen)
        tile.spared[part] &= ~patch.chosen
        tile.write_index = write_index

    @_declining
    def multiply(self, tile: int, codes: Codes, outputs: int, first_sample: int) -> Sums:
        sums, clipped = self.run(self.block(tile), Product(tile, 0, codes, outputs, first_sample))
        return Sums(self._in_range(sums), clipped)

    @_declining
    def transposed(self, tile: int, codes: Codes, outputs: int, first_sample: int) -> Sums:
        product = Product(tile, 0, codes, outputs, first_sample, transposed=True)
        sums, clipped = self.run(self.block(tile), product)
        return Sums(self._in_range(sums), clipped)

    def run(self, block: SimulatedBlock, product: Product) -> Sums:
        _, _, codes, outputs, first_sample, transposed = product
        sums, clipped = np.empty((len(codes), outputs)), np.zeros(len(codes), np.int32)
        scaling = self._scaling(outputs)
        block.multiply(checks.floats(codes), *scaling, first_sample, 0, sums, clipped, transposed)
        return Sums(np.rint(sums).astype(np.int64), clipped.astype(np.int64))

    @_declining
    def chain(self, layers: Sequence[Layer], codes: Codes, first_sample: int) -> Codes:
        blocks = [self.block(layer.tile) for layer in layers]
        *hidden, outputs = (layer.outputs for layer in layers)
        x, y = checks.floats(codes), np.empty((len(codes), outputs))
        self.backend.chain(blocks, x, *self._scaling(outputs), first_sample, y, hidden)
        return self._in_range(np.rint(y).astype(np.int64))

    @_declining
    def read(self, tile: int, first_row: int, rows: int, columns: int) -> Codes:
        weights = self.block(tile).read((first_row + rows, columns))[first_row:]
        form = self.description.readings
        codes: Codes = np.rint(weights / self.description.reading_step).astype(np.int64)
        return codes.clip(form.low, form.high)

    @_declining
    def pulse(self, patch: Patch) -> None:
        tile, counts = self._tile(patch.tile), patch.values * patch.chosen
        tile.settled().pulse(counts, patch.first_row)
        tile.spared[tile.part(patch)] |= counts != 0

    @_declining
    def wait(self, seconds: float, write_index: int) -> None:
        """No age is refused until it is used: a board cannot tell which tiles are abandoned."""
        for block in [tile.settled() for tile in self._tiles.values()]:
            block.wait(seconds, write_index)
        for tile in self._tiles.values():
            tile.spared[:] = tile.has_aged = True

    def close(self) -> None:
        for tile in self._tiles.values():
            tile.last_index = None  # the next host counts its writes from 0 again
        self.backend.close()

    def block(self, number: int) -> SimulatedBlock:
        return self._tile(number).settled()

    def _scaling(self, outputs: int) -> tuple[InputRanging, NDArray[np.float64]]:
        """So that a block takes codes and gives codes."""
        full_scale = float(self.description.inputs.full_scale)
        step = self._spec.output_step / self.description.output_step / full_scale
        return InputRanging(full_scale), np.full(outputs, step)

    def _in_range(self, codes: Codes) -> Codes:
        form = self.description.outputs
        return codes if is_within(codes, form.low, form.high) else codes.clip(form.low, form.high)

    def warm_up(self) -> None:
        """Compile every kernel that a request may need. It spoils the first tile."""
        board = self.description
        rows, columns = min(board.tile_inputs, 3), min(board.tile_outputs, 2)
        features, codes = board.features, np.ones((rows, columns), np.int64)

        def use() -> None:
            if Feature.CHAINED in features:
                self.chain([Layer(0, 1)] * min(rows, 2), codes.T, 0)
            else:
                self.multiply(0, codes.T, columns, 0)
                self.read(0, 0, rows, columns)
            if Feature.TRANSPOSE in features:
                self.transposed(0, codes, rows, 0)

        self.write(patch := Patch(0, 0, codes, codes > 0), 0)
        use()
        if Feature.PULSE in features:
            self.pulse(patch)
            use()
        if Feature.AGES in features:
            self.wait(1e-15, 1)
            use()
        self.write(patch._replace(chosen=np.eye(rows, columns, dtype=np.bool_)), 0)
        use()

    def _tile(self, number: int) -> _Tile:
        if number not in self._tiles:
            shape = self.description.tile_inputs, self.description.tile_outputs
            block = self.backend.block(Grid(shape, shape, np.array([[[number]], [[0]]]), 1))
            block.set_removed(None)  # shows the stuck cells, which no write is needed to reveal
            self._tiles[number] = _Tile(
                block, np.zeros(shape, np.float32), np.zeros(shape, np.bool_)
            )
        return self._tiles[number]


class SimulatedBoard(LocalBoard):
    """Multiplies a large grid of exact tiles at once, as a call for each could not fill a wire.

    Analog tiles go one by one: added in float32, their sums could depend on how a call was cut.
    """

    def __init__(self, profile: Profile, seed: int) -> None:
        super().__init__(device := SimulatedDevice(profile, seed))
        self._tiles, self._joined = device, lru_cache(_MOST_JOINED_GRIDS)(self._join)
        self._up_to_date: WeakSet[SimulatedBlock] = WeakSet()

    def write(self, patches: Sequence[Patch], write_index: int) -> None:
        self._up_to_date.clear()
        super().write(patches, write_index)

    def pulse(self, patches: Sequence[Patch]) -> None:
        self._up_to_date.clear()
        super().pulse(patches)

    def product(self, product: Product) -> Sums:
        block = self._joined(product.tile, product.stride, product.codes.shape[1], product.outputs)
        if block is None:
            return super().product(product)
        if block not in self._up_to_date:
            block.copy_tiles(cast(Callable[[int], FixedPointBlock], self._tiles.block))
            self._up_to_date.add(block)
        return self._tiles.run(block, product)

    def _join(self, tile: int, stride: int, inputs: int, outputs: int) -> FixedPointBlock | None:
        board = self.description
        down, across = -(-inputs // board.tile_inputs), -(-outputs // board.tile_outputs)
        overlaps = down > 1 and stride < across
        if Feature.EXACT not in board.features or overlaps or down * across < _FEWEST_JOINED_TILES:
            return None
        numbers = tile + stride * np.arange(down)[:, None] + np.arange(across)
        shapes = (inputs, outputs), (board.tile_inputs, board.tile_outputs)
        grid = Grid(*shapes, np.stack([numbers, 0 * numbers]), 1)
        return cast(FixedPointBlock, self._tiles.backend.block(grid))
