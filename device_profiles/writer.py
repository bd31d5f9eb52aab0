"""A profile as the text of its file."""

from typing import Any

import tomlkit

from device_profiles.schema import Profile


def profile_text(profile: Profile) -> str:
    """A table for each section, and a line for each key or each row of a list of tables."""
    document = tomlkit.document()
    for name, value in sorted(profile.as_table().items(), key=lambda kv: isinstance(kv[1], dict)):
        if not isinstance(value, dict):
            document[name] = value
        elif value:
            document[name] = section = tomlkit.table()
            section.update({key: _inline(each, tall=True) for key, each in value.items()})
    return tomlkit.dumps(document)


def _inline(value: Any, *, tall: bool = False) -> Any:
    if isinstance(value, dict):
        table = tomlkit.inline_table()
        table.update({key: _inline(each) for key, each in value.items()})
        return table
    if isinstance(value, list):
        array = tomlkit.array()
        array.extend(map(_inline, value))
        return array.multiline(tall and any(isinstance(each, dict) for each in value))
    return value
