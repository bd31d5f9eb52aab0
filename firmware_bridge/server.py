"""Put something that answers bytes behind a port that a host can open: a pty, or loopback TCP."""

import os
import select
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

HAS_PTYS = sys.platform != "win32"

_POLL_S = 0.02
_READ_BYTES = 65536
_MOST_UNSENT_BYTES = 2**20
_MOST_HOSTS = 8

type Respond = Callable[[bytes], bytes]


class Service(Protocol):
    """Its methods, and the functions that it returns, are all called from the server's thread."""

    def connect(self) -> Respond:
        """For one host: a function from the bytes that it sends to those that it gets."""

    def tick(self) -> None:
        """Called every few hundredths of a second, with or without a host."""


class Pty:
    def __init__(self) -> None:
        import tty  # absent on Windows

        # Holding the host's end open keeps the pty alive from one host to the next.
        self.board_end, self.host_end = os.openpty()
        tty.setraw(self.host_end)
        self.path = os.ttyname(self.host_end)

    def close(self) -> None:
        os.close(self.board_end)
        os.close(self.host_end)


@dataclass
class _Host:
    read: Callable[[int], bytes]
    write: Callable[[bytearray], int]
    close: Callable[[], None]
    respond: Respond
    unsent: bytearray = field(default_factory=bytearray)


class Server:
    """Answers from a thread until closed. It never blocks, even on a host that does not read."""

    def __init__(self, service: Service, *, tcp: bool) -> None:
        self._service, self._stop = service, threading.Event()
        self._hosts: dict[int, _Host] = {}
        self._listener = socket.create_server(("127.0.0.1", 0)) if tcp else None
        if self._listener is not None:
            number = self._listener.getsockname()[1]
            self.port = f"socket://127.0.0.1:{number}"
            """Its name to pyserial."""
            self.resource = f"TCPIP::127.0.0.1::{number}::SOCKET"
            """Its name to VISA."""
        else:
            pty = Pty()
            os.set_blocking(end := pty.board_end, False)
            self._hosts[end] = _Host(
                partial(os.read, end), partial(os.write, end), pty.close, service.connect()
            )
            self.port, self.resource = pty.path, f"ASRL{pty.path}::INSTR"
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    @property
    def alive(self) -> bool:
        return self._thread.is_alive()

    def close(self) -> None:
        self._stop.set()
        self._thread.join()

    def _serve(self) -> None:
        with ExitStack() as closing:
            listening = [closing.enter_context(self._listener).fileno()] if self._listener else []
            closing.callback(self._drop_all)
            while not self._stop.is_set():
                hosts = self._hosts.items()
                readable, writable, _ = select.select(
                    listening + [n for n, host in hosts if len(host.unsent) < _MOST_UNSENT_BYTES],
                    [n for n, host in hosts if host.unsent],
                    [],
                    _POLL_S,
                )
                for end in {*readable, *writable}:
                    if end in listening:
                        self._accept()
                    else:
                        self._exchange(end, end in readable)
                self._service.tick()

    def _accept(self) -> None:
        assert self._listener is not None
        with suppress(ConnectionError):
            link = self._listener.accept()[0]
            if len(self._hosts) == _MOST_HOSTS:
                link.close()
                return
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            link.setblocking(False)
            self._hosts[link.fileno()] = _Host(
                link.recv, link.send, link.close, self._service.connect()
            )

    def _exchange(self, end: int, readable: bool) -> None:
        host = self._hosts[end]
        try:
            if readable:
                if not (data := host.read(_READ_BYTES)):
                    raise ConnectionResetError
                host.unsent += host.respond(data)
            if host.unsent:
                del host.unsent[: host.write(host.unsent)]
        except BlockingIOError:
            pass  # a host that opens a pty discards its input, taking back what select promised
        except ConnectionError:
            self._drop(end)

    def _drop(self, end: int) -> None:
        self._hosts.pop(end).close()

    def _drop_all(self) -> None:
        for end in list(self._hosts):
            self._drop(end)
