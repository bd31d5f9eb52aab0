"""How much of a wire's rate the link reaches, and what a training step costs on it.

The host, the cable (tests/relay.py) and the board are three processes.
"""

from timing import print_header, print_row  # isort: skip

import multiprocessing
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np

import analogsim as asim

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from relay import Relay

WIRES = (115_200, 0.016), (1_000_000, 0.001)
RNG = np.random.default_rng(0)


def carry(pipe: Connection, *settings: object) -> None:
    with Relay(*settings) as relay:
        pipe.send(relay.address)
        pipe.recv()


@contextmanager
def cabled(device: str, link: str, *settings: float) -> Iterator[asim.Chip]:
    serve = f"board serve --profile fixed8 --pty --device {device} --link {link}".split()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-m", "analogsim", *serve], text=True, **pipes) as board:
        ours, theirs = multiprocessing.Pipe()
        arguments = theirs, board.stdout.readline().strip(), *settings
        cable = multiprocessing.get_context("spawn").Process(target=carry, args=arguments)
        cable.start()
        try:
            with asim.connect(ours.recv()) as chip:
                yield chip
        finally:
            ours.send(None)
            cable.join()
            board.terminate()


def can_serve(device: str) -> bool:
    try:
        asim.serve("fixed8", device=device).close()
    except asim.AnalogsimError as error:
        print(f"Left out {device}: {error}", file=sys.stderr)
        return False
    return True


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def shares(chip: asim.Chip, bytes_per_s: float) -> Iterator[str]:
    """Codes alone count, in the busier direction: not heads, checks or repeats."""
    for side, vectors in (16, 1024), (64, 256):
        array = chip.program(RNG.normal(size=(side, side)))
        x = RNG.normal(size=(vectors, side))
        array(x[:8])
        yield f"{3 * x.size / bytes_per_s / seconds(lambda: array(x)):.0%}"  # noqa: B023
        array.release()
    array, draws = chip.program(np.zeros((64, 128))), RNG.normal(size=(4, 64, 128))
    yield f"{draws.size / bytes_per_s / seconds(lambda: [*map(array.write, draws)]):.0%}"
    array.release()


def training_step(chip: asim.Chip) -> list[str]:
    digits, net = asim.load_dataset("digits"), asim.MLP([64, 64, 10])
    data = asim.load_dataset((digits.x_train[:256], digits.y_train[:256]), test_fraction=0)
    marks = []
    history = asim.train(
        net, data, chip, epochs=1, progress=lambda *_: marks.append(time.perf_counter())
    )
    link = history.link_per_step
    return [
        f"{np.mean(np.diff(marks)) * 1000:,.0f} ms",
        f"{(link.bytes_sent + link.bytes_received) / 1000:.1f} kB",
        f"{link.round_trips:.0f}",
    ]


def main() -> None:
    work = "16x16 products", "64x64 products", "Writes", "Step", "Bytes a step", "Round trips"
    print_header("Board", "Wire", *work)
    boards = [(device, "serial", 0.0) for device in ("python", "c", "fpga") if can_serve(device)]
    for device, link, damage in [*boards, ("python", "visa", 0.0), ("python", "serial", 0.003)]:
        for baud, latency_s in WIRES:
            with cabled(device, link, baud, latency_s, damage) as chip:
                name = f"{device}, {link}" + (f", {damage:.1%} of bytes damaged" if damage else "")
                wire = f"{baud:,} baud, {latency_s * 1000:g} ms"
                print_row(name, wire, *shares(chip, baud / 10), *training_step(chip))


if __name__ == "__main__":
    main()
