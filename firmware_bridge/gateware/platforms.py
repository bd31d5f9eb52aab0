"""The platforms of amaranth-boards, by name."""

import inspect
import pkgutil
import re
from difflib import get_close_matches
from importlib import import_module

import amaranth_boards
from amaranth.build import Platform

from firmware_bridge.errors import BridgeError

_OPEN_TOOLCHAINS = "IceStorm", "Trellis"
_BY_HAND = 'see "Other platforms" in docs/fpga.md'


def _squeezed(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())


def known() -> dict[str, type[Platform]]:
    """`ULX3S_85F_Platform`, for one, is `ulx3s-85f`."""
    modules = pkgutil.iter_modules(amaranth_boards.__path__, "amaranth_boards.")
    return {
        name.removesuffix("Platform").strip("_").replace("_", "-").lower(): member
        for module in modules
        for name, member in inspect.getmembers(import_module(module.name), inspect.isclass)
        if issubclass(member, Platform) and member.__module__ == module.name
        if not name.startswith("_") and not inspect.isabstract(member)
    }


def named(name: str) -> Platform:
    """A platform that has a UART, and is built by Yosys and nextpnr."""
    platforms = known()
    spellings = {_squeezed(spelling): spelling for spelling in platforms}
    if (wanted := _squeezed(name)) not in spellings:
        close = [spelling for spelling in spellings if wanted and spelling.startswith(wanted)]
        close = close or get_close_matches(wanted, spellings) or sorted(spellings)
        choices = ", ".join(spellings[spelling] for spelling in close)
        raise BridgeError(f"amaranth-boards has no platform {name!r}; try {choices}")

    try:
        platform = platforms[spellings[wanted]]()
    except ValueError as error:
        raise BridgeError(f"this release of Amaranth does not know {name}: {error}") from None
    if ("uart", 0) not in platform.resources:
        raise BridgeError(f"{name} has no UART resource; to put one on spare pins, {_BY_HAND}")
    if platform.toolchain not in _OPEN_TOOLCHAINS:
        raise BridgeError(
            f"{name} is built with {platform.toolchain}, whose timing report cannot be checked "
            f"here; install {', '.join(platform.required_tools)} and {_BY_HAND}"
        )
    return platform
