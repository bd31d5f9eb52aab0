"""From a PyTorch model to a copy that runs on a chip."""

import warnings
from copy import deepcopy
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from analogsim.chips.address import ChipOrAddress, connect
from analogsim.chips.chip import Chip
from analogsim.errors import AnalogsimError
from analogsim.learning.noise import WeightNoise
from analogsim.torch import kinds
from analogsim.torch.injection import check_noise
from analogsim.torch.layer import Layer
from analogsim.torch.matrix import Matrix
from analogsim.torch.selection import Patterns, Selection, dotted
from analogsim.torch.stay import Stay
from analogsim.torch.tensors import check_tensor
from analogsim.torch.weights import is_matrix

_NAMES_SHOWN = 5


def convert[Model: nn.Module](
    model: Model,
    chip: ChipOrAddress,
    *,
    include: Patterns | None = None,
    exclude: Patterns | None = None,
    noise: WeightNoise | None = None,
) -> Model:
    """A copy of the model whose matrix products run on the chip. The original is untouched.

    `include` and `exclude` choose layers by name, with wildcards, or by class. `noise` is injected
    into the weights on the chip while the copy is in training mode. An address stays connected
    for as long as the copy lives. A model that was converted before keeps its digital layers, noise
    and removed weights, and on the same chip its tiles and ranges.
    """
    _check_model(model)
    selection = Selection(model, include, exclude)
    _check_layers(model, selection)
    connected = chip if isinstance(chip, Chip) else connect(chip)
    try:
        return _converted(model, connected, selection, noise)
    except BaseException:
        if connected is not chip:
            connected.close()
        raise


def set_noise(model: nn.Module, noise: WeightNoise | None) -> None:
    """Change the noise that a converted model injects while it trains, in all of its parts."""
    stay = stay_of(model)
    check_noise(noise, [layer.module for layer in stay.layers if any(layer.matrices.values())])
    stay.noise = noise if noise and noise.amplitude else None


def chip_of(model: nn.Module) -> Chip:
    return stay_of(model).chip


def stay_of(model: nn.Module) -> Stay:
    _check_model(model)
    stays = {each.forward.stay for each in model.modules() if isinstance(each.forward, Layer)}
    if not stays:
        raise AnalogsimError(
            f"this {type(model).__name__} is on no chip; pass the copy that "
            "analogsim.torch.convert(model, chip) returns"
        )
    if len(stays) > 1:
        raise AnalogsimError("this model's parts were converted separately; pass one part")
    return stays.pop()


def _converted[Model: nn.Module](
    model: Model, chip: Chip, selection: Selection, noise: WeightNoise | None
) -> Model:
    if chip.spec.neuron:
        raise AnalogsimError(
            f"{chip.spec.name} shows its outputs only after a {chip.spec.neuron}, and PyTorch's "
            "layers need the sums; use analogsim.MLP on this chip"
        )
    copy, stay = copied(model), Stay(chip)
    _attach(copy, stay, selection)
    if not stay.matrices:
        raise AnalogsimError(
            f"nothing in this {type(model).__name__} would run on the chip, which takes "
            f"{kinds.SUPPORTED}; check the model, and any include or exclude"
        )
    earlier = (each.forward for each in model.modules() if isinstance(each.forward, Layer))
    set_noise(copy, next((each.stay.noise for each in earlier), None) if noise is None else noise)
    copy.register_forward_pre_hook(_unfuse)
    needed = sum(each.form.parts * chip.tiles_needed(each.part_shape) for each in stay.matrices)
    chip.check_room(needed, "the model")
    try:
        stay.follow()
    except BaseException:
        stay.release()
        raise
    return copy


def _unfuse(_module: nn.Module, _inputs: object) -> None:
    """Any hook keeps a transformer layer that this model is later put into off its fused path."""


def copied[Model: nn.Module](model: Model) -> Model:
    """Pruning and weight norm leave a computed weight on the layer, which `deepcopy` refuses."""
    memo: dict[int, Any] = {}
    for module in model.modules():
        for value in vars(module).values():
            if isinstance(value, Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach().clone()
    return deepcopy(model, memo)


def _attach(model: nn.Module, stay: Stay, selection: Selection) -> None:
    """Give each module its `Layer`. Those of an earlier conversion are dropped."""
    matrices: dict[object, Matrix] = {}
    for name, module in model.named_modules():
        own: dict[str, Matrix | None] = {
            attribute: None
            for attribute, parameter in module.named_parameters(recurse=False)
            if parameter.ndim > 1 and not selection.wants(dotted(name, attribute))
        }
        earlier = vars(module).pop("forward", None)
        for attribute, form in kinds.forms(module).items():
            own[attribute], full_name = None, dotted(name, attribute)
            if selection.wants(full_name) and (weight := _weight(module, attribute)).numel():
                check_tensor(full_name, weight)
                key = (id(weight), form) if attribute in module._parameters else full_name
                made = Matrix(stay, len(matrices), full_name, tuple(weight.shape), form)
                if isinstance(earlier, Layer) and (before := earlier.matrices.get(attribute)):
                    made.succeed(before)
                own[attribute] = matrices.setdefault(key, made)
        function = earlier.function if isinstance(earlier, Layer) else None
        function = function or getattr(earlier, "__func__", type(module).forward)
        if own or earlier or any(map(kinds.forms, module.modules())):
            module.forward = Layer(module, stay, own, function)


def _weight(module: nn.Module, attribute: str) -> Tensor:
    with torch.no_grad():
        weight: Tensor = getattr(module, attribute)
    return weight


def _check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise AnalogsimError(f"model is a {type(model).__name__}; use a torch.nn.Module")


def _check_layers(model: nn.Module, selection: Selection) -> None:
    strays = []
    for name, module in model.named_modules():
        own = module.named_parameters(name, recurse=False)
        if not any(map(selection.wants, [n for n, p in own if p.ndim > 1] or [name])):
            continue
        if (fault := _fault(module)) is not None:
            way_out = f'keep it digital with exclude=["{name}"]' if name else "use another"
            what = f"{name or 'the model'} ({type(module).__name__})"
            raise AnalogsimError(f"{what} {fault[0]}; {fault[1] or way_out}")
        if not isinstance(module, kinds.LOOKUPS + kinds.NORMS) and "parametrizations" not in name:
            placed = tuple(kinds.forms(module))
            strays += [
                dotted(name, attribute)
                for attribute, parameter in module.named_parameters(recurse=False)
                if is_matrix(parameter) and not attribute.startswith(placed)
                if selection.wants(dotted(name, attribute))
            ]
    if strays:
        more = f" and {len(strays) - _NAMES_SHOWN} more" * (len(strays) > _NAMES_SHOWN)
        warnings.warn(
            f"these parameters stay digital, as no layer that a chip takes holds them: "
            f"{', '.join(strays[:_NAMES_SHOWN])}{more}. If that is meant, name them in exclude",
            stacklevel=3,
        )


def _fault(module: nn.Module) -> tuple[str, str | None] | None:
    """What keeps it off a chip, and any way out other than to exclude it."""
    forward = vars(module).get("forward")
    if hasattr(module, "_orig_mod"):
        return "is compiled, which hides its products", "convert the model that it was made from"
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return "runs copies of a model, and there is one chip", "convert its .module"
    if any(map(is_lazy, module.parameters(recurse=False))):
        return "has no weights yet", "run the model once, and then convert it"
    if isinstance(module, kinds.UNSUPPORTED):
        return f"cannot run on a chip, which takes {kinds.SUPPORTED}", None
    if "_packed_params" in module._modules or ".quantized." in type(module).__module__:
        return "is quantised", "convert the float model, as the chip has its own converters"
    if not (forward is None or isinstance(forward, Layer | MethodType)):
        return "has had its forward replaced by a function", "convert the model before that"
    return None
