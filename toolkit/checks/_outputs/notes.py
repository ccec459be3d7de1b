"""What a comparison could not check, or let pass."""

import itertools
import math
from collections.abc import Iterable, Iterator

from toolkit._base.text import abridge
from toolkit._names.patterns import fold
from toolkit.checks._outputs.backward import GradientPair
from toolkit.checks._outputs.graph import Recording
from toolkit.checks._outputs.pairing import Pair
from toolkit.checks._outputs.result import OutputRow


def about_outputs(ours: Recording, theirs: Recording, outputs: dict[str, Pair]) -> Iterator[str]:
    compared = set(itertools.chain.from_iterable((pair.first, pair.second) for pair in outputs.values()))
    for side, recording in {"first": ours, "second": theirs}.items():
        if alone := [key for key, output in recording.outputs.items() if output not in compared]:
            yield f"outputs that only the {side} model has were not compared: {abridge(alone, 4)}"
    if skipped := list(dict.fromkeys(ours.skipped + theirs.skipped)):
        yield f"outputs that are no numbers, arrays or dense tensors were not compared: {abridge(skipped, 4)}"
    is_tuple = any(key[:1].isdigit() for key in [*ours.outputs, *theirs.outputs])
    in_order = [pair.second for key in ours.outputs if (pair := outputs.get(key))]
    if is_tuple and in_order != [output for output in theirs.outputs.values() if output in in_order]:
        yield "the two models return their outputs in another order; they were paired by their values"
    for key, pair in outputs.items():
        if not (pair.first.sketch.is_finite or pair.second.sketch.is_finite):
            yield f"both models have NaN in {key or 'their result'}"
        if pair.first.sketch.shape != pair.second.sketch.shape and pair.error < math.inf:
            shapes = f"{list(pair.first.sketch.shape)} and {list(pair.second.sketch.shape)}"
            yield f"the shapes of {key or 'the results'} are {shapes}; only the values were compared, in order"


def about_precision(ours: Recording, theirs: Recording, epsilon: float, coarsest: float) -> Iterator[str]:
    """`epsilon` is that of the weights, and `coarsest` the largest that counts as rounding."""
    for side, recording in {"first": ours, "second": theirs}.items():
        if recording.epsilon > coarsest:
            yield (
                f"the {side} model casts to a lower precision than the weights have, which counts as a difference. "
                "If that is meant, compare under torch.autocast"
            )
        elif recording.epsilon > epsilon:
            yield f"part of the {side} model runs in a lower precision than the weights have, which counts as rounding"


def blind_spot(rows: Iterable[OutputRow]) -> str | None:
    """Gradients are left out: one that should be zero, as a key bias's, is all rounding."""
    worst = max((row for row in rows if not row.tensor.startswith("gradient")), key=lambda row: row.rounding)
    if worst.rounding <= 0.1:
        return None
    place = f"the {worst.tensor} of {worst.module or 'the model'}"
    return f"rounding alone moves {place} by {worst.rounding:.0%}, and can hide a bug. Try float32"


def about_gradients(ours: Recording, compared: list[GradientPair]) -> Iterator[str]:
    leaves = [one for activation in ours.activations for one in activation.gradients if one.is_leaf and one.sketch]
    places = {pair.first.place for pair in compared}
    if not leaves:
        yield "no gradient was compared: no output of the first model depends on a parameter or a floating input"
    elif alone := [one for one in leaves if one.place not in places]:
        names = abridge(fold(".".join(filter(None, one.place)) for one in alone), 4)
        yield f"{len(alone):,} of {len(leaves):,} gradients have no equal in the second model to compare with: {names}"
