"""While a converted model runs, send its products to the chip.

PyTorch hands every operation to the mode that is active, and takes none of its fused paths for
attention under one. So a model's own code runs unchanged, whatever its classes, and a product that
cannot go to the chip is seen and refused.
"""

import re
import threading
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode, redispatch_function

from analogsim.torch import kinds, products, recurrence
from analogsim.torch.convolution import convolve
from analogsim.torch.lineage import tensors_in
from analogsim.torch.tensors import checked_input
from analogsim.torch.threads import torch_threads
from analogsim.torch.weights import Weight, Weights

if TYPE_CHECKING:
    from analogsim.torch.layer import Layer

Function = Callable[..., Any]

_PRODUCT = re.compile(r"matmul|(mm|mv)(_|\b)|einsum|dot$|^inner|^(bi)?linear|^conv(_|olution)")
_NO_VALUES = re.compile(r"^embedding|^new|_like$")  # of a weight's: it gives a shape, or the data
_NO_ARITHMETIC = re.compile(r"^__get|^index_select|^detach")

_thread = threading.local()


def running() -> "Router | None":
    return getattr(_thread, "router", None)


def routed(layer: "Layer", arguments: Sequence[Any], options: dict[str, Any]) -> Any:
    """An outermost call."""
    outer, _thread.router = running(), (router := Router(layer.module))
    try:
        with torch_threads(), router:
            result = router.run(layer, arguments, options)
    finally:
        # Ctrl-C may leave the mode on PyTorch's stack, where it must then do nothing.
        _thread.router, router.is_over = outer, True
    router.weights.check_used()
    return result


class Router(TorchFunctionMode):
    def __init__(self, root: nn.Module) -> None:
        self.weights, self.is_over = Weights(root), False
        self._layers: list[Layer] = []

    def run(self, layer: "Layer", arguments: Sequence[Any], options: dict[str, Any]) -> Any:
        self.weights.enter(layer)
        self._layers.append(layer)
        try:
            return layer.function(layer.module, *arguments, **options)
        finally:
            self._layers.pop()

    def __torch_function__(
        self, func: Function, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        options = kwargs or {}
        if self.is_over:
            return func(*args, **options)
        if (route := _ROUTES.get(func)) is not None:
            return route(self, func, *args, **options)
        is_product, takes_values, is_arithmetic = _nature(name := func.__name__)
        if is_product:
            return self._other_product(func, args, options)
        result = func(*args, **options)
        if takes_values and (made := next(tensors_in([result]), None)) is not None:
            operands = list(tensors_in([*args, *options.values()]))
            self.weights.lineage.note(result, operands)
            if is_arithmetic and made.ndim > 1:
                self.weights.note_touches(name, operands)
        return result

    def _linear(
        self, _: Function, input: Tensor, weight: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        self.weights.claim(self._layers[-1], "weight", weight)
        return self._multiply(input, weight, bias)

    def _multiply(
        self, x: Tensor, operand: Tensor, bias: Tensor | None, *, anew: bool = False
    ) -> Tensor:
        if (found := self.weights.find(operand)) is None:
            return functional.linear(x, operand, bias)
        weight, span = found
        x = checked_input(span.matrix.name, x, operand)
        product = partial(products.linear, span, bias=bias)
        return self._each_draw(product, x, weight, operand, anew=anew)

    def _convolve(
        self,
        func: Function,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        *more: Any,
        **options: Any,
    ) -> Any:
        self.weights.claim(self._layers[-1], "weight", weight)
        if (found := self.weights.find(weight)) is None:
            return func(input, weight, bias, *more, **options)
        matrix, is_lone = found[1].matrix, input.ndim < weight.ndim
        x = checked_input(matrix.name, input[None] if is_lone else input, weight)
        last = any(map(_is_channels_last, (x, weight)))
        y = self._each_draw(
            lambda x, rows: convolve(matrix, x, rows, bias, *more, **options, channels_last=last),
            x,
            found[0],
            weight,
        )
        return y[0] if is_lone else y

    def _each_draw(
        self, product: Function, x: Tensor, weight: Weight, operand: Tensor, *, anew: bool = False
    ) -> Tensor:
        def run(x: Tensor, anew: bool) -> Tensor:
            rows = self.weights.load(weight, anew=anew)
            y: Tensor = product(x, rows if operand.requires_grad else rows.detach())
            return y

        if (noise := weight.noise) and noise.draw == "sample" and x.ndim > 1 and len(x):
            return torch.cat([run(one, True) for one in x.split(1)])
        return run(x, anew)

    def _other_product(self, func: Function, args: Sequence[Any], options: dict[str, Any]) -> Any:
        """`x @ w.T`, `w @ x` and `addmm` are linear layers by other names. The rest are digital."""
        operands, lineage = list(tensors_in([*args, *options.values()])), self.weights.lineage
        if all(map(lineage.is_constant, operands)):  # a weight or a penalty is being worked out
            lineage.note(result := func(*args, **options), operands)
            self.weights.note_touches(func.__name__, operands)
            return result
        name = func.__name__
        is_plain = name in ("matmul", "__matmul__", "mm", "addmm") and not options
        if is_plain and operands[-1].ndim == 2 and not lineage.origins(operands[-2]):
            *biases, x, right = operands
            if name == "addmm":
                self.weights.claim(self._layers[-1], "weight", right)
            lineage.note(turned := right.t(), [right])
            if self.weights.find(turned) is not None:
                y = self._multiply(x, turned, None)
                return y + biases[0] if biases else y
        is_turned = is_plain and name != "addmm" and operands[0].ndim == 2 <= operands[1].ndim
        if is_turned and self.weights.find(operands[0]) is not None:
            return self._multiply(operands[1].mT, operands[0], None).mT.contiguous()
        self.weights.check_digital(operands, name.strip("_"))
        return func(*args, **options)

    def _attend(self, func: Function, *args: Any, **options: Any) -> Any:
        """Its own code calls `linear` for each projection."""
        layer = self._layers[-1]
        self.weights.claim(layer, "in_proj_weight", args[5])
        for name in "q_proj_weight", "k_proj_weight", "v_proj_weight":
            self.weights.claim(layer, name, options.get(name))
        last = getattr(getattr(layer.module, "out_proj", None), "forward", None)
        if isinstance(last, type(layer)):
            self.weights.claim(last, "weight", args[11])
        with self:
            return redispatch_function(func, (), args, options)

    def _recur(self, func: Function, *args: Any) -> Any:
        layer, is_cell = self._layers[-1], func in recurrence.CELLS
        parameters = args[2:] if is_cell else args[2 + recurrence.is_packed(args)]
        for name, parameter in zip(kinds.recurrent_names(layer.module), parameters, strict=False):
            self.weights.claim(layer, name, parameter)
        if not any(self.weights.find(each) for each in tensors_in(parameters)):
            return func(*args)
        noise = layer.stay.noise if layer.module.training else None
        stepwise = bool(noise and (noise.per == "step" or noise.cumulative))
        linear = partial(self._multiply, anew=stepwise)
        if is_cell:
            return recurrence.run_cell(recurrence.CELLS[func], linear, *args)
        return recurrence.run_layers(recurrence.LAYERS[func], linear, args, stepwise=stepwise)


_ROUTES: dict[Function, Function] = {
    functional.linear: Router._linear,
    functional.multi_head_attention_forward: Router._attend,
    **dict.fromkeys([torch.conv1d, torch.conv2d, torch.conv3d], Router._convolve),
    **dict.fromkeys([*recurrence.LAYERS, *recurrence.CELLS], Router._recur),
}


@cache
def _nature(name: str) -> tuple[bool, bool, bool]:
    """Whether an operation is a product, passes its operands' values on, and changes them."""
    return bool(_PRODUCT.search(name)), not _NO_VALUES.search(name), not _NO_ARITHMETIC.search(name)


def _is_channels_last(tensor: Tensor) -> bool:
    """If so, PyTorch's own result would be too."""
    return tensor.ndim > 3 and not tensor.is_contiguous() and tensor.movedim(1, -1).is_contiguous()
