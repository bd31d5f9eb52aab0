"""One weight parameter's arrays, kept equal to it."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import zip_longest
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from xxhash import xxh3_128_intdigest

from analogsim import checks
from analogsim.checks import Floats
from analogsim.chips.array import Array
from analogsim.chips.backend import Snapshot
from analogsim.errors import AnalogsimError
from analogsim.torch.kinds import Form
from analogsim.torch.stay import Stay
from analogsim.torch.tensors import check_tensor, to_host

if TYPE_CHECKING:
    from analogsim.torch.keeping import Keeper
    from analogsim.torch.layer import Layer

Tap = Callable[[int, Array, Floats], NDArray[Any]]
"""Called with a part's number, its array and a batch, in place of `array(batch)`."""


class _Naming(NamedTuple):
    """Puts a name before the message of any error that passes through it."""

    name: str

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        if isinstance(error, AnalogsimError):
            error.args = (f"{self.name}: {error}",)


class Matrix:
    def __init__(
        self, stay: Stay, number: int, name: str, stored_shape: tuple[int, ...], form: Form
    ) -> None:
        self.stay, self.number, self.name = stay, number, name
        self.stored_shape, self.form = stored_shape, form
        outputs = stored_shape[form.is_turned]
        self.shape = outputs, int(np.prod(stored_shape)) // outputs
        """(outputs, inputs), with a kernel flattened."""
        self.part_shape = outputs // form.parts, self.shape[1]
        self.named = _Naming(name)
        self.weight_range: float | None = None
        """Fixed for pulses. Any write frees it."""
        self.frozen_range: float | None = None
        """The input range, if it has been calibrated."""
        self.removed: NDArray[np.bool_] | None = None
        self.was_seen_computed = False
        self.owners: WeakKeyDictionary[Layer, str] = WeakKeyDictionary()
        """Each layer that has it, and by which attribute."""
        self.through: Tap | None = None
        self.keeper: Keeper | None = None
        self._tiles: list[list[int]] = []
        self._arrays: list[Array] = []
        self._digest: int | None = None
        self._held_values: list[Floats] | None = None
        self._inherited: dict[int | None, tuple[float | None, list[Snapshot | None]]] = {}
        """The range and the aged or pulsed cells of its original, by their weights' digest."""

    def __getstate__(self) -> dict[str, Any]:
        """A copy is written when it is first needed, to the same tiles."""
        state = vars(self) | dict.fromkeys(["through", "keeper", "weight_range", "_digest"])
        if self.is_pinned:
            cells = [array.snapshot() for array in self._arrays]
            state["_inherited"] = {self._digest: (self.weight_range, cells)}
        return state | {"owners": WeakKeyDictionary(), "_arrays": []}

    @property
    def parameter(self) -> Tensor:
        layer, attribute = next(iter(self.owners.items()))
        weight: Tensor = getattr(layer.module, attribute)
        return weight

    @property
    def arrays(self) -> list[Array]:
        """One for each part. They hold what was last written, which may have injected noise."""
        if not self._arrays:
            self.follow()
        return self._arrays

    @property
    def shares_tiles(self) -> bool:
        return any(array.holding.lease().shared for array in self._arrays)

    @property
    def is_computed(self) -> bool:
        """Whether its layer works the weights out at each call, as pruning and weight norm do."""
        return self.was_seen_computed or any(
            attribute not in layer.module._parameters for layer, attribute in self.owners.items()
        )

    @property
    def is_pulsed(self) -> bool:
        return self.weight_range is not None

    @property
    def is_pinned(self) -> bool:
        """Whether its cells have an age or pulses, which a write would lose."""
        return any(array.holding.is_pinned for array in self._arrays)

    def rows(self, weight: Tensor) -> Tensor:
        """A tensor of the parameter's shape, as (outputs, inputs)."""
        check_tensor(self.name, weight)
        if weight.shape != self.stored_shape:
            raise AnalogsimError(
                f"{self.name} has changed from {self.stored_shape} to {tuple(weight.shape)}; "
                "convert the model again"
            )
        if self.form.is_turned:
            return weight.t()
        return weight if weight.ndim == 2 else weight.reshape(self.shape)

    def follow(self) -> None:
        """Make sure that the parameter, as it now is, is on the chip."""
        if self.is_computed:
            next(iter(self.owners)).rehearse(self)
        else:
            self.hold(self.parameter)

    def hold(self, weight: Tensor) -> None:
        """Write it, unless it is there. A change through `.data` leaves no trace but the values."""
        values = to_host(self.rows(weight))
        if self._held_values is not None:
            self._held_values.append(values)
        if (digest := _digest(values)) == self._digest:
            return
        if digest in self._inherited:
            weight_range, snapshots = self._inherited[digest]
            self._write_alone(values, weight_range)
            with self.named:
                for array, snapshot in zip(self._arrays, snapshots, strict=True):
                    if snapshot:  # a board's cells can only be written
                        array.restore(snapshot)
        else:
            self.write(values)
        self._digest = digest

    def succeed(self, earlier: "Matrix") -> None:
        """That of an earlier conversion. Ranges and tiles hold only for the same chip."""
        if earlier.shape == self.shape:
            self.removed = earlier.removed
            if earlier.stay.chip is self.stay.chip:
                self.frozen_range, self._tiles = earlier.frozen_range, earlier._tiles

    def values(self) -> Floats:
        """What `follow` puts on the chip. Unless it is computed, this is the parameter's memory."""
        self._held_values = held = list[Floats]()
        try:
            self.follow()
        finally:
            self._held_values = None
        return held[-1]

    def hold_for_pulses(self, weight: Tensor, weight_range: float) -> None:
        """Write it with a fixed range, on tiles that nothing else may use."""
        values = to_host(self.rows(weight))
        self._write_alone(values, weight_range)
        self._digest = _digest(values)
        with self.named:
            for array in self._arrays:
                array.holding.pin("pulsed")

    def holds(self, weight: Tensor) -> bool:
        return _digest(to_host(self.rows(weight))) == self._digest

    def note(self) -> None:
        """Take the parameter to be what the cells hold."""
        self._digest = _digest(to_host(self.rows(self.parameter)))

    def write(self, values: Floats) -> None:
        if self.is_pulsed:
            self.release()
        self._digest = None
        with self.named:
            if not self._arrays:
                self._program(values, None)
                return
            for array, part in zip(self._arrays, self._parts(values), strict=True):
                array.write(part)

    def run(self, part: int, x: Floats) -> NDArray[Any]:
        array = self._arrays[part]
        if self.stay.is_rehearsing:
            return np.zeros((len(x), array.shape[0]), np.float32)
        with self.named:
            return array(x) if self.through is None else self.through(part, array, x)

    def set_removed(self, removed: NDArray[np.bool_] | None) -> None:
        """A mask of (outputs, inputs). Those synapses give nothing, and get no gradient."""
        self.removed = removed
        self._remove(self._arrays)

    def freeze(self, input_range: float | None) -> None:
        """It takes no write, so the cells keep their age and their pulses."""
        self.frozen_range = input_range
        for array in self._arrays:
            array.holding.forward.freeze(input_range)

    def release(self, *, forget_tiles: bool = False) -> None:
        for array in self._arrays:
            array.release()
        self._arrays, self._digest, self.weight_range, self._inherited = [], None, None, {}
        if forget_tiles:
            self._tiles = []

    def _parts(self, values: Floats) -> Floats:
        return values.reshape(self.form.parts, *self.part_shape)

    def _write_alone(self, values: Floats, weight_range: float | None) -> None:
        """On its own tiles, or on free ones if another array is on those."""
        for forget_tiles in False, True:
            self.release(forget_tiles=forget_tiles)
            with self.named:
                self._program(values, weight_range)
            if not self.shares_tiles:
                break

    def _program(self, values: Floats, weight_range: float | None) -> None:
        checks.finite("w", values)
        places = zip_longest(self._parts(values), self._tiles)
        arrays = [self._array(part, weight_range, tiles) for part, tiles in places]
        if self.removed is not None:
            self._remove(arrays)
        self._arrays, self._tiles = arrays, [array.tiles for array in arrays]
        self.weight_range, self._inherited = weight_range, {}
        self.freeze(self.frozen_range)

    def _array(self, values: Floats, weight_range: float | None, home: list[int] | None) -> Array:
        """On the tiles whose mismatch it has learnt, unless they cannot be shared."""
        program = partial(self.stay.chip.program, values, weight_range=weight_range)
        if home is not None:
            with suppress(AnalogsimError):
                return program(tiles=home)
        return program()

    def _remove(self, arrays: list[Array]) -> None:
        size = self.part_shape[0]
        for part, array in enumerate(arrays):
            rows = slice(part * size, (part + 1) * size)
            array.set_removed(None if self.removed is None else self.removed[rows])


def _digest(values: Floats) -> int:
    return xxh3_128_intdigest(values.ravel("K").data, seed=values.strides[0])
