"""What a linear layer or a convolution costs, by the sizes that it declares, whatever kernel it runs."""

import math
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module

from toolkit._backends.torch.dispatch import tree_leaves


class Declared(NamedTuple):
    operator: str  # the one of torch's that would have done the work
    forward: int
    backward: int


def declared_cost(layer: Module, inputs: Any, output: Any) -> Declared | None:
    """What the call that gave `output` cost, or None if `layer` is of neither kind."""
    features = next((value for value in tree_leaves(inputs) if isinstance(value, Tensor)), None)
    if features is None or not isinstance(output, Tensor):
        return None
    sizes = vars(layer)
    if _has_integers(layer, "in_features", "out_features") and output.shape[-1:] == (sizes["out_features"],):
        operator = "aten.mm"
        multiply_adds = output.numel() * sizes["in_features"]
    elif _has_integers(layer, "in_channels", "out_channels", "groups") and isinstance(sizes.get("kernel_size"), tuple):
        operator = "aten.convolution"
        taps = math.prod(sizes["kernel_size"])
        if sizes.get("transposed"):
            multiply_adds = features.numel() * taps * sizes["out_channels"] // sizes["groups"]
        else:
            multiply_adds = output.numel() * taps * sizes["in_channels"] // sizes["groups"]
    else:
        return None
    trains_matrix = any(parameter.requires_grad and parameter.ndim > 1 for parameter in layer.parameters())
    gradients = features.requires_grad + trains_matrix  # each costs what the forward pass did
    return Declared(operator, 2 * multiply_adds, 2 * multiply_adds * gradients)


def _has_integers(layer: Module, *names: str) -> bool:
    return all(isinstance(vars(layer).get(name), int) for name in names)
