"""What the numbers of a dialect measure: from them to the image's pixels, and back."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from toolkit.vision._types import Size

Reader = Callable[[Sequence[float]], list[float]]  # from the numbers of a box or point to pixels within the image
_REVERSED = "it ends before it starts"


class NotABoxError(ValueError):
    """The numbers describe nothing in the image. The message says why."""


class Units(Protocol):
    """Pixels are x and y for a point, and left, top, right and bottom for a box."""

    def reader(self, size: Size, input_size: Size) -> Reader: ...

    def to_text(self, pixels: Sequence[float], size: Size, input_size: Size) -> list[str]: ...


@dataclass(frozen=True)
class Normalised:
    """Each number is a fraction of the image's width or height, out of `scale`."""

    scale: int
    highest: int | None = None  # the highest number that is written, if that is not `scale`
    written_scale: int | None = None  # where the makers write by another scale than they read
    rounding: Callable[[float], int] = round
    decimals: int = 0
    offset: float = 0  # 0.5 reads a bin at its centre
    y_first: bool = False
    padded_to_square: bool = False

    def reader(self, size: Size, input_size: Size) -> Reader:
        (width, x_margin), (height, y_margin) = self._frame(size, 0), self._frame(size, 1)
        scale, offset, y_first, is_padded = self.scale, self.offset, self.y_first, self.padded_to_square
        step = max(size) / scale / 10**self.decimals

        def read(numbers: Sequence[float]) -> list[float]:
            x0, y0, x1, y1 = _corners(numbers, scale, scale)
            if y_first:
                x0, y0, x1, y1 = y0, x0, y1, x1
            if x1 <= 1 and y1 <= 1 and scale >= 1000 and any(number % 1 for number in numbers):
                raise NotABoxError(f"these are fractions, but the dialect counts from 0 to {scale}")
            left, right = (x0 + offset) * width / scale - x_margin, (x1 + offset) * width / scale - x_margin
            top, bottom = (y0 + offset) * height / scale - y_margin, (y1 + offset) * height / scale - y_margin
            if is_padded and (min(right, bottom) < -step or left > size.width + step or top > size.height + step):
                raise NotABoxError("it lies in the padding around the image")
            return _clipped(left, top, right, bottom, size)[: len(numbers)]

        return read

    def to_text(self, pixels: Sequence[float], size: Size, input_size: Size) -> list[str]:
        numbers = []
        steps = 10**self.decimals
        for axis, pixel in enumerate(pixels):
            length, margin = self._frame(size, axis)
            number = self.rounding((pixel + margin) * (self.written_scale or self.scale) * steps / length) / steps
            numbers.append(min(number, self.highest or self.scale))
        return [f"{number:.{self.decimals}f}" for number in self._ordered(numbers)]

    def _ordered(self, numbers: Sequence[float]) -> list[float]:
        if not self.y_first:
            return list(numbers)
        return [number for first, second in zip(numbers[::2], numbers[1::2], strict=True) for number in (second, first)]

    def _frame(self, size: Size, axis: int) -> tuple[int, int]:
        """The length that `scale` stands for along x (even axes) or y, and the padding before the image."""
        side = size[axis % 2]
        return (max(size), (max(size) - side) // 2) if self.padded_to_square else (side, 0)


class InputPixels:
    """The pixels of the image as it was resized for the model."""

    def reader(self, size: Size, input_size: Size) -> Reader:
        (width, height), (across, down) = size, input_size
        x_limit, y_limit = int(1.02 * across), int(1.02 * down)  # the model is not told where the image ends

        def read(numbers: Sequence[float]) -> list[float]:
            x0, y0, x1, y1 = _corners(numbers, x_limit, y_limit)
            pixels = _clipped(x0 * width / across, y0 * height / down, x1 * width / across, y1 * height / down, size)
            return pixels[: len(numbers)]

        return read

    def to_text(self, pixels: Sequence[float], size: Size, input_size: Size) -> list[str]:
        return [str(round(pixel * input_size[axis % 2] / size[axis % 2])) for axis, pixel in enumerate(pixels)]


@dataclass(frozen=True)
class Cells:
    """The cells of a square grid, counted along its rows, in which a box starts and ends."""

    side: int

    def reader(self, size: Size, input_size: Size) -> Reader:
        return functools.partial(self._read, size)

    def _read(self, size: Size, numbers: Sequence[float]) -> list[float]:
        _check_range(numbers, [self.side**2 - 1] * 2)
        (top, left), (bottom, right) = (divmod(number, self.side) for number in numbers)
        if right < left or bottom < top:
            raise NotABoxError(_REVERSED)
        # A box runs from centre to centre, unless that would leave it with no width or no height.
        inset = 0 if left == right or top == bottom else 0.5
        edges = (left + inset, top + inset, right + 1 - inset, bottom + 1 - inset)
        return [edge * size[axis % 2] / self.side for axis, edge in enumerate(edges)]

    def to_text(self, pixels: Sequence[float], size: Size, input_size: Size) -> list[str]:
        edges = [pixel * self.side / size[axis % 2] for axis, pixel in enumerate(pixels)]
        left, top = (min(math.floor(edge), self.side - 1) for edge in edges[:2])
        right, bottom = max(math.ceil(edges[2]) - 1, left), max(math.ceil(edges[3]) - 1, top)
        return [str(top * self.side + left), str(bottom * self.side + right)]


def _corners(numbers: Sequence[float], first_limit: int, second_limit: int) -> Sequence[float]:
    """The four numbers of a box, checked. A point is a box of no size."""
    x0, y0, x1, y1 = corners = numbers if len(numbers) == 4 else [*numbers, *numbers]
    if not (0 <= x0 <= x1 <= first_limit and 0 <= y0 <= y1 <= second_limit):
        _check_range(corners, [first_limit, second_limit] * 2)
        raise NotABoxError(_REVERSED)
    return corners


def _clipped(left: float, top: float, right: float, bottom: float, size: Size) -> list[float]:
    width, height = size
    edges = [left, top, right, bottom]
    if left >= 0 and top >= 0 and right <= width and bottom <= height:
        return edges
    return [float(min(max(edge, 0), size[axis % 2])) for axis, edge in enumerate(edges)]


def _check_range(numbers: Sequence[float], limits: Sequence[int]) -> None:
    for number, limit in zip(numbers, limits, strict=True):
        if not 0 <= number <= limit:
            raise NotABoxError(f"{number:g} is outside 0 to {limit}")
