"""The back end for anything that offers tiles of integer codes: a `firmware_bridge` board."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from analogsim.boundary import translated
from analogsim.checks import Floats
from analogsim.chips.backend import ChipSpec, Grid
from analogsim.errors import AnalogsimError
from analogsim.kernels.converters import (
    NOT_FINITE,
    InputRanging,
    converter,
    decode_outputs,
    encode_inputs,
)
from firmware_bridge.board import Board, Product, Region
from firmware_bridge.device import Codes, Feature, Patch
from firmware_bridge.errors import BridgeError, OutOfRangeError
from firmware_bridge.messages import code_bytes

_UNKNOWN = np.iinfo(np.int32).min  # no weight's code

Part = tuple[slice, slice]
Places = list[tuple[int, Part]]
"""Tiles, each with its part of a matrix."""


class BoardBackend:
    def __init__(self, board: Board, seed: int) -> None:
        self.board, self._seed, self._mirror = board, seed, Mirror(board)
        said = board.description
        self.spec = ChipSpec(
            name=said.name or "the board",
            tiles=said.tiles,
            tile_inputs=said.tile_inputs,
            tile_outputs=said.tile_outputs,
            weights=said.weights,
            inputs=said.inputs,
            outputs=said.outputs,
            output_step=said.output_step,
            output_limit=said.output_limit,
            features=said.features,
            removal="written to zero",
        )

    def block(self, grid: Grid) -> "BoardBlock":
        # Analog cells drift, so programming a matrix anew writes them all.
        if Feature.EXACT not in self.spec.features:
            self._mirror.forget(grid.places[0].ravel().tolist())
        return BoardBlock(self.board, self._mirror, self._seed, grid)

    @translated()
    def close(self) -> None:
        self.board.close()


class Mirror:
    """The code that each cell is known to hold, so that only changed weights are sent."""

    def __init__(self, board: Board) -> None:
        self._board = board
        self._tiles: dict[int, NDArray[np.int32]] = {}
        features = board.description.features
        exact = Feature.EXACT in features
        self._rewrites_freely = exact and Feature.WRITES_WEAR not in features
        # An emulator draws write noise afresh when it hears of a write, even of no cells.
        self._tells_of_every_write = Feature.EMULATED in features and not exact
        self._mask_bits_per_code = 8 * code_bytes(board.description.weights)

    def forget(self, tiles: list[int]) -> None:
        for tile in tiles:
            self._tiles.pop(tile, None)

    def known(self, tile: int, shape: tuple[int, ...]) -> NDArray[np.int32]:
        """A view of the tile's top left corner."""
        held = self._tiles.get(tile, np.empty((0, 0), np.int32))
        if held.shape[0] < shape[0] or held.shape[1] < shape[1]:
            more = [(0, max(0, need - have)) for need, have in zip(shape, held.shape, strict=True)]
            held = self._tiles[tile] = np.pad(held, more, constant_values=_UNKNOWN)
        return held[: shape[0], : shape[1]]

    def write(self, places: Places, codes: Codes, write_index: int) -> None:
        patches = []
        for tile, part in places:
            wanted = codes[part]
            known = self.known(tile, wanted.shape)
            changed = known != wanted
            count = np.count_nonzero(changed)
            if self._rewrites_freely and (changed.size - count) * self._mask_bits_per_code < count:
                changed[:] = True  # the few others cost less than a mask would
            if count or self._tells_of_every_write:
                known[changed] = _UNKNOWN  # and so they stay if the write is interrupted
                patches.append(Patch(tile, 0, wanted, changed))
        if patches:
            self._board.write(patches, write_index)
        for patch in patches:
            self.known(patch.tile, patch.values.shape)[:] = patch.values

    def pulse(self, places: Places, counts: Codes) -> None:
        patches = [Patch(tile, 0, counts[part], counts[part] != 0) for tile, part in places]
        patches = [patch for patch in patches if patch.chosen.any()]
        for patch in patches:
            self.known(patch.tile, patch.values.shape)[patch.chosen] = _UNKNOWN
        if patches:
            self._board.pulse(patches)


class BoardBlock:
    def __init__(self, board: Board, mirror: Mirror, seed: int, grid: Grid) -> None:
        self._board, self._mirror, self._seed, self._grid = board, mirror, seed, grid
        self._turns: list[Places] = [[] for _ in range(grid.turns)]
        for tile, turn, part in grid.parts():
            self._turns[turn].append((tile, part))
        self._stride = _stride(grid)
        self._dac = converter(board.description.inputs)
        self._codes = np.zeros(grid.shape, np.int64)
        self._kept = np.ones(grid.shape, np.bool_)
        self._write_index = 0
        self._pulsed = False
        self._loaded_turn: int | None = None

    @translated()
    def write(self, codes: Floats, write_index: int) -> None:
        self._codes[:], self._write_index, self._pulsed = codes, write_index, False
        self._send()

    @translated()
    def multiply(
        self,
        x: Floats,
        ranging: InputRanging,
        output_steps: NDArray[np.float64],
        first_sample: int,
        turn_stride: int,
        out: NDArray[Any],
        clipped: NDArray[np.int32],
    ) -> tuple[int, int]:
        first_tile = self._turns[0][0][0]
        rounding = self._seed, first_tile, first_sample
        codes, ranges = np.empty_like(x), np.empty(len(x))
        inputs_clipped = encode_inputs(x, tuple(ranging), self._dac, rounding, codes, ranges)
        if inputs_clipped == NOT_FINITE:
            return NOT_FINITE, 0
        drive, totals = codes.astype(np.int64), np.zeros(out.shape, np.int64)
        whole = [(first_tile, (slice(None), slice(None)))]
        for turn, places in self._loaded_turns():
            pieces = places if self._stride is None else whole
            stride, sample = self._stride or 0, first_sample + turn * turn_stride
            products = [
                Product(tile, stride, drive[:, rows], totals[:, columns].shape[1], sample)
                for tile, (rows, columns) in pieces
            ]
            for (_, (_, columns)), sums in zip(pieces, self._board.multiply(products), strict=True):
                totals[:, columns] += sums.codes
                clipped += sums.clipped
        decode_outputs(totals, ranges, output_steps, out)
        return inputs_clipped, int(clipped.sum())

    @translated()
    def set_removed(self, removed: NDArray[np.bool_] | None) -> None:
        form, features = self._board.description.weights, self._board.description.features
        kept = np.ones_like(self._kept) if removed is None else ~removed
        if np.array_equal(kept, self._kept):
            return
        if form.is_sign_only:
            raise AnalogsimError("a board with one-bit weights has no zero to remove a weight with")
        if self._pulsed:
            # Only an exact reading can be written back: an analog one has the mismatch in it.
            if Feature.READ | Feature.EXACT not in features:
                raise AnalogsimError(
                    "removal rewrites this board's cells, which would lose their pulses; "
                    "remove weights before pulsing, or write the array again first"
                )
            present = np.rint(self.read() * form.full_scale)
            np.copyto(self._codes, present, casting="unsafe", where=self._kept)
            self._pulsed = False
        self._loaded_turn, self._kept = None, kept
        self._send()

    @translated()
    def read(self) -> Floats:
        weights = np.empty(self._grid.shape, np.float32)
        for _, places in self._loaded_turns():
            regions = [Region(tile, 0, *weights[part].shape) for tile, part in places]
            for (_, part), codes in zip(places, self._board.read(regions), strict=True):
                weights[part] = codes * self._board.description.reading_step
        return weights

    @translated()
    def pulse(self, counts: NDArray[np.int64]) -> None:
        counts = counts * self._kept
        for _, places in self._loaded_turns():
            self._pulsed |= bool(counts.any())
            try:
                self._mirror.pulse(places, counts)
            except OutOfRangeError:
                raise
            except BridgeError as error:
                raise AnalogsimError(
                    f"{error}. Some pulses may have been given: read the cells before repeating any"
                ) from None

    def _send(self) -> None:
        self._loaded_turn = None
        if self._grid.turns == 1:  # tiles used in turn are written as each is needed
            next(self._loaded_turns())

    def _loaded_turns(self) -> Iterator[tuple[int, Places]]:
        """Each turn, with its weights on their tiles by the time it is yielded."""
        for turn, places in enumerate(self._turns):
            if self._loaded_turn != turn:
                self._loaded_turn = None  # an interrupted write leaves neither turn
                self._mirror.write(places, self._codes * self._kept, self._write_index + turn)
                self._loaded_turn = turn
            yield turn, places


def _stride(grid: Grid) -> int | None:
    """If the tiles are numbered so that one product can cover them all, its stride."""
    tiles = grid.places[0]
    stride = int(tiles[1, 0] - tiles[0, 0]) if len(tiles) > 1 else 0
    down, across = np.indices(tiles.shape)
    regular = np.array_equal(tiles, tiles[0, 0] + down * stride + across)
    return stride if regular and stride >= 0 and grid.turns == 1 else None
