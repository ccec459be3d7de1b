"""Converting any image, or collection of images, to uint8 RGB."""

from __future__ import annotations

import os
import struct
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
from PIL import Image

from toolkit._base.imports import is_tensor
from toolkit.vision._inputs import PendingWarnings, as_array
from toolkit.vision._pictures.levels import Normalisation, to_bytes, warn_if_black
from toolkit.vision._types import Array, ImageLike, NumbersLike, Pixels

_CHANNELS = (1, 3, 4)
_ORIENTATION = 0x0112  # the EXIF tag
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def to_pil(image: ImageLike, *, mean: NumbersLike | None = None, std: NumbersLike | None = None) -> Image.Image:
    """Turn a path, PIL image, array or tensor into a new RGB PIL image.

    >>> import numpy as np
    >>> to_pil(np.ones((3, 48, 64))).getpixel((0, 0))
    (255, 255, 255)
    >>> to_pil(np.full((48, 64, 3), -1.0), mean=0.5, std=0.5).getpixel((0, 0))
    (0, 0, 0)

    Args:
        image: An array or tensor may be HW, CHW, HWC or a batch of one, of any real dtype, in 0-1 or 0-255.
        mean: With `std`, the normalisation to undo: one number each, or three. Without them, values outside the
            usual ranges are stretched to fit, with a warning.

    Returns:
        The picture with its EXIF orientation applied, and any transparency laid over white.

    Raises:
        ValueError: The shape is not that of one image, or `mean` and `std` do not suit it.
        TypeError: `image` is of another kind, or does not hold real numbers.
        OSError: The file cannot be opened or decoded.
    """
    with PendingWarnings() as pending:
        return pixels_to_pil(read_image(image, Normalisation.read(mean, std), pending))


def read_image(
    image: ImageLike, normalisation: Normalisation | None, pending: PendingWarnings, *, is_background: bool = False
) -> Pixels:
    """One image as HWC RGB, which may be a view of the caller's memory. A background may be black with no warning."""
    batch = _read_batch(image, normalisation, pending, is_background)
    if len(batch) != 1:
        raise ValueError(
            f"expected one image, but shape {tuple(getattr(image, 'shape', batch.shape))} is a batch of {len(batch)}; "
            "pick one, or pass the batch to image_grid"
        )
    pixels: Pixels = batch[0]
    return pixels


def read_images(images: object, normalisation: Normalisation | None, pending: PendingWarnings) -> Iterator[Pixels]:
    """An image, a batch, or an iterable of either, one picture at a time."""
    is_single = is_pil_or_path(images) or _is_numeric(images)
    is_unreadable = isinstance(images, Mapping | bytes)  # `_read_batch` raises the error
    items = images if isinstance(images, Iterable) and not (is_single or is_unreadable) else [images]
    count = 0
    for item in items:
        batch = _read_batch(item, normalisation, pending)
        count += len(batch)
        yield from batch.copy("K") if isinstance(items, Iterator) else batch  # a video reader may refill one buffer
    if not count:
        raise ValueError("got no images; expected at least one")


def are_in_memory(images: object) -> bool:
    """Whether the caller already holds all of the images as arrays, unlike files or the frames of a generator."""
    return _is_numeric(images) or (isinstance(images, list | tuple) and all(map(_is_numeric, images)))


def is_pil_or_path(image: object) -> bool:
    return isinstance(image, str | os.PathLike | Image.Image)


def pixels_to_pil(pixels: Pixels) -> Image.Image:
    if pixels.flags.c_contiguous:
        return Image.fromarray(pixels)
    # Pillow interleaves planes several times as fast as numpy does.
    return Image.merge("RGB", [Image.fromarray(np.ascontiguousarray(pixels[..., i])) for i in range(3)])


def _is_numeric(value: object) -> bool:
    """Whether `value` is an array or tensor of numbers, as opposed to a column of paths or images."""
    dtype = getattr(value, "dtype", None)
    holds_objects_or_text = getattr(dtype, "kind", None) in ("O", "U", "T")
    return hasattr(value, "__array__") and not holds_objects_or_text


def _read_batch(
    image: object, normalisation: Normalisation | None, pending: PendingWarnings, is_background: bool = False
) -> Pixels:
    if isinstance(image, str | os.PathLike):
        with Image.open(image) as opened:  # which refuses a decompression bomb
            try:
                opened.load()
            except OSError as error:  # Pillow does not say which file is truncated
                raise OSError(f"cannot decode the image {os.fspath(image)!r}: {error}") from error
            return _read_batch(opened, normalisation, pending, is_background)
    if isinstance(image, Image.Image):
        batch = _to_nhwc(_decode(image), channels_first=False)
    elif _is_numeric(image):
        batch = _to_nhwc(as_array(image, "image"), channels_first=is_tensor(image))
    else:
        raise TypeError(f"an image must be a path, a PIL image, an array or a tensor; got {type(image).__name__}")
    if len(batch) == 0:
        return np.empty((0, 1, 1, 3), np.uint8)
    colour = to_bytes(batch[..., :3], normalisation, pending)
    channels = batch.shape[-1]
    if channels == 1 and not is_background:
        warn_if_black(batch, colour, pending)
    if channels == 4:  # laid over white
        alpha = to_bytes(batch[..., 3:], None, pending).astype(np.uint16)
        return np.asarray(255 - ((255 - colour) * alpha + 127) // 255, np.uint8)
    return colour if channels == 3 else np.broadcast_to(colour, (*colour.shape[:3], 3))


def _decode(image: Image.Image) -> Array:
    image = _upright(image)
    if not image.mode.startswith(("I", "F")):
        if image.mode == "La":  # Pillow converts premultiplied grey to no other mode
            image = image.convert("LA")
        opaque_mode = "L" if image.mode == "L" else "RGB"
        mode = "RGBA" if image.has_transparency_data else opaque_mode
        return np.asarray(image if image.mode == mode else image.convert(mode))
    array = np.asarray(image)  # convert() would clip these modes at 255
    sixteen_bits = image.mode == "I" and array.size and array.min() >= 0 and array.max() <= 65535
    return array.astype(np.uint16) if sixteen_bits else array  # older Pillow opens 16-bit PNGs as 32-bit


def _upright(image: Image.Image) -> Image.Image:
    """Apply the EXIF orientation. `ImageOps.exif_transpose` rewrites all tags, and fails if a camera mistyped one."""
    image.load()  # a TIFF turns itself as it loads
    try:
        turn = _UPRIGHT.get(image.getexif().get(_ORIENTATION, 1))
    except (SyntaxError, ValueError, struct.error):  # damaged metadata, which viewers ignore too
        return image
    return image if turn is None else image.transpose(turn)


def _to_nhwc(array: Array, channels_first: bool) -> Array:
    """A view of `array` as a batch; `channels_first` settles the shapes that can be read both ways."""
    shape = array.shape
    if array.ndim == 2:
        array = array[None, :, :, None]
    elif array.ndim in (3, 4):
        may_be_chw, may_be_hwc = shape[-3] in _CHANNELS, shape[-1] in _CHANNELS
        if may_be_chw and (channels_first or not may_be_hwc):
            array = np.moveaxis(array, -3, -1)
        if array.ndim == 3 and (may_be_chw or may_be_hwc):
            array = array[None]
        elif array.ndim == 3 and shape[-1] != 2:  # two trailing channels are a flow field, not narrow images
            array = array[..., None]
    if array.ndim != 4 or array.shape[-1] not in _CHANNELS or 0 in array.shape[1:]:
        raise ValueError(
            f"cannot read shape {shape} as an image; expected HW, CHW or HWC with 1, 3 or 4 channels "
            "and at least one pixel, or a batch of those"
        )
    return array
