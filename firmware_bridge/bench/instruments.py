"""What a driver does. It only translates: the safety rules are kept above it, in `rig`.

Failures are raised as `BridgeError`. A driver never repeats a command by itself.
"""

from collections.abc import Mapping, Set
from typing import ClassVar, NamedTuple, Protocol

from firmware_bridge.bench.link import Link

MAX_SEQUENCE_S = 2.0
"""The longest that an instrument is left to run alone, and so to stay live after a killed host."""

_SWITCHING_S = 0.005  # allowed for turning the output on and off once
_INTEGRATION_S_PER_CYCLE = 3 / 50  # with autozero a reading is three conversions, at 50 Hz


class Sequence(NamedTuple):
    """Repeated: output on, wait `width_s`, measure if `nplc` is set, output off, wait `gap_s`."""

    volts: float
    compliance_amps: float
    width_s: float
    gap_s: float = 0.0
    repeats: int = 1
    nplc: float | None = None

    @property
    def duration_s(self) -> float:
        measuring_s = (self.nplc or 0) * _INTEGRATION_S_PER_CYCLE
        return self.repeats * (self.width_s + measuring_s + self.gap_s + _SWITCHING_S)


class Reading(NamedTuple):
    amps: float
    in_compliance: bool
    """Whether the instrument held the voltage below the one asked for."""


class SourceMeter(Protocol):
    spans: ClassVar[Mapping[str, tuple[float, float]]]
    """The least and greatest size of any of `Sequence`'s fields that the instrument can keep to."""

    def __init__(self, link: Link, terminals: str) -> None: ...

    def check_model(self, identity: str) -> None:
        """Refuse any other instrument, given its answer to `*IDN?`. Changes nothing."""

    def switch_off(self) -> None:
        """Stop any sequence, then 0 V, then output off. Writes only, and waits for nothing."""

    def is_off(self) -> bool: ...

    def reset(self) -> None:
        """Forget the last user's settings. Called once, with the output off."""

    def prepare(self, sequence: Sequence) -> tuple[float, float]:
        """Set all that it depends on, output off. Returns the volts and compliance read back."""

    def run(self, sequence: Sequence) -> Reading | None:
        """Start what was prepared, on the instrument's clock, and see it end with output off."""


class Matrix(Protocol):
    channel_pattern: ClassVar[str]
    channel_example: ClassVar[str]

    def __init__(self, link: Link) -> None: ...

    def check_model(self, identity: str) -> None:
        """Refuse any other instrument, given its answer to `*IDN?`. Changes nothing."""

    def select(self, channels: Set[str]) -> Set[str]:
        """Close these, if any, and open all others. Returns those read back as closed."""
