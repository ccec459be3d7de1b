"""Finding each label a free spot beside its box, inside the frame.

Placement is greedy. A label first slides along the edges of its box; each such horizontal range is a track. Next it
takes the nearest free spot on one of the evenly spaced lines across the image, and it overlaps others only when both
fail. A placed label is never moved, so the work is linear in the number of labels, but an early label may take the
only spot that a later one could have had.
"""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from toolkit.vision._types import Rectangle

Spot = tuple[int, int]  # the top left corner of a label
Track = tuple[int, int, int]  # a range along which a label may slide: its y, and its first and last x

_REACH = 12  # how many lines up or down a label may go; this also bounds the work for each label
_NEAREST_FIRST = sorted(range(-_REACH, _REACH + 1), key=abs)


class Placer:
    """Assigns spots for labels of one height.

    Row y of a byte map marks every x that is blocked for a label whose top is at y. Trying a spot is then one search of
    one row, however many labels came before, and the result tells how far to slide.
    """

    def __init__(self, size: tuple[int, int], height: int) -> None:
        self._width, frame_height = size
        self._height = height
        self._last_y = max(frame_height - height, 0)
        self._blocked = bytearray((self._last_y + 1) * self._width)
        self._map = np.frombuffer(self._blocked, np.uint8).reshape(-1, self._width)
        # Labels that leave their boxes share lines, so they pack well; their leader lines show between the lines.
        self._pitch = height + height // 3
        # For each line, the least width known not to fit, so that a full picture is not searched again.
        self._too_wide = [self._width + 1] * (self._last_y // self._pitch + 1)

    def reserve(self, left: int, top: int, right: int, bottom: int) -> None:
        """Keep later labels off this rectangle."""
        self._map[max(top - self._height + 1, 0) : bottom + 1, max(left, 0) : right + 1] = 1

    def place(self, box: Rectangle, width: int, *, centred: bool = False) -> Spot:
        """The spot for a label of `box`. Where nothing within reach is free, that is on top of other labels."""
        home_x, top, _, _ = box
        if not 0 <= home_x <= self._width - width:
            home_x = max(min(home_x, self._width - width), 0)
        tracks = self._tracks_over(box, width) if centred else self._tracks(box, home_x, width)
        spot = self._first_free(tracks, width) or self._nearest(box, width)
        if spot is None:
            y = top - self._height if top >= self._height else max(top, 0)
            return home_x, min(y, self._last_y)
        x, y = spot
        self.reserve(x, y, x + width, y + self._height - 1)  # one column more, as a gap
        return spot

    def _tracks(self, box: Rectangle, home_x: int, width: int) -> Iterator[Track]:
        """The tracks that touch the box, best first."""
        left, top, right, bottom = box
        above, below = top - self._height, bottom + 1
        flush_right = max(home_x, right + 1 - width)
        yield above, home_x, flush_right
        inside_top, inside_bottom = min(max(top, 0), self._last_y), below - self._height
        for y in (inside_top, below, inside_bottom):
            yield y, home_x, flush_right
        # Next the label may hang over a corner, as long as it overlaps the box's width by its own height.
        leftmost = min(home_x, max(left + self._height - width, 0))
        rightmost = max(home_x, right + 1 - self._height)
        for y in (above, inside_top, below, inside_bottom):
            yield y, leftmost, rightmost
        yield inside_top, right + 1, right + 1
        yield inside_top, left - width - 1, left - width - 1

    def _tracks_over(self, box: Rectangle, width: int) -> Iterator[Track]:
        """The spot centred on the box, then the track on which a label still covers its middle."""
        left, top, right, bottom = box
        middle = (left + right) // 2
        x = max(min(middle - width // 2, self._width - width), 0)
        y = max(min((top + bottom - self._height + 1) // 2, self._last_y), 0)
        yield y, x, x
        yield y, max(middle - width + 1, 0), middle

    def _first_free(self, tracks: Iterable[Track], width: int) -> Spot | None:
        for y, first_x, last_x in tracks:
            if 0 <= y <= self._last_y and (x := self._slide_right(y, first_x, last_x, width)) >= 0:
                return x, y
        return None

    def _nearest(self, box: Rectangle, width: int) -> Spot | None:
        """The free spot on a line that is nearest to the middle of the box."""
        left, top, right, bottom = box
        middle = min(max((left + right - width) // 2, 0), self._width - width)
        own_line = (top + bottom) // 2 // self._pitch
        best, best_distance = None, math.inf
        for step in _NEAREST_FIRST:
            line, rise = own_line + step, abs(step) * self._pitch
            if rise >= best_distance:
                break
            if not 0 <= line < len(self._too_wide) or width >= self._too_wide[line]:
                continue
            y = line * self._pitch
            sideways = math.sqrt(best_distance**2 - rise**2)  # further than this, no spot on the line is nearer
            reach = self._width if best is None else int(sideways + width / 2)
            to_the_right = self._slide_right(y, middle, middle + reach, width)
            if to_the_right >= 0:
                reach = to_the_right - middle
            for x in (to_the_right, self._slide_left(y, middle, middle - reach, width)):
                if x >= 0 and (distance := math.hypot(max(abs(x - middle) - width / 2, 0), rise)) < best_distance:
                    best, best_distance = (x, y), distance
            if best is None:
                self._too_wide[line] = width
        return best

    def _slide_right(self, y: int, x: int, stop: int, width: int) -> int:
        """The first free x from `x` to `stop`, or -1."""
        row = y * self._width
        start, last = row + x, row + (stop if stop + width <= self._width else self._width - width)
        while row <= start <= last:
            hit = self._blocked.rfind(1, start, start + width)
            if hit < 0:
                return start - row
            start = hit + 1
        return -1

    def _slide_left(self, y: int, x: int, stop: int, width: int) -> int:
        row = y * self._width
        while x >= stop and x >= 0:
            hit = self._blocked.find(1, row + x, row + x + width + 1)
            if hit < 0:
                return x
            x = hit - row - width - 1
        return -1
