"""A file of the right length whose end never arrived, as a killed copy leaves when it allocates the file first."""

import math

from toolkit._base.text import format_bytes
from toolkit._names.misfit import folded
from toolkit.hub._audit.findings import Findings
from toolkit.hub._formats import WeightsFile

_BLOCK = 4096
_PIECE = 2**16
_CONTEXT = 64


def check_end(file: WeightsFile, findings: Findings) -> None:
    """For a format with no checksums, whose tensors lie in order at the end of the file.

    Sound weights can end in zeros too: a new LoRA B, a bias, spare rows of an embedding. But those start where a row
    starts. Zeros that cut into a row of dense values are damage, and any others get a note.
    """
    zeros, before = _trailing_zeros(file)
    if zeros < _BLOCK:
        return
    names, rest, cuts_a_row = [], zeros, False
    for name, header in reversed(file.headers.items()):
        if rest < _CONTEXT:
            break
        names.append(name)
        if rest < header.nbytes and "float" in header.dtype:
            row = header.nbytes // math.prod(header.shape[:-1])
            cuts_a_row = rest % row > 1 and before.count(0) < _CONTEXT * 3 // 4
        rest -= header.nbytes
    finding = f"{file.name} ends in {format_bytes(zeros)} of zeros, in {folded(names[::-1], 3)}"
    if cuts_a_row:
        findings.add_problem(f"{finding}. They start inside a row, as when a copy or a download was cut short")
    else:
        findings.notes.append(f"{finding}. Unless those were saved as zeros, a copy of it was cut short")


def _trailing_zeros(file: WeightsFile) -> tuple[int, bytes]:
    """How many zero bytes the file ends in, and the bytes just before them."""
    with file.open() as stream:
        size = end = stream.seek(0, 2)
        while end:
            start = stream.seek(max(0, end - _PIECE))
            piece = stream.read(end - start)
            if piece != bytes(len(piece)):
                end = start + len(piece.rstrip(b"\0"))
                break
            end = start
        stream.seek(max(0, end - _CONTEXT))
        return size - end, stream.read(_CONTEXT)
