"""Chips described as data: the schema, its loader, and the shipped profiles."""

from device_profiles.chip_map import ChipMap
from device_profiles.curves import Curve
from device_profiles.loader import (
    ProfileError,
    change_profile,
    load_profile,
    parse_profile,
    shipped_names,
)
from device_profiles.schema import Profile

__all__ = [
    "ChipMap",
    "Curve",
    "Profile",
    "ProfileError",
    "change_profile",
    "load_profile",
    "parse_profile",
    "shipped_names",
]
