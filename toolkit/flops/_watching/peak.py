"""The peak that a run is measured against, from the devices and the dtype in which its products really ran."""

import statistics
from collections import Counter
from collections.abc import Mapping

import torch

from toolkit._devices import card_named, device_name
from toolkit.flops._peaks import peak_flops
from toolkit.flops._watching.step import Account


def peak_of(flops: Mapping[Account, int]) -> float:
    """The devices' mean peak, in the precision that has the most FLOPs."""
    by_precision: Counter[str | torch.dtype] = Counter()
    for account, amount in flops.items():
        # No peaks are on record for integers, which frozen weights use beside the floats of the rest of the model.
        by_precision[_precision_of(account)] += amount if account.dtype.is_floating_point else 0
    [(precision, _)] = by_precision.most_common(1)
    return statistics.fmean(peak_flops(device, precision) for device in {account.device for account in flops})


def _precision_of(account: Account) -> str | torch.dtype:
    if account.dtype is not torch.float32 or account.device.type != "cuda":
        return account.dtype
    card = card_named(device_name(account.device))
    has_tf32 = card is not None and card.peaks.bfloat16 is not None  # they came in one generation
    return "tfloat32" if has_tf32 and _allows_tf32(account.is_convolution) else account.dtype


def _allows_tf32(in_convolutions: bool) -> bool:
    # Once the newer setting has been used, torch refuses to read the older one.
    if hasattr(torch.backends.cudnn, "conv"):
        backend = torch.backends.cudnn.conv if in_convolutions else torch.backends.cuda.matmul
        return bool(backend.fp32_precision == "tf32")
    return bool(torch.backends.cudnn.allow_tf32 if in_convolutions else torch.backends.cuda.matmul.allow_tf32)
