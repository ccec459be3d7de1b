"""`save_pretrained(distributed_checkpoint=True)`: a safetensors file for each rank, with a slice of every tensor."""

import dataclasses
import math
import posixpath
from collections import defaultdict

from toolkit._names.misfit import folded
from toolkit.errors import CorruptFileError
from toolkit.hub._audit.findings import Findings
from toolkit.hub._audit.weights import check_file
from toolkit.hub._checkpoint.shards import Headers
from toolkit.hub._formats.safetensors import SafetensorsFile
from toolkit.hub._header import TensorHeader
from toolkit.hub._sources import Source


def check_slices(source: Source, names: list[str], findings: Findings, *, values: bool) -> Headers:
    """The headers of the whole tensors, or none if a file is damaged.

    No file records the whole shapes or the number of ranks. If the last rank is missing, only the config shows it.
    """
    slices: dict[str, dict[tuple[int, ...], TensorHeader]] = defaultdict(dict)
    findings.files += len(names)
    findings.has_weights = True
    for name in names:
        try:
            file = SafetensorsFile(source.fetch(name), posixpath.basename(name))
            for key, header in file.headers.items():
                slices[key][file.corners.get(key) or (0,) * len(header.shape)] = header
        except CorruptFileError as error:
            findings.add_error(error)
            return {}
        check_file(file, findings, values=values)
    whole, incomplete = {}, []
    for key, parts in slices.items():
        ends = [map(sum, zip(corner, part.shape, strict=True)) for corner, part in parts.items()]
        shape = tuple(map(max, zip(*ends, strict=True)))
        nbytes = sum(part.nbytes for part in parts.values())
        whole[key] = dataclasses.replace(next(iter(parts.values())), shape=shape, nbytes=nbytes)
        if sum(math.prod(part.shape) for part in parts.values()) < math.prod(shape):
            incomplete.append(key)
    if incomplete:
        findings.add_problem(f"a rank's file is missing: there are gaps in {folded(incomplete, 2)}")
    return whole
