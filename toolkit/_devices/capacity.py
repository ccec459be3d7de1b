"""A device's memory, and how much of it a run needs beyond its tensors."""

import re
from typing import NamedTuple

from toolkit._base.arguments import check_number
from toolkit._base.sizes import parse_bytes
from toolkit._devices.local import device_name
from toolkit._devices.names import capacity_of, card_named

# docs/memory.md has the measurements behind these two.
CONTEXT = 2 * 2**30  # the driver's context and kernels, cuBLAS's workspaces, and the slack of even a small run
SLACK = 0.10  # the share of the peak that the caching allocator loses between its blocks

_COUNT = re.compile(r"^\d{1,3} ?[x\u00d7*]|(?<![rg]t)[x\u00d7*] ?\d{1,2}$", re.IGNORECASE)  # "2x RTX 3090", "H100 x8"
_TPU = re.compile(r"tpu|trillium|^v\d[ep]?\b", re.IGNORECASE)


class Device(NamedTuple):
    name: str
    capacity: int | None

    @property
    def is_cuda(self) -> bool:
        return self.name != "cpu"

    def required(self, peak: int) -> int:
        """The capacity that a run with this peak needs."""
        return peak + round(SLACK * peak) + CONTEXT if self.is_cuda else peak


def find_device(device: object, capacity: object) -> Device:
    name = str(device).strip()
    size = None if capacity is None else _as_bytes(capacity)
    device_type, _, index = name.lower().partition(":")
    if device_type == "cpu":
        return Device("cpu", size)
    if device_type == "cuda":
        return _local_gpu(name.lower(), index, size)
    if device_type in ("mps", "xpu", "xla", "meta") or _TPU.search(name):
        raise ValueError(f"device is {name!r}, whose kernels are not modelled; expected 'cuda', 'cpu' or a GPU's name")
    if _COUNT.search(name):
        raise ValueError(f"device is {name!r}; expected the name of one card. Give their number as devices=")
    size = size or capacity_of(name)
    if size is None and (card := card_named(name)) and len(card.sizes) > 1:
        sizes = " or ".join(f"{mebibytes // 1024}GB" for mebibytes in card.sizes)
        raise ValueError(f"{name!r} comes in several sizes; add {sizes} to its name, or give its capacity")
    if size is None:
        raise ValueError(
            f"the memory of {name!r} is not on record; expected 'cuda', 'cpu' or a name such as 'RTX 4090', 'H100' or "
            "'A100 80GB'. For any other card, name the most similar of those on record, and give your own capacity"
        )
    return Device(name, size)


def _local_gpu(name: str, index: str, size: int | None) -> Device:
    """This machine's GPU; or, where it has none, a GPU of unknown size."""
    import torch

    if size is not None or not torch.cuda.is_available():
        return Device(name, size)
    own_name = device_name(name)
    return Device(own_name, torch.cuda.get_device_properties(int(index) if index else None).total_memory)


def _as_bytes(capacity: object) -> int:
    if not isinstance(capacity, str):
        return int(check_number("capacity", capacity))
    size = parse_bytes(capacity.lower())  # nobody gives memory in bits, so "24Gb" is bytes too
    if not size:
        raise ValueError(f"capacity is {capacity!r}; expected bytes, or a size such as '24GiB' or '80GB'")
    return size
