"""A folder that was saved to twice: the second save leaves the first one's files, which may then shadow its own."""

from __future__ import annotations

from typing import TYPE_CHECKING

from toolkit.errors import CorruptFileError, MissingFileError
from toolkit.hub._audit.findings import Findings
from toolkit.hub._audit.weights import PIECE_ELEMENTS
from toolkit.hub._checkpoint import find_checkpoint
from toolkit.hub._load import LazyCheckpoint
from toolkit.hub._sources import Source

if TYPE_CHECKING:
    from torch import Tensor


def check_rival(source: Source, taken: str, rival: str, findings: Findings) -> None:
    """Two checkpoints are a problem unless they hold the same, as in a clone of a repo that has two formats.

    Their dates only word the message, since copying a folder can put those in any order.
    """
    if _hold_the_same(source, taken, rival):
        findings.notes.append(f"{rival} holds the same weights as {taken}, which loaders take")
        return
    is_taken_newer = source.fetch(taken).stat().st_mtime_ns > source.fetch(rival).stat().st_mtime_ns
    age, stale = ("an older", rival) if is_taken_newer else ("a newer", taken)
    findings.add_problem(
        f"{taken}, which loaders take, shadows {age} checkpoint with other weights, {rival}. "
        f"Remove {stale} if it is stale"
    )


def _hold_the_same(source: Source, first_entry: str, second_entry: str) -> bool:
    """Whether the tensors that both have are equal. One format may leave out a tied head that another stores."""
    try:
        first = LazyCheckpoint(find_checkpoint(source, "", first_entry), None)
        second = LazyCheckpoint(find_checkpoint(source, "", second_entry), None)
        common = [name for name in first if name in second]
        for name in common:
            if first.headers[name].shape != second.headers[name].shape:
                return False
            if not all(map(_are_equal, first.pieces(name, PIECE_ELEMENTS), second.pieces(name, PIECE_ELEMENTS))):
                return False
    except (CorruptFileError, MissingFileError):
        return False
    return bool(common)


def _are_equal(first: Tensor, second: Tensor) -> bool:
    """To the precision of the narrower dtype."""
    import torch

    narrow, wide = sorted((first, second), key=torch.Tensor.element_size)
    return torch.equal(narrow.view(torch.uint8), wide.to(narrow.dtype).view(torch.uint8))
