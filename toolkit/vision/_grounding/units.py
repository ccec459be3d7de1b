"""What the numbers of a dialect measure: from them to the image's pixels, and back."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from toolkit.vision._types import Size


class NotABoxError(ValueError):
    """The numbers describe nothing in the image. The message says why."""


class Units(Protocol):
    """Pixels are x and y for a point, and left, top, right and bottom for a box."""

    def to_pixels(self, numbers: Sequence[float], size: Size, input_size: Size) -> list[float]: ...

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

    def to_pixels(self, numbers: Sequence[float], size: Size, input_size: Size) -> list[float]:
        _check_range(numbers, [self.scale] * len(numbers))
        if self.scale >= 1000 and max(numbers) <= 1 and any(number % 1 for number in numbers):
            raise NotABoxError(f"these are fractions, but the dialect counts from 0 to {self.scale}")
        pixels = []
        for axis, number in enumerate(self._ordered(numbers)):
            length, margin = self._frame(size, axis)
            pixels.append((number + self.offset) * length / self.scale - margin)
        if self.padded_to_square:
            step = max(size) / self.scale / 10**self.decimals
            if min(pixels[-2:]) < -step or pixels[0] > size.width + step or pixels[1] > size.height + step:
                raise NotABoxError("it lies in the padding around the image")
        return pixels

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

    def to_pixels(self, numbers: Sequence[float], size: Size, input_size: Size) -> list[float]:
        # The model is not told where the image ends, so it may overshoot a little.
        _check_range(numbers, [int(1.02 * input_size[axis % 2]) for axis in range(len(numbers))])
        return [number * size[axis % 2] / input_size[axis % 2] for axis, number in enumerate(numbers)]

    def to_text(self, pixels: Sequence[float], size: Size, input_size: Size) -> list[str]:
        return [str(round(pixel * input_size[axis % 2] / size[axis % 2])) for axis, pixel in enumerate(pixels)]


@dataclass(frozen=True)
class Cells:
    """The cells of a square grid, counted along its rows, in which a box starts and ends."""

    side: int

    def to_pixels(self, numbers: Sequence[float], size: Size, input_size: Size) -> list[float]:
        _check_range(numbers, [self.side**2 - 1] * 2)
        (top, left), (bottom, right) = (divmod(number, self.side) for number in numbers)
        if right < left or bottom < top:
            raise NotABoxError("it ends before it starts")
        # A box runs from centre to centre, unless that would leave it with no width or no height.
        inset = 0 if left == right or top == bottom else 0.5
        edges = (left + inset, top + inset, right + 1 - inset, bottom + 1 - inset)
        return [edge * size[axis % 2] / self.side for axis, edge in enumerate(edges)]

    def to_text(self, pixels: Sequence[float], size: Size, input_size: Size) -> list[str]:
        edges = [pixel * self.side / size[axis % 2] for axis, pixel in enumerate(pixels)]
        left, top = (min(math.floor(edge), self.side - 1) for edge in edges[:2])
        right, bottom = max(math.ceil(edges[2]) - 1, left), max(math.ceil(edges[3]) - 1, top)
        return [str(top * self.side + left), str(bottom * self.side + right)]


def _check_range(numbers: Sequence[float], limits: Sequence[int]) -> None:
    for number, limit in zip(numbers, limits, strict=True):
        if not 0 <= number <= limit:
            raise NotABoxError(f"{number:g} is outside 0 to {limit}")
