"""What it takes to have a model round differently, and to tell that from computing something else.

A run in float64 would need a second set of weights, and many kernels have none. So the model is run again with the last
bit of each module's output disturbed, as in Monte Carlo arithmetic. Every later rounding then falls differently too,
and the two runs drift apart by as much as any two correct implementations would, layer by layer.
"""

import functools
import math

import numpy as np
import torch
from torch import Tensor

from toolkit.checks._outputs.sketch import HUGE

_NOISE_ELEMENTS = 2**18
_TF32_EPSILON = 2.0**-10


class Jitter:
    """Multiplies each element by a random number within about `epsilon` of 1. Masks and infinities stay exact."""

    def __init__(self, coarsest: float, seed: int) -> None:
        self._coarsest = coarsest  # a larger epsilon is that of a cast, which is to show as a difference
        self._random = np.random.default_rng(seed)

    @functools.cached_property
    def _noise(self) -> Tensor:
        """Made at its first use, in the sandbox, and so never in the caller's inference mode."""
        return torch.from_numpy(self._random.random(2 * _NOISE_ELEMENTS, np.float32) * 2 - 1)

    def __call__(self, tensor: Tensor, epsilon: float) -> Tensor:
        shape = tuple(tensor.shape)
        while math.prod(shape) > _NOISE_ELEMENTS:  # the noise is broadcast over the leading dimensions
            shape = shape[1:]
        start = int(self._random.integers(_NOISE_ELEMENTS))
        noise = self._noise[start : start + math.prod(shape)].view(shape).to(tensor)
        lowest, highest = (extreme.item() for extreme in tensor.detach().aminmax())
        inexact = tensor
        if not math.isfinite(highest - lowest):
            inexact = tensor.nan_to_num(0, 0, 0)
            lowest = inexact.min().item()
        if lowest <= -HUGE:
            inexact = torch.nn.functional.threshold(inexact, lowest, 0)
        if tensor.dtype is torch.float16:  # its subnormal numbers, such as a layer scale of 1e-6, have fewer digits
            inexact = inexact.sign() * inexact.abs().clamp(min=2 * torch.finfo(torch.float16).tiny)
        return torch.addcmul(tensor, inexact, noise, value=largest_error(min(epsilon, self._coarsest)))


def largest_error(epsilon: float) -> float:
    """Of a module. Kernels add up half-precision numbers in float32, and round once. In float32, each sum rounds."""
    return epsilon / 2 if epsilon > 1e-6 else 1.5 * epsilon


def is_rounded(tensor: Tensor) -> bool:
    """False for whole numbers, such as a mask or positions. They are exact, and code relies on that."""
    if not tensor.is_floating_point() or tensor.element_size() == 1 or not tensor.numel():
        return False
    last = tensor[(-1,) * tensor.ndim].item()  # usually settles it, without a copy of the whole tensor
    return last % 1 > 0 or not torch.equal(tensor, tensor.detach().round())


def representable(whole_numbers: Tensor, epsilon: float) -> Tensor:
    """As the model with this epsilon gets them, so that both see the same: bfloat16 has no timestep 981."""
    dtype = {torch.finfo(half).eps: half for half in (torch.bfloat16, torch.float16)}.get(epsilon, whole_numbers.dtype)
    cast = whole_numbers.to(dtype).to(whole_numbers.dtype)
    return torch.where(cast.isfinite(), cast, whole_numbers)


def epsilon_of(operator: str, result: Tensor) -> float:
    """The precision in which an operator worked. On a GPU, float32 may mean TF32, as it does for convolutions."""
    if result.dtype is torch.float32 and result.is_cuda:
        is_matmul = operator in ("aten.mm", "aten.addmm", "aten.bmm", "aten.baddbmm")
        if (is_matmul and torch.backends.cuda.matmul.allow_tf32) or (
            operator in ("aten.convolution", "aten._cudnn_rnn") and torch.backends.cudnn.allow_tf32
        ):
            return _TF32_EPSILON
    return torch.finfo(result.dtype).eps if result.is_floating_point() or result.is_complex() else 0.0


def autocast_epsilon() -> float:
    """0 outside autocast."""
    kinds = filter(torch.is_autocast_enabled, ("cpu", "cuda", "xpu", "mps"))
    return max((torch.finfo(torch.get_autocast_dtype(kind)).eps for kind in kinds), default=0)


def loss_error(logits: Tensor, dim: int, epsilon: float) -> float:
    """By how much rounding these logits may move their mean cross-entropy.

    A softmax feels their absolute error, which is large if they share an offset, as GPT-2's and Pythia's do. It does
    not all average out: noise raises the loss by about its variance. Jitter cannot show that, since both runs have it.
    """
    largest = logits.detach().amax(dim).float().nan_to_num(0, 0, 0).abs()
    error = epsilon / 3 * largest.median().item()
    return max(error / math.sqrt(largest.numel()), min(error, error**2))
