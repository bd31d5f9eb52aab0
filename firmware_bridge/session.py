"""A host's session with a board: every request gets its own whole answer, or there is an error.

Rules:

- A link may lose frames but keeps their order. So a reply shows that every earlier request still
  unanswered was lost, or its reply was.
- Silence only ever prompts a PING. Work is sent again once a later reply has shown it lost, so a
  slow board is never asked twice, and lost work may be cut into smaller frames.
- Each change names the one before it, and each reply names the last that the board carried out.
  That tells a lost change from a lost reply, and makes the board refuse all that follow a gap.
- Something must get done before each deadline, whatever else keeps arriving.
"""

import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from firmware_bridge import messages
from firmware_bridge.board import Traffic
from firmware_bridge.errors import BridgeError, DeclinedError
from firmware_bridge.frames import (
    DIAGNOSED_BYTES,
    Frame,
    Parser,
    diagnosis,
    encode,
    least_wire_bytes,
)
from firmware_bridge.layout import CHANGES, GREETING, REPLY, STATE, Operation, Status
from firmware_bridge.pacing import Pacing, Room
from firmware_bridge.transport import Transport, no_answer

_REPEAT_S = 0.25
_BUSY_S = messages.MOST_WATCHDOG_MS / 1000 + 2 * _REPEAT_S  # a killed host's session ends by then


def new_number() -> int:
    """Of printable bytes, which COBS leaves in sight and a link that is not 8-bit clean spares."""
    return int.from_bytes(bytes(secrets.choice(range(0x22, 0x7E)) for _ in range(4)))


class Request(NamedTuple):
    payload: bytes
    parts: Sequence[Any]
    """The parts of the job that it does, to be put back if it is lost."""
    reply_bytes: int = 0
    take: Callable[[bytes], None] = lambda _: None


type Cut = Callable[[deque[Any], Room], Request]
"""Takes from the front of the queue as much as makes one request."""

_PROBE = Request(b"", (), STATE.size)


@dataclass
class _Sent:
    sequence: int
    operation: int
    request: Request
    """A probe, if nothing depends on it any more."""
    bytes_out: int
    bytes_back: int
    may_overrun: bool = False
    """A probe that the board's buffer had no room for, so that its loss says nothing."""

    def is_answered_by(self, reply: Frame) -> bool:
        return (reply.sequence, reply.operation) == (self.sequence, self.operation | REPLY)


class Session:
    """It owns its transport, and feeds the board's watchdog from a thread until it is closed."""

    def __init__(self, transport: Transport, timeout_s: float) -> None:
        self._transport, self._timeout_s = transport, timeout_s
        self._parser, self._pacing = Parser(), Pacing(transport.bytes_per_s)
        self._number = new_number()
        self._sequence = self._change_sent = self._change_done = 0
        self._bytes_sent = self._bytes_received = self._round_trips = self._frames_lost = 0
        self._sent_at_s, self._last_heard = 0.0, b""
        self._flight: deque[_Sent] = deque()
        # Re-entrant, as the garbage collector may close a session from any thread.
        self._lock, self._closing = threading.RLock(), threading.Event()
        try:
            self.description, self._pacing.limits = messages.unpack_greeting(self._greeting())
        except BaseException:
            transport.close()
            raise
        threading.Thread(target=self._feed_watchdog, daemon=True).start()

    @property
    def limits(self) -> messages.Limits:
        return self._pacing.limits

    @property
    def traffic(self) -> Traffic:
        return Traffic(self._bytes_sent, self._bytes_received, self._round_trips, self._frames_lost)

    def run(
        self, operation: Operation, parts: Sequence[Any], cut: Cut, job_bytes: int | None
    ) -> None:
        """Do all the parts as one pipeline. `job_bytes` is as `Pacing.room` takes it."""
        if not parts:
            return
        with self._lock:
            self._flight.clear()  # of an interrupted call, whose replies are now ignored
            self._round_trips += 1
            sent, received, start_s = self._bytes_sent, self._bytes_received, time.perf_counter()
            self._pipeline(operation, deque(parts), cut, job_bytes)
            moved = max(self._bytes_sent - sent, self._bytes_received - received)
            self._pacing.note_call(moved, time.perf_counter() - start_s)

    def ask(self, operation: Operation) -> None:
        """PING or OUTPUTS_OFF, which do no harm if they are repeated."""
        with self._lock:
            self._check(operation, self._ask(operation, STATE.size))

    def close(self) -> None:
        with closing(self._transport):
            self.leave()

    def leave(self) -> None:
        """Turn the outputs off and free the board, but keep the transport open."""
        self._closing.set()
        try:
            self.ask(Operation.OUTPUTS_OFF)
        except BridgeError as error:
            raise BridgeError(
                f"the board did not confirm that its outputs are off, which is now left to its "
                f"watchdog: {error}"
            ) from None

    def _greeting(self) -> bytes:
        give_up_s = time.perf_counter() + _BUSY_S
        while (reply := self._ask(Operation.HELLO, GREETING.size)).status == Status.BUSY:
            if time.perf_counter() > give_up_s:
                break
            time.sleep(_REPEAT_S / 4)
        self._check(Operation.HELLO, reply)
        return reply.payload

    def _ask(self, operation: Operation, reply_bytes: int) -> Frame:
        """For a request that does no harm if it is repeated."""
        wire_s = 2 * self._wire_s(reply_bytes)
        heard, asked_s = self._bytes_received, {}
        next_try_s = now_s = time.perf_counter()
        deadline_s = now_s + self._timeout_s + 4 * wire_s
        while now_s < deadline_s:
            if now_s >= next_try_s:
                asked_s[self._send(operation, _PROBE).sequence] = now_s
                next_try_s = now_s + min(_REPEAT_S, self._timeout_s / 8) + wire_s
            replies = self._receive(least_wire_bytes(reply_bytes))
            now_s = time.perf_counter()
            for reply in replies:
                if reply.sequence in asked_s and reply.operation == operation | REPLY:
                    reply_wire_bytes = least_wire_bytes(len(reply.payload))
                    self._pacing.note_call(reply_wire_bytes, now_s - asked_s[reply.sequence])
                    return reply
        heard_bytes = self._bytes_received - heard
        raise self._timed_out(operation, self._timeout_s, heard_bytes, answered=False)

    def _pipeline(
        self, operation: Operation, todo: deque[Any], cut: Cut, job_bytes: int | None
    ) -> None:
        flight, pacing = self._flight, self._pacing
        timeout_s = self._timeout_s + self.limits.work_s
        progress_s = activity_s = time.perf_counter()
        heard, answered, probes = self._bytes_received, False, 0
        while todo or any(sent.request.parts for sent in flight):
            room = pacing.room(job_bytes) if todo else None
            sending = room is not None and self._has_room(operation, room.wanted_bytes)
            if room and sending:
                flight.append(self._send(operation, cut(todo, room)))
                activity_s, probes = time.perf_counter(), 0
            elif self._is_time_to_probe(time.perf_counter() - activity_s, probes, bool(todo)):
                flight.append(probe := self._send(Operation.PING, _PROBE))
                waiting_bytes = sum(sent.bytes_out for sent in flight) - flight[0].bytes_out
                probe.may_overrun = waiting_bytes > self.limits.buffer_bytes
                activity_s, probes = time.perf_counter(), probes + 1
            for reply in self._receive(0 if sending and todo else flight[0].bytes_back):
                if any(sent.is_answered_by(reply) for sent in flight):
                    activity_s, answered, probes = time.perf_counter(), True, 0
                    if self._settle(reply, todo):
                        if operation in CHANGES:
                            pacing.note_change(activity_s - progress_s)
                        progress_s, heard, answered = activity_s, self._bytes_received, False
            wire_bytes = sum(s.bytes_out + s.bytes_back for s in flight if s.request.parts)
            if time.perf_counter() - progress_s > timeout_s + wire_bytes / pacing.bytes_per_s:
                heard_bytes = self._bytes_received - heard
                raise self._timed_out(operation, timeout_s, heard_bytes, answered=answered)

    def _has_room(self, operation: Operation, payload_bytes: int) -> bool:
        if not self._flight:
            return True
        oldest, *waiting = self._flight
        if operation in CHANGES:
            # A row is kept in one piece, so it may be longer than was wanted, as the last one was.
            longest = self._wire_bytes(payload_bytes) + payload_bytes // 254 + 1
            coming = max(longest, self._flight[-1].bytes_out)
        else:  # the reply may be what fills the room, so go by the requests before
            coming = max(sent.bytes_out for sent in self._flight)
        if coming + sum(sent.bytes_out for sent in waiting) > self.limits.buffer_bytes:
            return False
        queued = sum(max(sent.bytes_out, sent.bytes_back) for sent in waiting)
        return queued < self._pacing.window_bytes(changes=oldest.operation in CHANGES)

    def _is_time_to_probe(self, quiet_s: float, probes: int, more_to_send: bool) -> bool:
        oldest, newest = self._flight[0], self._flight[-1]
        if self._pacing.is_lossy and newest.request.parts and not more_to_send:
            # Nothing else is coming that would show the last request lost.
            return self.limits.buffer_bytes > 0 or quiet_s > self._patience_s(oldest, 0)
        return quiet_s > self._patience_s(oldest, probes)

    def _patience_s(self, oldest: _Sent, probes: int) -> float:
        patience_s = self._pacing.patience_s(oldest.bytes_out + oldest.bytes_back)
        longest_s = max(patience_s, min(_REPEAT_S, self._timeout_s / 8))
        return float(min(patience_s * 2 ** min(probes, 10), longest_s))

    def _settle(self, reply: Frame, todo: deque[Any]) -> bool:
        """Deal with a reply and all that it shows lost. Returns whether any work got done."""
        flight, earlier = self._flight, []
        while (own := flight.popleft()).sequence != reply.sequence:
            earlier.append(own)
        lost = [sent for sent in earlier if not sent.may_overrun]
        self._frames_lost += len(lost)
        for sent in *lost, own:
            self._pacing.note_frame(sent.bytes_out + sent.bytes_back, lost=sent is not own)
        if reply.status != Status.OUT_OF_ORDER or own.operation not in CHANGES:
            self._check(Operation(own.operation), reply)
        self._change_done = reply.last_change
        work = [sent for sent in (*earlier, own) if sent.request.parts]
        if work and work[0].operation in CHANGES:
            sequences = [sent.sequence for sent in work]
            done = sequences.index(reply.last_change) + 1 if reply.last_change in sequences else 0
            if work[-1] is own and reply.status == Status.OK and done < len(work):
                raise BridgeError(
                    f"the board on {self._transport.name} did not note a change as its last, as "
                    "rule 8 of the protocol asks"
                )
            undone = work[done:]
            if undone:
                undone += flight
                self._change_sent = reply.last_change
        else:
            undone = [sent for sent in work if sent is not own]
            done = len(work) - len(undone)
            own.request.take(reply.payload)
        for sent in reversed(undone):
            todo.extendleft(reversed(sent.request.parts))
            sent.request = _PROBE
        return done > 0

    def _send(self, operation: Operation, request: Request) -> _Sent:
        self._sequence = (self._sequence + 1) % 2**16
        while self._sequence in (self._change_sent, self._change_done):
            self._sequence = (self._sequence + 1) % 2**16
        data = encode(
            Frame(self._number, self._sequence, operation, 0, request.payload, self._change_sent)
        )
        if operation in CHANGES:
            self._change_sent = self._sequence
        self._transport.send(data, _REPEAT_S + 2 * len(data) / self._pacing.bytes_per_s)
        out, back = (
            len(data) + self._transport.wrapping_bytes,
            least_wire_bytes(request.reply_bytes),
        )
        self._bytes_sent += out
        self._sent_at_s = time.perf_counter()
        return _Sent(self._sequence, operation, request, out, back)

    def _wire_bytes(self, payload_bytes: int) -> int:
        return least_wire_bytes(payload_bytes) + self._transport.wrapping_bytes

    def _wire_s(self, payload_bytes: int) -> float:
        return self._wire_bytes(payload_bytes) / self._pacing.bytes_per_s

    def _receive(self, frame_bytes: int) -> list[Frame]:
        """Waits a moment for the rest of a frame that long, and not at all for 0."""
        data = self._transport.receive(
            frame_bytes and max(1, frame_bytes - 1 - self._parser.held_bytes)
        )
        self._bytes_received += len(data)
        self._last_heard = (self._last_heard + data)[-DIAGNOSED_BYTES:]
        return [frame for frame in self._parser.feed(data) if frame.session == self._number]

    def _feed_watchdog(self) -> None:
        interval_s = max(self.limits.watchdog_ms / 5000, 1.5 * self._wire_s(STATE.size))
        while not self._closing.wait(interval_s):
            # A failure here will meet the next real request too, which can report it.
            with self._lock, suppress(BridgeError):
                if self._closing.is_set() or time.perf_counter() - self._sent_at_s < interval_s:
                    continue
                self._send(Operation.PING, _PROBE)
                self._receive(least_wire_bytes(STATE.size))

    def _check(self, operation: Operation, reply: Frame) -> None:
        if reply.status == Status.OK:
            return
        board, words = f"the board on {self._transport.name}", messages.printable(reply.payload)
        if reply.status == Status.DECLINED:
            raise DeclinedError(words or f"{board} declined {operation.name}, and gave no reason")
        status = messages.status_name(reply.status)
        explained: dict[int, str] = {
            Status.NO_SESSION: (
                f"{board} was reset or taken by another host, so its weights are lost; "
                "connect again"
            ),
            Status.BUSY: f"{board} is busy: another program is using it; close that one first",
            Status.DEVICE_FAULT: (
                f"{board} reports a hardware fault ({words or 'it gives no reason'}) and has "
                "turned its outputs off; connect again once that is put right"
            ),
        }
        usual = f"{board} refused {operation.name} with {status} {words}".rstrip()
        raise BridgeError(explained.get(reply.status, usual))

    def _timed_out(
        self, operation: Operation, timeout_s: float, heard_bytes: int, *, answered: bool
    ) -> BridgeError:
        name = self._transport.name
        if answered:
            return BridgeError(
                f"the board on {name} answers, but every {operation.name} or its reply was lost "
                f"within {timeout_s:g} s; check the cable and the firmware, or lower "
                "the baud rate. Where bytes are damaged, wide tiles' frames may never get through"
            )
        wait = f"{timeout_s:g} s of {operation.name}{self._transport.complaints()}"
        return no_answer(name, heard_bytes, wait, diagnosis(self._last_heard, self._number))
