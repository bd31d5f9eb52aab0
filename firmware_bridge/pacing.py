"""What the host has learnt of a link, and so how large and how many its frames should be."""

import math
from typing import NamedTuple

from firmware_bridge.frames import least_wire_bytes
from firmware_bridge.layout import MULTIPLY
from firmware_bridge.messages import Limits

_OVERHEAD_BYTES = least_wire_bytes(MULTIPLY.size)
_LEAST_BYTES = 8 * _OVERHEAD_BYTES
_USUAL_MOST_BYTES = 4000  # pyvisa-py stalls for 40 ms on a command of over 4,096
_LEAST_FRAME_S = 0.005  # shorter frames keep the host busier than the wire
_WINDOW_S = 0.25  # what a Ctrl-C may have to wait for
_MEMORY_BYTES = 2**16  # losses are forgotten over about this many


class Room(NamedTuple):
    """For a payload, either way."""

    wanted_bytes: int
    most_bytes: int
    """Worth going up to, to keep a vector in one piece."""


class Pacing:
    def __init__(self, bytes_per_s: float) -> None:
        self.bytes_per_s = bytes_per_s
        """The stated rate, or the best that has been seen: USB and TCP ignore the stated one."""
        self.limits = Limits(buffer_bytes=0)
        self.round_trip_s = math.inf
        self._recent_losses = self._recent_bytes = 0.0
        self._change_bytes = _USUAL_MOST_BYTES / 4

    @property
    def is_lossy(self) -> bool:
        return self._recent_losses > 0.5

    def note_frame(self, wire_bytes: int, *, lost: bool) -> None:
        kept = math.exp(-wire_bytes / _MEMORY_BYTES)
        self._recent_losses = self._recent_losses * kept + lost
        self._recent_bytes = self._recent_bytes * kept + wire_bytes

    def note_call(self, busier_way_bytes: float, elapsed_s: float) -> None:
        self.round_trip_s = min(self.round_trip_s, elapsed_s)
        self.bytes_per_s = max(self.bytes_per_s, busier_way_bytes / max(elapsed_s, 1e-3))

    def note_change(self, elapsed_s: float) -> None:
        """Cells may be far slower to write than the wire is, and each frame has a deadline."""
        is_quick = elapsed_s - self._change_bytes / self.bytes_per_s < _WINDOW_S
        wanted = self._change_bytes * (2 if is_quick else 0.5)
        self._change_bytes = min(max(wanted, _LEAST_BYTES), _USUAL_MOST_BYTES)

    def room(self, job_bytes: int | None) -> Room:
        """Small frames waste headers. Large ones fill the pipeline late and are oftener lost.

        Each pair of costs is equal, and least in sum, at a geometric mean. Changes have no
        `job_bytes`: nothing long comes back, so there is no pipeline to fill.
        """
        # Only a whole frame feeds the watchdog.
        in_time = self.bytes_per_s * self.limits.watchdog_ms / 2000 - _OVERHEAD_BYTES
        most = min(self.limits.max_payload_bytes, max(1, in_time))
        if self.is_lossy:
            most = min(most, math.sqrt(_OVERHEAD_BYTES * self._bytes_per_loss))
        wanted = self.bytes_per_s * _WINDOW_S
        if job_bytes is None:
            wanted = min(wanted, self._change_bytes)
        else:
            balanced = math.sqrt(_OVERHEAD_BYTES * job_bytes)
            wanted = min(wanted, max(balanced, self.bytes_per_s * _LEAST_FRAME_S))
        # Two frames must fit in the board's buffer for one to arrive while another is answered.
        overlapping = self.limits.buffer_bytes / 2 - 2 * _OVERHEAD_BYTES
        if overlapping > _LEAST_BYTES:
            wanted = min(wanted, overlapping)
        return Room(int(min(max(wanted, _LEAST_BYTES), most, _USUAL_MOST_BYTES)), int(most))

    def window_bytes(self, *, changes: bool) -> float:
        """How much may be on its way. A lost change takes all that follow it with it."""
        window = self.bytes_per_s * (_WINDOW_S + 2 * self.round_trip_s)
        return min(window, 2 * self._bytes_per_loss) if changes and self.is_lossy else window

    def patience_s(self, wire_bytes: int) -> float:
        """How long to wait for a reply before asking whether it was lost."""
        least_s = 0.002 if self.is_lossy else 0.05
        return least_s + 1.5 * (self.round_trip_s + wire_bytes / self.bytes_per_s)

    @property
    def _bytes_per_loss(self) -> float:
        return self._recent_bytes / self._recent_losses
