"""Time `array(x)` beside a noiseless NumPy product of the same float32 matrices, and writes."""

from timing import duration, print_header, print_row, side_by_side  # isort: skip

import numpy as np

import analogsim as asim

NOISY = {"dac.bits": 8, "adc.bits": 8, "adc.full_scale": 12.0}
NOISY |= {"noise.read": 0.02, "noise.output": 0.06}
CHIPS = {
    "noisy": asim.load_profile("ideal", NOISY),
    "noise on a curve": asim.load_profile(
        "ideal", NOISY | {"noise.read": {"points": [[0, 0.01], [1, 0.03]]}}
    ),
    **{name: asim.load_profile(name) for name in ("fixed8", "generic", "ideal", "pcm")},
}
# chip, outputs, inputs, batch, and the most times NumPy's time that it should take
ROWS = [
    ("noisy", 512, 512, 1024, 1.3),
    ("noise on a curve", 512, 512, 1024, 2.5),
    ("noisy", 64, 64, 1024, 3),
    ("noisy", 512, 512, 1, None),
    ("noisy", 64, 64, 1, None),
    ("fixed8", 512, 512, 1024, 1.5),
    ("generic", 512, 512, 1024, None),
    ("ideal", 512, 512, 1024, None),
    ("noisy", 301, 777, 7, None),
    ("noisy", 10, 785, 10_000, None),
    ("noisy", 4096, 4096, 64, None),
    ("noisy", 16, 25, 36_864, None),
    ("pcm", 16, 25, 36_864, None),
    ("noisy", 32, 400, 4096, None),
]
STEPS = [(name, *shape) for shape in ((256, 784), (1, 9)) for name in ("noisy", "generic", "pcm")]


def time_row(name: str, outputs: int, inputs: int, batch: int, target: float | None) -> None:
    rng = np.random.default_rng(0)
    w = rng.normal(0, 0.25, (outputs, inputs)).astype(np.float32)
    x = rng.uniform(-1, 1, (batch, inputs) if batch > 1 else inputs).astype(np.float32)
    array = asim.connect(CHIPS[name]).program(w)
    error = np.linalg.norm(array(x) - x @ w.T) / np.linalg.norm(x @ w.T)
    ours, plain = side_by_side(lambda: array(x), lambda: x @ w.T)
    verdict = (
        "" if target is None else f"{target}x: {'met' if ours <= target * plain else 'MISSED'}"
    )
    shape = f"{outputs}x{inputs}", f"{batch:,}", f"{error:.1%}"
    print_row(name, *shape, duration(ours), duration(plain), f"{ours / plain:.2f}x", verdict)


def time_step(name: str, outputs: int, inputs: int) -> None:
    """A chip whose cells age works them out at the first product after a write."""
    rng = np.random.default_rng(0)
    w = rng.normal(0, 0.25, (outputs, inputs)).astype(np.float32)
    x = rng.uniform(-1, 1, (64, inputs)).astype(np.float32)
    array = asim.connect(CHIPS[name]).program(w)
    jobs = lambda: array.write(w), lambda: array(x), lambda: (array.write(w), array(x))
    print_row(name, f"{outputs}x{inputs}", *map(duration, side_by_side(*jobs)))


print_header("Chip", "Matrix", "Batch", "Error", "analogsim", "NumPy", "Ratio", "Target")
for row in ROWS:
    time_row(*row)
print()
print_header("Chip", "Matrix", "Write", "Product of 64", "One after the other")
for step in STEPS:
    time_step(*step)
