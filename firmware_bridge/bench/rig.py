"""The safety rules, kept once for every driver: cells are reached only through a `Rig`.

- Nothing is sent to an instrument, but for `*IDN?`, until it has named itself.
- The output goes on only within a sequence that the instrument times and ends by itself.
- Before each sequence: the output is seen to be off; the relays are set and read back; the voltage
  and compliance are set and read back. Nothing is assumed to have stayed as it was left.
- Whatever interrupts a sequence, the output is switched off and seen to be off. Relays move only
  after that. If it cannot be seen, the error says so and the rig refuses all further work.
- A sequence is started once.
"""

import hashlib
import math
import tempfile
from collections.abc import Iterator, Set
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from firmware_bridge.bench.instruments import MAX_SEQUENCE_S, Matrix, Reading, Sequence
from firmware_bridge.bench.link import Link
from firmware_bridge.bench.schema import Instrument, Settings
from firmware_bridge.errors import BridgeError, OutOfRangeError

type Cell = tuple[int, int]
"""An input and an output of the whole array."""

_READ_BACK_TOLERANCE = 1e-3
_OVERFLOW = 1e37  # SCPI sends 9.9e37 for an overflow, and 9.91e37 for no number
_NEAR_COMPLIANCE = 0.999


class Rig:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._sequences = settings, settings.sequences
        self._matrix: Matrix | None = None
        self._refusal: str | None = None
        self.emulated = self._closed = False
        self._held = ExitStack()
        with self._held:
            link, identity = self._open(settings.source_meter)
            self._meter = settings.source_meter.driver(link, settings.source_meter.terminals)
            self._meter.check_model(identity)
            self._switch_off()
            if settings.matrix:
                link, identity = self._open(settings.matrix)
                self._matrix = settings.matrix.driver(link)
                self._matrix.check_model(identity)
                self._select(set())
            self._meter.reset()
            self._held = self._held.pop_all()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Around reads and pulses. It leaves the output off and every relay open."""
        if self._refusal:
            raise BridgeError(self._refusal)
        try:
            yield
            self._check_off()
            self._select(set())
        except BaseException as error:
            if not self._refusal:
                self._make_safe(error)
            raise

    def siemens(self, cell: Cell) -> float:
        sequence = self._sequences["read"]
        self._prepare(cell, sequence)
        reading = self._meter.run(sequence)
        assert isinstance(reading, Reading), "a driver must return a reading when nplc is set"
        if not abs(reading.amps) < _OVERFLOW:
            raise BridgeError(f"reading {self.name(cell)} overflowed; look for a short circuit")
        if reading.in_compliance or abs(reading.amps) > _NEAR_COMPLIANCE * sequence.compliance_amps:
            raise BridgeError(
                f"reading {self.name(cell)} reached read.compliance_amps = "
                f"{sequence.compliance_amps:g}, so its conductance is unknown; look for a short "
                "circuit, or lower read.volts"
            )
        return reading.amps / sequence.volts

    def check_count(self, cell: Cell, count: int) -> None:
        if abs(count) > (most := self._settings.limits.max_pulses):
            raise OutOfRangeError(
                f"{abs(count):,} pulses for {self.name(cell)} are beyond limits.max_pulses = "
                f"{most:,}; no cell was pulsed"
            )

    def pulse(self, cell: Cell, count: int) -> None:
        """Upward if positive. A long train goes as several sequences."""
        self.check_count(cell, count)
        one = self._sequences["up" if count > 0 else "down"]
        at_once = int(MAX_SEQUENCE_S / one.duration_s)
        for given in range(0, abs(count), at_once):
            sequence = one._replace(repeats=min(at_once, abs(count) - given))
            most = given
            try:
                self._prepare(cell, sequence)
                most += sequence.repeats
                self._meter.run(sequence)
            except BaseException as error:
                if not most:
                    raise
                unknown = (
                    f"outcome unknown: {self.name(cell)} got {given} to {most} "
                    f"of {abs(count)} pulses, and none was repeated"
                )
                if not isinstance(error, BridgeError):
                    error.add_note(unknown)
                    raise
                failure = BridgeError(f"{error}. The {unknown}")
                self._make_safe(failure)
                raise BridgeError(f"{failure}. {self._present_state(cell)}") from None

    def name(self, cell: Cell) -> str:
        if self._matrix is None:
            return "the device"
        return f"input {cell[0]}, output {cell[1]} ({', '.join(self._own_relays(cell))})"

    def close(self) -> None:
        with self._held:
            if not self._closed:  # an output that could not be seen to go off is tried again
                self._closed, self._refusal = True, "the bench is closed; connect again"
                self._switch_off()
                self._select(set())

    def _open(self, instrument: Instrument) -> tuple[Link, str]:
        self._lock(instrument.resource.upper(), instrument)
        link = Link(instrument.resource, instrument.timeout_s)
        self._held.callback(link.close)
        identity = link.identify()
        self._lock(identity, instrument)  # one instrument has many addresses
        self.emulated |= "EMULATED" in identity.upper()
        return link, identity

    def _lock(self, key: str, instrument: Instrument) -> None:
        digest = hashlib.sha256(key.encode()).hexdigest()[:16]
        path = Path(tempfile.gettempdir(), f"analogsim-bench-{digest}.lock")
        try:
            self._held.enter_context(FileLock(path, timeout=0, mode=0o666, thread_local=False))
        except Timeout:
            raise BridgeError(
                f"{instrument.resource} is in use by another connection on this computer; "
                "close that one first"
            ) from None
        except OSError as error:
            raise BridgeError(f"cannot lock {path}: {error.strerror}") from None

    def _prepare(self, cell: Cell, sequence: Sequence) -> None:
        self._check_off()
        if matrix := self._settings.matrix:
            # The guard follows the source, so it would pass a pulse on to other cells.
            guards = matrix.guards if matrix.guards and sequence.nplc else []
            others = (name for at, line in enumerate(guards) if at != cell[1] for name in line)
            self._select({*self._own_relays(cell), *matrix.always, *others})
        volts, amps = self._meter.prepare(sequence)
        for unit, wanted, found in (
            ("V", sequence.volts, volts),
            ("A of compliance", sequence.compliance_amps, amps),
        ):
            if not math.isclose(found, wanted, rel_tol=_READ_BACK_TOLERANCE):
                raise BridgeError(
                    f"the source-meter was set to {wanted:g} {unit} and has {found:g}, so its "
                    "output was not turned on; use values that it can source together"
                )

    def _own_relays(self, cell: Cell) -> list[str]:
        matrix = self._settings.matrix
        return matrix.inputs[cell[0]] + matrix.outputs[cell[1]] if matrix else []

    def _select(self, channels: Set[str]) -> None:
        if self._matrix is not None and (closed := self._matrix.select(channels)) != channels:
            raise BridgeError(
                f"the matrix was to close {sorted(channels)} and has closed "
                f"{sorted(closed)!a:.200}; list in matrix.always any backplane relay that it "
                "closes by itself"
            )

    def _check_off(self) -> None:
        if not self._meter.is_off():
            raise BridgeError(
                "the source-meter's output was found on; check that nobody else is using the bench"
            )

    def _make_safe(self, cause: BaseException) -> None:
        self._switch_off(f" This followed: {str(cause) or type(cause).__name__}")
        with suppress(BridgeError):  # at 0 V a closed relay does no harm
            self._select(set())

    def _switch_off(self, context: str = "") -> None:
        problem: object = "it stays on"
        try:
            # Twice, as an instrument may refuse commands while it is stopping a sequence.
            for _ in range(2):
                with suppress(BridgeError):
                    self._meter.switch_off()
                if self._meter.is_off():
                    return
        except (BridgeError, KeyboardInterrupt) as error:
            problem = str(error) or "interrupted"
        self._refusal = (
            f"THE SOURCE-METER'S OUTPUT MAY BE ON: it could not be seen to go off ({problem}). "
            f"Check its front panel, then connect again.{context}"
        )
        raise BridgeError(self._refusal) from None

    def _present_state(self, cell: Cell) -> str:
        try:
            return f"It now reads {self.siemens(cell):.4g} S"
        except BridgeError:
            return "It could not be read either; read it before pulsing it again"
