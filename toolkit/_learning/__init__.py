"""Whether weights learn: the rules and the words that the checks before a run share with the monitor of a live one.

Each function takes what its caller has measured, and returns a message, or None if all is well.
"""

from toolkit._learning._judgements import (
    LEAST_UNTRAINED,
    lost_share,
    no_gradient,
    not_optimized,
    peak_rate,
    updates_lost,
    zero_rate,
)

__all__ = ["LEAST_UNTRAINED", "lost_share", "no_gradient", "not_optimized", "peak_rate", "updates_lost", "zero_rate"]
