"""A connected chip, simulated or real."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from types import TracebackType
from typing import Any, Protocol, Self
from weakref import WeakKeyDictionary, WeakValueDictionary, finalize

from numpy.typing import ArrayLike

from analogsim import checks
from analogsim.checks import Floats
from analogsim.chips import ranging
from analogsim.chips.array import Array
from analogsim.chips.backend import Backend, ChipSpec
from analogsim.chips.chain import run_chain
from analogsim.chips.counts import Costs, Counts, costs
from analogsim.chips.holding import Holding
from analogsim.chips.simulator.backend import SimulatedBackend
from analogsim.chips.simulator.fabrication import warn_of_unmeasured
from analogsim.chips.state import ChipState
from analogsim.chips.tiles import TilePool
from analogsim.errors import AnalogsimError
from device_profiles import Profile
from device_profiles.synapses import MAX_AGE_S
from firmware_bridge.board import Board, Traffic
from firmware_bridge.device import Feature


class Follower(Protocol):
    """Weights that are written only when they are needed, as a PyTorch model's are."""

    def prepare_to_age(self) -> None:
        """Write whatever has changed, since a later write would lose the age."""

    def serves(self, network: object) -> bool: ...

    def release(self) -> None: ...


class Chip:
    """What `connect` returns. Use it from one thread at a time."""

    def __init__(self, backend: Backend, address: str, seed: int, profile: Profile | None) -> None:
        self.address = address
        self.seed = seed
        self.profile = profile
        """What is simulated; None for a board."""
        self.board: Board | None = backend.board
        """What takes its codes, for checks of the link and the cells; None if it is simulated."""
        self.spec: ChipSpec = backend.spec
        self.residents: WeakKeyDictionary[object, Any] = WeakKeyDictionary()
        """For each network that lives on the chip, the arrays that hold it."""
        self.followers: WeakKeyDictionary[Follower, None] = WeakKeyDictionary()
        """The one that was used last comes last."""
        self._state = ChipState(backend, TilePool(backend.spec), seed)
        self._holdings: WeakValueDictionary[int, Holding] = WeakValueDictionary()
        self._array_numbers = count()
        # Arrays keep the state alive, so a chip nobody closes is closed after the last of them, or
        # when Python exits.
        self._close_backend = finalize(self._state, backend.close)

    def __repr__(self) -> str:
        return f"<Chip: {self.description}>"

    @property
    def description(self) -> str:
        """Says whether results come from a simulation, a stand-in, a recording or a board."""
        if self.profile is not None:
            measured = "the measured chip, " if self.profile.chip_map else ""
            return f"simulated {self.spec.name} ({measured}seed {self.seed})"
        features, (scheme, _, rest) = self.spec.features, self.address.partition(":")
        kind = "emulated board" if Feature.EMULATED in features else "board"
        place = f"replayed from {rest}" if scheme.lower() == "replay" else f"at {self.address}"
        sums = " (products summed on the host)" if Feature.HOST_SUMS in features else ""
        return f"{kind} {self.spec.name} {place}{sums}"

    @property
    def traffic(self) -> Traffic | None:
        """What has crossed a serial or VISA link so far; None for any other chip."""
        return None if self.board is None else self.board.traffic

    def program(
        self,
        w: ArrayLike,
        *,
        weight_range: float | None = None,
        input_range: float | None = None,
        tiles: Sequence[int] | None = None,
    ) -> Array:
        """Write a matrix of (outputs, inputs), of any size and scale, onto the tiles that it takes.

        `weight_range` and `input_range` fix the weight and the input that map to full scale; with
        both, the caller sees the raw array. By default they are chosen so that nothing clips.
        `tiles` names the physical tiles; by default they are the lowest free ones.
        """
        array = Array(self._state, w, weight_range, input_range, tiles)
        self._holdings[next(self._array_numbers)] = array.holding
        if self.profile is not None and self.profile.chip_map is not None:
            warn_of_unmeasured(self.profile.chip_map, array.holding.lease().grid, self.spec.name)
        return array

    def chain(self, arrays: Sequence[Array], x: ArrayLike) -> Floats:
        """A whole network's outputs, on a chip that shows nothing else.

        Each array's outputs drive the next one's inputs, of which the last is held at 1 as a bias.
        """
        return run_chain(self._state, arrays, x)

    def wait(self, seconds: float, *, compensate: bool = True) -> None:
        """Let the weights age: at once on a simulated chip, and in real time on a physical one.

        With `compensate`, each array then measures how far its outputs have fallen, and scales
        them back. An array with both ranges fixed never does.
        """
        seconds = checks.number("the wait, in seconds,", seconds, 0, MAX_AGE_S)
        compensate = checks.flag("compensate", compensate)
        self._state.check_open()
        if not self.spec.ages:
            return
        for follower in list(self.followers) if seconds else ():
            follower.prepare_to_age()
        holdings = [holding for holding in self._holdings.values() if not holding.is_released]
        if seconds:
            for holding in holdings:
                holding.check_wait(seconds)
            for holding in holdings:
                holding.prepare_to_age()
            self._state.writes += 1
            self._state.backend.wait(seconds, self._state.writes - 1)
        for holding in holdings:
            holding.compensate(on=compensate, has_aged=seconds > 0)

    @contextmanager
    def approximating(self) -> Iterator[None]:
        """Let a simulated chip use a quick model of its wires, while it is often rewritten."""
        backend = self._state.backend
        if not isinstance(backend, SimulatedBackend):
            yield
            return
        before, backend.shared.approximating = backend.shared.approximating, True
        try:
            yield
        finally:
            backend.shared.approximating = before

    @property
    def counts(self) -> Counts:
        """Its work since it was connected. Subtract an earlier value for the work in between."""
        return self._state.ledger.totals(self._state.backend.cells_written)

    def costs(self, counts: Counts | None = None) -> Costs | None:
        """The energy and time of that work, or of all so far. None without a profile's costs."""
        return costs(self.counts if counts is None else counts, self.profile)

    def tiles_needed(self, shape: tuple[int, int]) -> int:
        """For a matrix of (outputs, inputs), with automatic ranges."""
        outputs, inputs = shape
        return self._state.pool.needed((inputs, outputs * ranging.cells_per_weight(self.spec)))

    def check_room(self, tiles: int, what: str) -> None:
        """Refuse, before anything is written, what will not fit."""
        self._state.pool.check_room(tiles, what)

    def release(self, network: object) -> None:
        """Take a network off the chip, freeing its tiles."""
        if network in self.residents:
            self.residents.pop(network).release()
        for follower in list(self.followers):
            if follower.serves(network):
                follower.release()

    @property
    def counters(self) -> tuple[int, int]:
        """Input vectors and writes so far. They address the noise, so setting them replays it."""
        return self._state.samples, self._state.writes

    @counters.setter
    def counters(self, values: tuple[int, int]) -> None:
        self._state.samples, self._state.writes = values

    def close(self) -> None:
        """Turn a board's outputs off and close its port."""
        self._state.closed = True
        self.residents.clear()
        self._close_backend()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        try:
            self.close()
        except AnalogsimError as closing:
            if error is None:
                raise
            error.add_note(str(closing))  # the first failure is the one to read
