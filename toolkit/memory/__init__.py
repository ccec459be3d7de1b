"""Whether a training run will fit in memory, and if not, what would.

>>> config = {"model_type": "llama"}  # 7 billion parameters
>>> estimate_memory(config, 2048, device="RTX 4090").fits
False
>>> largest_batch(config, 2048, device="RTX 4090", precision="bf16-true", lora=16, recompute="full") > 1
True
"""

from toolkit._runs.spec import Setup
from toolkit.memory._estimate import estimate_memory, largest_batch
from toolkit.memory._measure import MeasuredMemory, measure_memory
from toolkit.memory._result import MemoryEstimate

__all__ = ["MeasuredMemory", "MemoryEstimate", "Setup", "estimate_memory", "largest_batch", "measure_memory"]
