"""Deciding which values of an image are black and white, and turning it into bytes."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from toolkit.vision._inputs import PendingWarnings, as_array
from toolkit.vision._types import Array, Pixels

# Bicubic and Lanczos resizing overshoot both ends of the range by up to about this fraction of it.
_OVERSHOOT = 0.15
# Fractional values that all stay below this are standardised data, and not a 0-255 image that is black all over.
_DARKEST = 8
_NEARLY_BLACK = 40  # of 255; above the class ids of Pascal VOC and Cityscapes
_BLOCK = 1 << 15  # values converted at once, or one image if it has more; few enough to stay in the CPU's cache


@dataclass(frozen=True)
class Normalisation:
    """The `mean=` and `std=` of a call, as fractions of white."""

    mean: Array
    std: Array

    @classmethod
    def read(cls, mean: object, std: object) -> Self | None:
        if mean is None and std is None:
            return None
        if mean is None or std is None:
            raise ValueError("give both mean= and std=; use mean=0 or std=1 for a step that was left out")
        mean, std = (as_array(x, "mean and std").astype(np.float64).ravel() for x in (mean, std))
        sizes_fit = mean.size in (1, 3) and std.size in (1, 3)
        if not (sizes_fit and np.isfinite([*mean, *std]).all() and (std > 0).all()):
            raise ValueError(
                "mean and std must each be one finite number or three, with std above 0; "
                f"got mean={mean.tolist()}, std={std.tolist()}"
            )
        white = 255 if max(mean.max(), std.max()) >= _DARKEST else 1
        return cls(mean / white, std / white)


def to_bytes(batch: Array, normalisation: Normalisation | None, pending: PendingWarnings) -> Pixels:
    """An NHWC batch as uint8. One decision serves the whole batch, so that its images stay comparable."""
    if batch.dtype == np.uint8:
        return batch
    low, high = float(batch.min()), float(batch.max())
    is_finite = math.isfinite(low) and math.isfinite(high)
    if not is_finite:
        finite = batch[np.isfinite(batch)]
        low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
        pending.add(
            "not finite",
            f"{batch.size - finite.size:,} of an image's {batch.size:,} values are NaN or infinite; "
            "NaN and -inf are drawn dark, and +inf bright",
        )
    gain: Array | float
    offset: Array | float
    if normalisation is not None and batch.dtype.kind == "f":
        gain, offset = _gain_and_offset(normalisation, batch, pending)
    elif white := _white_level(batch, low, high):
        gain, offset = 1 / white, 0.0
    else:
        pending.add(
            "range",
            f"an image's values run from {low:.4g} to {high:.4g}, which is neither 0-1 nor 0-255, so they were "
            "stretched to fit; if it is normalised, pass mean= and std= to see its true colours",
        )
        gain, offset = (1 / (high - low), -low / (high - low)) if high > low else (0.0, 0.5)
    fits = is_finite and bool(np.all((low * gain + offset >= 0) & (high * gain + offset <= 1)))
    return _quantise(batch, np.asarray(255 * gain), np.asarray(255 * offset + 0.5), clip=not fits)


def warn_if_black(values: Array, grey: Pixels, pending: PendingWarnings) -> None:
    """Warn if a one-channel batch has content, but its `grey` levels are too dark to show it."""
    if values.dtype.kind == "b":
        return
    low, high = values.min(), values.max()
    if not low < high:
        return
    brightest = grey.max()
    if values.dtype.kind != "f" and brightest == 255:  # label maps mark the pixels to ignore with 255
        brightest = grey.max(initial=0, where=grey != 255) or 255
    # Attention sums to 1, so it is black all over even when one patch takes much of it.
    is_distribution = low > 0 and values[0].size >= 49 and values[0].sum() <= 1.01
    if brightest > _NEARLY_BLACK and not is_distribution:
        return
    if (values % 1 == 0).all():
        advice = "if it is a mask or a label map, draw it with draw_masks(image, masks)"
    else:
        advice = "if it is attention or saliency, draw it with draw_heatmap(image, values)"
    pending.add("black", f"an image's values run from {low:.4g} to {high:.4g}, so it is almost all black; {advice}")


def _white_level(batch: Array, low: float, high: float) -> int | None:
    """The value of white, if the range is a usual one."""
    slack = _OVERSHOOT if batch.dtype.kind == "f" else 0
    if low < -slack * high:
        return None
    if high <= 1 + slack:
        return 1
    if high <= 255 * (1 + slack):
        return 255 if high >= _DARKEST or (batch % 1 == 0).all() else None
    return 65535 if batch.dtype.name == "uint16" and high >= 4096 else None  # 12-bit data would be all but black


def _gain_and_offset(normalisation: Normalisation, batch: Array, pending: PendingWarnings) -> tuple[Array, Array]:
    # Three equal numbers, as image processors hold them, serve a grey image too.
    mean, std = _one_if_equal(normalisation.mean), _one_if_equal(normalisation.std)
    if max(mean.size, std.size) > batch.shape[-1]:
        raise ValueError("mean and std are for three channels, but the image has one; give one number for each")
    sample = batch[:, ::4, ::4] * std + mean
    if ((sample < -0.5) | (sample > 1.5)).mean() > 0.01:  # far more than noise or erasing leaves
        pending.add(
            "mean and std",
            "with mean= and std= undone, an image lies far outside black to white and was clipped; "
            "check that it is normalised, and with these values",
        )
    return std, mean


def _one_if_equal(values: Array) -> Array:
    return values[:1] if (values == values[0]).all() else values


def _quantise(batch: Array, gain: Array, offset: Array, *, clip: bool) -> Pixels:
    # float32 is much faster, but cannot hold every range, nor resolve a narrow one that lies far from zero.
    fits_float32 = np.abs(offset).max() < 1e4 and ((gain > 1e-20) & (gain < 1e20)).all()
    dtype = np.float32 if fits_float32 else np.float64
    gain, offset = gain.astype(dtype), offset.astype(dtype)
    step = max(1, _BLOCK // batch[0].size)
    # `empty_like` keeps the memory order of the batch, so that no step below has to transpose.
    out = np.empty_like(batch, dtype=np.uint8)
    scratch = np.empty_like(batch[:step], dtype=dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        for start in range(0, len(batch), step):
            work = scratch[: len(batch) - start]
            np.multiply(batch[start : start + step], gain, out=work, dtype=dtype, casting="unsafe")
            np.add(work, offset, out=work)
            if clip:
                np.fmax(work, 0, out=work)  # unlike np.clip, this replaces NaN
                np.minimum(work, 255, out=work)
            out[start : start + step] = work
    return out
