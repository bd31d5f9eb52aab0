"""Which tensors in one call of a model are on a chip, and what the chip holds of each."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker

from analogsim.errors import AnalogsimError
from analogsim.torch import kinds
from analogsim.torch.injection import Draw, as_met, write_noisy
from analogsim.torch.matrix import Matrix
from analogsim.torch.products import Span
from analogsim.torch.stay import Stay

if TYPE_CHECKING:
    from analogsim.torch.layer import Layer

_TRACKER = ModuleTracker()


class Weight(NamedTuple):
    tensor: Tensor
    matrix: Matrix | None
    """None if it was chosen to be digital."""
    module: nn.Module

    @property
    def is_noisy(self) -> bool:
        return bool(self.matrix and self.matrix.stay.noise and self.module.training)


class _Held(NamedTuple):
    tensor: Tensor
    draw: Draw | None


class Weights:
    """It lasts for one outermost call, in which each matrix is checked and drawn for once."""

    def __init__(self, root: nn.Module) -> None:
        self._root = root
        self._stays: set[Stay] = set()
        self._known: dict[int, Weight] = {}
        self._watched: dict[int, Matrix] = {}
        self._held: dict[Matrix, _Held] = {}
        self._touched: dict[Matrix, str] = {}

    def admit(self, stay: Stay) -> None:
        if stay in self._stays:
            return
        self._stays.add(stay)
        if not stay.is_rehearsing:
            stay.note_use()
        for layer in list(stay.layers):
            for attribute, matrix in layer.matrices.items():
                module = layer.module
                # Not getattr, which would work a parametrisation out.
                tensor = module._parameters.get(attribute, module.__dict__.get(attribute))
                if tensor is not None and (matrix or id(tensor) not in self._known):
                    self._known[id(tensor)] = Weight(tensor, matrix, module)
                if matrix is not None:
                    is_computed = attribute not in module._parameters
                    sources = kinds.sources(module, attribute) if is_computed else [tensor]
                    self._watched.update((id(each), matrix) for each in sources)

    def claim(self, layer: "Layer", attribute: str, tensor: Tensor | None) -> None:
        """Take what a layer passes in the place of its parameter to be that parameter."""
        if attribute not in layer.matrices or tensor is None:
            return
        matrix, known = layer.matrices[attribute], self._known.get(id(tensor))
        if known and known.module is layer.module:
            return
        if not known and matrix is not None:
            if _is_parameter(tensor) or tensor.shape != matrix.stored_shape:
                return
            if matrix.is_pinned and not (matrix.is_computed or matrix.holds(tensor)):
                raise AnalogsimError(
                    f"{matrix.name} is worked out by its layer, which was not known when the chip "
                    "aged; convert the model again, and run it once before chip.wait"
                )
            matrix.was_seen_computed = True
        elif known and tensor is not layer.module._parameters.get(attribute):
            return
        self._known[id(tensor)] = Weight(tensor, matrix, layer.module)

    def find(self, tensor: Tensor) -> tuple[Weight, Span] | None:
        """For an operand of (outputs, inputs, *kernel). None if the product is to be digital."""
        weight = self._known.get(id(tensor)) or self._known.get(id(tensor._base))
        if weight is None or weight.matrix is None:
            self.check_digital([tensor])
            return None
        matrix = weight.matrix
        whole = Span(matrix, range(matrix.form.parts))
        if tensor is weight.tensor and not matrix.form.is_turned:
            return weight, whole
        rows, size = matrix.rows(weight.tensor), matrix.part_shape[0]
        offset = tensor.storage_offset() - rows.storage_offset()
        first, count = offset // rows.stride(0) // size, len(tensor) // size
        if _is_same(tensor, rows[first * size : (first + count) * size]):
            return weight, Span(matrix, range(first, first + count))
        if _is_same(tensor, rows.t()) and matrix.form.parts == 1:
            return weight, whole._replace(backwards=True)
        raise _cannot_follow(matrix, "a slice or another shape of it")

    def load(self, weight: Weight, *, anew: bool = False) -> Tensor:
        """Put it on the chip, and return it as (outputs, inputs). `anew` asks for another draw."""
        tensor, matrix, _ = weight
        assert matrix is not None
        rows, held = matrix.rows(tensor), self._held.get(matrix)
        noise, draw = matrix.stay.noise if weight.is_noisy else None, held and held.draw
        if not held or held.tensor is not tensor or bool(draw) != bool(noise) or (anew and noise):
            if noise is None:
                matrix.hold(tensor)
            elif _TRACKER.is_bw:
                raise AnalogsimError(
                    f"{matrix.name} is being run again for a checkpoint, and would get other noise "
                    "than it first did; turn off activation checkpointing, or the injected noise"
                )
            draw = write_noisy(matrix, rows, noise, draw if anew else None) if noise else None
            self._held[matrix] = _Held(tensor, draw)
        return as_met(matrix, rows, draw) if torch.is_grad_enabled() else rows

    def note_touches(self, function: Any, arguments: Iterable[Any]) -> None:
        for each in tensors_in(arguments):
            if (matrix := self._watched.get(id(each))) is not None:
                self._touched.setdefault(matrix, function.__name__)

    def check_used(self) -> None:
        """Weights that were worked on, and never reached the chip, were multiplied elsewhere."""
        for matrix, name in self._touched.items():
            if matrix not in self._held:
                raise _cannot_follow(matrix, f"it through {name.strip('_')}, outside its layer")

    def check_digital(self, operands: Iterable[Tensor], how: str = "a product") -> None:
        """Refuse a product with a weight of the model's, unless it was chosen to be digital."""
        for operand in operands:
            whole = operand if operand._base is None else operand._base
            if (weight := self._known.get(id(whole))) is not None:
                if weight.matrix is not None:
                    raise _cannot_follow(weight.matrix, f"it in {how}")
            elif isinstance(whole, nn.Parameter) and is_matrix(whole):
                for name, parameter in self._root.named_parameters():
                    if parameter is whole:
                        raise AnalogsimError(
                            f"{name} is used in {how}, and is not on the chip. If its layer is "
                            "new, convert the model again; if not, make it an nn.Linear, or keep "
                            "it digital by naming it in exclude"
                        )

    def is_weight(self, tensor: Tensor) -> bool:
        return _is_parameter(tensor) or id(tensor) in self._known or id(tensor._base) in self._known


def is_matrix(parameter: Tensor) -> bool:
    """As opposed to a bias, a scale or a table of positions for a batch of one."""
    return parameter.ndim > 1 and 1 < len(parameter) < parameter.numel()


def tensors_in(arguments: Iterable[Any]) -> Iterator[Tensor]:
    for each in arguments:
        if isinstance(each, Tensor):
            yield each
        elif isinstance(each, list | tuple):
            yield from tensors_in(each)


def _is_parameter(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter)


def _is_same(one: Tensor, other: Tensor) -> bool:
    """Whether two views show the same numbers in the same places."""
    return (one.shape, one.storage_offset()) == (other.shape, other.storage_offset()) and all(
        size == 1 or own == others
        for size, own, others in zip(one.shape, one.stride(), other.stride(), strict=True)
    )


def _cannot_follow(matrix: Matrix, use: str) -> AnalogsimError:
    return AnalogsimError(
        f"{matrix.name} is on the chip, and the model uses {use}, which would be digital; call "
        f'the layer itself, or keep it digital with exclude=["{matrix.name}"]'
    )
