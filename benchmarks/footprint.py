"""Peak memory for a large matrix, and the time to a first product. Needs Linux or macOS."""

import os
import subprocess
import sys
import tempfile
import time

MEMORY = """
import resource, sys, numpy as np, analogsim as asim
peak = lambda: resource.getrusage(0).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
chip = asim.connect(asim.load_profile({!r}, {!r}))
w = np.random.default_rng(0).standard_normal((4096, 4096), np.float32)
small = chip.program(w[:8, :8])
chip.wait(86400)
small(w[0, :8])
before = peak()
array = chip.program(w)
array(w[:64])
chip.wait(86400)
array(w[:64])
print(f"{{(peak() - before) / w.nbytes:.1f}}")
"""
FIRST_PRODUCT = "import analogsim; analogsim.connect('generic').program([[1]])([1])"


def python(code: str, **environment: str) -> str:
    command = [sys.executable, "-c", code]
    return subprocess.check_output(command, env=os.environ | environment, text=True).strip()


for name, changes in [
    ("ideal", {}),
    ("fixed8", {}),
    ("pcm", {}),
    ("generic", {}),
    ("generic", {"noise.read": {"polynomial": [0.01, 0.02]}}),
    ("generic", {"weights.coding": "unsigned"}),
]:
    print(f"{name} {changes or ''}: {python(MEMORY.format(name, changes))} times the matrix")

with tempfile.TemporaryDirectory() as cache:
    for state in "cold", "warm":
        start = time.perf_counter()
        python(FIRST_PRODUCT, NUMBA_CACHE_DIR=cache)
        print(f"first product, {state} cache: {time.perf_counter() - start:.1f} s")
