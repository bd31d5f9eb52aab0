"""The layers that can go on a chip, and which of their parameters are matrices."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d
RECURRENT = nn.RNNBase, nn.RNNCellBase
LOOKUPS = nn.Embedding, nn.EmbeddingBag
NORMS = nn.LayerNorm, nn.RMSNorm
UNSUPPORTED = nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d, nn.Bilinear
WEIGHT_HOOKS = BasePruningMethod, SpectralNorm, WeightNorm

SUPPORTED = "Linear, Conv1d/2d/3d, RNN, LSTM, GRU, their cells and MultiheadAttention"


class Form(NamedTuple):
    """How a parameter lies on the chip."""

    parts: int = 1
    """Its rows are cut into so many arrays, each of which may get inputs of its own."""
    is_turned: bool = False
    """Whether it is stored as (inputs, outputs)."""


def forms(layer: nn.Module) -> dict[str, Form]:
    """By the attribute's name. Empty for a layer of any other kind."""
    if isinstance(layer, nn.Linear):
        return {"weight": Form()}
    if isinstance(layer, CONVOLUTIONS):
        return {"weight": Form(layer.groups)}
    if isinstance(layer, RECURRENT):
        return {name: Form() for name in recurrent_names(layer) if name.startswith("weight")}
    if isinstance(layer, nn.MultiheadAttention):
        if layer.q_proj_weight is None:
            return {"in_proj_weight": Form(3)}
        return {f"{each}_proj_weight": Form() for each in "qkv"}
    if any(_is_gpt_linear(kind) for kind in type(layer).__mro__):
        return {"weight": Form(is_turned=True)}
    return {}


def recurrent_names(layer: nn.Module) -> list[str]:
    """In the order that PyTorch passes the parameters in."""
    if isinstance(layer, nn.RNNBase):
        return layer._flat_weights_names
    return ["weight_ih", "weight_hh", "bias_ih", "bias_hh"]


def sources(layer: nn.Module, attribute: str) -> list[Tensor]:
    """The parameters that a weight is, or is worked out from by pruning or a parametrisation."""
    stems = attribute, *(f"{attribute}_{end}" for end in ("orig", "raw", "g", "v"))
    return [
        parameter
        for name, parameter in layer.named_parameters()
        if name in stems or name.startswith(f"parametrizations.{attribute}.")
    ]


def blank_inputs(layer: nn.Module, like: Tensor, inputs: int) -> tuple[Tensor, ...]:
    """The least that the layer can be called with. `inputs` is its first matrix's."""
    shapes: list[tuple[int, ...]] = [(1, inputs)]
    if isinstance(layer, CONVOLUTIONS):
        spans = (k * d + 1 for k, d in zip(layer.kernel_size, layer.dilation, strict=True))
        shapes = [(1, layer.in_channels, *spans)]
    elif isinstance(layer, RECURRENT):
        shapes = [(1, layer.input_size)]
    elif isinstance(layer, nn.MultiheadAttention):
        shapes = [(1, size) for size in (layer.embed_dim, layer.kdim, layer.vdim)]
    return tuple(torch.zeros(shape, device=like.device) for shape in shapes)


def _is_gpt_linear(kind: type) -> bool:
    """Hugging Face's name for the linear layers of GPT-2."""
    return kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.")
