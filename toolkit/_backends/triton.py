"""Where Triton launches its kernels.

Run on triton 3.8.
"""

import sys
from collections.abc import Callable


def launch_replacements() -> list[tuple[object, str, Callable[..., object]]]:
    """What to replace so that a launch does nothing, as an owner, a name and its replacement.

    A kernel only writes to tensors that its caller made, so without memory its results already have their shapes.
    Every launch is written `kernel[grid](...)`, whether or not the kernel is tuned.
    """
    kernels = getattr(sys.modules.get("triton.runtime.jit"), "KernelInterface", None)
    return [] if kernels is None else [(kernels, "__getitem__", lambda kernel, grid: _launch_nothing)]


def _launch_nothing(*args: object, **kwargs: object) -> None:
    pass
