"""Which tensors in one call of a model are on a chip, and what the chip holds of each."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from analogsim.errors import AnalogsimError
from analogsim.learning.noise import WeightNoise
from analogsim.torch import kinds
from analogsim.torch.injection import Draw, as_met, write_noisy
from analogsim.torch.lineage import Lineage
from analogsim.torch.matrix import Matrix
from analogsim.torch.products import Span
from analogsim.torch.stay import Stay

if TYPE_CHECKING:
    from analogsim.torch.layer import Layer


class Weight(NamedTuple):
    tensor: Tensor
    matrix: Matrix | None
    """None if it was chosen to be digital."""
    module: nn.Module

    @property
    def noise(self) -> WeightNoise | None:
        """A pass without gradients trains nothing, and so is no reason to lose the cells' age."""
        matrix = self.matrix
        if matrix is None or not (matrix.stay.noise and self.module.training):
            return None
        return matrix.stay.noise if torch.is_grad_enabled() or not matrix.is_pinned else None


@dataclass
class _Held:
    tensor: Tensor
    version: int
    draw: Draw | None
    met: Tensor | None = None


class Weights:
    """It lasts for one outermost call, in which each matrix is checked and drawn for once."""

    def __init__(self, root: nn.Module) -> None:
        self._root = root
        self._stays: set[Stay] = set()
        self._known: dict[int, Weight] = {}
        self._watched: dict[int, Matrix] = {}
        self._held: dict[Matrix, _Held] = {}
        self._touched: dict[Matrix, str] = {}
        self._claimed: dict[Matrix | None, Tensor] = {}
        self.lineage = Lineage(root, self._known)

    def enter(self, layer: "Layer") -> None:
        if layer.stay not in self._stays:
            self._admit(layer.stay)
        for matrix in layer.matrices.values():
            self._claimed.pop(matrix, None)

    def claim(self, layer: "Layer", attribute: str, tensor: Tensor | None) -> None:
        """Take what a layer passes in the place of its parameter to be that parameter."""
        if attribute not in layer.matrices or tensor is None:
            return
        matrix, module, known = layer.matrices[attribute], layer.module, self._known.get(id(tensor))
        if known is None and not self._is_computed(layer, attribute, tensor):
            return
        if known and known.module is not module and tensor is not module._parameters.get(attribute):
            return
        if matrix is not None:
            earlier = self._claimed.setdefault(matrix, tensor)
            if earlier is not tensor and not torch.equal(earlier, tensor):
                raise _cannot_follow(matrix, "two different matrices in its place")
            if known is None and not matrix.was_seen_computed:
                if matrix.is_pinned and not (matrix.is_computed or matrix.holds(tensor)):
                    raise AnalogsimError(
                        f"{matrix.name} is worked out by its layer, which was not known when the "
                        "chip aged; convert the model again, and run it once before chip.wait"
                    )
                matrix.was_seen_computed = True
        self._known[id(tensor)] = Weight(tensor, matrix, module)

    def find(self, tensor: Tensor) -> tuple[Weight, Span] | None:
        """For an operand of (outputs, inputs, *kernel). None if the product is to be digital."""
        weight = self._known.get(id(tensor)) or self._viewed_by(tensor)
        if weight is None or weight.matrix is None:
            self.check_digital([tensor])
            return None
        matrix = weight.matrix
        whole = Span(matrix, range(matrix.form.parts))
        if not matrix.form.is_turned and _is_same(tensor, weight.tensor):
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
        held, noise = self._held.get(matrix), weight.noise
        version = 0 if tensor.is_inference() else tensor._version
        is_same = held and held.tensor is tensor and held.version == version
        if not (held and is_same) or bool(held.draw) != bool(noise) or (anew and noise):
            draw = None
            if noise is None:
                matrix.hold(tensor)
            else:
                earlier = held.draw if held and anew else None
                draw = write_noisy(matrix, matrix.rows(tensor), noise, earlier)
            held = self._held[matrix] = _Held(tensor, version, draw)
        if not torch.is_grad_enabled():
            return matrix.rows(tensor)
        if held.met is None:  # once, or each step of a sequence would keep a copy
            held.met = as_met(matrix, matrix.rows(tensor), held.draw)
        return held.met

    def note_touches(self, name: str, operands: list[Tensor]) -> None:
        for each in operands:
            if (matrix := self._watched.get(id(each))) is not None:
                self._touched.setdefault(matrix, name)

    def check_used(self) -> None:
        """Weights that were worked on, and never reached the chip, were multiplied elsewhere."""
        for matrix, name in self._touched.items():
            if matrix not in self._held:
                raise _cannot_follow(matrix, f"it through {name.strip('_')}, outside its layer")

    def check_digital(self, operands: Iterable[Tensor], how: str = "a product") -> None:
        """Refuse a product with a weight of the model's, unless it was chosen to be digital."""
        for origin in (each for operand in operands for each in self.lineage.origins(operand)):
            weight = self._known.get(id(origin))
            if matrix := weight.matrix if weight else self._watched.get(id(origin)):
                raise _cannot_follow(matrix, f"it, or something made from it, in {how}")
            if weight is None and is_matrix(origin):
                for name, parameter in self._root.named_parameters():
                    if parameter is origin:
                        raise AnalogsimError(
                            f"{name} is used in {how}, and is not on the chip. If its layer is "
                            "new, convert the model again; if not, make it an nn.Linear, or keep "
                            "it digital by naming it in exclude"
                        )

    def _admit(self, stay: Stay) -> None:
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

    def _is_computed(self, layer: "Layer", attribute: str, tensor: Tensor) -> bool:
        """Whether it may be the layer's weight, as opposed to a view of that, or an adapter's."""
        matrix = layer.matrices[attribute]
        if (matrix and tensor.shape != matrix.stored_shape) or self._viewed_by(tensor):
            return False
        origins = set(map(id, self.lineage.origins(tensor)))
        return not origins or not origins.isdisjoint(
            map(id, kinds.sources(layer.module, attribute))
        )

    def _viewed_by(self, tensor: Tensor) -> Weight | None:
        for origin in self.lineage.origins(tensor):
            if origin.untyped_storage() is tensor.untyped_storage():
                return self._known.get(id(origin))
        return None


def is_matrix(parameter: Tensor) -> bool:
    """As opposed to a bias, a scale or a table of positions for a batch of one."""
    return parameter.ndim > 1 and 1 < len(parameter) < parameter.numel()


def _is_same(one: Tensor, other: Tensor) -> bool:
    """Whether two views show the same numbers in the same places."""
    if one is other:
        return True
    return (one.shape, one.storage_offset()) == (other.shape, other.storage_offset()) and all(
        size == 1 or own == others
        for size, own, others in zip(one.shape, one.stride(), other.stride(), strict=True)
    )


def _cannot_follow(matrix: Matrix, use: str) -> AnalogsimError:
    return AnalogsimError(
        f"{matrix.name} is on the chip, and the model uses {use}, which would be digital; call "
        f'the layer itself, or keep it digital with exclude=["{matrix.name}"]'
    )
