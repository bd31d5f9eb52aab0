"""What was learnt about a chip or its cells."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

if TYPE_CHECKING:
    from analogsim.studies.report import Section


class Finding(NamedTuple):
    """A profile key's value. `low` and `high` end its 95% interval, and have the value's form."""

    value: Any
    low: Any = None
    high: Any = None
    kind: Literal["published", "measured", "fitted", "derived", "assumed"] = "fitted"
    source: str | None = None
    """By default, that of all the findings."""


@dataclass
class Findings:
    """From one experiment or several."""

    keys: dict[str, Finding] = field(default_factory=dict)
    """By dotted name."""
    bounds: dict[str, float] = field(default_factory=dict)
    """For keys that were looked for and not seen, the most that their size may be."""
    derived: dict[str, Finding] = field(default_factory=dict)
    """Figures that are no key of a profile."""
    unresolved: list[str] = field(default_factory=list)
    """A sentence for each set of quantities that could not be told apart."""
    problems: list[str] = field(default_factory=list)
    """A sentence for each way in which the fit is poor."""
    notes: list[str] = field(default_factory=list)
    sections: list[Callable[[], "Section"]] = field(default_factory=list)
    """Of the report. They are drawn only if it is written."""

    def add(self, other: "Findings") -> None:
        self.keys |= other.keys
        self.bounds |= other.bounds
        self.derived |= other.derived
        for name in "unresolved", "problems", "notes", "sections":
            getattr(self, name).extend(getattr(other, name))

    def values(self) -> dict[str, Any]:
        return {key: finding.value for key, finding in self.keys.items()}
