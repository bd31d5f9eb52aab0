"""Whether a network and a data set fit each other."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from analogsim.errors import AnalogsimError
from analogsim.learning.data.dataset import Data, Dataset, Label, Rows, in_order, split
from analogsim.learning.data.strings import StringDataset, split_strings, string_rows
from analogsim.learning.encoding import Encoding
from analogsim.learning.mlp import MLP
from analogsim.learning.network import Network
from analogsim.learning.recurrent import SecondOrderRNN


def dataset_for(net: Network, data: Data) -> Dataset:
    """`data` as a checked data set. Every row of a plain `(x, y)` is a training row."""
    check_network(net)
    if isinstance(data, tuple) and len(data) == 2:
        if isinstance(net, MLP):
            rows = Rows.checked("the data", *data)
            data = split(rows, _task_for(net, rows.y), test_fraction=0, seed=0)
        else:
            data = split_strings(string_rows("the data", *data), test_fraction=0, seed=0)
    if not isinstance(data, Dataset):
        raise AnalogsimError(
            f"data is {data!r:.60}; pass what load_dataset returns, or a pair of arrays (x, y)"
        )
    if isinstance(net, MLP) == isinstance(data, StringDataset):
        raise AnalogsimError(
            f"{data.name} holds strings, which an MLP cannot read; use a SecondOrderRNN"
            if isinstance(net, MLP)
            else f'{data.name} holds numbers; for a recurrent network, load it with task="strings"'
        )
    if isinstance(net, MLP):
        check_inputs(net, data.inputs, data.name)
    _check_outputs(net, data)
    return data if net.encoding is None else in_order(data, net.encoding.feature_names)


def check_network(net: object) -> None:
    if any(kind.__module__ == "torch.nn.modules.module" for kind in type(net).__mro__):
        raise AnalogsimError(
            "the network is a PyTorch model; put it on a chip with analogsim.torch.convert(model, "
            "chip), and train and score the copy with your own loop. analogsim.torch has "
            "fault_sweep, remove_weights and explain for it"
        )
    if not isinstance(net, Network):
        raise AnalogsimError(f"the network is {net!r:.60}; pass an analogsim.MLP or SecondOrderRNN")
    usable = (layer.dtype == np.float32 and layer.flags.carray for layer in net.layers)
    if not all(usable) or tuple(layer.shape for layer in net.layers) != net.shapes:
        raise AnalogsimError(
            f"the layers of {net!r} were replaced by arrays of another shape or type; assign into "
            "them, as in net.layers[0][...] = values"
        )


def check_inputs(net: MLP, inputs: int, name: str) -> None:
    if inputs != net.sizes[0]:
        raise AnalogsimError(
            f"{name} has {inputs} inputs and the network takes {net.sizes[0]}; "
            "use other data, or a network whose first size matches"
        )


def encoding_of(net: Network, classes: tuple[Label, ...] | None) -> Encoding:
    """Its own, or none to speak of if it was never trained: a user may have set its weights."""
    if net.encoding is not None:
        return net.encoding
    if isinstance(net, SecondOrderRNN):
        return Encoding.of_strings(net.alphabet, classes or (0, 1))
    return Encoding.unscaled(len(net.layers[0]) - 1, net.output_count, classes)


def _task_for(net: MLP, y: NDArray[Any]) -> str | None:
    if net.encoding is not None:
        return "regression" if net.encoding.classes is None else "classification"
    if net.sizes[-1] == 1 and y.dtype.kind != "U" and np.unique(y).size > 2:
        return "regression"
    return "classification" if y.ndim == 1 and net.sizes[-1] > 1 else None


def _check_outputs(net: Network, data: Dataset) -> None:
    outputs = net.output_count
    if net.encoding is not None and (net.encoding.classes is None) != (data.classes is None):
        other = "regression" if net.encoding.classes is None else "classification"
        raise AnalogsimError(
            f'the network was trained for {other}; load {data.name} with task="{other}"'
        )
    if net.encoding is None and data.classes is not None and len(data.classes) < 2:
        raise AnalogsimError(
            f'every label of {data.name} is "{data.classes[0]}"; check that the right column is '
            "the label"
        )
    if data.classes is not None and (net.encoding is not None or (outputs, data.outputs) == (1, 2)):
        return
    if outputs != data.outputs:
        what = "targets" if data.classes is None else "classes"
        raise AnalogsimError(
            f"{data.name} has {data.outputs} {what} and the network has {outputs} outputs; "
            "make its last size match"
        )
