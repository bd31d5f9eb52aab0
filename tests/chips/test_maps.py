"""A profile with one chip's own map."""

import pickle

import numpy as np
import pytest
import safetensors.numpy
from support import RAW, assert_spread, refused

import analogsim as asim
from device_profiles import ChipMap, parse_profile, shipped_names
from device_profiles.writer import profile_text

RNG = np.random.default_rng(0)
DRAWS, GAINS, STUCK = RNG.normal(size=(10, 20)), RNG.normal(size=10), np.zeros((10, 20))
STUCK[2, 3], STUCK[4, 5] = 1, 2
PLANES = {"stuck": STUCK, "mismatch": DRAWS, "gain_mismatch": GAINS}
TEXT = """format = 1
map = "one.map"
noise.mismatch = 0.1
neurons.gain_mismatch = 0.05
faults = { stuck_off = 0.005, stuck_on = 0.005 }
"""
CELLS = np.where(STUCK, STUCK - 1, -(1 + 0.1 * DRAWS))


@pytest.fixture
def twin(tmp_path):
    (tmp_path / "one.map").write_bytes(ChipMap.of({0: PLANES}).content)
    (tmp_path / "one.toml").write_text(TEXT)
    return tmp_path / "one.toml"


def programmed(design, seed=0, shape=(10, 20)):
    return asim.connect(design, seed).program(-np.ones(shape), **RAW)


@pytest.mark.parametrize("seed", [0, 7])
def test_every_seed_is_the_mapped_chip(twin, seed):
    array = programmed(pickle.loads(pickle.dumps(asim.load_profile(twin))), seed)
    np.testing.assert_allclose(array.read(), CELLS, atol=1e-6)
    np.testing.assert_allclose(array(np.ones(20)), CELLS.sum(1) * (1 + 0.05 * GAINS), atol=1e-4)
    np.testing.assert_allclose(programmed(twin, seed, (5, 6)).read(), CELLS[:5, :6], atol=1e-6)


def test_a_served_twin_is_the_mapped_chip(twin):
    with asim.serve(twin) as board:
        np.testing.assert_allclose(programmed(board.address).read(), CELLS, atol=1e-5)


def test_its_process_makes_other_chips_and_needs_no_map(twin):
    twin.with_name("one.map").unlink()
    with refused("is missing; keep it beside its profile.*use process:"):
        asim.connect(twin)
    cells = np.array([programmed(f"process:{twin}", seed).read() for seed in range(30)])
    assert_spread(cells[cells < -0.3], -1, 0.1)
    assert cells.std(0).min() > 0.03


def test_cells_beyond_the_map_are_drawn_and_said_to_be(twin):
    with pytest.warns(UserWarning, match="2,800 of a matrix's 3,000 cells are not in the map"):
        cells = programmed(twin, shape=(50, 60)).read()
    np.testing.assert_allclose(cells[:10, :20], CELLS, atol=1e-6)
    assert_spread(cells[10:][cells[10:] < -0.3], -1, 0.1)
    assert (programmed(f"process:{twin}", shape=(50, 60)).read() - cells)[10:].std() > 0.1


def test_the_keys_still_scale_and_remove_what_was_mapped(twin):
    changed = asim.load_profile(twin, {"noise.mismatch": 0.2, "faults.stuck_off": None})
    expected = np.where(STUCK == 2, 1, -(1 + 0.2 * DRAWS))
    np.testing.assert_allclose(programmed(changed).read(), expected, atol=1e-6)
    with refused("faults.stuck_off is 0.1, and the chip in the map has 0.005.*process:"):
        asim.load_profile(twin, {"faults.stuck_off": 0.1})


def test_a_run_keeps_its_map_and_resumes_with_no_other(twin, tmp_path):
    data, out = (RNG.random((30, 19)), np.arange(30) % 10), tmp_path / "run"
    asim.train(asim.MLP([19, 10]), data, twin, epochs=1, out=out)
    twin.with_name("one.map").write_bytes(ChipMap.of({0: PLANES | {"mismatch": -DRAWS}}).content)
    np.testing.assert_allclose(programmed(asim.load_run(out).profile).read(), CELLS, atol=1e-6)
    with refused("map_sha256 was"):
        asim.train(asim.MLP([19, 10]), data, twin, epochs=2, out=out, resume=True)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"not a map", "is damaged"),
        (safetensors.numpy.save({"w": np.ones(3)}), "is not a chip's map"),
        (safetensors.numpy.save({"format": np.array([2])}), "later format"),
        (ChipMap.of({}).content, "has no tiles"),
        (ChipMap.of({0: {"mismatch": DRAWS}}).content, "needs 0.stuck"),
        (ChipMap.of({0: PLANES | {"mismatch": DRAWS.T}}).content, r"of shape \(10, 20\)"),
        (ChipMap.of({0: PLANES | {"mismatch": DRAWS * np.nan}}).content, "finite"),
        (ChipMap.of({0: PLANES | {"gain": GAINS}}).content, 'plane called "0.gain"'),
    ],
    ids=range(8),
)
def test_a_bad_map_is_named(twin, content, message):
    twin.with_name("one.map").write_bytes(content)
    with refused(f"one.map .*{message}"):
        asim.load_profile(twin)


@pytest.mark.parametrize("name", shipped_names())
def test_a_written_profile_reads_back_the_same(name, tmp_path):
    table = asim.load_profile(name).as_table() | {"description": 'a "b" \\ \n [c] \x7f µ'}
    (tmp_path / "p.toml").write_text(profile_text(design := parse_profile(table, name)), "utf-8")
    assert asim.load_profile(tmp_path / "p.toml") == design
