"""The parts of SCPI that hosts and emulators share, with no I/O: headers, blocks and errors."""

import re
from collections import deque

MAKER = "analogsim"
"""The first field of a board's answer to `*IDN?`."""
EXCHANGE = b":BOAR:EXCH? "

COMMAND_ERROR = -100, "Command error"
UNDEFINED_HEADER = -113, "Undefined header"
INVALID_BLOCK = -161, "Invalid block data"
TOO_MUCH_DATA = -223, "Too much data"

_QUEUE_OVERFLOW = -350, "Queue overflow"
_NO_ERROR = 0, "No error"
_MOST_ERRORS = 32


def header(spelling: str) -> re.Pattern[str]:
    """For `fullmatch`: every spelling of a header such as `:SYSTem:ERRor[:NEXT]?`."""
    escaped = re.escape(spelling.removeprefix(":")).replace(r"\[", "(?:").replace(r"\]", ")?")
    return re.compile(":?" + re.sub("[a-z]+", r"(?:\g<0>)?", escaped), re.IGNORECASE)


def block(data: bytes) -> bytes:
    """An IEEE 488.2 definite-length block."""
    length = str(len(data))
    return f"#{len(length)}{length}".encode() + data


class ErrorQueue:
    def __init__(self) -> None:
        self._errors: deque[tuple[int, str]] = deque()

    def __len__(self) -> int:
        return len(self._errors)

    def add(self, error: tuple[int, str]) -> None:
        if len(self._errors) < _MOST_ERRORS:
            self._errors.append(error)
        else:
            self._errors[-1] = _QUEUE_OVERFLOW

    def clear(self) -> None:
        self._errors.clear()

    def next(self) -> str:
        """The answer to `:SYSTem:ERRor?`."""
        code, text = self._errors.popleft() if self._errors else _NO_ERROR
        return f'{code},"{text}"'
