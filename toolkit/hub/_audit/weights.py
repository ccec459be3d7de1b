"""Checks on one checkpoint: its files against its index, their checksums, and the tensors in them."""

from collections.abc import Mapping
from pathlib import Path

from toolkit._base.text import abridge, counted
from toolkit.errors import CorruptFileError, MissingFileError
from toolkit.hub._audit.findings import Findings, Use
from toolkit.hub._audit.zeros import check_end
from toolkit.hub._checkpoint import Checkpoint
from toolkit.hub._checkpoint.shards import Headers, Shard
from toolkit.hub._formats import WeightsFile
from toolkit.hub._formats.gguf import GgufFile
from toolkit.hub._formats.safetensors import SafetensorsFile
from toolkit.hub._header import TensorHeader
from toolkit.hub._transfer.hashes import has_hash
from toolkit.hub._transfer.parallel import in_parallel

PIECE_ELEMENTS = 2**20
# Lightning's callbacks start their best score at infinity, which is no fault.
_MAY_BE_INFINITE = "callbacks."


def check_checkpoint(checkpoint: Checkpoint, findings: Findings, *, hashes: bool, values: bool) -> tuple[Headers, bool]:
    """Returns the headers of all that could be read, and whether that is every tensor of the checkpoint."""
    source = checkpoint.source

    def locate(name: str) -> Path | None:
        return source.stored(name) or (source.fetch(name) if values else None)

    problems_before = len(findings.problems)
    files: dict[Shard, WeightsFile] = {}
    found, errors = checkpoint.survey(checkpoint.shards, locate, files.__setitem__)
    findings.files += len(checkpoint.shards)
    for error in errors:
        findings.add_error(error)
    for shard, headers in found.items():
        unindexed = sorted(headers.keys() - shard.indexed) if shard.indexed is not None else []
        if unindexed:
            findings.add_problem(f"{shard.name} holds {abridge(unindexed)}, which the index does not place there")
        _check_not_emptied(shard.name, headers, findings)
    if found and not errors and not any(found.values()):
        findings.add_problem(f"{abridge([shard.name for shard in found], 2)} holds no tensors")
    findings.has_weights = True
    is_whole = not errors and len(findings.problems) == problems_before
    for shard in filter(files.__contains__, found):
        check_file(files[shard], findings, values=values)
    if hashes:
        _check_hashes(checkpoint, findings)
    return checkpoint.merge_headers(found), is_whole


def _check_not_emptied(name: str, headers: Mapping[str, TensorHeader], findings: Findings) -> None:
    """ZeRO-3 empties each parameter between uses, but for the small ones, and leaves buffers as they are."""
    emptied = [key for key, header in headers.items() if header.shape == (0,)]
    is_all_empty = 1 < len(emptied) == len(headers)
    if is_all_empty or any(key.endswith("weight") for key in emptied):
        findings.add_problem(
            f"{name} has no values for {len(emptied):,} of its {counted(len(headers), 'tensor')} "
            f"({abridge(emptied, 2)}), as when state_dict() is saved under ZeRO-3. Save with save_16bit_model(), or "
            "set stage3_gather_16bit_weights_on_model_save"
        )


def check_file(file: WeightsFile, findings: Findings, needed_for: Use = Use.BOTH, *, values: bool) -> None:
    """What takes more than a file's headers."""
    findings.files += len(file.data_files)
    errors = list(file.check_contents())
    for error in errors:
        findings.add_error(error, needed_for)
    findings.notes += file.notes
    findings.has_training_state |= file.has_optimizer_state
    if isinstance(file, SafetensorsFile | GgufFile) and needed_for is Use.BOTH:
        check_end(file, findings)
    if not values or errors:
        return
    try:
        non_finite = [key for key in file.headers if _has_non_finite(file, key)]
    except (CorruptFileError, MissingFileError) as error:
        findings.add_error(error, needed_for)
        return
    if non_finite:
        findings.add_problem(
            f"{file.name} has NaN or infinity in {counted(len(non_finite), 'tensor')}: {abridge(non_finite)}",
            needed_for,
        )


def _has_non_finite(file: WeightsFile, key: str) -> bool:
    import torch

    header = file.headers[key]
    is_always_finite = header.dtype.startswith(("int", "uint", "bool", "qint", "quint", "float4", "float6_"))
    if is_always_finite or header.tied_to or key.startswith(_MAY_BE_INFINITE):
        return False
    for piece in file.pieces(key, PIECE_ELEMENTS):
        if piece.is_complex():
            piece = torch.view_as_real(piece)
        elif piece.element_size() == 1:  # torch has no reductions for float8
            piece = piece.float()
        if not torch.stack(piece.aminmax()).isfinite().all():  # a NaN anywhere is both extremes
            return True
    return False


def _check_hashes(checkpoint: Checkpoint, findings: Findings) -> None:
    """Compare each shard that is on disk with the hash that the Hub gave, if it gave one."""
    source = checkpoint.source

    def has_hubs_hash(shard: Shard) -> bool | None:
        path = source.stored(checkpoint.name_of(shard))
        expected = source.promised_hash(checkpoint.name_of(shard)) if path else None
        return has_hash(path, expected) if path and expected else None

    for shard, verdict in zip(checkpoint.shards, in_parallel(has_hubs_hash, checkpoint.shards), strict=True):
        if verdict is not None:
            findings.hashed += 1
        if verdict is False:
            blob = Path(str(source.stored(checkpoint.name_of(shard)))).resolve()
            findings.add_problem(f"{shard.name} has another hash than the Hub gave; to fetch it again, delete {blob}")
