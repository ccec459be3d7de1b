"""Which parameters are exempt from weight decay.

The usual test, `ndim <= 1`, is right for nearly all, given the shape of the whole parameter and not of a shard. The
rest of this file is for the exempt ones with more dimensions: a norm over heads or pixels, the biases of stacked
experts, and a vector that is shaped to broadcast. Those are told from matrices by the module that holds them.
"""

from __future__ import annotations

import fnmatch
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from toolkit._backends.torch.nn import is_marked_no_decay, own_children
from toolkit._inventory import Inventory, declared_shape

if TYPE_CHECKING:
    from torch.nn import Module

Shapes = Mapping[str, tuple[int, ...]]

_NORM_CLASS = re.compile(r"[Nn]orm(alization)?(\d[dD])?$")
_EPSILON_KEYS = frozenset({"eps", "epsilon", "variance_epsilon"})
_NORM_KEYS = frozenset({"weight", "bias", "gamma", "beta", "scale", "shift"})
_LAYER_WEIGHT = re.compile(r"weight(?!_g$)|kernel|^original1?$")  # `weight_g` and `original0` are weight norm's gains
_LARGEST_NORM = 2**15  # elements. A cosine classifier has a weight and an epsilon too.
# The attributes under which a module keeps a bias, as in `bias_k` and `down_proj_bias`, or a gain. `A_log` holds the
# decay rates of Mamba's state, which its authors mark as exempt. transformers' port has lost the mark.
_EXEMPT_KEY = re.compile(r"(^|_)bias(es)?(_|$)|^(scale|gamma|A_log)$")


def exempt_from_decay(found: Inventory) -> Iterator[int]:
    """Their positions in the inventory, some more than once."""
    from torch.nn import Linear

    modules = found.modules
    positions_by_prefix: dict[str, dict[str, int]] = defaultdict(dict)
    for position, (name, kind, tensor) in enumerate(zip(found.names, found.kinds, found.tensors, strict=True)):
        if len(kind.shape) <= 1 or is_marked_no_decay(tensor):
            yield position
        elif kind.trainable:
            key = name.rpartition(".")[2]
            prefix = name.removesuffix(key)
            if key != "weight" or type(modules[prefix]) is not Linear:
                positions_by_prefix[prefix][key] = position
    for prefix, positions in positions_by_prefix.items():
        shapes = {key: found.kinds[position].shape for key, position in positions.items()}
        yield from (positions[key] for key in _exempt_keys(modules[prefix], shapes))
    yield from _exempted_by_the_model(modules, found.names)


def _exempt_keys(module: Module, shapes: Shapes) -> list[str]:
    """Those of a module's own parameters with two dimensions or more that are no matrices."""
    declared = declared_shape(module)
    if declared is None and _is_norm(module, shapes):
        return list(shapes)
    # A layer's weight with one row or column is still a matrix: the layer has one output or one input.
    broadcast = [key for key, shape in shapes.items() if len(shape) > 2 or not _LAYER_WEIGHT.search(key)]
    kernel_size = math.prod(declared) if declared else None  # a convolution of one channel looks like a vector
    vectors = [key for key in broadcast if max(shapes[key]) == math.prod(shapes[key]) != kernel_size]
    return [*vectors, *filter(_EXEMPT_KEY.search, shapes), *_biases_of_stacks(shapes)]


def _is_norm(module: Module, shapes: Shapes) -> bool:
    """torch has no base class for norms, and most models write their own."""
    if own_children(module):
        return False
    has_epsilon = not _EPSILON_KEYS.isdisjoint(vars(module)) and _NORM_KEYS.issuperset(shapes)
    is_small = all(math.prod(shape) <= _LARGEST_NORM for shape in shapes.values())
    classes = [getattr(module, "original_name", ""), *(kind.__name__ for kind in type(module).__mro__)]  # if scripted
    return (has_epsilon and is_small) or any(map(_NORM_CLASS.search, classes))


def _biases_of_stacks(shapes: Shapes) -> list[str]:
    """A row for each matrix of a stack, as experts have. A router's weight looks alike, but is not one to a stack."""
    stacks = [shape for shape in shapes.values() if len(shape) == 3 and 1 not in shape]
    fitting = {shape for count, *sides in stacks for side in sides for shape in [(count, side), (count, 1, side)]}
    biases = [key for key, shape in shapes.items() if shape in fitting]
    return biases if len(biases) == len(stacks) else []


def _exempted_by_the_model(modules: Mapping[str, Module], names: list[str]) -> Iterator[int]:
    """timm's models list their position embeddings and the like in `no_weight_decay()`, as shell patterns."""
    listing = {kind for kind in set(map(type, modules.values())) if callable(getattr(kind, "no_weight_decay", None))}
    patterns = [
        re.escape(prefix) + fnmatch.translate(pattern)
        for prefix, module in modules.items()
        if type(module) in listing
        for pattern in module.no_weight_decay()  # type: ignore[operator]
    ]
    if patterns:
        matches = re.compile("|".join(patterns)).match
        yield from (position for position, name in enumerate(names) if matches(name))
