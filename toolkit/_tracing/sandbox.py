"""Running a training pass on someone's model without leaving a mark on it.

Copying the weights would double their memory. Instead, each dict that holds a module's state is saved and later put
back, and meanwhile holds copies of the buffers and aliases of the parameters: new tensors over the same memory. An
alias has none of its parameter's hooks, so no gradient reaches DDP, DeepSpeed or an optimizer that steps in backward.
"""

import contextlib
import random
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import Module, Parameter

from toolkit._backends.torch.dispatch import is_compiler_loaded
from toolkit._backends.torch.nn import own_buffers, own_parameters
from toolkit._backends.transformers import configs_in, use_visible_kernels
from toolkit._backends.triton import no_launches_on_meta
from toolkit._tracing.layer_drop import turn_off_layer_drop


@contextlib.contextmanager
def preserved_randomness() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        numpy_random = sys.modules.get("numpy.random")
        if numpy_random is not None:
            stack.callback(numpy_random.set_state, numpy_random.get_state())
        for backend in (torch.cuda, torch.xpu):
            if backend.is_initialized():  # asking an unused device for its state would initialise it
                stack.callback(backend.set_rng_state_all, backend.get_rng_state_all())
        if torch.backends.mps.is_available():
            stack.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())
        yield


@contextlib.contextmanager
def preserved_state(model: Module, *, on_meta: bool, training: bool = True) -> Iterator[None]:
    """A block in which `model` runs with kernels that an observer can see into, and after which it is as before."""
    modules = list(model.modules())
    with preserved_randomness(), warnings.catch_warnings(action="ignore"), contextlib.ExitStack() as stack:
        if on_meta:
            stack.enter_context(no_launches_on_meta())
        if is_compiler_loaded():
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        if any(isinstance(module, torch.nn.RNNBase) for module in modules):
            # These libraries run a whole recurrent layer as one operator, which hides its matmuls.
            stack.enter_context(torch.backends.mkldnn.flags(enabled=False))
            stack.enter_context(torch.backends.cudnn.flags(enabled=False))
        if not training and any(isinstance(module, torch.nn.MultiheadAttention) for module in modules):
            # In inference, torch's own transformer layers have a fast path that does the same.
            stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
            torch.backends.mha.set_fastpath_enabled(False)

        for config in configs_in(model):
            stack.enter_context(_restoring(vars(config)))
            vars(config)["use_cache"] = False
            turn_off_layer_drop(vars(config))
            use_visible_kernels(config, on_meta=on_meta)

        for parameter in model.parameters():
            # A hook or a closure may hold the parameter itself, and so give it a gradient in spite of its alias.
            stack.callback(setattr, parameter, "grad", parameter.grad)
            parameter.grad = None
        aliases: dict[int, Parameter] = {}  # by the id of the original, so that tied parameters stay tied
        for module in modules:
            if isinstance(module, torch.jit.ScriptModule):  # its state lives in C++, and not in dicts
                stack.callback(setattr, module, "training", module.training)
                for buffer in module.buffers(recurse=False):
                    stack.callback(buffer.copy_, buffer.clone())
            else:
                for state in (vars(module), own_parameters(module), own_buffers(module)):
                    stack.enter_context(_restoring(state))
                _swap_tensors(module, aliases)
                turn_off_layer_drop(vars(module))
            # In training mode, synchronised batch norm would wait for the other ranks.
            module.training = training and not isinstance(module, torch.nn.SyncBatchNorm)
        yield


@contextlib.contextmanager
def _restoring(state: Any) -> Iterator[None]:
    before = dict(state)
    try:
        yield
    finally:
        state.clear()
        state.update(before)


def _swap_tensors(module: Module, aliases: dict[int, Parameter]) -> None:
    """Give `module` aliases of its trainable parameters, and copies of the tensors that a forward pass may write to."""
    parameters: Any = own_parameters(module)
    for name, parameter in parameters.items():
        if parameter is None:
            continue
        if getattr(module, "max_norm", None) is not None:  # such an embedding rewrites the rows that it looks up
            aliases[id(parameter)] = _as_parameter(parameter.detach().clone(), parameter.requires_grad)
        elif not parameter.requires_grad:
            continue
        elif id(parameter) not in aliases:
            aliases[id(parameter)] = _as_parameter(parameter.detach(), trainable=True)
        parameters[name] = aliases[id(parameter)]
    buffers: Any = own_buffers(module)
    for name, buffer in buffers.items():
        if buffer is None:
            continue
        # An integer matrix in a linear layer is a quantised weight, which is large and is never written to.
        is_packed = hasattr(module, "in_features") and buffer.ndim >= 2 and not buffer.is_floating_point()
        if not is_packed:
            buffers[name] = buffer.clone()


def _as_parameter(data: torch.Tensor, trainable: bool) -> Parameter:
    parameter = Parameter(data, trainable)
    if trainable:
        # Each gradient is dropped as soon as it is complete, so that the pass never holds them all.
        parameter.register_post_accumulate_grad_hook(lambda tensor: setattr(tensor, "grad", None))
    return parameter
