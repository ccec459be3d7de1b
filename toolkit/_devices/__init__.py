"""What is known of the hardware: `table` has each card's peaks and memory, `capacity` what a run needs of it beyond
its tensors, and `kernels` which fused kernels it has."""

from toolkit._devices.capacity import CONTEXT, SLACK, Device, find_device
from toolkit._devices.table import Peaks, capacity_of, device_name, measured_cpu_rate, recorded_peaks

__all__ = [
    "CONTEXT",
    "SLACK",
    "Device",
    "Peaks",
    "capacity_of",
    "device_name",
    "find_device",
    "measured_cpu_rate",
    "recorded_peaks",
]
