"""Hearing of the operators that really run, and asking autograd why they do. This file imports torch.

A dispatch mode would send every operator through Python, and stop `torch.compile`. Instead, a kernel is registered for
just the operators of interest, under `BackendSelect`: a key that every call passes and that they do not use. It lies
below autocast, autograd, modes and tensor subclasses, so it sees the real dtype and the local shard, in any thread,
and in compiled code too.

Run on torch 2.6, 2.11, 2.13 and 2.14.
"""

import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

Listener = Callable[[str, tuple[Any, ...], Any], None]
"""Is given an operator's name, such as "aten.mm", its arguments and its result. It must not raise."""

_BELOW = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

running_node: Callable[[], Any] = torch._C._current_autograd_node
"""The node of the graph whose backward this thread is running, or None outside a backward pass."""
next_node_number: Callable[[], int] = torch._C._autograd._get_sequence_nr
"""The number that this thread's next node will get. A custom function takes its own just before its forward."""
_is_forward_mode_enabled = torch._C._is_fwd_grad_enabled


class Interception:
    """Tells its listeners of each call of the named operators. While it has none, torch is as it was."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = list(names)
        self._listeners: tuple[Listener, ...] = ()
        self._threads_inside: set[int] = set()
        self._lock = threading.RLock()  # garbage collection may remove a listener in a thread that holds it
        self._library: torch.library.Library | None = None
        self._registered: list[Any] = []
        self._retired: list[Any] = []

    def add(self, listener: Listener) -> None:
        with self._lock:
            if listener not in self._listeners:
                self._listeners += (listener,)
            if self._library is None:
                self._register()

    def remove(self, listener: Listener) -> None:
        with self._lock:
            self._listeners = tuple(other for other in self._listeners if other != listener)
            if not self._listeners and self._library is not None:
                self._unregister(self._library)

    def _register(self) -> None:
        self._library = torch.library.Library("aten", "IMPL")
        self._registered = []
        for name in self._names:
            packet: Any = getattr(torch.ops.aten, name.removeprefix("aten."), None)
            for overload in packet.overloads() if packet else ():
                operator = getattr(packet, overload)
                if torch._C._dispatch_has_kernel(operator.name()):  # some overloads exist only in TorchScript
                    self._library.impl(operator, self._kernel(name, operator), "BackendSelect", with_keyset=True)
                    self._registered.append(operator)

    def _unregister(self, library: torch.library.Library) -> None:
        # Another thread may be inside one of the kernels, and a handle keeps torch from freeing it under that thread.
        if hasattr(torch.library, "get_kernel"):
            self._retired = [torch.library.get_kernel(operator, "BackendSelect") for operator in self._registered]
        library._destroy()
        self._library = None

    def _kernel(self, name: str, operator: Any) -> Callable[..., Any]:
        run = operator._handle.redispatch_boxed
        inside = self._threads_inside

        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            thread = threading.get_ident()
            if thread in inside:  # an operator that is made of others, such as a convolution, is reported once
                return run(keys & _BELOW, *args, **kwargs)
            inside.add(thread)
            try:
                result = run(keys & _BELOW, *args, **kwargs)
                for listener in self._listeners:
                    listener(name, args, result)
            finally:
                inside.discard(thread)
            return result

        # The eager parts of a compiled model run with the compiler watching, which would try to compile the kernel.
        never_compile(kernel)
        return kernel


def never_compile(function: Callable[..., Any]) -> None:
    """Have the compiler pass over calls of `function` from eager code, and all that it calls, without loading it."""
    frames: Any = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def in_custom_forward() -> bool:
    """With gradients off, whether that is because a custom function's forward is running, and not by `no_grad`."""
    return not _is_forward_mode_enabled() and not torch.is_inference_mode_enabled()


def is_custom(node: Any) -> bool:
    return isinstance(node, BackwardCFunction)


def is_compiled_graph(node: Any) -> bool:
    return type(node).__name__ == "CompiledFunctionBackward"


def number_of(node: Any) -> int:
    number: int = node._sequence_nr()
    return number


def nodes_behind(outputs: Iterable[Any], first_number: int) -> list[Any]:
    """The nodes of the graph that lead to the tensors among `outputs`, and were made from `first_number` on."""
    waiting = [output.grad_fn for output in outputs if isinstance(output, torch.Tensor)]
    found: dict[Any, None] = {}  # an ordered set
    while waiting:
        node = waiting.pop()
        if node is not None and node not in found and number_of(node) >= first_number:
            found[node] = None
            waiting += [earlier for earlier, _ in node.next_functions]
    return list(found)


def has_saved_tensor_hooks() -> bool:
    """Whether tensors saved for backward go through hooks, as they do while a checkpoint is recomputed."""
    innermost = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)
    return innermost is None or innermost(True) is not None


class CompiledKernels:
    """Tells whether the compiler runs matmuls or attention without calling an operator."""

    def __init__(self) -> None:
        self._modules_read = 0
        self._has_templates = False

    def replays_graphs(self) -> bool:
        trees: Any = sys.modules.get("torch._inductor.cudagraph_trees")
        containers = getattr(getattr(trees, "local", None), "tree_manager_containers", {})
        return any(container.tree_manager is not None for container in containers.values())

    def has_own_matmuls(self) -> bool:
        """Whether code that was generated in this process has kernels from templates, as autotuning may choose."""
        cache = getattr(sys.modules.get("torch._inductor.codecache"), "PyCodeCache", None)
        modules = getattr(cache, "modules", [])
        for module in modules[self._modules_read :]:
            self._has_templates |= any(name.startswith("triton_tem_") for name in vars(module))
        self._modules_read = len(modules)
        return self._has_templates
