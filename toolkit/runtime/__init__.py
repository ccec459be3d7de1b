"""Small tools for the body of a training script: endless data, stacked contexts, and where tensors are made."""

from toolkit.runtime._contexts import ContextManagers, device_guard, lazy_init
from toolkit.runtime._cycle import cycle

__all__ = ["ContextManagers", "cycle", "device_guard", "lazy_init"]
