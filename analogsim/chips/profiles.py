"""Profiles as users name them. Kept apart from `connect` so that reading one needs no numba."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import device_profiles
from analogsim.boundary import translated
from analogsim.errors import AnalogsimError
from device_profiles import Profile


@translated()
def load_profile(source: str | Path | Profile, changes: Mapping[str, Any] | None = None) -> Profile:
    """A shipped profile by name, or a TOML file, with `changes` such as `{"adc.bits": 4}`."""
    if not isinstance(source, str | Path | Profile):
        raise AnalogsimError(f"the chip is {source!r}; use a profile's name, a path or an address")
    profile = source if isinstance(source, Profile) else device_profiles.load_profile(source)
    return device_profiles.change_profile(profile, changes) if changes else profile
