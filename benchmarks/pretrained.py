"""Check pretrained models: equal on `ideal`, within memory on `pcm`, and how they age there.

It needs transformers, timm and, unless you give --images, scikit-image. The models are fetched by
name from Hugging Face. Memory is read from Linux's /proc. The exit status is 1 if a check fails.

The default photographs ship with scikit-image, and are CC0 or have no known restrictions. They are
by NASA (astronaut), Lav Varshney (camera), Stefan van der Walt (chelsea), Rachel Michetti (coffee),
the Brooklyn Museum (coins) and SpaceX (rocket). A language model wrote sentences.txt. Nothing is
labelled: the chip's answer is compared with the float model's.
"""

import argparse
import re
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from copy import deepcopy
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image

import analogsim as asim
import analogsim.torch as at
from analogsim.studies.statistics import share_interval

MODELS = {
    "resnet18": "timm/resnet18.a1_in1k",
    "resnet50": "microsoft/resnet-50",
    "distilbert": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
}
PHOTOGRAPHS = "astronaut", "camera", "chelsea", "coffee", "coins", "rocket"
IMAGENET_MEAN, IMAGENET_SPREAD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
AGES_S = {"new": 0, "1 hour": 3600, "1 day": 86400, "1 month": 30 * 86400, "1 year": 365 * 86400}
BATCH = 4
TOLERANCE = 1e-4
MOST_TIMES_THE_WEIGHTS = 8


def crops(folder: Path | None, count: int, seed: int = 0) -> list[dict]:
    """Independent draws of a photograph and of a square in it, half to all of its shorter side."""
    if folder:
        known = Image.registered_extensions()
        photographs = sorted(file for file in folder.iterdir() if file.suffix.lower() in known)
        if not photographs:
            sys.exit(f"{folder} holds no images")
        read = Image.open
    else:
        from skimage import data

        photographs, read = PHOTOGRAPHS, lambda name: Image.fromarray(getattr(data, name)())
    rng, squares = np.random.default_rng(seed), []
    for _ in range(count):
        image = read(photographs[rng.integers(len(photographs))]).convert("RGB")
        side = min(image.size) * rng.uniform(0.5, 1)
        left, top = (rng.uniform(0, length - side) for length in image.size)
        squares.append(image.resize((224, 224), box=(left, top, left + side, top + side)))
    pixels = (np.array(squares) / 255 - IMAGENET_MEAN) / IMAGENET_SPREAD
    pixels = torch.tensor(pixels, dtype=torch.float32).permute(0, 3, 1, 2).contiguous()
    return [{"pixel_values": batch} for batch in pixels.split(BATCH)]


def sentences(file: Path) -> list[dict]:
    lines = [line for line in file.read_text("utf-8").splitlines() if line.strip()]
    if not lines:
        sys.exit(f"{file} holds no sentences")
    tokenize = transformers.AutoTokenizer.from_pretrained(MODELS["distilbert"])
    how = {"padding": True, "truncation": True, "return_token_type_ids": False}
    batches = (lines[first : first + BATCH] for first in range(0, len(lines), BATCH))
    return [tokenize(batch, return_tensors="pt", **how) for batch in batches]


def load(name: str, options: argparse.Namespace) -> tuple[torch.nn.Module, list[dict]]:
    transformers.logging.disable_progress_bar()
    if name.startswith("resnet"):
        kind = transformers.AutoModelForImageClassification
        batches = crops(options.images, options.crops)
    else:
        kind = transformers.AutoModelForSequenceClassification
        batches = sentences(options.sentences)
    return kind.from_pretrained(MODELS[name]).eval(), batches


def verdict(text: str, passed: bool) -> bool:
    print(f"{text}: {'passed' if passed else 'FAILED'}", flush=True)
    return passed


def outputs_and_gradients(model: torch.nn.Module, batch: dict) -> tuple[torch.Tensor, ...]:
    logits = model(**batch).logits
    # One class for all, since the right ones would leave a sure model next to no gradient.
    loss = -logits.log_softmax(1)[:, 0].mean()
    return logits.detach(), *torch.autograd.grad(loss, list(model.parameters()))


def errors(ours: tuple[torch.Tensor, ...], exact: tuple[torch.Tensor, ...]) -> tuple[float, float]:
    """Relative to their lengths: of the outputs, and of the worst parameter's gradient."""
    gaps = np.array([(a - b).norm().item() for a, b in zip(ours, exact, strict=True)])
    sizes = np.array([b.norm().item() for b in exact])
    # Softmax ignores the keys' bias, whose gradient is therefore all rounding error.
    floor = 0.01 * np.median(sizes[1:])
    return gaps[0] / sizes[0], np.max(gaps[1:] / np.maximum(sizes[1:], floor))


def share_branches(model: torch.nn.Module, analog: torch.nn.Module) -> None:
    """Give the copy's ReLUs and pools the values that the original's have just had.

    Otherwise rounding tips a few of them the other way, and the gradient jumps.
    """
    seen = []
    for original, copy in zip(model.modules(), analog.modules(), strict=True):
        if isinstance(original, torch.nn.ReLU | torch.nn.MaxPool2d):
            original.register_forward_pre_hook(lambda _, x: seen.append(x[0].detach().clone()))
            copy.register_forward_pre_hook(lambda _, x: seen.pop(0) + (x[0] - x[0].detach()))


def check_ideal(name: str, options: argparse.Namespace) -> bool:
    model, (batch, *_) = load(name, options)
    with asim.connect("ideal") as chip:
        analog = at.convert(model, chip)
        ours = outputs_and_gradients(analog, batch)
        share_branches(model, analog)
        exact = outputs_and_gradients(model, batch)
        output, free = errors(ours, exact)
        _, gradient = errors(outputs_and_gradients(analog, batch), exact)
        was_used = chip.counts.multiplies > 0
    doubles = {key: x.double() if x.is_floating_point() else x for key, x in batch.items()}
    _, rounding = errors(exact, outputs_and_gradients(model.double(), doubles))
    print(f"ideal, gradients as they come: {free:.1e}; float32 is {rounding:.1e} from float64")
    return verdict(
        f"ideal, relative error: {output:.1e} in the outputs, and {gradient:.1e} in the gradients "
        f"on the same branches (limit {TOLERANCE:.0e})",
        was_used and output <= TOLERANCE and gradient <= TOLERANCE,
    )


def resident_bytes(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@torch.no_grad()
def run_and_age(model: torch.nn.Module, batch: dict) -> None:
    with asim.connect("pcm") as chip:
        analog = at.convert(model, chip)
        analog(**batch)
        chip.wait(AGES_S["1 day"])
        analog(**batch)


def peak_rise_bytes(name: str, options: argparse.Namespace) -> tuple[int, int]:
    """The rise, and the weights' own size."""
    model, (batch, *_) = load(name, options)
    for weights in model.parameters():
        weights.detach().sum()  # they are mapped from a file, and not resident until read
    run_and_age(torch.nn.Conv2d(1, 1, 1), {"input": torch.ones(1, 1, 1, 1)})  # loads the kernels
    before = resident_bytes("VmRSS")
    run_and_age(model, batch)
    return resident_bytes("VmHWM") - before, sum(weights.nbytes for weights in model.parameters())


def check_memory(name: str, options: argparse.Namespace) -> bool:
    with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
        rise, weights = fresh.submit(peak_rise_bytes, name, options).result()
    return verdict(
        f"pcm, memory: a peak rise of {rise / 1e6:.0f} MB, {rise / weights:.1f} times the "
        f"weights' {weights / 1e6:.0f} MB (limit {MOST_TIMES_THE_WEIGHTS})",
        rise <= MOST_TIMES_THE_WEIGHTS * weights,
    )


@torch.no_grad()
def timed_logits(model: torch.nn.Module, batches: list[dict]) -> tuple[torch.Tensor, float]:
    start = time.process_time()
    logits = torch.cat([model(**batch).logits for batch in batches])
    return logits, (time.process_time() - start) / len(logits)


def agreement(logits: torch.Tensor, exact: torch.Tensor) -> str:
    same = int((logits.argmax(1) == exact.argmax(1)).sum())
    share = 100 * np.array(share_interval(same, len(exact), 0.95))
    return "{:.0f} ({:.0f} to {:.0f})".format(*share)


def with_new_statistics(model: torch.nn.Module, options: argparse.Namespace) -> torch.nn.Module:
    """BatchNorm's are estimated again, in place, on crops other than those that are scored."""
    pixels = torch.cat([batch["pixel_values"] for batch in crops(options.images, 64, seed=1)])
    torch.optim.swa_utils.update_bn(pixels.split(16), model)
    return model


def check_ageing(name: str, options: argparse.Namespace) -> bool:
    """Agreement is reported, and has no limit. Only outputs that are not finite fail."""
    model, batches = load(name, options)
    exact, float_s = timed_logits(model, batches)
    print(f"pcm, chip {options.seed}: % of {len(exact)} inputs that get the float model's class")
    finite, runs_s, waits_s = True, [], []
    with asim.connect("pcm", options.seed) as chip:
        analog = at.convert(model, chip, exclude=options.exclude)
        if options.update_bn and name.startswith("resnet"):
            with_new_statistics(analog, options)
            control, _ = timed_logits(with_new_statistics(deepcopy(model), options), batches)
            print(f"  off the chip, with new statistics too: {agreement(control, exact)}")
        for age, seconds in zip(AGES_S, np.diff(list(AGES_S.values()), prepend=0), strict=True):
            start = time.process_time()
            chip.wait(seconds)
            waits_s.append(time.process_time() - start)
            cells = []
            for how in ("compensated", "uncompensated")[: 2 if seconds else 1]:
                if how == "uncompensated":
                    chip.wait(0, compensate=False)
                logits, run_s = timed_logits(analog, batches)
                runs_s.append(run_s)
                finite &= bool(logits.isfinite().all())
                cells.append(f"{how} {agreement(logits, exact)}")
            print(f"  {age}: {', '.join(cells)}", flush=True)
    print(
        f"CPU time for an input: {1e3 * np.median(runs_s):.0f} ms, and {1e3 * float_s:.0f} ms in "
        f"float. For a wait: {np.median(waits_s):.1f} s"
    )
    return verdict("pcm, finite outputs at every age", finite)


CHECKS = {"ideal": check_ideal, "memory": check_memory, "ageing": check_ageing}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--checks", nargs="+", choices=CHECKS, default=list(CHECKS))
    parser.add_argument("--images", type=Path, help="a folder of photographs")
    parser.add_argument("--crops", type=int, default=40, help="how many to take from them")
    own = Path(__file__).with_name("sentences.txt")
    parser.add_argument("--sentences", type=Path, default=own, help="a text file, one to a line")
    parser.add_argument("--seed", type=int, default=0, help="of the chip that ages")
    parser.add_argument("--exclude", nargs="+", default=[], help="layers to keep off that chip")
    parser.add_argument("--update-bn", action="store_true", help="redo BatchNorm on it, when new")
    options, passes = parser.parse_args(), []
    for name in options.models:
        print(f"\n{MODELS[name]}")
        passes += [CHECKS[check](name, options) for check in options.checks]
    sys.exit(0 if all(passes) else 1)
