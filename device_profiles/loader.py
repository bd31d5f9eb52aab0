"""Find a profile, read it, and say what is wrong with it."""

import os
import tomllib
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from device_profiles.chip_map import MAX_MAP_BYTES, ChipMap
from device_profiles.curves import UNION_TAGS
from device_profiles.schema import Profile
from device_profiles.section import percent_hint

MAX_FILE_BYTES = 1_000_000
PROCESS = "process:"
"""Before a file's name, it leaves out the map of the one chip that was measured."""

_SHIPPED = Path(__file__).parent


class ProfileError(Exception):
    """A profile that cannot be used. The message names the place and the fix."""


def shipped_names() -> list[str]:
    return sorted(path.stem for path in _SHIPPED.glob("*.toml"))


def load_profile(source: str | Path) -> Profile:
    """Read a shipped profile by name, or a TOML file."""
    is_process = str(source).lower().startswith(PROCESS)
    name = os.path.expanduser(str(source)[len(PROCESS) * is_process :])  # noqa: PTH111
    # Not through Path, which would turn the file ./generic into the shipped name.
    path = _SHIPPED / f"{name.lower()}.toml" if name.lower() in shipped_names() else Path(name)
    table = {"name": path.stem[:64], **_read_table(path, name)}
    if is_process:
        table.pop("map", None)
    if not (isinstance(map_name := table.get("map"), str) and map_name):
        return parse_profile(table, name)
    try:
        chip_map = read_map(path.parent / map_name)
    except ProfileError as error:
        raise ProfileError(
            f"{name}: {error}. For other chips from its process, use {PROCESS}{name}"
        ) from None
    return parse_profile(table, name, chip_map)


def read_map(path: Path) -> ChipMap:
    try:
        if not path.is_file():
            raise ValueError("is missing; keep it beside its profile")
        if path.stat().st_size > MAX_MAP_BYTES:
            raise ValueError(f"is over {MAX_MAP_BYTES:,} bytes")
        if not (chip_map := ChipMap(path.read_bytes())).tiles:
            raise ValueError("has no tiles")
    except ValueError as error:
        raise ProfileError(f"the map {path} {error}") from None
    except OSError as error:
        raise ProfileError(f"cannot read the map {path}: {error.strerror}") from None
    return chip_map


def change_profile(profile: Profile, changes: Mapping[str, Any]) -> Profile:
    """Set keys by dotted name, or remove them with None. A changed key loses its provenance."""
    table = profile.as_table()
    for dotted, value in changes.items():
        section, _, key = dotted.partition(".")
        known = section in Profile.model_fields
        if not (known and key and isinstance(table.setdefault(section, {}), dict)):
            raise ProfileError(f'cannot change "{dotted}"; name a section and key, as in adc.bits')
        table[section][key] = value.tolist() if hasattr(value, "tolist") else value  # from NumPy
        if value is None and key in _section_holding([section, key]).model_fields:
            del table[section][key]
        table.get("provenance", {}).pop(dotted, None)
    return parse_profile(table, f"{profile.name}, as changed", profile.chip_map)


def parse_profile(
    table: Mapping[str, Any], origin: str, chip_map: ChipMap | None = None
) -> Profile:
    """Check a profile given as nested dictionaries. Messages begin with `origin`."""
    try:
        return Profile.model_validate(table, context=chip_map)
    except ValidationError as error:
        raise ProfileError(f"{origin}: {_explain(error.errors()[0])}") from None


def _read_table(path: Path, origin: str) -> dict[str, Any]:
    try:
        if not path.is_file():
            raise ProfileError(
                f'there is no profile "{origin}"{_suggestion(origin, shipped_names())}; '
                f"name a TOML file or one of {', '.join(shipped_names())}"
            )
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ProfileError(
                f"{origin} is over {MAX_FILE_BYTES:,} bytes, too large for a profile"
            )
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise ProfileError(f"{origin} is not UTF-8 text; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise ProfileError(f"{origin} is not valid TOML: {error}") from None
    except OSError as error:
        raise ProfileError(f"cannot read {origin}: {error.strerror}") from None


def _explain(error: ErrorDetails) -> str:
    names = [part for part in error["loc"] if isinstance(part, str) and part not in UNION_TAGS]
    key, value = ".".join(names), error["input"]
    if error["type"] == "value_error":
        text = str(error["ctx"]["error"])
        return key + text if text.startswith(".") else f"{key} {text}".strip()
    fields = _section_holding(names).model_fields
    if error["type"] == "extra_forbidden":
        return f"{key} is not a key{_suggestion(names[-1], list(fields))}; use {', '.join(fields)}"
    if names[0] == "costs" and len(names) > 2:
        return f"{'.'.join(names[:3])} cannot be {value!r:.60}; use {fields[names[1]].description}"
    allowed = fields[names[-1]].description if names[-1] in fields else None
    if names[0] == "provenance" and (len(names) < 3 or names[1] in Profile.model_fields):
        return 'provenance takes lines such as "adc.bits" = { kind = "assumed" }, the key in quotes'
    if error["type"] == "missing" and isinstance(error["loc"][-1], str):
        return f"{key} is missing; use {allowed}"
    return f"{key} is {value!r:.60}; use {allowed or f'a table, [{key}]'}{_hint(names[-1], error)}"


def _section_holding(names: list[str]) -> type[BaseModel]:
    """The model in which the last of these nested keys is looked up."""
    model: type[BaseModel] = Profile
    for name in names[:-1]:
        if name in model.model_fields:
            model = next(_models_in(model.model_fields[name].annotation), model)
    return model


def _models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for part in get_args(annotation):
        yield from _models_in(part)


def _hint(name: str, error: ErrorDetails) -> str:
    """The right spelling of levels given as bits, or of a percentage given as a fraction."""
    if error["type"] != "less_than_equal":
        return ""
    value = error["input"]
    if name == "bits" and value > 32:
        return f" (for {value} levels, write {(value - 1).bit_length()})"
    return percent_hint(value) if error["ctx"]["le"] == 1 else ""


def _suggestion(word: str, choices: list[str]) -> str:
    close = get_close_matches(word.lower(), choices, n=1)
    return f" (did you mean {close[0]}?)" if close else ""
