"""Find and run Yosys, nextpnr and their kin."""

import sys
from importlib.metadata import entry_points
from pathlib import Path
from shutil import which

from firmware_bridge import toolchain
from firmware_bridge.errors import BridgeError

_SHIPPED_WITH = {"icepack": "nextpnr-ice40", "ecppack": "nextpnr-ecp5"}


def find(name: str) -> list[str]:
    """How to start the program: pip's build of it, whatever PATH is, or else one on PATH."""
    for script in entry_points(group="console_scripts", name=f"yowasp-{name}"):
        return [sys.executable, "-c", f"import {script.module} as tool; tool.{script.attr}()"]
    if path := which(name):
        return [path]
    package = _SHIPPED_WITH.get(name, name)
    raise BridgeError(f"{name} is not installed; run: pip install yowasp-{package}")


def run(name: str, arguments: list[str], folder: Path) -> str:
    """Paths must be relative to `folder`: pip's builds see a temporary folder of their own."""
    return toolchain.run([*find(name), *arguments], folder, name)


def yosys(script: str, folder: Path) -> None:
    run("yosys", ["-q", "-p", script], folder)
