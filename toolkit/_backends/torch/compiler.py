"""What `torch.compile` has done in this process, and how to keep it away. This file imports torch, not the compiler.

Run on torch 2.6 and 2.14.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch


def never_compile(function: Callable[..., object]) -> None:
    """Have the compiler pass over calls of `function` from eager code, and all that it calls, without loading it."""
    frames: Any = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def eager_replacements() -> list[tuple[object, str, Callable[..., object]]]:
    """The functions to replace so that compiled code runs eagerly, each as its module, its name and its replacement.

    They have the effect of `torch.compiler.set_stance("force_eager")`, which holds for every thread at once.
    """
    frames = sys.modules.get("torch._dynamo.eval_frame")
    replacements: dict[str, Callable[..., object]] = {
        "_callback_from_stance": lambda callback: None,
        "set_fullgraph_compiled_frame_count": lambda count: 0,  # or `fullgraph=True` raises, having compiled nothing
    }
    return [(frames, name, function) for name, function in replacements.items() if hasattr(frames, name)]


def load_compiler() -> None:
    """Meta kernels and optimizers import it as they run, and its import copies some of torch's functions."""
    import torch._dynamo  # noqa: F401


def count_compilations() -> int:
    counts = getattr(sys.modules.get("torch._dynamo.convert_frame"), "FRAME_COMPILE_COUNTER", {})
    return sum(counts.values())


def replays_cuda_graphs() -> bool:
    trees = sys.modules.get("torch._inductor.cudagraph_trees")
    containers = getattr(getattr(trees, "local", None), "tree_manager_containers", {})
    return any(container.tree_manager is not None for container in containers.values())


class GeneratedKernels:
    """Tells whether the compiler has written matmuls of its own, as autotuning may. They call no operator."""

    def __init__(self) -> None:
        self._modules_read = 0
        self._has_templates = False

    def has_matmuls(self) -> bool:
        cache = getattr(sys.modules.get("torch._inductor.codecache"), "PyCodeCache", None)
        modules = getattr(cache, "modules", [])
        for module in modules[self._modules_read :]:
            self._has_templates |= any(name.startswith("triton_tem_") for name in vars(module))
        self._modules_read = len(modules)
        return self._has_templates
