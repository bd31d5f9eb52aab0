"""Carry frames to a board through VISA, inside SCPI blocks.

The blocks that come back are passed on as they are. Frames delimit and check themselves, so a
block's head is only noise between them, and a late, damaged or partial block can mislead nobody.
"""

import re
import time
from contextlib import ExitStack, suppress

import pyvisa
from pyvisa.constants import SerialTermination, StatusCode
from pyvisa.resources import SerialInstrument, TCPIPSocket

from firmware_bridge import visa
from firmware_bridge.errors import BridgeError
from firmware_bridge.messages import printable
from firmware_bridge.scpi import EXCHANGE, MAKER, block
from firmware_bridge.transport import BITS_PER_BYTE, POLL_S, SerialTransport, no_answer

_REPEAT_S = 0.25
_MOST_READ_BYTES = 2**17
_IDENTITY = re.compile(rb"^[ -+\--~]+,[ -+\--~]+,[ -+\--~]*,[ -~]*(?=\r?\n)", re.MULTILINE)
_DEVICE_FILE = re.compile(r"ASRL(/.*?)(::INSTR)?", re.IGNORECASE)
_ERROR = re.compile(rb'-\d+,"[ -~]*"')


class VisaTransport:
    """Sockets and serial ports are streams, and take several queries at once. On the other
    interfaces a new query would discard the last one's reply, so each is read before the next."""

    wrapping_bytes = len(EXCHANGE + b"#41234\n")

    def __init__(self, resource: str, baud: int, timeout_s: float) -> None:
        self.name, self.bytes_per_s = resource, baud / BITS_PER_BYTE
        self._unread = b""
        with ExitStack() as held:
            # pyvisa-py takes no lock, and a second host would read the first one's replies.
            if device := _DEVICE_FILE.fullmatch(resource):
                held.callback(SerialTransport(device[1], baud).close)
            self._resource = port = visa.open_resource(resource, baud)
            held.callback(self._close_resource)
            self._is_stream = isinstance(port, TCPIPSocket | SerialInstrument)
            with visa.noticing_loss(resource):
                port.read_termination = None
                port.timeout = 1000 * (POLL_S if isinstance(port, TCPIPSocket) else timeout_s)
                if isinstance(port, SerialInstrument):
                    port.end_input = SerialTermination.none
            self._identify(timeout_s)
            self._held = held.pop_all()

    def send(self, data: bytes, timeout_s: float) -> None:
        self._query(EXCHANGE + block(data))

    def receive(self, expected_bytes: int) -> bytes:
        port = self._resource
        with visa.patiently(self.name):
            if isinstance(port, TCPIPSocket) and expected_bytes:
                return self._read(expected_bytes)
            if isinstance(port, SerialInstrument) and (waiting := port.bytes_in_buffer):
                return self._read(waiting)
            data, self._unread = self._unread, b""
            if expected_bytes and not data:
                time.sleep(POLL_S / 10)
            return data
        return b""

    def complaints(self) -> str:
        with suppress(BridgeError):
            if error := _ERROR.search(self._ask(b":SYST:ERR?")):
                return f" (its error queue says {printable(error[0])})"
        return ""

    def _ask(self, query: bytes) -> bytes:
        """What comes in a moment, or until it ends a line, after a query in plain text."""
        self._query(query)
        heard, until_s = b"", time.monotonic() + _REPEAT_S + 200 / self.bytes_per_s
        while time.monotonic() < until_s and not heard.endswith(b"\n"):
            heard += self.receive(1)
        return heard

    def close(self) -> None:
        self._held.close()

    def _close_resource(self) -> None:
        with suppress(OSError, pyvisa.Error):  # it may have been unplugged
            self._resource.close()

    def _identify(self, timeout_s: float) -> None:
        """Binary data is never sent to an instrument that has not said that it is a board."""
        deadline_s, heard = time.monotonic() + timeout_s, b""
        while time.monotonic() < deadline_s:
            heard = heard[-_MOST_READ_BYTES:] + self._ask(b"*IDN?")
            if re.search(rb"(?i)%b,[ -~]*\r?\n" % MAKER.encode(), heard):
                return
            strangers = _IDENTITY.findall(heard)
            if len(strangers) > len(set(strangers)):  # once might be damage
                raise BridgeError(
                    f'{self.name} is "{printable(strangers[-1])}", not a board that answers *IDN? '
                    f'with "{MAKER},..."; for a source-meter, use a bench: address'
                )
        raise no_answer(
            self.name, len(heard), f"{timeout_s:g} s of *IDN?", f"they end {heard[-24:]!r}"
        )

    def _query(self, query: bytes) -> None:
        with visa.patiently(self.name):
            self._resource.write_raw(query + b"\n")
            if not self._is_stream:
                self._unread += self._read(_MOST_READ_BYTES)

    def _read(self, most_bytes: int) -> bytes:
        port = self._resource
        with port.ignore_warning(StatusCode.success_max_count_read):
            return bytes(port.visalib.read(port.session, most_bytes)[0])
