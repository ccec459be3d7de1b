"""Finding the weight matrices whose work is missing from a trace.

Each matrix is followed through the views and casts that are made of it, whichever module uses it. Its work is known
once it reaches an operator that has a formula, a lookup, or one that only adds it to the activations or scales them,
as with a table of positions. It is missing if it meets the activations in any other operator; or if it reaches none,
although it gets a gradient or its module runs. Then a kernel from outside torch has used it.
"""

import re
from collections.abc import Iterable

from torch import Tensor
from torch.nn import Module, ParameterDict, ParameterList

from toolkit._backends.torch.dispatch import Schema

# In the names of torch's operators: lookups, interpolation, joining and normalising; and linear algebra.
_WITHOUT_MATMULS = re.compile(
    r"embedding|index|gather|take|upsample|grid_sampler|scatter|norm|\.(add|cat|stack|copy)_?$"
)
_WITH_MATMULS = re.compile(r"linalg_(?!vector_norm)|fft")
_CONTAINERS = ParameterList | ParameterDict  # are never called: their tensors are their parent's


class Uncounted:
    """`packed` are the modules whose weights are quantised, and so are no matrices that could be followed."""

    def __init__(self, model: Module, packed: Iterable[Module]) -> None:
        self._owners: dict[int, Module] = {}  # by the id of a matrix
        for module in model.modules():
            holders = [module, *(child for child in module.children() if isinstance(child, _CONTAINERS))]
            for weight in (weight for holder in holders for weight in holder.parameters(recurse=False)):
                if sum(size > 1 for size in weight.shape) > 1:
                    self._owners.setdefault(id(weight), module)
        self._origins = {key: {key} for key in self._owners}  # for each tensor that is made of matrices alone
        self._packed = set(packed)
        self._used: set[int] = set()
        self._trained: set[int] = set()
        self._without_formula: set[Module] = set()
        self._counted: set[Module] = set()  # those that ran a matmul of their own
        self._declared: set[Module] = set()

    def among(self, called: set[Module]) -> set[Module]:
        """The modules with such a matrix, given those that were called."""
        idle = called - self._counted
        unused = {
            owner
            for key, owner in self._owners.items()
            if key not in self._used and (key in self._trained or owner in idle)
        }
        # A quantised embedding is a lookup too, though its kernel cannot be seen.
        hidden = {module for module in unused | (self._packed & idle) if "num_embeddings" not in vars(module)}
        return (hidden | self._without_formula) - self._declared

    def note_gradient(self, weight: Tensor) -> None:
        self._trained.add(id(weight))

    def note_declared(self, module: Module) -> None:
        self._declared.add(module)

    def note_operator(
        self, schema: Schema, inputs: list[Tensor], outputs: list[Tensor], module: Module, has_flops: bool
    ) -> None:
        """An operator of the forward pass, which `module` ran."""
        if has_flops:
            self._counted.add(module)
        origins = [self._origins[id(tensor)] for tensor in inputs if id(tensor) in self._origins]
        for output in outputs:
            if id(output) not in self._owners:
                self._origins.pop(id(output), None)  # the id of a tensor that has died
        if not origins:
            return
        matrices = set().union(*origins)
        operands = [tensor for tensor in inputs if tensor.ndim]
        is_of_weights_alone = len(origins) >= len(operands) and not has_flops and not _WITH_MATMULS.search(schema.name)
        if is_of_weights_alone and any(output.ndim for output in outputs):
            self._origins |= dict.fromkeys(map(id, outputs), matrices)
            return
        self._used |= matrices
        if not (has_flops or is_of_weights_alone or _multiplies_no_matrices(schema, operands, outputs)):
            self._without_formula.update(self._owners[key] for key in matrices)


def _multiplies_no_matrices(schema: Schema, operands: list[Tensor], outputs: list[Tensor]) -> bool:
    if not schema.name.startswith("aten."):
        return False
    # A product that broadcasts to more elements than any of its operands has is a matmul written out by hand.
    is_small = all(output.numel() <= max(map(Tensor.numel, operands)) for output in outputs)
    return bool(_WITHOUT_MATMULS.search(schema.name)) or (schema.is_pointwise and is_small)
