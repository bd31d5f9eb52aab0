"""Which tensors of one pass were made without the data, such as `normalize(w).T`.

A product of one of those with the data is a layer's work, whatever the code calls it.
"""

from collections.abc import Container, Iterable, Iterator
from functools import cached_property
from typing import Any
from weakref import ref

from torch import Tensor, nn


class Lineage:
    def __init__(self, root: nn.Module, known: Container[int]) -> None:
        """Parameters are weights, and so is any tensor whose id is `known`."""
        self._root, self._known = root, known
        self._made: dict[int, tuple[ref[Tensor], list[Tensor]]] = {}

    def origins(self, tensor: Tensor) -> list[Tensor]:
        """The weights that it is, or was made from. Empty if the data had a part in it."""
        if id(tensor) in self._known or (isinstance(tensor, nn.Parameter) and tensor.ndim > 1):
            return [tensor]
        return self._noted(tensor) or []

    def note(self, result: Any, operands: list[Tensor]) -> None:
        if all(map(self.is_constant, operands)) and any(map(Tensor.is_floating_point, operands)):
            origins = {id(each): each for operand in operands for each in self.origins(operand)}
            for each in tensors_in([result]):
                self._made[id(each)] = ref(each), list(origins.values())

    def is_constant(self, tensor: Tensor) -> bool:
        """Indices and masks count, since they only choose among weights."""
        if tensor.ndim == 0 or not tensor.is_floating_point() or isinstance(tensor, nn.Parameter):
            return True
        is_held = id(tensor) in self._known or id(tensor) in self._buffers
        return is_held or self._noted(tensor) is not None

    def _noted(self, tensor: Tensor) -> list[Tensor] | None:
        made, origins = self._made.get(id(tensor), (None, None))
        return origins if made and made() is tensor else None

    @cached_property
    def _buffers(self) -> set[int]:
        return set(map(id, self._root.buffers()))


def tensors_in(arguments: Iterable[Any]) -> Iterator[Tensor]:
    for each in arguments:
        if isinstance(each, Tensor):
            yield each
        elif isinstance(each, list | tuple):
            yield from tensors_in(each)
