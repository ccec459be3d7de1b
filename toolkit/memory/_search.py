"""Finding the largest batch in a few traces.

At each moment of a step, memory is a fixed part plus a part for each sequence. The peak is the largest of those lines,
so it is convex in the batch size, and straight wherever one moment stays the highest. A line through the last two
estimates therefore lands on the answer or close above it.
"""

from collections.abc import Callable

from toolkit.errors import UnsupportedModelError
from toolkit.memory._result import MemoryEstimate

_MOST_LINES = 8  # after that many, halve the range: rounding in a kernel can bend the line
_ABSURD_SIZE = 2**24


def largest_that_fits(estimate: Callable[[int], MemoryEstimate], capacity: int) -> int:
    try:
        fitting, previous = 1, estimate(1)
    except UnsupportedModelError:  # batch norm needs two examples
        fitting, previous = 2, estimate(2)
    if not previous.fits:
        return 0
    previous_size = fitting
    too_large: int | None = None
    # A small batch often peaks in the optimizer, where the line is flat, so the first guess goes by the activations.
    size = fitting + fitting * (capacity - previous.required) // max(1, previous.activations)
    traces = 1
    while too_large != fitting + 1:
        size = max(size, fitting + 1)
        if too_large is not None:
            size = min(size, too_large - 1) if traces < _MOST_LINES else (fitting + too_large) // 2
        latest = estimate(size)
        traces += 1
        if too_large is None and size > _ABSURD_SIZE and latest.activations == previous.activations:
            raise ValueError(
                "memory stops growing with the batch size, so every size fits. If inputs is a function, it must "
                "return as many examples as it is asked for; or pass a batch, whose first example is repeated"
            )
        if latest.fits:
            fitting = size
        else:
            too_large = size
        slope = (latest.required - previous.required) / (size - previous_size)
        previous, previous_size = latest, size
        size = int(size + (capacity - latest.required) // slope) if slope > 0 else 2 * size
        size = min(size, 8 * previous_size)  # a line that is almost flat would send it to an absurd batch
    return fitting
