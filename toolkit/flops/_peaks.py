"""The most FLOP/s that a device can deliver, and the share of that which a run reaches."""

from __future__ import annotations

from typing import TYPE_CHECKING

from toolkit._base.arguments import check_number
from toolkit._base.dtype_names import dtype_name
from toolkit._devices import Peaks, card_named, device_name, measured_cpu_rate
from toolkit.errors import UnknownDeviceError

if TYPE_CHECKING:
    import torch


def peak_flops(device: str | int | torch.device | None = None, dtype: str | torch.dtype = "bfloat16") -> float:
    """A device's peak dense matmul rate.

    >>> peak_flops("NVIDIA H100 PCIe")
    756000000000000.0

    Args:
        device: A name such as "A100", a torch device, or by default the current one. A CPU has no figure on
            record, so its rate on torch's current number of threads is measured, once.
        dtype: bfloat16, float16, tfloat32, float32 or float8, as a torch dtype or a name such as "bf16" or "F16".

    Returns:
        The rate in FLOP/s.

    Raises:
        UnknownDeviceError: No figure is on record for the device in this dtype.
    """
    precision = dtype_name(dtype)
    if precision.startswith("float8_"):  # all its formats run at one rate
        precision = "float8"
    if precision not in Peaks._fields:
        raise UnknownDeviceError(
            f"no peaks are on record for dtype {dtype!r}, only for {', '.join(Peaks._fields)}; pass peak= in FLOP/s"
        )
    name = device_name(device)
    if name == "cpu" and precision != "float8":
        return measured_cpu_rate("float32" if precision == "tfloat32" else precision)
    card = card_named(name)
    if card is None:
        raise UnknownDeviceError(f"no peak is on record for {name!r}; pass peak= with its dense FLOP/s")
    teraflops: float | None = getattr(card.peaks, precision)
    if teraflops is None:
        known = ", ".join(field for field, value in card.peaks._asdict().items() if value)
        raise UnknownDeviceError(
            f"no {precision} peak is on record for {name!r}, only {known}; name one of those, or pass peak= in FLOP/s"
        )
    return float(round(teraflops * 1e12))


def mfu(flops_per_token: float, tokens_per_second: float, peak: float) -> float:
    """Model FLOPs utilisation.

    >>> round(mfu(6 * 540.35e9, 238.3e3, 6144 * peak_flops("TPU v4")), 3)  # PaLM
    0.457

    Args:
        flops_per_token: Forward and backward FLOPs, as in `FlopCount.per_token`.
        tokens_per_second: The rate of one device, or of all of them.
        peak: The FLOP/s of the same devices.

    Returns:
        The share of the peak, as a fraction.

    Raises:
        ValueError: A figure is negative or not finite, or `flops_per_token` or `peak` is zero.
    """
    flops_per_token = check_number("flops_per_token", flops_per_token)
    tokens_per_second = check_number("tokens_per_second", tokens_per_second, allow_zero=True)
    return flops_per_token * tokens_per_second / check_number("peak", peak)
