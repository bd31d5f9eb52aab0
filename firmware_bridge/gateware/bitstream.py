"""Synthesise, place and route the design for a platform, and check its timing."""

import json
import re
from pathlib import Path

from amaranth import Elaboratable
from amaranth.build import Platform

from firmware_bridge.errors import BridgeError
from firmware_bridge.gateware import tools

_NAME = "analogsim"
PRODUCTS = {
    f"{_NAME}.v": "the design as Verilog",
    f"{_NAME}.bin": "the bitstream",
    f"{_NAME}.bit": "the bitstream",
    f"{_NAME}.pcf": "pin and clock constraints",
    f"{_NAME}.lpf": "pin and clock constraints",
    f"{_NAME}.tim": "nextpnr's report of cells and timing",
}

# What nextpnr calls them in iCE40, and in ECP5 and MachXO2.
_RESOURCES = {"cells": "ICESTORM_LC|TRELLIS_COMB", "block_rams": "ICESTORM_RAM|DP16KD|DP8KC"}
_CLOCK = re.compile(r"Max frequency for clock +'(.+)': ([\d.]+) MHz \(\w+ at ([\d.]+) MHz\)")
_TO_VERILOG = f"read_rtlil {_NAME}.il; proc -nomux -norom; write_verilog -noattr {_NAME}.v"


def build(top: Elaboratable, platform: Platform, folder: Path) -> dict[str, float | int]:
    """Leave the `PRODUCTS` in the folder, and say how large and how fast the design is."""
    plan = platform.prepare(top, _NAME, emit_src=False, nextpnr_opts="--timing-allow-fail")
    commands = json.loads(plan.files[f"{plan.script}.json"])["commands"]
    for name, *_ in commands:
        tools.find(name)  # so that a missing one is named before a long synthesis
    for name, text in plan.files.items():
        (folder / name).write_text(text, "utf-8")
    report = folder / f"{_NAME}.tim"
    try:
        for name, *arguments in commands:
            tools.run(name, arguments, folder)
    except BridgeError:
        if report.exists():
            usage(report.read_text("utf-8"))  # it explains the usual cause better than nextpnr
        raise
    tools.yosys(_TO_VERILOG, folder)
    return timing(text := report.read_text("utf-8")) | usage(text)


def usage(report: str) -> dict[str, int]:
    counts: dict[str, int] = {}
    for resource, kinds in _RESOURCES.items():
        if found := re.search(rf"(?:{kinds}): +(\d+)/ *(\d+)", report):
            used, available = map(int, found.groups())
            if used > available:
                way_out = "a larger device" if resource == "cells" else "fewer tiles"
                raise BridgeError(
                    f"the design needs {used} {resource.replace('_rams', ' RAMs')} and the device "
                    f"has {available}; name {way_out}"
                )
            counts |= {resource: used, f"{resource}_available": available}
    return counts


def timing(report: str) -> dict[str, float]:
    """Of the core's clock, which is the slowest. A clock's last line comes after routing."""
    clocks = {name: (float(got), float(wanted)) for name, got, wanted in _CLOCK.findall(report)}
    if not clocks:
        raise BridgeError("nextpnr did not report how fast the design can run")
    for achieved, required in clocks.values():
        if achieved < required:
            raise BridgeError(f"the design fails timing: it reaches {achieved} MHz, not {required}")
    achieved, required = min(clocks.values(), key=lambda mhz: mhz[1])
    return {"achieved_mhz": achieved, "required_mhz": required}
