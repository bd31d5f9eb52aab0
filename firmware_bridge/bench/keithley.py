"""Drivers for the 2450 (SCPI) and the 707B and 3706A (TSP). docs/bench.md gives the sources."""

import math
import re
from collections.abc import Mapping, Set
from typing import ClassVar

from firmware_bridge.bench.instruments import Reading, Sequence
from firmware_bridge.bench.link import Link
from firmware_bridge.errors import BridgeError

VOLT_RANGES = 0.02, 0.2, 2.0, 20.0, 200.0
AMP_RANGES = 1e-8, 1e-7, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 0.1, 1.0
OVERRANGE = 1.05

# Bits of a reading's source status.
LIMITED, OUTPUT_WAS_ON = 32, 128
_OVERHEATED = 16

_PROTECTION_VOLTS = 2, 5, 10, 20, 40
_TAG = ":STAT:QUES:ENAB"  # it only masks status bits that nothing here uses
_LEVEL, _COMPLIANCE = ":SOUR:VOLT", ":SOUR:VOLT:ILIM"


def range_for(value: float, ranges: tuple[float, ...]) -> float:
    return next(top for top in ranges if abs(value) <= top * OVERRANGE)


def _check_model(link: Link, identity: str, model: str) -> None:
    if not re.match(rf"KEITHLEY[^,]*, ?MODEL {model}\b", identity, re.IGNORECASE):
        raise BridgeError(
            f"{link.name} is {identity!a:.80}, not a Keithley {model}; nothing on it was changed. "
            "Check the file's resource and model"
        )


class Keithley2450:
    # The delay block takes less, but switching the output would then set a pulse's width.
    spans: ClassVar[Mapping[str, tuple[float, float]]] = {
        "volts": (1e-3, 210.0),
        "compliance_amps": (1e-8, 1.05),
        "width_s": (1e-3, math.inf),
        "nplc": (0.01, 10.0),
    }

    def __init__(self, link: Link, terminals: str) -> None:
        self._link, self._terminals = link, terminals[:4].upper()

    def check_model(self, identity: str) -> None:
        _check_model(self._link, identity, "2450")
        language = self._link.ask("*LANG?", "SCPI|SCPI2400|TSP")[0]
        if language != "SCPI":
            raise BridgeError(
                f"{self._link.name} is set to the {language} commands, so its output was left as "
                "it is. Send it *LANG SCPI and restart it"
            )

    def switch_off(self) -> None:
        # A line each: the instrument drops the rest of a line after a command that it refuses.
        self._link.send(":ABOR", f"{_LEVEL} 0", ":OUTP OFF")

    def is_off(self) -> bool:
        return self._link.number(";".join(self._ask(":OUTP?"))) == 0

    def reset(self) -> None:
        self._ask("*RST", "*OPC?")

    def prepare(self, sequence: Sequence) -> tuple[float, float]:
        settings = self._settings(sequence)
        self._ask(
            "*CLS",
            f"{_LEVEL} 0",  # the last level may not fit the new range
            *(f"{name} {value}" for name, value in settings.items()),
            f"{_COMPLIANCE} {sequence.compliance_amps!r}",  # after the range, which can change it
            f"{_LEVEL} {sequence.volts!r}",
        )
        queries = [f"{name}?" for name in (*settings, _LEVEL, _COMPLIANCE)]
        answers = self._ask(*_blocks(sequence), *queries, ":SYST:ERR:COUN?")
        if len(answers) != len(queries) + 1:
            raise self._link.damaged(";".join(answers))
        *found, volts, amps, errors = answers
        if errors != "0":
            raise self._complaint(errors)
        for (name, value), answer in zip(settings.items(), found, strict=True):
            if not self._agree(value, answer):
                raise BridgeError(f"{self._link.name} was sent {name} {value} and has {answer!a}")
        return self._link.number(volts), self._link.number(amps)

    def run(self, sequence: Sequence) -> Reading | None:
        # The reading comes twice, so that a changed digit shows.
        data = [':TRAC:DATA? 1,1,"defbuffer1",READ,READ,SOURSTAT'] if sequence.nplc else []
        state = ":OUTP?", ":SYST:ERR:COUN?", ":TRIG:STAT?"
        answers = self._ask(
            ":INIT", "*WAI", f"{_LEVEL} 0", *state, *data, busy_s=sequence.duration_s
        )
        if answers[:3] != ["0", "0", "IDLE"]:
            raise self._complaint(";".join(answers))
        if not data:
            return None
        fields = [self._link.number(field) for field in answers[-1].split(",")]
        if len(fields) != 3 or fields[0] != fields[1]:
            raise self._link.damaged(answers[-1])
        status = int(fields[2])
        if status & (OUTPUT_WAS_ON | _OVERHEATED) != OUTPUT_WAS_ON:
            raise BridgeError(
                f"{self._link.name} measured with its output off or overheated (source status "
                f"{status}); check its interlock and its vents"
            )
        return Reading(fields[0], bool(status & LIMITED))

    def _settings(self, sequence: Sequence) -> dict[str, str | float]:
        """Whatever the front panel can change that would alter a pulse or a reading."""
        above = [f"PROT{volts}" for volts in _PROTECTION_VOLTS if volts > abs(sequence.volts)]
        return {
            ":SOUR:FUNC": "VOLT",
            ":SENS:FUNC": '"CURR:DC"',
            ":ROUT:TERM": self._terminals,
            ":OUTP:VOLT:SMOD": "NORM",
            ":SOUR:VOLT:PROT": above[0] if above else "NONE",
            ":SOUR:VOLT:RANG": range_for(sequence.volts, VOLT_RANGES),
            ":SOUR:VOLT:DEL": 0,
            ":SOUR:VOLT:READ:BACK": 0,
            ":SOUR:VOLT:HIGH:CAP": 0,
            ":SENS:CURR:RANG": range_for(sequence.compliance_amps, AMP_RANGES),
            ":SENS:CURR:NPLC": sequence.nplc or 1,
            ":SENS:CURR:UNIT": "AMP",
            ":SENS:CURR:AZER": 1,
            ":SENS:CURR:RSEN": 0,
            ":SENS:CURR:AVER": 0,
            ":SENS:CURR:REL:STAT": 0,
            ":CALC:CURR:MATH:STAT": 0,
        }

    def _agree(self, value: str | float, answer: str) -> bool:
        if isinstance(value, str):
            return answer.strip('"').startswith(value.strip('"')[:4])  # in short or long form
        return math.isclose(self._link.number(answer), value, rel_tol=1e-3)

    def _ask(self, *commands: str, busy_s: float = 0) -> list[str]:
        """The answers to the queries among them."""
        tag = self._link.tag()
        message = ";".join([f"{_TAG} {tag}", f"{_TAG}?", *commands, f"{_TAG}?"])
        reply = self._link.ask(message, "(;.*)?", tag, busy_s)[0]
        _, *answers = reply.split(";")
        if answers[-1:] != [tag]:
            raise self._complaint(reply)
        return answers[:-1]

    def _complaint(self, reply: str) -> BridgeError:
        """A reply stops short at a command that was refused, and the error queue says why."""
        code, text = self._link.ask(":SYST:ERR?", r'([-+]?\d+),"([^;"]*).*').groups()
        if int(code):
            return BridgeError(f"{self._link.name} reports error {code}, {text!a:.120}")
        return BridgeError(
            f"{self._link.name} sent {reply!a:.80}, which is damaged or shows a sequence cut "
            "short; check its cable, and that nothing else is using it"
        )


def _blocks(sequence: Sequence) -> list[str]:
    blocks = [("BUFF:CLE", ""), ("SOUR:STAT", ",ON"), ("DEL:CONS", f",{sequence.width_s!r}")]
    if sequence.nplc:
        blocks.append(("MEAS", ""))
    blocks += [("SOUR:STAT", ",OFF"), ("DEL:CONS", f",{sequence.gap_s!r}")]
    if sequence.repeats > 1:
        blocks.append(("BRAN:COUN", f",{sequence.repeats},2"))
    numbered = (f":TRIG:BLOC:{kind} {at}{rest}" for at, (kind, rest) in enumerate(blocks, 1))
    return [':TRIG:LOAD "Empty"', *numbered]


class Keithley707B:
    model = "707B"
    channel_pattern: ClassVar[str] = "[1-6][A-H1-8][0-9]{2}"
    channel_example: ClassVar[str] = "1A01"

    def __init__(self, link: Link) -> None:
        self._link = link

    def check_model(self, identity: str) -> None:
        _check_model(self._link, identity, self.model)

    def select(self, channels: Set[str]) -> Set[str]:
        listed = ",".join(sorted(channels))
        move = f'channel.exclusiveclose("{listed}")' if channels else 'channel.open("allslots")'
        tag = self._link.tag()
        report = f'print("{tag}", channel.getclose("allslots"), errorqueue.count, "{tag}")'
        closed, errors = self._link.ask(
            f"errorqueue.clear()\n{move}\n{report}", r"\t(.*)\t(.*)\t\d{5}", tag
        ).groups()
        if self._link.number(errors):
            raise BridgeError(
                f"{self._link.name} refused {move}; check that its cards have these channels, "
                "and that none is forbidden"
            )
        return set(re.split("[;,] ?", closed)) - {"nil", ""}


class Keithley3706A(Keithley707B):
    """Its channel commands are the 707B's."""

    model = "3706A"
    channel_pattern = "[1-6][0-9A-Z]{2,3}[0-9]"
    channel_example = "1101"
