"""What is known of the hardware: `table` has each card's figures, `names` finds a card by its name, `capacity` knows
what a run needs of it beyond its tensors, and `kernels` which fused kernels it has."""

from toolkit._devices.capacity import CONTEXT, SLACK, Device, find_device
from toolkit._devices.local import device_name, measured_cpu_rate
from toolkit._devices.names import capacity_of, card_named
from toolkit._devices.table import Peaks

__all__ = [
    "CONTEXT",
    "SLACK",
    "Device",
    "Peaks",
    "capacity_of",
    "card_named",
    "device_name",
    "find_device",
    "measured_cpu_rate",
]
