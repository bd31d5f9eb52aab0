"""Run folders. docs/training.md describes the format.

`run.json` holds what is fixed when a run starts, and is written last: a folder that has it is
whole. Everything that changes is in one other file, so that a crash cannot leave two out of step.
"""

import json
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

import analogsim
from analogsim.boundary import translated
from analogsim.chips.address import connect
from analogsim.chips.chip import Chip
from analogsim.errors import AnalogsimError
from analogsim.files import user_path, write_whole
from analogsim.learning.checkpoint import Checkpoint
from analogsim.learning.data.dataset import Dataset
from analogsim.learning.data.idx_file import is_idx
from analogsim.learning.data.loading import load_test_rows
from analogsim.learning.data.strings import StringDataset
from analogsim.learning.mlp import MLP
from analogsim.learning.network import Network
from analogsim.learning.recurrent import SecondOrderRNN
from device_profiles import Profile, parse_profile
from device_profiles.loader import read_map

FORMAT = 1

_SETTINGS, _CHECKPOINT, _ROWS = "run.json", "checkpoint.safetensors", "scored_rows.safetensors"
_MAP = "chip_map.safetensors"
_READING = ("label", "ignore", "decimal")


@dataclass(frozen=True)
class Run:
    folder: Path
    settings: dict[str, Any]
    net: Network
    data: Dataset
    """The test rows, or the training rows of a run that had no others."""
    profile: Profile | None
    """The simulated chip as it was when the run began; None for a board."""
    chip_seed: int
    checkpoint: Checkpoint

    @property
    def epochs(self) -> int:
        return self.checkpoint.epochs

    @property
    def losses(self) -> list[float]:
        return self.checkpoint.losses

    def connect(
        self,
        address: str | None = None,
        seed: int | None = None,
        *,
        record: str | Path | None = None,
    ) -> Chip:
        """The chip that it was trained on, or another. The seed is the run's by default."""
        # A stored port is never opened unasked: it may lead to other hardware by now.
        chip = self.profile if address is None else address
        if chip is None:
            raise AnalogsimError(
                f"{self.folder} was trained on a board; name the chip or address to use now"
            )
        return connect(chip, self.chip_seed if seed is None else seed, record=record)

    def other_data(self, source: str, label: str | None = None) -> Dataset:
        """A file of test rows, read as the training file was."""
        task = "regression" if self.data.classes is None else "classification"
        task = "strings" if isinstance(self.data, StringDataset) else task
        options = self.settings["data"]["options"]
        same_kind = Path(source).suffix.lower() == Path(self.data.name).suffix.lower()
        reading = {key: options[key] for key in _READING if same_kind and options.get(key)}
        if is_idx(Path(source)):
            reading = {}
        return load_test_rows(source, task, **reading | ({"label": label} if label else {}))


def describe(net: Network, data: Dataset, chip: Chip, training: dict[str, Any]) -> dict[str, Any]:
    """The contents of `run.json`."""
    forms = chip.spec.weights, chip.spec.inputs, chip.spec.outputs
    return {
        "format": FORMAT,
        "network": net.design | {"seed": net.seed},
        "training": training,
        "data": {"name": data.name, "options": data.options, "sha256": data.sha256()},
        "chip": {
            "address": chip.address,
            "name": chip.spec.name,
            "description": chip.description,
            "seed": chip.seed,
            "bits": {
                part: form and form.bits
                for part, form in zip(("weights", "inputs", "outputs"), forms, strict=True)
            },
            "profile": chip.profile and chip.profile.as_table(),
            "map_sha256": chip.profile and chip.profile.chip_map and chip.profile.chip_map.sha256,
        },
        "versions": {
            "analogsim": analogsim.__version__,
            "python": platform.python_version(),
            **{package: version(package) for package in ("numpy", "numba")},
        },
    }


def check_vacant(folder: Path) -> None:
    if os.path.lexists(folder / _SETTINGS):
        raise AnalogsimError(
            f"{folder} already holds a run; resume it, overwrite it, or choose another folder"
        )


def start(
    folder: Path,
    settings: dict[str, Any],
    data: Dataset,
    checkpoint: Checkpoint,
    profile: Profile | None,
) -> None:
    split = data.scored_split
    x, y = data.rows(split)
    y = y if data.classes is None else checkpoint.encoding.class_indices(y)
    rows = {f"x_{split}": data.stored(x), f"y_{split}": np.ascontiguousarray(y)}
    if (folder / _SETTINGS).is_file():
        (folder / _SETTINGS).unlink()
    write_whole(folder / _ROWS, safetensors.numpy.save(rows))
    if profile is not None and profile.chip_map is not None:
        write_whole(folder / _MAP, profile.chip_map.content)
    save(folder, checkpoint)
    write_whole(folder / _SETTINGS, json.dumps(settings, indent=2).encode() + b"\n")


def save(folder: Path, checkpoint: Checkpoint) -> None:
    write_whole(folder / _CHECKPOINT, checkpoint.to_bytes())


@translated()
def load_run(folder: str | Path) -> Run:
    """Open what `train(..., out=folder)` or `analogsim train` saved."""
    folder = user_path("the run folder", folder)
    if not (folder / _SETTINGS).is_file():
        raise AnalogsimError(
            f"{folder} is not a run folder: it has no {_SETTINGS}; name the folder that training "
            "was saved to"
        )
    with _reading(folder / _SETTINGS) as content:
        settings = json.loads(content.decode("utf-8-sig"))
        if settings["format"] != FORMAT:
            raise AnalogsimError(
                f"{folder} is in run format {settings['format']}, and this release reads "
                f"{FORMAT}; update analogsim"
            )
        recurrent = "neurons" in settings["network"]
        net: Network = (SecondOrderRNN if recurrent else MLP)(**settings["network"])
        net.loss, name = settings["training"]["loss"], settings["data"]["name"]
        table, chip_seed, chip_name = (settings["chip"][key] for key in ("profile", "seed", "name"))
        chip_map = read_map(folder / _MAP) if table and "map" in table else None
        profile = table and parse_profile(table, f"the profile in {folder / _SETTINGS}", chip_map)
    with _reading(folder / _CHECKPOINT) as content:
        checkpoint = Checkpoint.from_bytes(content, net, chip_name)
        checkpoint.restore(net)
    with _reading(folder / _ROWS) as content:
        rows, encoding = safetensors.numpy.load(content), checkpoint.encoding
        split = "test" if "x_test" in rows else "train"
        kind = StringDataset if recurrent else Dataset
        x, y = kind.restored(rows[f"x_{split}"]), rows[f"y_{split}"]
        y = y if encoding.classes is None else np.array(encoding.classes)[y]
    parts = (x[:0], y[:0], x, y) if split == "test" else (x, y, x[:0], y[:0])
    data = kind(name, *parts, encoding.classes, encoding.feature_names)
    return Run(folder, settings, net, data, profile, chip_seed, checkpoint)


@contextmanager
def _reading(path: Path) -> Iterator[bytes]:
    try:
        yield path.read_bytes()
    except (OSError, ValueError, LookupError, TypeError, RecursionError, SafetensorError) as error:
        raise AnalogsimError(
            f"{path} is missing or damaged ({error!r:.100}); restore it, or train again"
        ) from None


def check_resumable(run: Run, settings: dict[str, Any]) -> None:
    """Refuse settings under which the run would not end where an unbroken one does."""
    saved = run.settings
    if saved["data"]["sha256"] != settings["data"]["sha256"]:
        raise AnalogsimError(
            f"cannot resume {run.folder}: the data differ from the {saved['data']['name']} that it "
            "was trained on; use the same file and split"
        )
    both_simulated = saved["chip"]["profile"] and settings["chip"]["profile"]
    was, now = (_must_match(each, with_profile=both_simulated) for each in (saved, settings))
    for key in was | now:
        if was.get(key) != now.get(key):
            raise AnalogsimError(
                f"cannot resume {run.folder}: {key} was {was.get(key)!r} and is now "
                f"{now.get(key)!r}; use the same settings, or start a new run from its weights"
            )


def _must_match(settings: dict[str, Any], *, with_profile: bool) -> dict[str, Any]:
    # A board's address may change from day to day, and a served profile equals a simulated one.
    chip_keys = ("name", "seed", *(("profile", "map_sha256") if with_profile else ("bits",)))
    chip = {key: settings["chip"].get(key) for key in chip_keys}
    return dict(
        _flattened({"chip": chip} | {key: settings[key] for key in ("network", "training")})
    )


def _flattened(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict):
            if key != "provenance":
                yield from _flattened(value, f"{prefix}{key}.")
        elif value is not None and key != "description":
            yield prefix + key, value
