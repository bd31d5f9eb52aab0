"""What must hold between processes, thread counts, processors and installs."""

import platform
import shutil

import pytest
from support import ROOT, posix_only, run_python

# Large enough for every product, forward and backward, to be shared among threads.
HASHES = """
import hashlib, numpy as np, analogsim as asim
rng = np.random.default_rng(0)
w, x = rng.normal(size=(300, 700)), rng.normal(size=(501, 700))
for name in "generic", "fixed8":
    print(hashlib.sha256(asim.connect(name, seed=3).program(w)(x)).hexdigest())
net, data = asim.MLP([700, 300, 300, 4]), (x, np.arange(501) % 4)
noise = asim.WeightNoise(0.2)
print(asim.train(net, data, "generic", noise=noise, epochs=2, batch_size=250).weights_sha256)
for nets, name, rule in (
    ([asim.SecondOrderRNN(4, seed=seed) for seed in range(70)], "tomita-4", "backprop"),
    ([asim.MLP([25, 9, 26], seed=seed) for seed in range(70)], "letters", "virtual-targets"),
):
    data = asim.load_dataset(name)
    asim.train_ensemble(nets, data, noise=noise, epochs=120, rule=rule)
    results = [net.weights_sha256 for net in nets], asim.evaluate_ensemble(nets, data).tolist()
    print(hashlib.sha256(repr(results).encode()).hexdigest())
"""

PHYSICS = """
import hashlib, numpy as np, analogsim as asim
rng = np.random.default_rng(0)
w, x = rng.normal(size=(300, 700)), rng.normal(size=(501, 700))
with asim.connect("pcm", seed=3) as chip:
    array = chip.program(w)
    chip.wait(1e5)
    print(hashlib.sha256(array.transposed(array(x))).hexdigest())
for rule in "pulsed-sgd", "tiki-taka", "spsa":
    net, data = asim.MLP([700, 300, 4]), (x, np.arange(501) % 4)
    print(asim.train(net, data, "rpu", rule=rule, epochs=1, batch_size=250).weights_sha256)
"""

FIXED_POINT = """
import hashlib, numpy as np, analogsim as asim
rng = np.random.default_rng(0)
array = asim.connect("fixed8").program(rng.normal(size=(70, 100)))
print(hashlib.sha256(array(rng.normal(size=(9, 100)))).hexdigest())
"""


@pytest.fixture(scope="module")
def on_one_thread():
    return run_python(HASHES + PHYSICS, NUMBA_NUM_THREADS="1").split()


def test_same_bytes_on_any_number_of_threads(on_one_thread):
    two, three = (run_python(HASHES + PHYSICS, NUMBA_NUM_THREADS=n).split() for n in "23")
    assert on_one_thread == two == three
    assert len(two) == 9


@pytest.mark.skipif(platform.machine() != "x86_64", reason="compiles for an older x86 processor")
def test_fixed_point_is_the_same_on_a_processor_without_avx(tmp_path):
    plain = {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    assert run_python(FIXED_POINT, **plain) == run_python(FIXED_POINT)


def test_kernels_stay_in_bounds_and_the_vector_width_changes_nothing(on_one_thread, tmp_path):
    other_width = """
from unittest.mock import patch
from numba.core import codegen
features = "" if "+avx512f" in codegen.get_host_cpu_features() else "+avx512f"
with patch.object(codegen, "get_host_cpu_features", lambda: features):
    from analogsim.kernels.lanes import WIDTH
assert WIDTH == (32 if features else 16)
"""
    checked = {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(tmp_path)}
    assert run_python(other_width + HASHES, **checked).split() == on_one_thread[:5]


@posix_only
def test_a_forked_worker_does_not_hang_after_threads_were_used():
    code = """
import multiprocessing, numpy as np, analogsim as asim
def product(_):
    return float(asim.connect("ideal").program(np.ones((512, 512)))(np.ones((512, 512)))[-1, -1])
first = product(0)
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(first, pool.map_async(product, [0]).get(60))
"""
    assert run_python(code, NUMBA_NUM_THREADS="2").split() == ["512.0", "[512.0]"]


@pytest.fixture
def copied(tmp_path):
    for package in "analogsim", "device_profiles", "firmware_bridge":
        shutil.copytree(ROOT / package, tmp_path / package, ignore=lambda *_: ["__pycache__"])
    return tmp_path


DRAW = """
from analogsim.kernels import streams
print(streams.__file__, streams.draw((1, 99), 0, streams.Source.READ, 0, normal=True).sum())
"""


@posix_only
def test_it_runs_with_nowhere_to_keep_compiled_code(copied):
    # A file in the folder's place stops root too, which permissions would not.
    blocked = copied / "analogsim/kernels/__pycache__"
    blocked.touch()
    nowhere = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(blocked / "x"))
    place, value = run_python(DRAW, cwd=copied, **nowhere).split()
    assert place.startswith(str(copied))
    assert value == run_python(DRAW).split()[1]


def test_an_edit_to_another_file_is_not_met_by_a_stale_kernel(copied):
    before = run_python(DRAW, cwd=copied)
    maths = copied / "analogsim/kernels/maths.py"
    maths.write_text(maths.read_text().replace("math.log(2)", "math.log(3)"))
    assert run_python(DRAW, cwd=copied) != before
