"""The Fashion-MNIST example, on small IDX files in which a bright band gives the class away."""

import re
from importlib.util import module_from_spec, spec_from_file_location

import numpy as np
import pytest
import torch
from support import ROOT


@pytest.fixture(scope="module")
def example():
    spec = spec_from_file_location("fashion_on_pcm", ROOT / "examples/fashion_on_pcm.py")
    spec.loader.exec_module(module := module_from_spec(spec))
    return vars(module)


@pytest.fixture
def folder(tmp_path):
    rng = np.random.default_rng(0)
    for part, count in ("train", 240), ("t10k", 30):
        labels, images = np.arange(count) % 3, rng.integers(0, 100, (count, 28, 28))
        images += 150 * (np.arange(28) // 9 == labels[:, None])[:, :, None]
        for name, values in ("images-idx3", images), ("labels-idx1", labels):
            head = bytes([0, 0, 8, values.ndim]) + np.array(values.shape, ">u4").tobytes()
            (tmp_path / f"{part}-{name}-ubyte").write_bytes(head + values.astype("u1").tobytes())
    return tmp_path


def test_the_example_learns_ages_and_plots(example, folder, monkeypatch, capsys):
    monkeypatch.chdir(folder)
    short = ["--float-steps=12", "--steps=2", "--rate=0.001", "--trials=2"]
    example["main"](example["parser"].parse_args([str(folder), *short]))
    means = re.findall(r"([\d.]+) ±", capsys.readouterr().out)
    assert len(means) == 4 * len(example["AGES_S"])
    assert min(map(float, means)) > 90
    assert (folder / "fashion.png").read_bytes().startswith(b"\x89PNG")


def test_the_example_trains_on_no_row_that_it_scores(example, folder):
    (train, test), (same, held_out) = (example["load"](folder, on) for on in (False, True))
    assert torch.equal(train.tensors[0], same.tensors[0])
    assert (len(train), len(held_out), len(test)) == (220, 20, 30)
    images = torch.cat([rows.tensors[0] for rows in (train, held_out, test)])
    assert len(images.flatten(1).unique(dim=0)) == 270


@pytest.mark.parametrize("profile", [None, "pcm"])
def test_fine_tuning_clips_a_copy(example, folder, profile):
    train, _ = example["load"](folder, False)
    model = example["float_model"](train, 1)
    weights = model[-1].weight.data
    weights[0], weights[0, 0] = 0.1, 5
    options = example["parser"].parse_args(["--steps=1", "--rate=1e-9"])
    tuned = example["fine_tuned"](model, train, options, 1, profile)
    rms = np.sqrt((5**2 + 127 * 0.1**2) / 128)
    assert tuned[-1].weight[0].tolist() == pytest.approx([2 * rms] + 127 * [0.1], rel=1e-5)
    assert weights[0, 0] == 5


def test_each_row_is_scored_on_one_of_the_trials_own_chips(example):
    seen = []

    def on_chip(_, rows, seed):
        seen.extend((row, seed) for row in rows)
        return [np.mean(list(rows))]

    for trial in 1, 2:
        assert example["over_chips"](None, range(30), trial, on_chip) == [14.5]
    rows, seeds = zip(*seen, strict=True)
    assert sorted(rows) == sorted(2 * [*range(30)])
    assert len(set(seeds)) == 2 * example["CHIPS"]
