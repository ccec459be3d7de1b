"""How far apart two tensors are, given each as a stream of flat pieces."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

EQUAL = (0.0, 0.0)


class Difference(NamedTuple):
    largest: float
    relative: float
    is_changed: bool  # by more than the rounding of a cast


class _Sums(NamedTuple):
    largest: float
    squared_difference: float
    squared_before: float


def paired(before: Iterable[Tensor], after: Iterable[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    """The pieces side by side on one device, until the shorter tensor ends."""
    for old, new in zip(map(_computable, before), map(_computable, after), strict=False):
        if old.numel() != new.numel():
            count = min(old.numel(), new.numel())
            old, new = old[:count], new[:count]
        yield old, new.to(old.device)


def _computable(piece: Tensor) -> Tensor:
    """torch has no arithmetic on pairs of 4-bit floats, so they are compared as codes, like other packed weights."""
    import torch

    return piece.view(torch.uint8) if piece.dtype is getattr(torch, "float4_e2m1fn_x2", None) else piece


def are_identical(pairs: Iterable[tuple[Tensor, Tensor]]) -> bool:
    """Whether the dtypes and all the bits are the same. It stops at the first piece that differs."""
    return all(_have_the_same_bits(old, new) for old, new in pairs)


def measure(pairs: Iterable[tuple[Tensor, Tensor]]) -> Difference:
    import torch

    largest = squared_difference = squared_before = 0.0
    is_changed = False
    precision = math.inf
    for old, new in pairs:
        sums = _float32_sums(old, new) or _float64_sums(old, new)
        if math.isnan(sums.largest) or sums.largest > largest:
            largest = sums.largest
        squared_difference += sums.squared_difference
        squared_before += sums.squared_before
        if sums.largest and not is_changed:
            is_changed = not _is_rounded(old, new)
            precision = precision if is_changed else torch.finfo(new.dtype).eps
    if not largest:
        return Difference(0.0, 0.0, False)
    relative = math.sqrt(squared_difference / squared_before) if squared_before else math.inf
    has_underflowed = relative > precision  # a cast that flushes much of a tensor to zero is more than rounding
    return Difference(largest, relative, is_changed or has_underflowed)


def measure_stacked(before: list[Tensor], after: list[Tensor]) -> list[tuple[float, float] | None]:
    """The largest and the relative difference of each pair, where `before` has one shape and all have one dtype.

    What needs the care of `measure` gives None, such as a NaN. If the tensors cannot be stacked, the list is empty.
    """
    import torch

    try:
        with torch.no_grad():
            old, new = torch.stack(before), torch.stack(after)
        if old.shape != new.shape or not (old.layout is new.layout is torch.strided) or old.is_quantized:
            return []
        old, new = next(paired([old.reshape(-1)], [new.reshape(-1)]))
        if _have_the_same_bits(old, new):
            return [EQUAL] * len(before)
    except RuntimeError:  # they are on several devices or on meta, or some were reshaped
        return []
    if old.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        return []
    old = old.view(len(before), -1).float()
    difference = new.view_as(old).float() - old
    sums = torch.stack([difference.abs().amax(1), difference.square().sum(1), old.square().sum(1)], dim=1).tolist()
    return [_distances(*row) for row in sums]


def _distances(largest: float, squared_difference: float, squared_before: float) -> tuple[float, float] | None:
    if largest == 0:
        return EQUAL
    is_in_range = 0 < squared_difference < math.inf and 0 < squared_before < math.inf
    return (largest, math.sqrt(squared_difference / squared_before)) if is_in_range else None


def _have_the_same_bits(old: Tensor, new: Tensor) -> bool:
    import torch

    if old.dtype != new.dtype:
        return False
    # `torch.equal` takes about as long for an element of any size, so the bytes are compared eight at a time.
    fit_in_words = all(
        piece.nbytes % 8 == 0 and piece.storage_offset() * piece.element_size() % 8 == 0 for piece in (old, new)
    )
    unit = torch.int64 if fit_in_words else torch.uint8
    return torch.equal(old.view(unit), new.view(unit))


def _is_rounded(old: Tensor, new: Tensor) -> bool:
    """Whether `new` is `old` converted to another floating dtype, whose range holds all of its finite values."""
    import torch

    if old.dtype == new.dtype or not (old.is_floating_point() and new.is_floating_point()):
        return False
    limits = torch.finfo(new.dtype)
    magnitudes = old.cpu().double().abs()
    overflows = (magnitudes > limits.max * (1 + limits.eps / 4)) & (magnitudes != new.cpu().double().abs())
    return not overflows.any() and _float64_sums(old.to(new.dtype), new).largest == 0


def _float32_sums(old: Tensor, new: Tensor) -> _Sums | None:
    """In float32, which serves for nearly all weights. None if the dtypes are wider, or if a sum is not finite."""
    import torch

    if not all(piece.is_floating_point() and piece.element_size() <= 4 for piece in (old, new)):
        return None
    before = old.float()
    difference = new.float() - before
    extremes = difference.aminmax()
    results = [torch.maximum(-extremes.min, extremes.max), difference.dot(difference), before.dot(before)]
    sums = _Sums(*torch.stack(results).tolist())  # one wait for the device
    has_underflowed = sums.largest > 0 and sums.squared_difference == 0
    return sums if all(map(math.isfinite, sums)) and not has_underflowed else None


def _float64_sums(old: Tensor, new: Tensor) -> _Sums:
    """In float64 on the CPU, since not every device has that. NaN equals NaN, and an infinity equals itself."""
    import torch

    wide = torch.complex128 if old.is_complex() or new.is_complex() else torch.float64
    before = old.cpu().to(wide)
    after = new.cpu().to(wide)
    if old.dtype == new.dtype and old.dtype in (torch.int64, torch.uint64):  # too many digits for float64
        differs = old.view(torch.int64) != new.view(torch.int64)
        distance = torch.maximum((after - before).abs(), differs.cpu().double())
    else:
        is_equal = (before == after) | (before.isnan() & after.isnan())
        distance = (after - before).abs().masked_fill(is_equal, 0)
    size = before.abs().nan_to_num(nan=0, posinf=0)
    return _Sums(distance.max().item(), distance.square().sum().item(), size.square().sum().item())
