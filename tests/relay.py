"""A cable between two ptys, with a baud rate, a latency and damage. Also run by the benchmarks."""

import os
import select
import threading
import time
from collections import deque
from contextlib import suppress

import numpy as np

from firmware_bridge.server import Pty

_SLICE_S = 0.0005


class _Way:
    def __init__(self, source, sink, baud, latency_s, damage, seed):
        self.source, self.sink, self.queue, self.free_at = source, sink, deque(), 0.0
        self.byte_s, self.latency_s = 10 / baud if baud else 0, latency_s
        self.damage, self.random = damage, np.random.default_rng(seed)
        self.bytes = self.damaged = 0

    def take(self):
        data = bytearray(os.read(self.source, 65536))
        self.bytes += len(data)
        for at in np.flatnonzero(self.random.random(len(data)) < self.damage)[::-1]:
            flipped, extra = data[at] ^ 1 << self.random.integers(8), self.random.integers(256)
            data[at : at + 1] = [[flipped], [], [extra, data[at]]][self.random.integers(3)]
            self.damaged += 1
        size = max(1, int(_SLICE_S / self.byte_s)) if self.byte_s else 65536
        self.free_at = max(self.free_at, time.perf_counter())
        for start in range(0, len(data), size):
            piece = data[start : start + size]
            self.free_at += len(piece) * self.byte_s
            self.queue.append((self.free_at + self.latency_s, piece))

    def give(self):
        while self.queue and self.queue[0][0] <= time.perf_counter():
            piece = self.queue[0][1]
            del piece[: os.write(self.sink, piece)]
            if piece:
                return
            self.queue.popleft()


class Relay:
    """In front of the pty of a `serial:` or `visa:ASRL` address. The latency is each way's.

    `damage` is the share of bytes that are flipped, dropped, or have another inserted.
    """

    def __init__(self, address, baud=None, latency_s=0.0, damage=0.0, seed=0):
        path = "/" + address.partition("/")[2].removesuffix("::INSTR")
        self._board, self._pty = os.open(path, os.O_RDWR | os.O_NOCTTY), Pty()
        self.address = address.replace(path, self._pty.path) + (f"?baud={baud}" if baud else "")
        ends = self._pty.board_end, self._board
        for end in ends:
            os.set_blocking(end, False)
        self.up = _Way(*ends, baud, latency_s, damage, seed)
        self.down = _Way(*ends[::-1], baud, latency_s, damage, seed + 1)
        self._stop, self._thread = threading.Event(), threading.Thread(target=self._carry)
        self._thread.start()

    def _carry(self):
        ways = self.up, self.down
        while not self._stop.is_set():
            due = [way.queue[0][0] - time.perf_counter() for way in ways if way.queue]
            wait_s = max(1e-4, min([*due, 0.02]))
            readable = select.select([way.source for way in ways], [], [], wait_s)[0]
            for way in ways:
                with suppress(BlockingIOError):
                    if way.source in readable:
                        way.take()
                    way.give()

    def unplug(self):
        if not self._stop.is_set():
            self._stop.set()
            self._thread.join()
            os.close(self._board)
            self._pty.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.unplug()
