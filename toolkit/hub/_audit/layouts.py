"""Telling how a save is laid out in a local folder, and so where its model is."""

import posixpath
import re
from collections.abc import Mapping

from toolkit._base.checkpoint_errors import NoWeightsError, ZeroCheckpointError
from toolkit._base.text import abridge, counted
from toolkit._names import saves
from toolkit.errors import MissingFileError
from toolkit.hub._audit.findings import Findings, Use
from toolkit.hub._audit.folder import FolderCheck
from toolkit.hub._audit.pretrained import check_models, check_pretrained
from toolkit.hub._audit.slices import check_slices
from toolkit.hub._audit.trainers import absent_ranks
from toolkit.hub._audit.weights import check_checkpoint
from toolkit.hub._checkpoint import find_checkpoint, names
from toolkit.hub._checkpoint.shards import Headers

Steps = Mapping[int, Mapping[str, str]]


def check_save(save: FolderCheck, step: int | None, *, hashes: bool) -> Headers:
    """Check the model and all that lies beside it. Returns the model's headers."""
    listing = save.source.listing(save.folder)
    has_usual_name = not set(names.USUAL_NAMES).isdisjoint(listing)
    steps = saves.files_by_step(listing) if step is not None or not has_usual_name else {}
    if step is not None and step not in steps:
        raise ValueError(
            f"step is {step!r}, but {save.source.label} has numbered files for {abridge([*steps]) or 'none'}"
        )
    if steps:
        return _check_flat_run(save, steps, max(steps) if step is None else step)
    slices = [posixpath.join(save.folder, name) for name in listing if names.RANK_SLICES.fullmatch(name)]
    headers = _check_distributed_save(save, slices) if slices else _check_usual_save(save, hashes=hashes)
    save.check_rest()
    return headers


def _check_usual_save(save: FolderCheck, *, hashes: bool) -> Headers:
    try:
        checkpoint = find_checkpoint(save.source, save.folder, None, warn=False)
    except ZeroCheckpointError:
        return {}
    except MissingFileError as error:
        if _has_its_models_further_down(save) and not isinstance(error, NoWeightsError):
            return {}
        path = save.source.root / save.folder
        if saves.is_managed(path) and all(name.startswith("state/") for name in saves.Manifest.read(path).files):
            return {}  # none of its objects was a module
        raise
    headers, is_whole = check_checkpoint(checkpoint, save.findings, hashes=hashes, values=save.values)
    save.add_checkpoint(
        checkpoint, headers, check_models(checkpoint, headers if is_whole else {}, save.access, save.findings)
    )
    return headers


def _has_its_models_further_down(save: FolderCheck) -> bool:
    """As when diffusers' training scripts put `unet/` beside the optimizer, or peft saves named adapters."""
    source = save.source
    has_optimizer = not {"optimizer.bin", "optimizer.pt"}.isdisjoint(source.listing(save.folder))
    listings = (source.listing(posixpath.join(save.folder, name)) for name in source.subfolders(save.folder))
    return has_optimizer and any(name in names.USUAL_NAMES for listing in listings for name in listing)


def _check_distributed_save(save: FolderCheck, slices: list[str]) -> Headers:
    headers = check_slices(save.source, slices, save.findings, values=save.values)
    problems_before = len(save.findings.problems)
    model = check_pretrained(save.source, slices[0], headers, save.access, save.findings)
    if headers and model is None:
        save.findings.cannot_check("the model could not be built, so a missing last rank's file would go unnoticed")
    elif len(save.findings.problems) > problems_before:
        save.findings.ruled_out = Use.BOTH
        save.findings.notes.append(
            f"the tensors were put together from {counted(len(slices), 'file')}; is a rank's missing?"
        )
    save.done.update(slices)
    save.add_weights(headers, {slices[0]: model})
    return headers


def _check_flat_run(save: FolderCheck, steps: Steps, step: int) -> Headers:
    """A run folder with each step's files side by side, such as `model_600.pt` and `optim_600_rank0.pt`."""
    model_file = saves.model_file(steps[step].values())
    if model_file is None:
        raise MissingFileError(f"the save of step {step} has no model, only {abridge([*steps[step].values()])}")
    checkpoint = find_checkpoint(save.source, save.folder, model_file)
    headers, _ = check_checkpoint(checkpoint, save.findings, hashes=False, values=save.values)
    for name in sorted({*steps[step].values()} - {model_file}):
        save.check_file(posixpath.join(save.folder, name), is_needed=True)
    _check_step_is_complete(steps, step, save.findings)
    return headers


def _check_step_is_complete(steps: Steps, step: int, findings: Findings) -> None:
    """Nothing lists the files of such a save, so the step before it shows which there should be."""
    files = steps[step]
    earlier = max((other for other in steps if other < step), default=step)
    digits = re.findall(rf"(?<!\d)0*{step}(?!\d)", next(iter(files.values())))[0]
    absent = [template.replace("{}", digits) for template in steps[earlier] if template not in files]
    for template in {re.sub(r"(?<=rank)\d(?!\d)", "{}", name) for name in files.values()} - {*files.values()}:
        absent += absent_ranks(template, files.values())
    if absent:
        findings.add_problem(f"the save of step {step} lacks {abridge(sorted(set(absent)))}", Use.RESUMING)
    findings.has_training_state |= any(map(saves.is_optimizer_file, files))
    if len(steps) > 1:
        findings.notes.append(f"of the {counted(len(steps), 'step')} saved here, only step {step} was checked")
