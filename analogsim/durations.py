"""The units that ages are given in."""

UNITS_S = {"ms": 1e-3, "s": 1.0, "h": 3600.0, "d": 86400.0, "y": 365 * 86400.0}
"""Those that ages are shown in."""

SPELLINGS_S = {
    spelling: seconds
    for spellings, seconds in {
        "ns": 1e-9,
        "us μs": 1e-6,
        "ms msec": UNITS_S["ms"],
        "s sec secs second seconds": UNITS_S["s"],
        "min mins minute minutes": 60.0,
        "h hr hrs hour hours": UNITS_S["h"],
        "d day days": UNITS_S["d"],
        "w week weeks": 7 * UNITS_S["d"],
        "y yr year years": UNITS_S["y"],
    }.items()
    for spelling in spellings.split()
}
"""Those that are read, once case-folded. "m" is left out: it could be ms, min or months."""
