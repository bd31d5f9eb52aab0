"""What `explain` found."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from analogsim.files import make_folder, unused_paths, user_path
from analogsim.studies.explain.attribution import Attribution, Estimates, Measure
from analogsim.studies.explain.layers import Clipped, Gap
from analogsim.studies.twins.twin import Twin
from device_profiles import Profile


class Layer(NamedTuple):
    outputs: int
    inputs: int
    tiles: list[int]
    error: float
    """Given the inputs of ideal arithmetic: its RMS error, as a share of its ideal outputs' RMS."""
    clipped: Clipped


class TwinCheck(NamedTuple):
    profile: Profile
    gaps: dict[str, Gap]
    made: Twin | None
    """If it was characterised for this."""

    @property
    def differing(self) -> list[str]:
        """The layers in which it is not like the board."""
        return [name for name, gap in self.gaps.items() if gap.differs]

    @property
    def is_trusted(self) -> bool:
        return not (self.profile.caution or self.differing)


@dataclass(frozen=True, repr=False)
class Explanation:
    """Print it for the answer. Each score is by measure: "accuracy" or "rmse", "loss", "error".

    A PyTorch model's measures are "metric" and "error".
    """

    chip: str
    split: str
    rows: int | None
    """None where a metric of the user's runs its own."""
    measures: tuple[Measure, ...]
    ideal: dict[str, float]
    score: Estimates
    """On the chip or board itself."""
    lost: Estimates
    layers: dict[str, Layer]
    board_passes: int | None
    age_s: float | None
    trained_here: bool
    """Whether the network was last trained on a chip of this name."""
    notes: list[str] = field(default_factory=list)
    sources: Attribution | None = None
    """For a board, this and `by_layer` are its twin's. They are None if it has none."""
    by_layer: Attribution | None = None
    screened: dict[str, dict[str, float]] | None = None
    """If `by_layer` has only the worst layers: what every layer lost alone, in one trial."""
    trials: int | None = None
    twin: TwinCheck | None = None

    def __repr__(self) -> str:
        return f"<Explanation: {self.answer}>"

    def __str__(self) -> str:
        return self.answer

    @property
    def answer(self) -> str:
        from analogsim.studies.explain.wording import answer

        return answer(self)

    @property
    def cause(self) -> str | None:
        """The worst source. None if there are none, or all of them help."""
        return _worst(self.sources)

    @property
    def worst_layer(self) -> str | None:
        return _worst(self.by_layer)

    def summary(self) -> dict[str, Any]:
        """For JSON."""
        from analogsim.studies.explain.wording import what_varied

        twin = self.twin and {
            "name": self.twin.profile.name,
            "trusted": self.twin.is_trusted,
            "caution": self.twin.profile.caution,
            "characterised": self.twin.made is not None,
            "gaps": self.twin.gaps,
        }
        named = "answer", "cause", "worst_layer", "split", "rows", "age_s", "trials", "board_passes"
        scores = "ideal", "score", "lost", "sources", "by_layer", "screened", "layers", "notes"
        summary: dict[str, Any] = _plain(
            {name: getattr(self, name) for name in named}
            | {"chip_description": self.chip, "varied": what_varied(self)}
            | {"metric": self.measures[0].name}
            | {name: getattr(self, name) for name in scores}
            | {"twin": twin}
        )
        return summary

    def save(self, folder: str | Path) -> dict[str, Path]:
        """Write the report, and any twin that was made, under names that are not yet taken."""
        from analogsim.studies.explain.report import write_explanation

        make_folder(folder := user_path("the folder", folder))
        written = {}
        if self.twin and self.twin.made:
            stem = unused_paths(folder, "twin.toml", "twin.html")[0]
            written = {f"twin_{kind}": path for kind, path in self.twin.made.save(stem).items()}
        (report,) = unused_paths(folder, "explain.html")
        write_explanation(self, report)
        return {"report": report} | written


def _worst(found: Attribution | None) -> str | None:
    return (
        next((name for name in found.parts if name not in found.helpful), None) if found else None
    )


def _plain(value: Any) -> Any:
    value = value._asdict() if hasattr(value, "_asdict") else value
    return {key: _plain(each) for key, each in value.items()} if isinstance(value, dict) else value
