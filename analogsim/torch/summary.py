"""What of a converted model is on the chip, and what is not."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import nn

from analogsim.chips.array import Clipping
from analogsim.torch import kinds
from analogsim.torch.conversion import stay_of
from analogsim.torch.layer import Layer
from analogsim.torch.matrix import Matrix
from analogsim.torch.selection import dotted


class OnChip(NamedTuple):
    name: str
    kind: str
    outputs: int
    inputs: int
    arrays: int
    tiles: list[int]
    tied: list[str]
    """Its other names."""
    clipped: Clipping


class Digital(NamedTuple):
    name: str
    kind: str
    parameters: int
    why: str


@dataclass(frozen=True, repr=False)
class Summary:
    chip: str
    on_chip: list[OnChip]
    digital: list[Digital]
    """Each module with parameters that are not on the chip, other than a chip layer's biases."""
    biases: int
    """Those of the layers on the chip, which are added digitally."""

    @property
    def weights(self) -> int:
        return sum(row.outputs * row.inputs for row in self.on_chip)

    @property
    def tiles(self) -> int:
        return len({tile for row in self.on_chip for tile in row.tiles})

    def __repr__(self) -> str:
        places = sum(len(row.tiles) for row in self.on_chip)
        turns = f", used in turn for {places:,}" if places > self.tiles else ""
        rest = self.biases + sum(row.parameters for row in self.digital)
        on_chip = [
            (
                row.name,
                row.kind,
                f"{row.outputs} x {row.inputs}",
                f"{len(row.tiles):,}",
                _notes(row),
            )
            for row in self.on_chip
        ]
        digital = [(row.name, row.kind, f"{row.parameters:,}", row.why) for row in self.digital]
        return "\n".join(
            [
                f"On {self.chip}: {self.weights:,} weights on {self.tiles:,} "
                f"tile{'s' * (self.tiles > 1)}{turns}",
                *_columns(("name", "layer", "outputs x inputs", "tiles", ""), on_chip),
                f"Digital: {rest:,} parameters, of which {self.biases:,} are those layers' biases",
                *_columns(("name", "layer", "parameters", "why"), digital),
            ]
        )


def summary(model: nn.Module) -> Summary:
    """Print it, or read its rows."""
    stay = stay_of(model)
    on_chip = {id(each.parameter): each.name for each in stay.matrices if not each.is_computed}
    rows: dict[Matrix, OnChip] = {}
    digital, biases, counted = [], 0, set[int]()
    for name, module in model.named_modules():
        held = module.forward.matrices if isinstance(module.forward, Layer) else {}
        kind, placed = type(module).__name__, tuple(each for each in held if held[each])
        for attribute, matrix in held.items():
            if matrix in rows:
                rows[matrix].tied.append(dotted(name, attribute))
            elif matrix is not None:
                rows[matrix] = _row(dotted(name, attribute), kind, matrix)
        size = 0
        for attribute, parameter in module.named_parameters(recurse=False):
            if attribute.startswith(placed) or id(parameter) in counted:
                continue
            counted.add(id(parameter))
            if placed and "bias" in attribute:
                biases += parameter.numel()
            else:
                size += parameter.numel()
        if size and not isinstance(module, nn.utils.parametrize.ParametrizationList):
            ties = [on_chip[id(each)] for each in module.parameters(False) if id(each) in on_chip]
            why = _why(module, held) + "".join(f"; tied to {each}" for each in ties if not placed)
            digital.append(Digital(name or "(the model)", kind, size, why))
    return Summary(stay.chip.description, list(rows.values()), digital, biases)


def _row(name: str, kind: str, matrix: Matrix) -> OnChip:
    arrays = matrix.arrays
    tiles = [tile for array in arrays for tile in array.tiles]
    clipped = Clipping(*map(sum, zip(*(array.clipped for array in arrays), strict=True)))
    return OnChip(name, kind, *matrix.shape, len(arrays), tiles, [], clipped)


def _why(module: nn.Module, held: dict[str, Matrix | None]) -> str:
    if isinstance(module, kinds.LOOKUPS):
        return "a table that is looked up"
    if None in held.values():
        return "excluded"
    return "added after convert" if kinds.forms(module) and not held else "no product a chip takes"


def _notes(row: OnChip) -> str:
    notes = [f"{row.arrays} arrays"] * (row.arrays > 1) + [f"tied to {each}" for each in row.tied]
    notes += [f"{n:,} {what} clipped" for what, n in row.clipped._asdict().items() if n]
    return "; ".join(notes)


def _columns(header: tuple[str, ...], rows: Sequence[tuple[str, ...]]) -> list[str]:
    lines = [header, *rows] if rows else []
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return ["  " + "  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
