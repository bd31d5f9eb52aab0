"""What the emulated instruments share, and the emulated matrix. Each is a `server.Service`."""

import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Set
from dataclasses import dataclass, field
from typing import Protocol

from firmware_bridge.server import Respond

_MOST_LINE_BYTES = 1024


class Load(Protocol):
    """What is wired to the bench, as seen through the closed relays."""

    def siemens(self, closed: Set[str]) -> float:
        """One measurement, with its noise."""

    def stress(self, closed: Set[str], volts: float) -> None:
        """Called each time that the output has been on, for a read as for a pulse."""


@dataclass
class Circuit:
    load: Load
    closed: frozenset[str] = frozenset()
    output_on: bool = False
    relays_checked: bool = True
    """Whether the host has read the relays back since they last moved."""
    violations: list[str] = field(default_factory=list)
    """What a host did that could harm real cells or relays."""


class Instrument(ABC):
    def __init__(self, circuit: Circuit, model: str) -> None:
        self.circuit = circuit
        self.identity = f"KEITHLEY INSTRUMENTS,MODEL {model},{secrets.token_hex(4)},EMULATED"

    @abstractmethod
    def answer(self, line: str) -> str | None: ...

    def tick(self) -> None:  # noqa: B027
        """For one that works by itself."""

    def connect(self) -> Respond:
        unfinished = b""

        def respond(data: bytes) -> bytes:
            nonlocal unfinished
            *lines, unfinished = (unfinished + data).split(b"\n")
            unfinished = unfinished[:_MOST_LINE_BYTES]
            texts = (line[:_MOST_LINE_BYTES].decode("ascii", "replace").strip() for line in lines)
            answers = (self.answer(text) for text in texts if text)
            return "".join(f"{answer}\n" for answer in answers if answer is not None).encode()

        return respond


class EmulatedMatrix(Instrument):
    """A 707B or 3706A whose cards have these channels. It takes one TSP statement a line."""

    def __init__(self, circuit: Circuit, model: str, channels: Set[str]) -> None:
        super().__init__(circuit, model)
        self._channels, self._errors = channels, 0

    def answer(self, line: str) -> str | None:
        if line.upper() == "*IDN?":
            return self.identity
        if line == "errorqueue.clear()":
            self._errors = 0
        elif printed := re.fullmatch(r"print\((.*)\)", line):
            return "\t".join(self._value(part.strip()) for part in printed[1].split(","))
        elif call := re.fullmatch(r'channel\.(open|close|exclusiveclose)\("([^"]*)"\)', line):
            self._move(call[1], set(re.findall(r"[^,; ]+", call[2])))
        else:
            self._errors += 1
        return None

    def _value(self, expression: str) -> str:
        if expression == 'channel.getclose("allslots")':
            self.circuit.relays_checked = True
            return ";".join(sorted(self.circuit.closed)) or "nil"
        if expression == "errorqueue.count":
            return f"{self._errors:.5e}"
        text = re.fullmatch(r'"([^"]*)"', expression)
        return text[1] if text else "nil"

    def _move(self, verb: str, named: Set[str]) -> None:
        circuit = self.circuit
        if verb == "open" and named == {"allslots"}:
            named = self._channels
        if not named <= self._channels:
            self._errors += 1
            return
        kept = frozenset() if verb == "exclusiveclose" else circuit.closed
        closed = kept - named if verb == "open" else kept.union(named)
        if closed != circuit.closed:
            if circuit.output_on:
                circuit.violations.append("a relay moved with the output on")
            circuit.closed, circuit.relays_checked = closed, False
