"""Going through the values of any kind of tensor a piece at a time, so that work on them needs little memory."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


def flat_pieces(tensor: Tensor, size: int) -> Iterator[Tensor]:
    """The numbers that a tensor stands for, in order, as flat contiguous tensors of `size` elements or a last rest."""
    import torch

    tensor = tensor.detach()
    if tensor.is_quantized or hasattr(tensor, "__tensor_flatten__"):  # the second is how torchao packs its weights
        tensor = tensor.dequantize()
    if tensor.layout is not torch.strided:
        tensor = tensor.to_dense()
    flat = tensor.resolve_conj().resolve_neg().reshape(-1)
    for start in range(0, flat.numel(), size):
        piece = flat[start : start + size].contiguous()
        yield piece.as_strided(piece.shape, (1,))  # a lone element is contiguous at any stride, and `view` needs 1
