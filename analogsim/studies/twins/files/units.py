"""Units, and how headers write them."""

import re
import unicodedata
from typing import NamedTuple

import numpy as np

from analogsim.durations import SPELLINGS_S
from analogsim.studies.twins.measurements import Values

ADVICE = {
    "": "S, ohm or A with any prefix, as in uS or kohm, or a.u. for numbers on their own scale",
    "time": "us, ms, s, min, h, d, w or y",
    "voltage": "V or mV",
}

_PREFIXES = {"": 1.0, "m": 1e-3, "u": 1e-6, "μ": 1e-6, "n": 1e-9, "p": 1e-12}
_PREFIXES |= {"milli": 1e-3, "micro": 1e-6, "nano": 1e-9}
# No cell has megasiemens or milliohms, so a header's case does not matter.
_OHM_PREFIXES = {"": 1.0, "k": 1e3, "kilo": 1e3, "m": 1e6, "meg": 1e6, "mega": 1e6, "g": 1e9}
_OWN = {"a.u.", "a.u", "au", "arb", "arb.", "arb.units", "norm", "norm.", "normalized"}
_OWN |= {"normalised", "lsb", "level", "levels", "code", "codes", "counts"}
_BRACKETED = re.compile(r"(.*?)[(\[]([^()\[\]]*)[)\]]")
_SUFFIXED = re.compile(r"(.+?)(?:\s+in\s+|\s*[_/,]\s*|\s+)([^\s_/,]+)", re.IGNORECASE)


class Unit(NamedTuple):
    quantity: str
    """"conductance", "resistance", "current", "time", "voltage", or "" for a scale of its own."""
    size: float
    text: str

    def to_si(self, values: Values) -> Values:
        # Dividing rounds once, so that 10 uS and 1e-5 S are the same number.
        return values * self.size if self.size >= 1 else values / np.rint(1 / self.size)


OWN = Unit("", 1.0, "a.u.")
_READING_UNITS = {
    prefix + base: (quantity, size)
    for quantity, prefixes, bases in (
        ("conductance", _PREFIXES, ("s", "siemens")),
        ("resistance", _OHM_PREFIXES, ("ohm", "ohms", "ω")),
        ("current", _PREFIXES, ("a", "amp", "amps")),
    )
    for prefix, size in prefixes.items()
    for base in bases
} | dict.fromkeys(_OWN, ("", 1.0))


def _folded(text: str) -> str:
    return "".join(text.split()).casefold()


def reading_unit(text: str) -> Unit | None:
    found = _READING_UNITS.get(_folded(text))
    return found and Unit(*found, text)


def time_unit(text: str) -> Unit | None:
    size = SPELLINGS_S.get(_folded(text))
    return Unit("time", size, text) if size else None


def voltage_unit(text: str) -> Unit | None:
    size = {"v": 1.0, "volt": 1.0, "volts": 1.0, "mv": 1e-3}.get(_folded(text))
    return Unit("voltage", size, text) if size else None


def is_unit(text: str) -> bool:
    return any(read(text) for read in (reading_unit, time_unit, voltage_unit))


def split_name(header: str) -> tuple[str, str]:
    """A column's name in plain words, and its unit or "": from "G_read (uS)", "time_s", "R/ohm"."""
    name, unit = unicodedata.normalize("NFKC", header).strip(), ""
    found = _BRACKETED.fullmatch(name)
    if found or ((found := _SUFFIXED.fullmatch(name)) and _is_suffix(*found.groups())):
        name, unit = found.groups()
    words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())
    return " ".join(words), unit.strip().strip("-")


def _is_suffix(name: str, text: str) -> bool:
    """The ends of "read V", "cell A", "target level" and "target min" are no units."""
    name, text = name.casefold(), text.casefold()
    is_letter = len(text) == 1 and name in ("read", "pulse", "write", "cell", "device", "target")
    is_word = text in _OWN or (text == "min" and name == "target")
    return is_unit(text) and not is_word and (not is_letter or (name, text) == ("target", "s"))
