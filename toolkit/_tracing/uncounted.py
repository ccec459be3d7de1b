"""Finding the weight matrices whose work is missing from a trace.

Each matrix is followed through the views and casts that are made of it, whichever module uses it. Its work is known
once it reaches an operator that has a formula, a lookup, or one that only adds it to the activations or scales them,
as with a table of positions. It is missing if it meets the activations in any other operator; or if it reaches none,
although it gets a gradient or its module runs. Then a kernel from outside torch has used it. It is missing too if it is
broadcast against the activations and the result is summed, which is a matmul written out by hand.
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
_REDUCTIONS = re.compile(r"\.(sum|nansum|mean|linalg_vector_norm|logsumexp)$")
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
        self._broadcasts: dict[int, set[int]] = {}  # for each tensor in which matrices met larger activations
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
        operands = [tensor for tensor in inputs if tensor.ndim]
        broadcast = self._broadcasts.get(id(operands[0])) if len(operands) == 1 else None
        for key in map(id, outputs):  # these may be the ids of tensors that have died
            self._broadcasts.pop(key, None)
            if key not in self._owners:
                self._origins.pop(key, None)
        if broadcast and _REDUCTIONS.search(schema.name):
            self._without_formula.update(self._owners[key] for key in broadcast)
        elif broadcast:
            self._broadcasts |= dict.fromkeys(map(id, outputs), broadcast)
        if not origins:
            return
        matrices = set().union(*origins)
        is_of_weights_alone = len(origins) >= len(operands) and not has_flops and not _WITH_MATMULS.search(schema.name)
        if is_of_weights_alone and any(output.ndim for output in outputs):
            self._origins |= dict.fromkeys(map(id, outputs), matrices)
            return
        self._used |= matrices
        if has_flops or is_of_weights_alone:
            return
        if not schema.name.startswith("aten.") or not (schema.is_pointwise or _WITHOUT_MATMULS.search(schema.name)):
            self._without_formula.update(self._owners[key] for key in matrices)
        elif schema.is_pointwise and outputs and outputs[0].numel() > max(map(Tensor.numel, operands)):
            self._broadcasts[id(outputs[0])] = matrices
