"""Check a chip's arithmetic against what it says of itself.

An exact chip must match integers. An analog one is allowed its noise and a few bad cells: these
checks look for wrong wiring, signs and scales, and do not grade the devices.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from analogsim.chips.array import Array
from analogsim.chips.chip import Chip
from analogsim.chips.ranging import is_unsigned
from firmware_bridge.board import Region
from firmware_bridge.device import CodeFormat, Feature
from firmware_bridge.errors import BridgeError, Unsuited, expect

_MOST_SIDE = 32  # of the corner of a tile that is checked, so that slow links finish
_MOST_TILES = 64
_VECTORS_PER_INPUT = 16
_LEAST_GAIN, _MOST_GAIN = 0.75, 1.33
_MOST_WRONG_SHARE, _MOST_WRONG_IN_LINE = 0.1, 0.3
_IDEAL_CODES = CodeFormat(12)

Matrix = NDArray[Any]


class ArrayChecks:
    """Weights and inputs are whole codes, so that the host's rounding plays no part."""

    def __init__(self, chip: Chip, *, wear: bool) -> None:
        self._chip, self._spec, self._wear = chip, chip.spec, wear
        spec = chip.spec
        self._weights, self._inputs = spec.weights or _IDEAL_CODES, spec.inputs or _IDEAL_CODES
        self._exact = Feature.EXACT in spec.features
        self._shape = (
            min(spec.tile_outputs or _MOST_SIDE, _MOST_SIDE),
            min(spec.tile_inputs or _MOST_SIDE, _MOST_SIDE),
        )
        self._random = np.random.default_rng(0)
        self._held: list[Array] = []
        self.checks: dict[str, Callable[[], str]] = {
            "products": self._products,
            "full scale": self._full_scale,
            "unused rows": self._unused_rows,
            "changing some weights": self._changing_some_weights,
            "reading back": self._reading_back,
            "separate tiles": self._separate_tiles,
            "products over tiles": self._products_over_tiles,
            "pulses": self._pulses,
        }

    def begin(self) -> None:
        while self._held:
            self._held.pop().release()
        if Feature.WRITES_WEAR in self._spec.features and not self._wear:
            raise Unsuited("it wears cells; add --wear")

    def _products(self) -> str:
        w = self._pattern(self._shape)
        return f"{self._shape[1]} inputs by {self._shape[0]} outputs: " + self._compare(
            self._program(w), w
        )

    def _full_scale(self) -> str:
        rows = self._spec.tile_inputs or self._shape[1]
        limit, largest = self._spec.output_limit, rows * self._unit(self._weights, self._inputs)
        if limit is not None and 1.5 * limit < largest:
            array = self._program(np.full((1, rows), self._weights.high))
            array(np.full(rows, self._inputs.high))
            expect(
                array.clipped.outputs,
                f"a sum of {largest:g} is past its output limit of {limit:g}, but was not counted "
                "as clipped",
            )
            return f"a sum past its limit of {limit:g} is counted as clipped"
        if not self._exact or limit is not None:
            raise Unsuited("no sum is far past its limit, and it is not exact")
        w = np.array([[self._weights.high], [self._weights.low]])[: self._shape[0]].repeat(rows, 1)
        x = np.array([[self._inputs.high], [self._inputs.low]]).repeat(rows, 1)
        return "the largest sums of each sign: " + self._compare_exactly(self._program(w), w, x)

    def _unused_rows(self) -> str:
        if self._shape[1] == 1:
            raise Unsuited("a tile has one row")
        array = self._program(self._pattern(self._shape))
        array(np.full(self._shape[1], self._inputs.high))
        array.release()
        w = self._pattern((self._shape[0], self._shape[1] // 2))
        return "with old weights below the rows in use: " + self._compare(self._program(w), w)

    def _changing_some_weights(self) -> str:
        w = self._pattern(self._shape)
        array = self._program(w)
        w = np.where(self._random.random(w.shape) < 0.5, self._pattern(w.shape), w)
        array.write(w)
        verdict = self._compare(array, w, "after a WRITE with a mask, ")
        zero = int(self._weights.is_sign_only)
        for what, rows, new in (
            ("the last rows alone", slice(w.shape[1] // 2, None), self._pattern(w.shape)),
            ("zeros", slice(None, None, 2), np.full(w.shape, zero)),
        ):
            w[:, rows] = new[:, rows]
            array.write(w)
            self._compare(array, w, f"after a WRITE of {what}, ")
        return f"by mask, by row and to zero: {verdict}"

    def _reading_back(self) -> str:
        if Feature.READ not in self._spec.features:
            raise Unsuited("it has no READ")
        w = self._pattern(self._shape)
        w[w == 0] = self._weights.high  # a long reply with no zero tries the board's COBS
        verdict = self._compare_weights((array := self._program(w)).read(), w, "reads back")
        if board := self._chip.board:  # an array asks for a later first row only on large tiles
            top = w.shape[1] // 2
            (codes,) = board.read([Region(array.tiles[0], top, w.shape[1] - top, len(w))])
            got = codes.T * board.description.reading_step * self._weights.full_scale
            self._compare_weights(got, w[:, top:], "reads back", f"counting from row {top}, ")
        return verdict

    def _separate_tiles(self) -> str:
        last = (self._spec.tiles or _MOST_TILES) - 1
        if not last:
            raise Unsuited("it has one tile")
        tiles = sorted({0, last, *(2**bit for bit in range(last.bit_length()))})
        shape = min(self._shape[0], 8), min(self._shape[1], 4)
        patterns = [self._pattern(shape) for _ in tiles]
        arrays = [self._program(w, [tile]) for w, tile in zip(patterns, tiles, strict=True)]
        for tile, array, w in zip(tiles, arrays, patterns, strict=True):
            self._compare(array, w, f"on tile {tile}, after tiles {tiles} were written, ")
        return f"tiles {', '.join(map(str, tiles))} each keep their own weights"

    def _products_over_tiles(self) -> str:
        rows, columns, tiles = self._spec.tile_inputs, self._spec.tile_outputs, self._spec.tiles
        if rows is None or columns is None or tiles == 1:
            raise Unsuited("it has one tile, or tiles of any size")
        if self._inputs.is_sign_only and self._spec.output_limit and rows > _MOST_SIDE:
            raise Unsuited("its inputs have no zero, so a whole tile's sums would clip")
        outputs, inputs = columns + min(columns, 3), rows + min(rows, 3)
        shapes = [(min(columns, 8), inputs), (outputs, min(rows, 8))]
        if max(rows, columns) <= _MOST_SIDE and (tiles or 4) >= 4:
            shapes = [(outputs, inputs)]
        for shape in shapes:
            self.begin()
            w, across = self._pattern(shape), -(-shape[0] // columns)
            # With a gap between the rows of tiles, if there is room, so that the stride matters.
            stride = across + ((tiles or _MOST_TILES) > 2 * across)
            used = [
                row * stride + at for row in range(-(-shape[1] // rows)) for at in range(across)
            ]
            verdict = self._compare(self._program(w, used), w, f"over tiles {used}, ")
        return verdict

    def _pulses(self) -> str:
        features, form = self._spec.features, self._weights
        if Feature.PULSE | Feature.READ not in features or form.bits == 1:
            raise Unsuited("it needs pulses, readings and weights of over one bit")
        if not (self._wear or features & (Feature.EXACT | Feature.EMULATED)):
            raise Unsuited("it wears cells; add --wear")
        shape = min(self._shape[0], 4), min(self._shape[1], 6)
        array = self._program(np.full(shape, (form.low + form.high) // 2))
        ways = np.resize([1, -1, 0, -1, 1], shape)
        before, total = array.read(), 0
        if self._exact:
            last_row = np.arange(shape[1]) == shape[1] - 1
            for counts in (
                ways * self._random.integers(1, 4, shape),
                last_row + 0 * ways,
                260 * ways,
            ):
                array.pulse(counts)
                before = np.clip(np.rint(before) + counts, form.low, form.high)
                where = f"after up to {np.abs(counts).max()} pulses, "
                verdict = self._compare_weights(array.read(), before, "reads", where)
            return verdict
        for count in 1, 3, 12, 48, 192:
            array.pulse(ways * count)
            total, moved = total + count, (array.read() - before) / form.full_scale
            if (typical := float(np.median(np.abs(moved[ways != 0])))) > 0.1:
                break
        expect(typical > 0.02, f"{total} pulses moved the cells by {typical:.2g} of full scale")
        wrong = np.where(ways, moved * ways <= 0, np.abs(moved) > typical / 2)
        expect(
            wrong.mean() <= 0.2,
            f"after {total} pulses, {wrong.sum()} of {wrong.size} cells had moved the wrong way, "
            "or without being pulsed",
        )
        return f"{total} pulses move a cell {typical:.2g} of full scale, the way they are asked"

    def _program(self, w: Matrix, tiles: list[int] | None = None) -> Array:
        scales = self._weights.full_scale, self._inputs.full_scale
        array = self._chip.program(w, weight_range=scales[0], input_range=scales[1], tiles=tiles)
        self._held.append(array)
        return array

    def _bounds(self, form: CodeFormat) -> tuple[int, int]:
        """An unsigned ADC can show only what is positive."""
        return 0 if is_unsigned(self._spec.outputs) and form.low < 0 else form.low, form.high

    def _codes(self, form: CodeFormat, shares: Matrix) -> Matrix:
        low, high = self._bounds(form)
        codes = np.rint(low + shares * (high - low))
        return np.where(codes == 0, 1, codes) if form.is_sign_only else codes

    def _pattern(self, shape: tuple[int, int]) -> Matrix:
        """Any codes for an exact chip. For an analog one, two levels that noise cannot confuse."""
        shares = self._random.random(shape)
        return self._codes(self._weights, shares if self._exact else 0.1 + 0.8 * (shares < 0.5))

    def _compare(self, array: Array, w: Matrix, where: str = "") -> str:
        inputs = w.shape[1]
        half = _MOST_SIDE // 2
        driven = np.r_[:half, inputs - half : inputs] if inputs > _MOST_SIDE else np.arange(inputs)
        x = np.zeros((_VECTORS_PER_INPUT * max(len(driven), 4), inputs))
        x[:, driven] = self._codes(self._inputs, self._random.random((len(x), len(driven))))
        if limit := self._spec.output_limit:  # drive so few at a time that sums do not clip
            signed = not self._exact and min(self._bounds(self._weights)) < 0
            most = max(1, limit**2 / 4 if signed else limit)
            x[:, driven] *= self._random.random((len(x), len(driven))).argsort(1) < int(most)
        if self._inputs.is_sign_only:
            x = self._codes(self._inputs, self._random.random(x.shape))
        if self._exact:
            return self._compare_exactly(array, w, x, where)
        y = array(x) - np.delete(x, driven, 1) @ np.delete(w, driven, 1).T
        with_offset = np.c_[x[:, driven], np.ones(len(x))]
        measured = w.astype(np.float64)
        measured[:, driven] = np.linalg.lstsq(with_offset, y)[0][:-1].T
        return self._compare_weights(measured, w, "multiplies as", where, driven)

    def _compare_exactly(self, array: Array, w: Matrix, x: Matrix, where: str = "") -> str:
        scale = self._weights.full_scale * self._inputs.full_scale
        got, expected, step = array(x), x @ w.T, self._spec.output_step * scale
        tiles = -(-w.shape[1] // (self._spec.tile_inputs or w.shape[1]))
        allowed = 0.5 if step < 1.5 else tiles * step  # an output that drops low bits rounds
        fits = np.abs(x) @ np.abs(w).T <= (self._spec.output_limit or np.inf) * scale
        wrong = np.argwhere((np.abs(got - expected) > allowed) & fits)
        if wrong.size:
            vector, output = wrong[0]
            raise BridgeError(
                f"{where}{len(wrong)} of {got.size} sums are wrong; the first, output {output} of "
                f"vector {vector}, is {got[vector, output]:.0f} and should be "
                f"{expected[vector, output]:.0f}",
            )
        return f"{fits.sum()} sums are right"

    def _compare_weights(
        self, got: Matrix, w: Matrix, verb: str, where: str = "", inputs: Matrix | None = None
    ) -> str:
        inputs = np.arange(w.shape[1]) if inputs is None else inputs
        low, high = self._bounds(self._weights)
        errors = np.abs(got - w)
        wrong = (errors > (0.5 if self._exact else (high - low) / 4))[:, inputs]
        output, at = np.unravel_index(np.argmax(errors), w.shape)
        example = (
            f"the cell of input {at} and output {output} should be {w[output, at]:z.0f} and {verb} "
            f"{round(got[output, at], 1):zg}"
        )
        if self._exact:
            expect(not wrong.any(), f"{where}{wrong.sum()} of {w.size} cells are wrong: {example}")
            return f"{w.size} cells are right"
        got, w = got[:, inputs], w[:, inputs]
        large = np.abs(w) > high / 2
        gain = float(np.median(got[large] / w[large])) if large.any() else 1.0
        expect(
            _LEAST_GAIN < gain < _MOST_GAIN,
            f"{where}the gain is {gain:.2g}, not 1: {example}; check the wiring, the signs, and "
            "the steps in its greeting",
        )
        for name, lines, numbers in (
            ("input", wrong.T, inputs),
            ("output", wrong, np.arange(len(w))),
        ):
            most = max(2, _MOST_WRONG_IN_LINE * lines.shape[1])
            bad = [int(n) for n, line in zip(numbers, lines, strict=True) if line.sum() > most]
            expect(
                not 0 < len(bad) <= len(lines) / 2,
                f"{where}{name}s {bad} are wrong, as if dead or swapped: {example}",
            )
        expect(
            wrong.sum() <= max(wrong.size > 1, _MOST_WRONG_SHARE * wrong.size),
            f"{where}{wrong.sum()} of {wrong.size} cells are far out: {example}",
        )
        rms = np.sqrt(np.mean((got - w) ** 2)) / self._weights.full_scale
        return f"gain {gain:.2f}, RMS error {rms:.1%} of full scale, {wrong.sum()} cells far out"

    @staticmethod
    def _unit(weights: CodeFormat, inputs: CodeFormat) -> float:
        """The largest product, which two's complement leaves short of 1."""
        return weights.high * inputs.high / (weights.full_scale * inputs.full_scale)
