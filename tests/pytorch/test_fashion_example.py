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
    assert len(means) == 3 * len(example["AGES_S"])
    assert min(map(float, means)) > 90
    assert (folder / "fashion.png").read_bytes().startswith(b"\x89PNG")


def test_the_example_trains_on_no_row_that_it_scores(example, folder):
    (train, test), (same, held_out) = (example["load"](folder, on) for on in (False, True))
    assert torch.equal(train.tensors[0], same.tensors[0])
    assert (len(train), len(held_out), len(test)) == (220, 20, 30)
    images = torch.cat([rows.tensors[0] for rows in (train, held_out, test)])
    assert len(images.flatten(1).unique(dim=0)) == 270
