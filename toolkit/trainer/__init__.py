"""Checks and callbacks for `transformers.Trainer`. Unlike most modules, this one imports torch and transformers.

Before training: `print(check_trainer(trainer))`, `ThroughputCallback().attach(trainer)`,
`GradientCallback().attach(trainer)`.
"""

from toolkit.trainer._check import check_trainer
from toolkit.trainer._gradients import GradientCallback
from toolkit.trainer._throughput import ThroughputCallback

__all__ = ["GradientCallback", "ThroughputCallback", "check_trainer"]
