"""What a user may say about files that do not say it themselves."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

from analogsim import checks
from analogsim.errors import AnalogsimError
from analogsim.studies.twins.files.units import ADVICE, reading_unit, time_unit

type Columns = str | int | Sequence[str | int] | None
"""Names, or numbers from 1. A text may hold several, with commas between."""

COLUMN_OPTIONS = (
    *("conductance", "resistance", "current", "voltage", "target", "time", "cell"),
    *("operation", "pulse", "direction", "up", "down", "ignore"),
)
MOST_PULSES_PER_READING = 1_000_000


@dataclass(frozen=True, kw_only=True)
class FileOptions:
    """Each holds for every file that it can apply to. docs/measurements.md describes them."""

    conductance: Columns = None
    resistance: Columns = None
    current: Columns = None
    voltage: Columns = None
    target: Columns = None
    time: Columns = None
    cell: Columns = None
    operation: Columns = None
    pulse: Columns = None
    direction: Columns = None
    up: Columns = None
    down: Columns = None
    ignore: Columns = None
    unit: str | None = None
    target_unit: str | None = None
    time_unit: str | None = None
    read_voltage: float | None = None
    pulses_per_reading: int | None = None
    decimal: str | None = None

    def __post_init__(self) -> None:
        for name in self.given():
            value = getattr(self, name)
            if name in COLUMN_OPTIONS:
                if not all(self.columns(name) or [""]):
                    raise AnalogsimError(f"{flag(name)} is {value!r}; name or number a column")
            elif name.endswith("unit"):
                kind, read = ("time", time_unit) if name == "time_unit" else ("", reading_unit)
                if not isinstance(value, str) or read(value) is None:
                    raise AnalogsimError(f"{flag(name)} is {value!r}; use {ADVICE[kind]}")
        volts = self.read_voltage
        if volts is not None and not checks.number("--read-voltage", volts, -20, 20):
            raise AnalogsimError("--read-voltage is 0; give the volts that the cells were read at")
        if (pulses := self.pulses_per_reading) is not None:
            checks.whole_number("--pulses-per-reading", pulses, 1, MOST_PULSES_PER_READING)
        if self.decimal is not None:
            checks.choice("--decimal", self.decimal, (".", ","))

    def given(self) -> list[str]:
        return [each.name for each in fields(self) if getattr(self, each.name) is not None]

    def columns(self, name: str) -> list[str]:
        value = getattr(self, name)
        if value is None:
            return []
        parts = value if isinstance(value, list | tuple | range) else str(value).split(",")
        return [str(part).strip() for part in parts]


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
