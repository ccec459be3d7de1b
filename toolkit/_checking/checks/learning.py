"""Checks of the gradients, the optimizer and the first loss."""

import contextlib
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Mapping

from torch import Tensor
from torch.nn import Module

from toolkit import _learning
from toolkit._backends.torch.dispatch import modes_suspended
from toolkit._backends.wrappers import modules_by_prefix
from toolkit._base.dtype_names import dtype_name
from toolkit._base.text import abridge, counted
from toolkit._checking.checks.problem import Problem
from toolkit._checking.data import extremes_of, is_finite
from toolkit._checking.observation import UNKNOWN
from toolkit._checking.report import NotCheckedError
from toolkit._checking.run import Run
from toolkit._checking.trial import Block, sampling, stepped
from toolkit._inventory import inventory
from toolkit.errors import NonFiniteError
from toolkit.params import find_nonfinite, optimizer_report

_MOST_BATCHES = 6  # that are tried before a parameter is said to get no gradient
_SETTLING_STEPS = 32  # after which momentum has stopped growing


def not_optimized(run: Run) -> Problem | None:
    model, optimizers = run.optimizers
    with modes_suspended():  # these may be the user's own parameters, which are only counted
        report, sizes = optimizer_report(model, optimizers), _sizes(model)
    # One without a gradient, such as a teacher's, needs no optimizer.
    missing = [name for name in report.missing if not run.is_observed or name in run.blocks]
    if message := _learning.not_optimized(sizes, missing, report.foreign):
        return Problem(message)
    if run.is_observed and len(run.unregistered) > report.foreign:
        shapes = abridge(sorted(tuple(weight.shape) for weight in run.unregistered), 4)
        return Problem(
            f"The loss depends on {counted(len(run.unregistered), 'parameter')} that model.parameters() does not list, "
            f"of shapes {shapes}. They will be neither trained nor saved. Keep layers in an nn.ModuleList or "
            "nn.ModuleDict, not in a plain list or dict, and make them in __init__."
        )
    return None


def no_gradient(run: Run) -> Problem | None:
    observed, runner = run.observation.batch, run.runner
    sizes, blocks = _sizes(runner.model), dict(run.blocks)
    if not sizes:
        return Problem("No parameter is trainable, so the run will learn nothing. Unfreeze some, or add adapters.")
    if "not-optimized" not in run.findings:
        with contextlib.suppress(NotCheckedError):
            held = {name for group in run.groups for name in group.names}
            sizes = {name: size for name, size in sizes.items() if name in held}

    def is_flat() -> bool:
        return bool(blocks) and all(block.is_zero for block in blocks.values())

    calls: dict[str, set[tuple[int, int]]] = defaultdict(set)
    others = [batch for batch in reversed(run.data.batches) if batch is not observed] or [observed]
    for number, batch in enumerate(others[:_MOST_BATCHES]):
        if not (is_flat() or _learning.no_gradient(sizes, blocks)):
            return None
        with sampling(runner.model) as more, _noting_calls(runner.model, calls, number):
            runner.run(batch)
        blocks |= {name: block for name, block in more.items() if name not in blocks or not block.is_zero}
    if is_flat() and "no-labels" not in run.findings:
        return Problem(
            "Every gradient is exactly 0 in each batch that was tried, so the run will learn nothing. Look for a loss "
            "that is multiplied by 0, or that passes through round(); or for weights that all start at 0."
        )
    found = _learning.no_gradient(sizes, blocks, _routed(calls, sizes))
    return found and Problem(found[1], is_error=found[0] >= 0.1)


def nonfinite(run: Run) -> Problem | None:
    seen, runner = run.observation, run.runner
    if "no-labels" in run.findings:
        raise NotCheckedError("rows without labels can make the loss NaN, so mend those first")
    is_sound = math.isfinite(seen.loss) and all(block.is_finite for block in run.blocks.values())
    bad = [batch for batch, loss in run.extreme_losses if not math.isfinite(loss)] if is_sound else [seen.batch]
    if bad:
        cause = "Run a step under toolkit.params.find_nonfinite to see where it starts."
        if extremes_of(bad[0]).get(("batch", "nonfinite")):
            cause = "The batch itself holds NaN or infinity: clean the data, and check how it is normalised."
        else:
            try:
                with find_nonfinite(runner.model):
                    runner.run(bad[0])
            except NonFiniteError as error:
                cause = str(error)
        return Problem(
            f"The loss or the gradients of a batch are not finite, and one step will ruin the weights. {cause}"
        )
    try:
        groups = run.groups
    except NotCheckedError:
        return None
    ruined = [name for name, weight in next(stepped(groups, run.blocks)).items() if not is_finite(weight)]
    if not ruined:
        return None
    dtype = dtype_name(run.blocks[ruined[0]].weight.dtype)
    fix = "Check its learning rate and epsilon."
    if dtype == "float16":
        fix = "Adam's epsilon is 0 in float16. Keep the trained weights in float32, and use autocast (fp16=True)."
    return Problem(
        f"The loss and the gradients are finite, but the optimizer's first step puts NaN or infinity into "
        f"{counted(len(ruined), dtype + ' tensor')}, such as {ruined[0]}. The run cannot recover. {fix}"
    )


def updates_lost(run: Run) -> Problem | None:
    groups = [group for group in run.groups if group.names]
    still = [name for group in groups if _learning.peak_rate(group.settings) == 0 for name in group.names]
    if still:
        with modes_suspended():
            warning = _learning.zero_rate(_sizes(run.optimizers[0]), still)
        return Problem(warning, is_error=len(still) == sum(len(one.names) for one in groups))
    if "nonfinite" in run.findings or "not-optimized" in run.findings:
        raise NotCheckedError("the optimizer's step has another fault")
    if (
        run.given.trainer
        and run.given.trainer.is_fsdp_enabled
        and run.given.trainer.accelerator.mixed_precision != "no"
    ):
        return None  # Accelerate makes the shards float32
    _ = run.observation
    sizes: Counter[object] = Counter()
    for block in run.blocks.values():
        sizes[block.weight.dtype] += block.weight.numel()
    if not sizes:
        raise NotCheckedError("no parameter gets a gradient")
    dtype = sizes.most_common(1)[0][0]
    blocks = {name: block for name, block in run.blocks.items() if block.weight.dtype == dtype}
    rate = max((_learning.peak_rate(group.settings) or 0 for group in groups), default=0) or None
    share = _lost(blocks, next(stepped(groups, blocks)))
    message = _learning.updates_lost(share, dtype_name(dtype), rate)
    if message is None:
        return None
    # An optimizer with Kahan summation or master weights saves up what is rounded away, so ever more weights move.
    few = dict(sorted(blocks.items(), key=lambda item: -item[1].weight.numel())[:8])
    steps = itertools.islice(stepped(groups, few), _SETTLING_STEPS, 2 * _SETTLING_STEPS + 1, _SETTLING_STEPS)
    earlier, later = (1 - _lost(few, weights) for weights in steps)
    return None if later > min(1.25 * earlier, 0.5) and later > 1.02 * earlier else Problem(message, share >= 0.8)


def initial_loss(run: Run) -> Problem | None:
    seen = run.observation
    are_known = (seen.targets >= 0).sum() > 4 * (seen.targets == UNKNOWN).sum()
    is_saturated = (seen.entropy or 0) > 2 * math.log(1 + seen.classes)  # then rounding hides some targets
    are_logits = run.layout.rule is not None or are_known or is_saturated
    classes = seen.targets.shape[1] if seen.targets.ndim > 2 else seen.classes * are_logits  # a segmenter's come first
    computed = [entropy.mean for entropy in seen.cross_entropies if entropy.classes == classes]
    if classes < 2 or not (computed or (seen.entropy is not None and run.layout.rule)):
        raise NotCheckedError("the loss is no cross-entropy over the model's classes")
    # Our own figure ignores what the model does after its head, and the user's may be a sum. Both must be high.
    loss, guessing = min(computed or [seen.entropy or 0, seen.loss]), math.log(classes)
    causes = {"id-range", "labels-shifted", "padding-trained", "frozen-tokens", "batch-leak", "nonfinite"}
    if not loss > max(1.75 * guessing, guessing + 0.65) or causes & run.findings.keys():
        return None
    return Problem(
        f"The first loss is {loss:.3g}, and guessing among {classes:,} classes would give {guessing:.3g}. The model "
        "starts out confidently wrong, so its first steps will be large and may diverge. Check the scale of the inputs "
        "and of the head's weights (a tied nn.Embedding starts at a deviation of 1, where 0.02 is usual), and that the "
        "checkpoint, the tokenizer and the labels belong together.",
        is_error=loss > 3 * guessing,
    )


def _sizes(model: Module) -> dict[str, int]:
    return {entry.name: entry.numel for entry in inventory(model).parameters if entry.trainable}


def _lost(blocks: Mapping[str, Block], weights: Mapping[str, Tensor]) -> float:
    return _learning.lost_share((blocks[name].weight, after, blocks[name].gradient) for name, after in weights.items())


def _noting_calls(model: Module, calls: dict[str, set[tuple[int, int]]], number: int) -> contextlib.ExitStack:
    """A block that notes for each module the number of this pass, and how many rows it is given."""
    undo = contextlib.ExitStack()
    for prefix, module in modules_by_prefix(model):

        def note(_: Module, args: tuple[object, ...], prefix: str = prefix) -> None:
            rows = next((len(value) for value in args if isinstance(value, Tensor) and value.ndim), -1)
            calls[prefix].add((number, rows))

        undo.enter_context(module.register_forward_pre_hook(note))
    return undo


def _routed(calls: Mapping[str, set[tuple[int, int]]], names: Mapping[str, int]) -> set[str]:
    """The parameters of modules that did not run, beside like ones that run on some rows or in some passes only."""

    def pattern(prefix: str) -> str:
        return prefix.rstrip(".").rstrip("0123456789")

    usage = defaultdict(set)
    for prefix, seen in calls.items():
        if pattern(prefix) != prefix.rstrip("."):
            usage[pattern(prefix)].add(frozenset(seen))
    return {
        name
        for name in names
        for prefix in itertools.accumulate(f"{part}." for part in name.split(".")[:-1])
        if prefix not in calls and len(usage[pattern(prefix)]) > 1
    }
