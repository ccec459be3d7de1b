"""How long a run will take, and how to set it up: from a config, with no GPU."""

from toolkit.planning._plan import Plan, PlanOption
from toolkit.planning._result import TimeEstimate
from toolkit.planning._search import plan_training
from toolkit.planning._time import estimate_time

__all__ = ["Plan", "PlanOption", "TimeEstimate", "estimate_time", "plan_training"]
