"""PyTorch's recurrent layers, a step at a time, with their products left to the caller.

The equations and the order of the parameters are those of PyTorch's documentation.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Linear = Callable[[Tensor, Tensor, Tensor | None], Tensor]
State = tuple[Tensor, ...]
Cell = Callable[[Tensor, Tensor, State], State]
"""From the sums of a step's input and of its state, and that state, to the next state."""


def _plain(activation: Callable[[Tensor], Tensor], x: Tensor, h: Tensor, _: State) -> State:
    return (activation(x + h),)


def _lstm(x: Tensor, h: Tensor, state: State) -> State:
    admit, keep, candidate, show = (x + h).chunk(4, -1)
    memory = keep.sigmoid() * state[1] + admit.sigmoid() * candidate.tanh()
    return show.sigmoid() * memory.tanh(), memory


def _gru(x: Tensor, h: Tensor, state: State) -> State:
    size = state[0].shape[-1]
    (x_gates, x_new), (h_gates, h_new) = (each.split([2 * size, size], -1) for each in (x, h))
    reset, keep = (x_gates + h_gates).sigmoid().chunk(2, -1)
    return (torch.lerp((x_new + reset * h_new).tanh(), state[0].to(keep.dtype), keep),)


_TANH, _RELU = partial(_plain, torch.tanh), partial(_plain, torch.relu)
LAYERS: dict[Any, Cell] = {
    torch.rnn_tanh: _TANH,
    torch.rnn_relu: _RELU,
    torch.lstm: _lstm,
    torch.gru: _gru,
}
CELLS: dict[Any, Cell] = {
    torch.rnn_tanh_cell: _TANH,
    torch.rnn_relu_cell: _RELU,
    torch.lstm_cell: _lstm,
    torch.gru_cell: _gru,
}


def run_cell(
    cell: Cell,
    linear: Linear,
    x: Tensor,
    given: Tensor | Sequence[Tensor],
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> Tensor | State:
    state = _as_state(given)
    state = cell(linear(x, w_ih, b_ih), linear(state[0], w_hh, b_hh), state)
    return state[0] if isinstance(given, Tensor) else state


def is_packed(arguments: Sequence[Any]) -> bool:
    """A packed batch has its sizes before the state, which moves the parameters on by one."""
    return not isinstance(arguments[3], bool)


def run_layers(cell: Cell, linear: Linear, arguments: Sequence[Any], *, stepwise: bool) -> State:
    """As `torch.lstm` and its kin. With `stepwise`, each step's input is multiplied by itself."""
    if is_packed(arguments):
        data, sizes, *stack = arguments
        return _stack(cell, linear, stepwise, data, sizes.tolist(), *stack)
    x, *stack, batch_first = arguments
    x = x.transpose(0, 1) if batch_first else x
    y, *state = _stack(cell, linear, stepwise, x.flatten(0, 1), [x.shape[1]] * len(x), *stack)
    y = y.unflatten(0, x.shape[:2])
    return y.transpose(0, 1) if batch_first else y, *state


def _stack(
    cell: Cell,
    linear: Linear,
    stepwise: bool,
    data: Tensor,
    sizes: list[int],
    given: Tensor | Sequence[Tensor],
    parameters: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
) -> State:
    """`data` has each step's rows in turn, and `sizes` says how many."""
    directions, first_states, last_states = 1 + bidirectional, _as_state(given), []
    count = len(parameters) // (layers * directions)
    for layer in range(layers):
        data = functional.dropout(data, dropout, training) if layer else data
        sides = []
        for index in range(layer * directions, (layer + 1) * directions):
            w_ih, w_hh, *more = parameters[index * count : (index + 1) * count]
            b_ih, b_hh = more[:2] if has_biases else (None, None)
            projections = more[2 * has_biases :]
            order = -1 if index % directions else 1
            steps = (data if stepwise else linear(data, w_ih, b_ih)).split(sizes)
            state, outputs = tuple(each[index] for each in first_states), []
            for x in steps[::order]:
                active = tuple(each[: len(x)] for each in state) if len(x) < sizes[0] else state
                x = linear(x, w_ih, b_ih) if stepwise else x
                h, *memory = cell(x, linear(active[0], w_hh, b_hh), active)
                for w_hr in projections:
                    h = linear(h, w_hr, None)
                outputs.append(h)
                state = tuple(map(_leading, (h, *memory), state))
            sides.append(torch.cat(outputs[::order]))
            last_states.append(state)
        data = torch.cat(sides, -1)
    return data, *map(torch.stack, zip(*last_states, strict=True))


def _leading(new: Tensor, old: Tensor) -> Tensor:
    """Sequences that have ended, or are yet to start, keep their state."""
    return new if len(new) == len(old) else torch.cat([new, old[len(new) :]])


def _as_state(given: Tensor | Sequence[Tensor]) -> State:
    return (given,) if isinstance(given, Tensor) else tuple(given)
