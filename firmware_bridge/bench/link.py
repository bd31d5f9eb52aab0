"""Lines of text to and from one instrument, each reply within one deadline.

A reply that comes late stays in the stream, and nothing in VISA clears it for certain. So a driver
has the instrument echo a fresh `tag()` around each answer, and `ask` skips every other line.
"""

import re
import secrets
import time

from pyvisa.resources import TCPIPSocket

from firmware_bridge.errors import BridgeError
from firmware_bridge.visa import noticing_loss, open_resource, patiently

_TAGS = range(10000, 32768)  # five digits each, and they fit a SCPI status register
_MOST_LINE_BYTES = 4096
# A socket's timeout starts again with each byte, so it is read briefly and a little at a time.
_SOCKET_POLL_S = 0.01
_CHUNK_BYTES = 128

_IDENTITY = r"[A-Za-z][^,;]*(,[^,;]*){3}"
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([Ee][-+]?\d{1,2})?")


class Link:
    def __init__(self, name: str, timeout_s: float) -> None:
        self.name, self._timeout_s = name, timeout_s
        self._resource = open_resource(name)
        self._polls = isinstance(self._resource, TCPIPSocket)
        self._tags_used = secrets.randbelow(len(_TAGS))  # unlike those of a host before this one
        self._busy_until = 0.0

    def tag(self) -> str:
        self._tags_used += 1
        return str(_TAGS[self._tags_used % len(_TAGS)])

    def send(self, *lines: str) -> None:
        """In one write: a second would wait for Nagle's timer, or never come from a killed host."""
        with noticing_loss(self.name):
            self._resource.timeout = 1000 * self._timeout_s
            self._resource.write("\n".join(lines))

    def ask(self, message: str, reply: str, tag: str = "", busy_s: float = 0) -> re.Match[str]:
        """The first line with `tag` and then the pattern `reply`, due after `busy_s` of work."""
        self._busy_until = max(self._busy_until, time.monotonic()) + busy_s
        deadline = self._busy_until + self._timeout_s
        self.send(message)
        line = heard = b""
        while (left_s := deadline - time.monotonic()) > 0:
            line = (line + self._read(left_s))[-_MOST_LINE_BYTES:]
            heard = line or heard
            if line.endswith(b"\n"):
                text = line.decode("ascii", "replace").strip()
                match = re.fullmatch(reply, text[text.find(tag) + len(tag) :])
                if match and tag in text:
                    self._busy_until = 0.0
                    return match
                line = b""
        sent = f", and sent {heard[-60:]!r} instead" if heard else ""
        raise BridgeError(
            f"{self.name} did not answer within {self._timeout_s:g} s{sent}; check its cable and "
            "power, and that no other program is using it"
        )

    def identify(self) -> str:
        """The answer to `*IDN?`."""
        return self.ask("*IDN?", _IDENTITY)[0]

    def number(self, text: str) -> float:
        """Unlike `float`, it refuses `nan`, `inf` and `1_0`."""
        if not _NUMBER.fullmatch(text.strip()):
            raise self.damaged(text)
        return float(text)

    def damaged(self, reply: str) -> BridgeError:
        return BridgeError(f"{self.name} sent a damaged reply, {reply!a:.80}; check its cable")

    def close(self) -> None:
        self._resource.close()

    def _read(self, left_s: float) -> bytes:
        with patiently(self.name):
            self._resource.timeout = 1000 * (_SOCKET_POLL_S if self._polls else left_s)
            return self._resource.read_bytes(_CHUNK_BYTES, break_on_termchar=True)
        return b""
