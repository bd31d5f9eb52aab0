"""An emulated 2450 that sources volts and measures amps, with its trigger model.

As on the instrument, `*WAI` holds up every later command, a sequence outlives the host that started
it, and an aborted one leaves the output as it was.
"""

import math
import re
import time
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any

from firmware_bridge import scpi
from firmware_bridge.bench.emulator import Circuit, Instrument
from firmware_bridge.bench.keithley import (
    AMP_RANGES,
    LIMITED,
    OUTPUT_WAS_ON,
    OVERRANGE,
    VOLT_RANGES,
    range_for,
)

_ILLEGAL_VALUE = -224, "Illegal parameter value"
_OUT_OF_RANGE = -222, "Data out of range"
_CONFLICT = -221, "Settings conflict"
_OVERFLOW = 9.9e37
_LEAST_COMPLIANCE_PER_RANGE = 0.1
_MOST_BLOCKS, _MOST_REPEATS, _MOST_READINGS, _MOST_DELAY_S = 63, 100_000, 100_000, 1e4


class _RefusedError(Exception):
    """Its arguments are a SCPI error."""


def _number(low: float, high: float, text: str) -> float:
    if not low <= float(text) <= high:
        raise _RefusedError(*_OUT_OF_RANGE)
    return float(text)


def _whole(low: int, high: int, text: str) -> int:
    return round(_number(low, high, text))


def _switch(text: str) -> int:
    return {"0": 0, "OFF": 0, "1": 1, "ON": 1}[text.upper()]


def _word(choices: str, text: str) -> str:
    """The short form of one of the choices, which are spelt as in a manual."""
    for choice in choices.split():
        if scpi.header(choice).fullmatch(text.strip("'\"")):
            return re.sub(r"[a-z\[\]]", "", choice)
    raise ValueError(text)


def _range(ranges: tuple[float, ...], text: str) -> float:
    most = ranges[-1] * OVERRANGE
    return range_for(_number(-most, most, text), ranges)


def _words(choices: str) -> Callable[[str], str]:
    return lru_cache(maxsize=16)(partial(_word, choices))


_VOLT, _CURR = ":SOURce:VOLTage", ":SENSe:CURRent"
_PROTECTIONS = " ".join(f"PROT{volts}" for volts in (2, 5, 10, *range(20, 181, 20))) + " NONE"
# A setting's name here, its header, what reads its value, and its value after a reset.
_SETTINGS: dict[str, tuple[str, Callable[[str], Any], Any]] = {
    "source": (":SOURce:FUNCtion[:MODE]", _words("VOLTage CURRent"), "VOLT"),
    "sense": (":SENSe:FUNCtion[:ON]", _words("CURRent[:DC] VOLTage[:DC] RESistance"), "CURR:DC"),
    "terminals": (":ROUTe:TERMinals", _words("FRONt REAR"), "FRON"),
    "off_state": (":OUTPut:VOLTage:SMODe", _words("NORMal HIMPedance ZERO GUARd"), "NORM"),
    "volts": (f"{_VOLT}[:LEVel]", partial(_number, -210, 210), 0.0),
    "compliance": (f"{_VOLT}:ILIMit[:LEVel]", partial(_number, 1e-9, 1.05), 105e-6),
    "protection": (f"{_VOLT}:PROTection[:LEVel]", _words(_PROTECTIONS), "NONE"),
    "volt_range": (f"{_VOLT}:RANGe", partial(_range, VOLT_RANGES), 0.02),
    "volt_range_auto": (f"{_VOLT}:RANGe:AUTO", _switch, 1),
    "delay": (f"{_VOLT}:DELay", partial(_number, 0, _MOST_DELAY_S), 0.001),
    "read_back": (f"{_VOLT}:READ:BACK", _switch, 1),
    "high_capacitance": (f"{_VOLT}:HIGH:CAPacitance", _switch, 0),
    "amp_range": (f"{_CURR}:RANGe[:UPPer]", partial(_range, AMP_RANGES), 1e-4),
    "amp_range_auto": (f"{_CURR}:RANGe:AUTO", _switch, 1),
    "nplc": (f"{_CURR}:NPLCycles", partial(_number, 0.01, 10), 1.0),
    "unit": (f"{_CURR}:UNIT", _words("AMP OHM WATT"), "AMP"),
    "autozero": (f"{_CURR}:AZERo[:STATe]", _switch, 1),
    "four_wire": (f"{_CURR}:RSENse", _switch, 0),
    "filter": (f"{_CURR}:AVERage[:STATe]", _switch, 0),
    "offset": (f"{_CURR}:RELative", partial(_number, -1.05, 1.05), 0.0),
    "offset_on": (f"{_CURR}:RELative:STATe", _switch, 0),
    "math": (":CALCulate:CURRent:MATH:STATe", _switch, 0),
}
# What reads each block's parameters, after its number.
_BLOCKS: dict[str, list[Callable[[str], Any]]] = {
    "BUFFer:CLEar": [],
    "SOURce:STATe": [_switch],
    "DELay:CONStant": [partial(_number, 0, _MOST_DELAY_S)],
    "MEASure": [],
    "BRANch:COUNter": [partial(_whole, 1, _MOST_REPEATS), partial(_whole, 1, _MOST_BLOCKS)],
}
_ELEMENT = _words("READing SOURce SOURSTATus")


class Emulated2450(Instrument):
    """`time_scale` is the real seconds that one of its own takes: 1 for real time, 0 for none."""

    def __init__(self, circuit: Circuit, time_scale: float = 0.0) -> None:
        super().__init__(circuit, "2450")
        self.language, self.errors = "SCPI", scpi.ErrorQueue()
        self._time_scale, self._status_mask = time_scale, 0
        self._running: Iterator[float] | None = None
        self._due = 0.0
        self._handlers = [
            (scpi.header(spelling), handler) for spelling, handler in self._commands().items()
        ]
        self._handler_for = lru_cache(maxsize=256)(self._find_handler)
        self._reset()

    def answer(self, line: str) -> str | None:
        answers = []
        try:
            for command in filter(None, line.split(";")):
                self.tick()
                name, _, rest = command.strip().partition(" ")
                arguments = [part.strip() for part in rest.split(",")] if rest else []
                if (answer := self._handler_for(name)(*arguments)) is not None:
                    answers.append(f"{answer:.6E}" if isinstance(answer, float) else str(answer))
        except _RefusedError as error:
            self.errors.add(error.args)
        except (ValueError, KeyError, TypeError):
            self.errors.add(_ILLEGAL_VALUE)
        return ";".join(answers) or None

    def tick(self) -> None:
        while self._running is not None and time.monotonic() >= self._due:
            if (seconds := next(self._running, None)) is None:
                self._running = None
            else:
                self._due += seconds * self._time_scale

    def _commands(self) -> dict[str, Callable[..., object]]:
        commands: dict[str, Callable[..., object]] = {
            "*IDN?": lambda: self.identity,
            "*LANG?": lambda: self.language,
            "*RST": self._reset,
            "*CLS": self.errors.clear,
            "*WAI": partial(self._wait, None),
            "*OPC?": partial(self._wait, 1),
            ":SYSTem:ERRor[:NEXT]?": self.errors.next,
            ":SYSTem:ERRor:COUNt?": self.errors.__len__,
            ":STATus:PRESet": partial(self._set_status_mask, "0"),
            ":STATus:QUEStionable:ENABle": self._set_status_mask,
            ":STATus:QUEStionable:ENABle?": lambda: self._status_mask,
            ":OUTPut[:STATe]": self._switch_output,
            ":OUTPut[:STATe]?": lambda: int(self.circuit.output_on),
            f"{_VOLT}:ILIMit[:LEVel]:TRIPped?": lambda: int(self._limited),
            ":READ?": self._read,
            ":TRACe:ACTual?": lambda *_: len(self._readings),
            ":TRACe:DATA?": self._data,
            ":INITiate[:IMMediate]": self._start,
            ":ABORt": self._abort,
            ":TRIGger:STATe?": lambda: f"{self._state};{self._state};{self._last_block}",
            ":TRIGger:LOAD": self._load,
        }
        for kind in _BLOCKS:
            commands[f":TRIGger:BLOCk:{kind}"] = partial(self._add_block, kind)
        for name, (spelling, _, _) in _SETTINGS.items():
            commands[spelling] = partial(self._set, name)
            commands[f"{spelling}?"] = partial(self._get, name)
        return commands

    def _find_handler(self, name: str) -> Callable[..., object]:
        for pattern, handler in self._handlers:
            if pattern.fullmatch(name):
                return handler
        raise _RefusedError(*scpi.UNDEFINED_HEADER)

    def _reset(self) -> None:
        self._set_output(0)
        self.settings = {name: default for name, (_, _, default) in _SETTINGS.items()}
        self._blocks: dict[int, tuple[str, list[Any]]] = {}
        self._readings: list[dict[str, float]] = []
        self._running, self._state, self._last_block = None, "EMPTY", 0
        self._limited = self._compliance_checked = False

    def _require_idle(self) -> None:
        if self._running is not None:
            raise _RefusedError(*_CONFLICT)

    def _switch_output(self, state: str) -> None:
        self._require_idle()
        self._set_output(_switch(state))

    def _read(self) -> float:
        self._require_idle()
        return self._measure()["READ"]

    def _set_status_mask(self, text: str) -> None:
        self._status_mask = _whole(0, 65535, text)

    def _get(self, name: str) -> object:
        self._compliance_checked |= name == "compliance"
        return f'"{self.settings[name]}"' if name == "sense" else self.settings[name]

    def _set(self, name: str, text: str) -> None:
        self._require_idle()
        new = self.settings | {name: _SETTINGS[name][1](text)}
        if name.endswith("_range"):
            new[f"{name}_auto"] = 0
        if new["volt_range_auto"]:
            new["volt_range"] = range_for(new["volts"], VOLT_RANGES)
        if abs(new["volts"]) > new["volt_range"] * OVERRANGE:
            raise _RefusedError(*_OUT_OF_RANGE)
        # The instrument changes a limit that does not suit its ranges, and logs no error.
        if not new["amp_range_auto"]:
            least = new["amp_range"] * _LEAST_COMPLIANCE_PER_RANGE
            new["compliance"] = max(new["compliance"], least)
        if new["volt_range"] == VOLT_RANGES[-1]:
            new["compliance"] = min(new["compliance"], 0.105)
        self._compliance_checked &= new["compliance"] == self.settings["compliance"]
        self.settings = new

    def _set_output(self, on: int) -> None:
        circuit = self.circuit
        if on and not self._compliance_checked:
            circuit.violations.append("the output went on before its compliance was read back")
        if on and not circuit.relays_checked:
            circuit.violations.append("the output went on before the relays were read back")
        if circuit.output_on and not on:
            circuit.load.stress(circuit.closed, self._volts())
        circuit.output_on = bool(on)

    def _volts(self) -> float:
        settings = self.settings
        if not self.circuit.output_on or settings["source"] != "VOLT":
            return 0.0
        most = float(settings["protection"].removeprefix("PROT").replace("NONE", "inf"))
        return math.copysign(min(abs(settings["volts"]), most), settings["volts"])

    def _measure(self) -> dict[str, float]:
        settings, volts = self.settings, self._volts()
        amps = volts * self.circuit.load.siemens(self.circuit.closed)
        self._limited = abs(amps) >= settings["compliance"]
        if self._limited:
            amps = math.copysign(settings["compliance"], amps)
        value = amps - settings["offset"] * settings["offset_on"]
        if settings["sense"] == "VOLT:DC":
            value = volts
        elif settings["sense"] == "RES" or settings["unit"] == "OHM":
            value = volts / amps if amps else _OVERFLOW
        elif not settings["amp_range_auto"] and abs(amps) > settings["amp_range"] * OVERRANGE:
            value = _OVERFLOW
        elif settings["unit"] == "WATT":
            value *= volts
        status = OUTPUT_WAS_ON * self.circuit.output_on + LIMITED * self._limited
        del self._readings[:-_MOST_READINGS]
        self._readings.append({"READ": value, "SOUR": volts, "SOURSTAT": status})
        return self._readings[-1]

    def _data(self, first: str, last: str, _buffer: str = "", *elements: str) -> str:
        start, stop = (_whole(1, len(self._readings), index) for index in (first, last))
        names = [_ELEMENT(element) for element in elements] or ["READ"]
        readings = self._readings[start - 1 : stop]
        return ",".join(f"{reading[name]:.6E}" for reading in readings for name in names)

    def _edit_model(self) -> None:
        self._require_idle()
        if self.circuit.output_on:
            self.circuit.violations.append("a sequence was set up with the output on")

    def _load(self, template: str) -> None:
        _word("EMPTY", template)
        self._edit_model()
        self._blocks, self._state = {}, "EMPTY"

    def _add_block(self, kind: str, number: str, *texts: str) -> None:
        self._edit_model()
        values = [parse(text) for parse, text in zip(_BLOCKS[kind], texts, strict=True)]
        self._blocks[_whole(1, _MOST_BLOCKS, number)] = kind, values
        self._state = "BUILDING"

    def _start(self) -> None:
        self._require_idle()
        if self._blocks:
            self._running, self._due, self._state = self._steps(), time.monotonic(), "RUNNING"

    def _abort(self) -> None:
        if self._running is not None:
            self._running, self._state = None, "ABORTED"

    def _wait(self, answer: int | None) -> int | None:
        while self._running is not None:
            time.sleep(max(0.0, self._due - time.monotonic()))
            self.tick()
        return answer

    def _steps(self) -> Iterator[float]:
        """Run the blocks, yielding the seconds that each wait takes."""
        at, visits = 1, dict.fromkeys(self._blocks, 0)
        while at in self._blocks:
            (kind, values), self._last_block = self._blocks[at], at
            visits[at] += 1
            if kind == "BUFFer:CLEar":
                self._readings.clear()
            elif kind == "SOURce:STATe":
                self._set_output(values[0])
            elif kind == "DELay:CONStant":
                yield values[0]
            elif kind == "MEASure":
                yield self.settings["delay"] + self.settings["nplc"] / 50
                self._measure()
            elif visits[at] < values[0]:
                at = values[1] - 1
            at += 1
        self._state = "IDLE"
        if self.circuit.output_on:
            self.circuit.violations.append("a sequence ended with the output on")
