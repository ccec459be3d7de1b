"""Finding the rows and columns of a flat vector of patches."""

import math

from toolkit.vision._overlays.fit import has_aspect_of
from toolkit.vision._types import Size

# How many tokens a vision transformer may put before its patches, and what they then are.
_LEADING_TOKENS = {
    1: "a class token",
    2: "a class token and a distillation token",
    5: "a class token and four registers",
}


def patch_grid(count: int, size: Size) -> tuple[int, int]:
    """The one grid of `count` patches that suits the image, as rows and columns."""
    grids = _plausible_grids(count, size)
    # A square count is trusted. Any other may include a class token, and fit the image only by chance.
    if not _is_square(count):
        suspects = [
            (extra, grid)
            for extra in _LEADING_TOKENS
            for grid in _plausible_grids(count - extra, size)
            if extra == 1 or not grids
        ]
        if suspects:
            extra, (rows, columns) = min(suspects, key=lambda suspect: not _is_square(count - suspect[0]))
            raise ValueError(
                f"values has {count} entries, which seems to be {_LEADING_TOKENS[extra]} before {rows}×{columns} "
                f"patches; pass values[{extra}:], or reshape the patches to (rows, columns) yourself"
            )
    if len(grids) != 1:
        fitting = " or ".join(f"{rows}×{columns}" for rows, columns in grids)
        raise ValueError(
            f"values has {count} entries, which make {f'a grid of {fitting}' if grids else 'no likely grid'} on a "
            f"{size.width}×{size.height} image; reshape the patches to (rows, columns)"
        )
    return grids[0]


def _plausible_grids(count: int, size: Size) -> list[tuple[int, int]]:
    """A model sees the image squashed to a square, or in its own proportions to within a patch on each side."""
    if count < 1:
        return []
    shapes = [(short, count // short) for short in range(1, math.isqrt(count) + 1) if count % short == 0]
    if size.width < size.height:
        shapes = [(long, short) for short, long in shapes]
    return [(rows, columns) for rows, columns in shapes if rows == columns or has_aspect_of(rows, columns, size)]


def _is_square(count: int) -> bool:
    return math.isqrt(count) ** 2 == count
