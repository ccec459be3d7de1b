"""TorchScript, which calls no hook of its submodules and holds its weights in C++. It is recorded as one module."""

from torch import Tensor
from torch.jit import ScriptModule
from torch.nn import Module

# With no hooks to do it in, jitter is added to the results of these.
LAYER_OPERATORS = {"aten.embedding", "aten.mm", "aten.addmm", "aten.convolution"}


def hookable_modules(model: Module) -> dict[str, Module]:
    """By name: all but those inside a script."""
    modules = dict(model.named_modules())
    return {
        name: module
        for name, module in modules.items()
        if not (name and isinstance(modules[name.rpartition(".")[0]], ScriptModule))
    }


def copied_weights(script: Module, copied: Module) -> dict[int, Tensor]:
    """By the id of each weight of a script. Its copy has real copies, which stay: an LSTM holds them in a list too."""
    copies = dict(copied.named_parameters(remove_duplicate=False))
    return {id(weight): copies[name] for name, weight in script.named_parameters()}
