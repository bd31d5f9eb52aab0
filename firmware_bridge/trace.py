"""Record what a host asks of a board and what it answers, and play that back with no board.

A trace is JSON lines: a head, then a line for each call. It is written as the calls end, so a run
that is killed leaves all but its last. Calls are kept rather than bytes, which retries and the
link's speed would change from run to run.
"""

import json
import struct
import warnings
import zlib
from abc import ABC, abstractmethod
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from firmware_bridge import messages
from firmware_bridge.board import Board, Traffic
from firmware_bridge.calls import Product, Region, Sums
from firmware_bridge.device import Codes, Description, Layer, Patch
from firmware_bridge.errors import BridgeError, DeclinedError

FORMAT = 1

_MOST_HEAD_BYTES = 2**16
_MOST_LINE_BYTES = 2**31

type Call = dict[str, Any]
type Shapes = list[tuple[int, ...]]


class _Calls(ABC):
    """Turns each call of a `Board` into a table that names its arguments."""

    @abstractmethod
    def _make(self, call: Call, do: Callable[[Board], Any], shapes: Shapes) -> list[Codes]:
        """The arrays that answer it, which have those shapes."""

    def write(self, patches: Sequence[Patch], write_index: int) -> None:
        call = {"call": "write", "parts": _parts(patches, "weights"), "write_index": write_index}
        self._make(call, lambda board: board.write(patches, write_index), [])

    def pulse(self, patches: Sequence[Patch]) -> None:
        call = {"call": "pulse", "parts": _parts(patches, "counts")}
        self._make(call, lambda board: board.pulse(patches), [])

    def multiply(self, products: Sequence[Product]) -> list[Sums]:
        arrays = self._make(
            {"call": "multiply", "parts": [product._asdict() for product in products]},
            lambda board: [array for sums in board.multiply(products) for array in sums],
            [array.shape for product in products for array in Sums.zeros(product)],
        )
        return list(map(Sums, arrays[::2], arrays[1::2]))

    def chain(self, layers: Sequence[Layer], codes: Codes, first_sample: int) -> Codes:
        parts = [layer._asdict() for layer in layers]
        parts[0] |= {"codes": codes, "first_sample": first_sample}
        return self._make(
            {"call": "chain", "parts": parts},
            lambda board: [board.chain(layers, codes, first_sample)],
            [(len(codes), layers[-1].outputs)],
        )[0]

    def wait(self, seconds: float, write_index: int) -> None:
        call = {"call": "wait", "parts": [], "seconds": seconds, "write_index": write_index}
        self._make(call, lambda board: board.wait(seconds, write_index), [])

    def read(self, regions: Sequence[Region]) -> list[Codes]:
        call = {"call": "read", "parts": [region._asdict() for region in regions]}
        shapes: Shapes = [(region.rows, region.columns) for region in regions]
        return self._make(call, lambda board: board.read(regions), shapes)


class Recorder(_Calls):
    """A `Board` that passes calls on to another, which it opens and owns."""

    def __init__(self, path: Path, open_board: Callable[[], Board], address: str) -> None:
        self._path, self._is_used = path, False
        with self._explaining_failure():
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open("x", encoding="utf-8")
        with self._explaining_failure(), ExitStack() as undo:
            undo.callback(path.unlink)
            undo.callback(self._file.close)
            self._board = open_board()
            undo.callback(self._board.close)
            self.description = self._board.description
            self._add({"trace": FORMAT, "address": address, "board": asdict(self.description)})
            undo.pop_all()

    @property
    def traffic(self) -> Traffic | None:
        return self._board.traffic

    def close(self) -> None:
        with self._explaining_failure(), ExitStack() as closing:
            if not self._is_used:  # it would only block the command's next try
                closing.callback(self._path.unlink)
            closing.callback(self._file.close)
            self._board.close()

    def _make(self, call: Call, do: Callable[[Board], Any], shapes: Shapes) -> list[Codes]:
        self._is_used = True
        try:
            answer = do(self._board) or []
        except DeclinedError as error:
            self._add(call | {"declined": str(error)})
            raise
        except BaseException as error:
            self._add(call | {"error": str(error) or type(error).__name__})
            raise
        self._add(call | {"answer": answer})
        return answer

    def _add(self, entry: Call) -> None:
        line = json.dumps(entry, default=_packed, separators=(",", ":"))
        with self._explaining_failure():
            self._file.write(line + "\n")
            self._file.flush()

    @contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise BridgeError(
                f"cannot record to {self._path}: {error.strerror}; choose another file"
            ) from None


class Replayer(_Calls):
    """A `Board` that answers from a trace, for as long as it is asked what the trace was."""

    traffic = None

    def __init__(self, path: Path) -> None:
        self._path, self._line_number, self._ended = path, 0, ""
        try:
            self._file = path.open("rb")
        except OSError as error:
            raise BridgeError(f"cannot read {path}: {error.strerror}; name a trace") from None
        try:
            self.description = self._read_head()
        except BaseException:
            self._file.close()
            raise

    def close(self) -> None:
        with self._file:
            if not self._ended and (unused := sum(not line.isspace() for line in self._file)):
                warnings.warn(
                    f"the run ended with {unused} calls of {self._path} unused", stacklevel=1
                )

    def _read_head(self) -> Description:
        with self._reading():
            head = self._next(_MOST_HEAD_BYTES) or {}
            if head["trace"] != FORMAT:
                raise BridgeError(
                    f"{self._path} is in trace format {head['trace']!r:.20}, and this release "
                    f"reads {FORMAT}; update analogsim"
                )
            board = TypeAdapter(Description).validate_python(head["board"])
            return messages.unpack_greeting(messages.pack_greeting(board, messages.Limits()))[0]

    def _make(self, call: Call, do: Callable[[Board], Any], shapes: Shapes) -> list[Codes]:
        if self._ended:
            raise BridgeError(self._ended)
        self._ended = f"the replay of {self._path} has stopped; connect again"
        with self._reading():
            recorded = self._next(_MOST_LINE_BYTES)
            where = f"call {self._line_number - 1} of {self._path}"
            if recorded is None:
                raise BridgeError(f"the run goes on past the recording: there is no {where}")
            if difference := next(_differences(call, recorded), None):
                raise BridgeError(
                    f"the run departs from the recording at {where}, a {call['call']}: "
                    f"{difference}; use the recorded run's data, settings and seeds"
                )
            if "error" in recorded:
                reason = messages.printable(recorded["error"].encode())
                raise BridgeError(f"the recorded run stopped at {where}: {reason}")
            if "declined" in recorded:
                self._ended = ""
                raise DeclinedError(messages.printable(recorded["declined"].encode()))
            answer = [_unpacked(*pair) for pair in zip(recorded["answer"], shapes, strict=True)]
        self._ended = ""
        return answer

    def _next(self, most_bytes: int) -> Any:
        """None at the end. A last line that was cut short is the end too."""
        self._line_number += 1
        while (line := self._file.readline(most_bytes)).isspace():
            pass
        try:
            return json.loads(line)
        except ValueError:
            if line.endswith(b"\n") or len(line) == most_bytes:
                raise
            return None

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (
            *(OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError),
            *(struct.error, zlib.error),
        ):
            what = "is not a trace" if self._line_number == 1 else "is damaged"
            raise BridgeError(
                f"{self._path} {what}: line {self._line_number} cannot be read; name a file that "
                "--record wrote, unchanged"
            ) from None


def _parts(patches: Sequence[Patch], name: str) -> list[Call]:
    """Which cells were chosen is left out: the calls before settle it, and policies may change."""
    return [{"tile": p.tile, "first_row": p.first_row, name: p.values} for p in patches]


def _packed(codes: Codes) -> Call:
    largest = int(np.abs(codes).max(initial=0))
    width = next(width for width in (1, 2, 4, 8) if largest < 2 ** (8 * width - 1))
    data = zlib.compress(codes.astype(f"<i{width}").tobytes(), 1)
    return {"shape": codes.shape, "width": width, "data": b64encode(data).decode()}


def _unpacked(packed: Call, shape: tuple[int, ...]) -> Codes:
    """Never more than the run itself asked for is inflated."""
    kind, inflating = np.dtype(f"<i{packed['width']}"), zlib.decompressobj()
    data = inflating.decompress(b64decode(packed["data"]), int(np.prod(shape)) * kind.itemsize + 1)
    if not inflating.eof:
        raise ValueError
    return np.frombuffer(data, kind).reshape(shape).astype(np.int64)


def _differences(call: Call, recorded: Call) -> Iterator[str]:
    if call["call"] != recorded["call"]:
        yield f"the recording has a {recorded['call']!s:.20} there"
    for part, was in zip(call["parts"], recorded["parts"], strict=False):
        for name, value in part.items():
            what = f"{'input codes' if name == 'codes' else name} on tile {part['tile']}"
            if not isinstance(value, np.ndarray):
                if value != was[name]:
                    yield f"{name.replace('_', ' ')} is {value}, and was {was[name]!r:.20}"
            elif list(value.shape) != was[name]["shape"]:
                yield f"the {what} have shape {value.shape}, and had {tuple(was[name]['shape'])}"
            elif (wrong := np.argwhere(value != (old := _unpacked(was[name], value.shape)))).size:
                place = tuple(wrong[0].tolist())
                yield (
                    f"{len(wrong)} of the {what} differ, the first at {list(place)}, which is "
                    f"{value[place]} and was {old[place]}"
                )
    if len(call["parts"]) != len(recorded["parts"]):
        yield f"it has {len(call['parts'])} parts, and had {len(recorded['parts'])}"
    if call.get("seconds") != recorded.get("seconds"):
        yield f"it lasts {call['seconds']} s, and lasted {recorded['seconds']!r:.20}"
    if call.get("write_index") != recorded.get("write_index"):
        yield f"it is write {call['write_index']}, and was {recorded['write_index']!r:.20}"
