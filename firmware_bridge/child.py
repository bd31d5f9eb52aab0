"""A board that is another process, which speaks the protocol on its standard input and output."""

import os
import select
import subprocess
import sys
import time
from collections.abc import Sequence

from firmware_bridge.errors import BridgeError
from firmware_bridge.frames import Frame, Parser, encode
from firmware_bridge.layout import MAX_PAYLOAD_BYTES, REPLY, Operation, Status
from firmware_bridge.messages import unpack_greeting
from firmware_bridge.server import Pty

_BOOT_S = 20.0
_ANSWER_S = 2.0
_REPEAT_S = 0.1

# QEMU outlives its input, so a parent that is killed outright would leave it running. This stands
# between them: it gets a pipe from the parent, and kills its group once that closes.
_GUARD = (
    "import os, signal, subprocess, sys, threading\n"
    "def end(): os.killpg(0, signal.SIGKILL)\n"
    "threading.Thread(target=lambda: (os.read(int(sys.argv[1]), 1), end())).start()\n"
    "try: subprocess.run(sys.argv[2:])\n"
    "finally: end()"
)


class ChildBoard:
    """Behind a pty of its own. A host may open that, or a server may pass it frames."""

    def __init__(self, command: Sequence[str], name: str, *, quiet: bool) -> None:
        self._pty, self._parser = Pty(), Parser()
        self.port, self._max_payload_bytes = self._pty.path, MAX_PAYLOAD_BYTES
        lifeline, self._lifeline = os.pipe()
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _GUARD, str(lifeline), *command],
            stdin=self._pty.board_end,
            stdout=self._pty.board_end,
            stderr=subprocess.DEVNULL if quiet else None,
            pass_fds=[lifeline],
            start_new_session=True,
        )
        os.close(lifeline)
        os.set_blocking(self._pty.host_end, False)
        try:
            self._wait_for_boot(name)
        except BaseException:
            self.close()
            raise

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def answer(self, request: Frame, timeout_s: float = _ANSWER_S) -> Frame | None:
        if request.operation & REPLY or len(request.payload) > self._max_payload_bytes:
            return None  # the board would drop it, and the next request would wait
        end, unsent = self._pty.host_end, encode(request)
        deadline_s = time.monotonic() + timeout_s
        while (left_s := deadline_s - time.monotonic()) > 0:
            readable, writable, _ = select.select([end], [end] if unsent else [], [], left_s)
            if writable:
                unsent = unsent[os.write(end, unsent) :]
            for reply in self._parser.feed(os.read(end, 65536) if readable else b""):
                if reply.answers(request):
                    if request.operation == Operation.HELLO and reply.status == Status.OK:
                        _, limits = unpack_greeting(reply.payload)
                        self._max_payload_bytes = limits.max_payload_bytes
                    return reply
        return None

    def tick(self) -> None:
        """It has a clock of its own."""

    def close(self) -> None:
        os.close(self._lifeline)
        self._process.wait()
        self._pty.close()

    def _wait_for_boot(self, name: str) -> None:
        deadline_s = time.monotonic() + _BOOT_S
        while not self.answer(Frame(0, 0, Operation.OUTPUTS_OFF), _REPEAT_S):
            if not self.alive or time.monotonic() > deadline_s:
                raise BridgeError(f"the {name} device did not start, or does not answer")
