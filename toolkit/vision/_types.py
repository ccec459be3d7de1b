"""What the public functions take, and what the files of this package pass to one another."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image

Array: TypeAlias = NDArray[Any]

if TYPE_CHECKING:
    import torch
    from typing_extensions import TypeVar

    # A drawing function returns the type of image that it was given, and a PIL image for a path.
    ImageT = TypeVar("ImageT", Image.Image, Array, torch.Tensor, default=Image.Image)

FilePath: TypeAlias = str | os.PathLike[str]
ImageLike: TypeAlias = "FilePath | Image.Image | Array | torch.Tensor"
NumbersLike: TypeAlias = "float | Array | torch.Tensor | Sequence[NumbersLike]"
ScoresLike: TypeAlias = "NumbersLike | Iterable[float | None]"
MasksLike: TypeAlias = "ImageLike | NumbersLike | Sequence[Image.Image]"
NamesLike: TypeAlias = Iterable[str] | Mapping[int, str] | Mapping[str, str]
ScaleLike: TypeAlias = float | Sequence[float]
ResultLike: TypeAlias = Mapping[str, Any] | Sequence[Mapping[str, Any]]  # what a model returns for one image
LabelsLike: TypeAlias = "str | int | Iterable[object]"
ColourLike: TypeAlias = "str | Sequence[float] | Array | torch.Tensor"
ColoursLike: TypeAlias = "ColourLike | Iterable[ColourLike] | Mapping[Any, ColourLike]"

Pixels: TypeAlias = NDArray[np.uint8]  # an image is HWC RGB, in any memory order
Colour = tuple[int, ...]  # red, green and blue, in 0-255
Label = str | int | None
Point = tuple[float, float]
Segment = tuple[float, float, float, float]  # x and y of one end, and of the other
Rectangle = tuple[int, int, int, int]  # left, top, right, bottom; the last two are inside it


class Size(NamedTuple):
    width: int
    height: int


def size_of(pixels: Pixels) -> Size:
    height, width = pixels.shape[:2]
    return Size(width, height)
