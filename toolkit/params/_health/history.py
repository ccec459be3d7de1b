"""Detecting spikes in the gradient norm, and limiting how often they are reported."""

from __future__ import annotations

import math
import statistics
from collections import deque
from collections.abc import Sequence

from toolkit._base.text import counted, printable

_WINDOW = 32  # steps whose median is "recent"
_LEAST_STEPS = 8  # fewer give no median to rely on
_FIRST_SILENCE = 10  # steps after a warning without another; it doubles with each
_RAISED = 2  # times the median
_FAR_LARGER = 4  # a spike this many times as large as earlier ones is no repeat of them, and is always reported
_LONGEST_UNPROVEN_PERIOD = 64  # steps; up to this, a second spike of like size is taken for a repeat of the first
_MOST_NAMES = 3
_ENOUGH_SHARE = 0.9


class Spikes:
    """Recent gradient norms. Spikes are included, so that a lasting rise soon stops counting as one."""

    def __init__(self, factor: float) -> None:
        self._factor = factor
        self._norms: deque[float] = deque(maxlen=_WINDOW)
        self._steps = 0
        self._most_tensors = 0  # that had a gradient in one step
        # A size is a norm over its median.
        self._raised: dict[int, float] = {}  # by step, the latest sizes that stood out, if less than a spike does
        self._reported_size = 0.0
        self._silent_until = 0
        self._silence = _FIRST_SILENCE
        self._unreported = 0
        self._has_overflowed = False

    def add(self, norm: float, tensors: int, in_median: bool = True) -> str | None:
        """Record a finite norm above zero, and describe it if it is a spike that is due for a warning."""
        median = statistics.median(self._norms) if len(self._norms) >= _LEAST_STEPS else None
        if median and tensors > self._most_tensors and norm > _RAISED * median:  # layers have been unfrozen
            self._norms.clear()
            median = None
        self._most_tensors = max(self._most_tensors, tensors)
        if in_median:
            self._norms.append(norm)
        self._steps += 1
        if median is None:
            return None
        if self._steps == _LEAST_STEPS + 1:  # the first steps are judged only now
            sizes = [old / median for old in self._norms][:-1]
            self._raised = {step: size for step, size in enumerate(sizes, 1) if size > _RAISED}
        size = norm / median
        is_spike = size >= self._factor and not self._is_periodic(size)
        if size > _RAISED:
            self._raised[self._steps] = size
            if len(self._raised) > _WINDOW:
                del self._raised[min(self._raised)]
        if not is_spike:
            return None
        if self._steps < self._silent_until and size < _FAR_LARGER * self._reported_size:
            self._unreported += 1
            return None
        text = f"the gradient norm before clipping was {norm:.4g}, {size:.3g} times its recent median"
        text += f" of {median:.4g}"
        if self._unreported:
            text += f" (after {counted(self._unreported, 'more spike')} since the last warning)"
        self._unreported = 0
        self._reported_size = size
        self._silent_until = self._steps + self._silence
        self._silence *= 2
        return text

    def add_overflow(self) -> bool:
        """Whether to warn of a norm that is too large to compute. It is a spike, and is reported once."""
        is_due = len(self._norms) >= _LEAST_STEPS and self._factor < math.inf and not self._has_overflowed
        self._has_overflowed |= is_due
        return is_due

    def _is_periodic(self, size: float) -> bool:
        """Whether the norm stood out about as far at the last few multiples of a period, as with a lazy regulariser."""
        for last in self._raised:
            period = self._steps - last
            earlier = range(last, 0, -period)[:3]
            is_like_the_latest = last == max(self._raised) and self._raised[last] < _FAR_LARGER * size
            may_begin_a_series = is_like_the_latest and period <= _LONGEST_UNPROVEN_PERIOD
            if (
                period > 1
                and (len(earlier) > 1 or may_begin_a_series)
                and all(step in self._raised and step - 1 not in self._raised for step in earlier)
                and size < _FAR_LARGER * statistics.median_low(self._raised[step] for step in earlier)
            ):
                return True
        return False


def largest_shares(names: Sequence[str], squares: Sequence[float]) -> str:
    """The few parameters that make up most of a norm, each with its share of the squared norm."""
    total = sum(squares)
    shown = []
    covered = 0.0
    for square, name in sorted(zip(squares, names, strict=True), reverse=True)[:_MOST_NAMES]:
        shown.append(f"{printable(name)} ({square / total:.0%})")
        covered += square / total
        if covered >= _ENOUGH_SHARE:
            break
    lead = "Most of it is in" if covered >= 0.5 else "It is spread widely, led by"
    return f"{lead} {', '.join(shown)}"
