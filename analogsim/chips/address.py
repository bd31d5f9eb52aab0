"""From an address to a chip."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path
from urllib.parse import parse_qsl

from analogsim import checks
from analogsim.boundary import translated
from analogsim.chips.boards.backend import BoardBackend
from analogsim.chips.chip import Chip
from analogsim.chips.profiles import load_profile
from analogsim.chips.simulator.backend import SimulatedBackend
from analogsim.errors import AnalogsimError
from analogsim.files import user_path
from device_profiles import Profile
from device_profiles.loader import PROCESS
from firmware_bridge.board import Board, LocalBoard
from firmware_bridge.client import DEFAULT_TIMEOUT_S, Client
from firmware_bridge.trace import Recorder, Replayer
from firmware_bridge.transport import DEFAULT_BAUD, SerialTransport, Transport

ChipOrAddress = Chip | str | Path | Profile

ENTRY_POINT_GROUP = "analogsim.backends"
LINKS = "serial", "visa"

_SCHEMES = (*LINKS, "bench", "replay")
_SCHEME = re.compile(r"([A-Za-z][\w+.-]+):(.*)")  # two letters at least: C: is a drive
_WITHOUT_SCHEME = {
    "serial": re.compile(r"/dev/.*|COM\d+", re.IGNORECASE),
    "visa": re.compile(r"(TCPIP|ASRL|USB|GPIB).*::.*", re.IGNORECASE),
    "replay": re.compile(r"[^:]*\.trace", re.IGNORECASE),
}
_EXAMPLES = {
    "serial": "serial:/dev/ttyUSB0 or serial:COM3",
    "visa": "visa:TCPIP::127.0.0.1::5025::SOCKET",
    "bench": "bench:my_bench.toml",
    "replay": "replay:run.trace",
}


@translated()
def connect(
    address: str | Path | Profile, seed: int = 0, *, record: str | Path | None = None
) -> Chip:
    """Simulate a profile (a name, a file or a `Profile`), or open a board by its address.

    The seed is a simulated chip's serial number: it fixes its mismatch, faults and noise. A board
    uses it only where it asks the host for stochastic rounding. `record` names a new file for all
    that a board is asked and answers, which `replay:FILE` then repeats.
    """
    seed = checks.seed_number(seed)
    if isinstance(address, str) and (parts := scheme_and_rest(address)):
        open_board = partial(_open_board, *parts)
        path = None if record is None else user_path("record", record)
        board = open_board() if path is None else Recorder(path, open_board, address)
        return Chip(BoardBackend(board, seed), address, seed, None)
    profile = load_profile(address)
    if record is not None:
        raise AnalogsimError(
            f"{profile.name} is simulated, and its seed repeats it; only a board can be recorded"
        )
    if profile.caution:
        warnings.warn(f"{profile.name}: {profile.caution}", stacklevel=3)
    name = profile.name if isinstance(address, Profile) else str(address)
    return Chip(SimulatedBackend(profile, seed), name, seed, profile)


@contextmanager
def opened(chip: ChipOrAddress) -> Iterator[Chip]:
    """A chip as it is, or one that is connected for the length of the block."""
    with nullcontext(chip) if isinstance(chip, Chip) else connect(chip) as connected:
        yield connected


def scheme_and_rest(address: str) -> tuple[str, str] | None:
    """None for a profile."""
    for scheme, pattern in _WITHOUT_SCHEME.items():
        if pattern.fullmatch(address) and not address.endswith(".toml"):
            what = "a recording" if scheme == "replay" else "a port"
            raise AnalogsimError(f'"{address}" looks like {what}; write {scheme}:{address}')
    match = _SCHEME.fullmatch(address)
    if (
        match is None
        or f"{match[1].lower()}:" == PROCESS
        or user_path("the chip", address).is_file()
    ):
        return None
    scheme, rest = match[1].lower(), match[2]
    if scheme in _SCHEMES and not rest.partition("?")[0]:
        what = "port" if scheme in LINKS else "file"
        raise AnalogsimError(f"the address names no {what}; write {_EXAMPLES[scheme]}")
    return scheme, rest


def open_link(scheme: str, rest: str) -> tuple[Transport, float]:
    """The transport of a `serial:` or `visa:` address, and its deadline in seconds."""
    port, _, query = rest.partition("?")
    options = {"baud": float(DEFAULT_BAUD), "timeout": DEFAULT_TIMEOUT_S}
    for name, text in parse_qsl(query, keep_blank_values=True):
        checks.choice(f"an option of {scheme}:{port}", name, options)
        try:
            options[name] = float(text)
        except ValueError:
            raise AnalogsimError(f'{name} is "{text}" in {scheme}:{rest}; use a number') from None
    baud = round(checks.number("baud", options["baud"], 300, 1e8))
    timeout_s = checks.number("timeout (in seconds)", options["timeout"], 0.05, 600)
    if scheme == "visa":
        from firmware_bridge.visa_transport import VisaTransport

        return VisaTransport(port, baud, timeout_s), timeout_s
    if re.fullmatch(r"[\w.-]+:\d+", port):
        raise AnalogsimError(f'"{port}" looks like a TCP address; write serial:socket://{port}')
    return SerialTransport(port, baud), timeout_s


def _open_board(scheme: str, rest: str) -> Board:
    if scheme in LINKS:
        return Client(*open_link(scheme, rest))
    if scheme == "replay":
        return Replayer(user_path("the recording", rest))
    if scheme == "bench":
        from firmware_bridge.bench.device import BenchBoard

        return BenchBoard(str(user_path("the bench", rest)))
    others = entry_points(group=ENTRY_POINT_GROUP)
    if scheme not in others.names:
        known = ", ".join(f"{name}:" for name in [*_SCHEMES, *sorted(others.names)])
        raise AnalogsimError(
            f'the address begins "{scheme}:", which is not a known scheme; use {known} '
            "or a profile's name or file"
        )
    try:
        open_device = others[scheme].load()
    except ImportError as error:
        raise AnalogsimError(f"the package that adds {scheme}: cannot be loaded: {error}") from None
    return LocalBoard(open_device(rest))
