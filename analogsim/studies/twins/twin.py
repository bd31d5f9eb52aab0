"""The profile, map and report that findings make."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from analogsim.boundary import translated
from analogsim.errors import AnalogsimError
from analogsim.files import make_writable_folder, user_path, write_whole
from analogsim.studies.tables import Table, interval_text
from analogsim.studies.twins.findings import Findings
from device_profiles import ChipMap, Profile, parse_profile
from device_profiles.schema import FORMAT
from device_profiles.writer import profile_text

_DIGITS = 5
_MOST_ROWS = 30  # of a table that is open, and so keeps the plots off the first screens
_NAME_CHARACTERS = 64


class TwinFiles(NamedTuple):
    """The files that a twin is saved in."""

    profile: Path
    report: Path
    map: Path

    @classmethod
    def checked(cls, out: str | Path, *, overwrite: bool) -> "TwinFiles":
        """Call it before measuring too, so that no measurement ends with nowhere to go."""
        path = user_path("out", out)
        if path.suffix.lower() != ".toml" or path.is_dir():
            raise AnalogsimError(f"out is {path}; name a file that ends in .toml")
        paths = cls(path, path.with_suffix(".html"), path.with_suffix(".map.safetensors"))
        if not overwrite and (taken := [each for each in paths if os.path.lexists(each)]):
            raise AnalogsimError(f"{taken[0]} exists; overwrite it, or choose another name")
        make_writable_folder(path.parent)
        return paths


@dataclass(frozen=True)
class Twin:
    """What `characterize` and `fit` return."""

    name: str
    source: str
    """What was measured."""
    findings: Findings = field(repr=False)
    chip_map: ChipMap | None = field(default=None, repr=False)
    facts: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """For `summary`."""

    @property
    def is_poor(self) -> bool:
        return bool(self.findings.problems)

    @cached_property
    @translated()
    def profile(self) -> Profile:
        """With a map, it is the very chip that was measured. A poor one has no intervals."""
        table = _nested(_rounded(self.findings.values()))
        table |= {"format": FORMAT, "name": self.name[:_NAME_CHARACTERS] or "twin"}
        table["description"] = f"Fitted to {self.source}."
        if self.is_poor:
            table["caution"] = f"this profile is a poor fit. {' '.join(self.findings.problems)}"
        if self.chip_map is not None:
            table["map"] = f"{self.name}.map.safetensors"
        table["provenance"] = {
            key: {"kind": each.kind, "source": each.source or self.source}
            | ({} if self.is_poor else _rounded({"low": each.low, "high": each.high}))
            for key, each in self.findings.keys.items()
        }
        return parse_profile(table, f"the profile fitted to {self.source}", self.chip_map)

    def rows(self) -> Table:
        rows = [["key", "value (95% interval)", "how"]]
        stated, origins = self.profile.stated(), self.profile.provenance
        for key, value in stated.items():
            parts = _numbers(key, value, origins[key].low, origins[key].high)
            how = origins[key].source if origins[key].kind == "published" else None
            rows += [[name, text, how or origins[key].kind] for name, text in parts]
        for name, each in self.findings.derived.items():
            rows.append([name, interval_text(*each[:3]), each.kind])
        bounds = self.findings.bounds.items()
        return rows + [[key, f"under {most:.2g}", "not seen, so left out"] for key, most in bounds]

    def verdict(self) -> list[str]:
        """Sentences: whether to trust it, what could not be told apart, and any notes."""
        found = self.findings
        lead = "POOR FIT: the profile should not be trusted, and so has no intervals."
        lead = lead if self.is_poor else "Good fit: the profile predicts held-out measurements."
        return [lead, *found.problems, *found.unresolved, *found.notes]

    def summary(self) -> dict[str, Any]:
        """For JSON."""
        found, origins = self.findings, self.profile.provenance
        return {
            "verdict": "poor" if self.is_poor else "good",
            "problems": found.problems,
            "unresolved": found.unresolved,
            "notes": found.notes,
            "estimates": {
                key: {"value": value, "low": origins[key].low, "high": origins[key].high}
                for key, value in self.profile.stated().items()
            },
            "upper_bounds": _rounded(found.bounds),
            "derived": {
                name: _rounded({"value": each.value, "low": each.low, "high": each.high})
                for name, each in found.derived.items()
            },
            **self.facts,
        }

    def save(self, out: str | Path, *, overwrite: bool = False) -> dict[str, Path]:
        """Write the profile, and beside it the report and any map. Returns where each went."""
        from analogsim.studies.report import Section, write_report

        paths, profile = TwinFiles.checked(out, overwrite=overwrite), self.profile
        written = {"profile": paths.profile, "report": paths.report}
        if self.chip_map is not None:
            profile, written["map"] = profile.model_copy(update={"map": paths.map.name}), paths.map
            write_whole(paths.map, self.chip_map.content)
        write_whole(paths.profile, profile_text(profile).encode())
        (lead, *more), rows = self.verdict(), self.rows()
        first = Section(
            lead, [profile.description, *more], table=rows, folded=len(rows) > _MOST_ROWS
        )
        sections = [first, *(draw() for draw in self.findings.sections)]
        write_report(paths.report, f"The twin {profile.name}", sections)
        return written


def _nested(keys: Mapping[str, Any]) -> dict[str, Any]:
    """From dotted names to a profile's tables."""
    table: dict[str, Any] = {}
    for dotted, value in keys.items():
        section, _, key = dotted.partition(".")
        table.setdefault(section, {})[key] = value
    return table


def _rounded(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {key: _rounded(each) for key, each in value.items() if each is not None}
    if isinstance(value, list | tuple):
        return list(map(_rounded, value))
    return float(f"{value:.{_DIGITS}g}") if isinstance(value, float) else value


def _numbers(name: str, value: Any, low: Any, high: Any) -> Iterable[tuple[str, str]]:
    """A name and a text for each number in a value, however deep."""
    if isinstance(value, dict) and "points" in value:
        ends = (
            end["points"] if end else [(None, None)] * len(value["points"]) for end in (low, high)
        )
        for (size, middle), (_, least), (_, most) in zip(value["points"], *ends, strict=True):
            yield from _numbers(f"{name} at {size:.3g}", middle, least, most)
    elif isinstance(value, list) and name.startswith("pulse.response"):
        for index, middle in enumerate(value):
            label = f"{name} at {2 * index / (len(value) - 1) - 1:.3g}"
            yield from _numbers(label, middle, low and low[index], high and high[index])
    elif isinstance(value, dict | list):
        age = f" at {value['age_s']:g} s" if isinstance(value, dict) and "age_s" in value else ""
        for part in value if isinstance(value, dict) else range(len(value)):
            is_row = isinstance(value[part], dict) and "age_s" in value[part]
            label = name if is_row else f"{name}{age}, {part}"
            if part != "age_s":
                yield from _numbers(label, value[part], low and low[part], high and high[part])
    elif isinstance(value, float) and low is not None:
        yield name, interval_text(value, low, high)
    else:
        yield name, f"{value:g}" if isinstance(value, float) else str(value).lower()
