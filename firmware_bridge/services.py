"""How a board's frames are offered to hosts: bare, or inside SCPI. No I/O."""

import re
from collections.abc import Callable
from importlib.metadata import version
from typing import Protocol

from firmware_bridge import scpi
from firmware_bridge.frames import Frame, Parser, encode
from firmware_bridge.layout import Operation
from firmware_bridge.scpi import EXCHANGE, MAKER, block

_MOST_COMMAND_BYTES = 256
_MOST_BLOCK_BYTES = 2**17
_STALE_S = 1.0

_BLOCK_HEAD = re.compile(rb"\s*(\S+)[ \t]+#([1-9])")
_EXCHANGE = scpi.header(":BOARd:EXCHange?")
_NEXT_ERROR = scpi.header(":SYSTem:ERRor[:NEXT]?")
_NEXT_EXCHANGE = b"\0\n" + EXCHANGE
"""No frame begins so, and every frame ends with a zero: inside a block, this is the next query."""


class Answerer(Protocol):
    def answer(self, request: Frame) -> Frame | None: ...

    def tick(self) -> None: ...


class FrameService:
    def __init__(self, board: Answerer) -> None:
        self._board, self.tick = board, board.tick

    def connect(self) -> Callable[[bytes], bytes]:
        parser = Parser()

        def respond(data: bytes) -> bytes:
            replies = map(self._board.answer, parser.feed(data))
            return b"".join(encode(reply) for reply in replies if reply)

        return respond


class ScpiService:
    def __init__(self, board: Answerer, name: str, clock: Callable[[], float]) -> None:
        self._board, self.tick, self._clock = board, board.tick, clock
        model = re.sub(r"[^\w .+-]", "_", name, flags=re.ASCII)
        self._identity = f"{MAKER},{model},0,{version('analogsim')}"
        self._errors = scpi.ErrorQueue()

    def connect(self) -> Callable[[bytes], bytes]:
        held, heard_s = bytearray(), 0.0

        def respond(data: bytes) -> bytes:
            nonlocal heard_s
            if held and self._clock() - heard_s > _STALE_S:  # left by a host that was killed
                self._errors.add(scpi.COMMAND_ERROR)
                held.clear()
            held.extend(data)
            replies = []
            while (reply := self._take_message(held)) is not None:
                replies.append(reply and reply + b"\n")
            heard_s = self._clock()
            return b"".join(replies)

        return respond

    def _take_message(self, held: bytearray) -> bytes | None:
        """Remove one message and give its reply; None if it has not all come."""
        line_end = held.find(b"\n")
        line = bytes(held[: _MOST_COMMAND_BYTES if line_end < 0 else line_end])
        if head := _BLOCK_HEAD.match(line):
            start = head.end() + int(head[2])
            if (length := line[head.end() : start]).isdigit() and len(line) >= start:
                return self._take_block(held, head[1], start, start + int(length))
        if line_end < 0:
            del held[_MOST_COMMAND_BYTES + 1 :]
            return None
        del held[: line_end + 1]
        if line_end > _MOST_COMMAND_BYTES:
            self._errors.add(scpi.TOO_MUCH_DATA)
            return b""
        answers = map(self._command, line.decode("ascii", "replace").split(";"))
        return ";".join(filter(None, answers)).encode()

    def _take_block(self, held: bytearray, header: bytes, start: int, end: int) -> bytes | None:
        cut_short = held.find(_NEXT_EXCHANGE, start, end + len(_NEXT_EXCHANGE))
        if end - start > _MOST_BLOCK_BYTES:
            self._errors.add(scpi.TOO_MUCH_DATA)
            del held[:start]
            return b""
        if 0 <= cut_short < end - 1:
            self._errors.add(scpi.INVALID_BLOCK)
            end = cut_short + 1
        elif len(held) < end:
            return None
        data = bytes(held[start:end])
        del held[:end]
        if not _EXCHANGE.fullmatch(header.decode("ascii", "replace")):
            self._errors.add(scpi.UNDEFINED_HEADER)
            return b""
        replies = FrameService(self._board).connect()(data)
        if not replies:
            self._errors.add(scpi.INVALID_BLOCK)
        return block(replies)

    def _command(self, text: str) -> str:
        match text.strip().upper():
            case "*IDN?":
                return self._identity
            case "*OPC?":
                return "1"
            case "*CLS":
                self._errors.clear()
            case "*RST":
                self._board.answer(Frame(0, 0, Operation.OUTPUTS_OFF))
            case "" | "*WAI":
                pass
            case other if _NEXT_ERROR.fullmatch(other):
                return self._errors.next()
            case other if _EXCHANGE.match(other):
                self._errors.add(scpi.INVALID_BLOCK)
            case _:
                self._errors.add(scpi.UNDEFINED_HEADER)
        return ""
