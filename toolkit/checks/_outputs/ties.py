"""Having every pass settle a tie among scores as the first did.

A token that goes to another expert comes out quite different, and so does a list of detections in another order, though
neither model is wrong. Left alone, that would be taken for a bug, or would pass for rounding and hide one.
"""

from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor

from toolkit._backends.torch.dispatch import Args, Kwargs, Operator, Schema, tensors_in

_EXTREMES = {"aten.max", "aten.min", "aten.argmax", "aten.argmin"}
RANKING_OPERATORS = {*_EXTREMES, "aten.topk", "aten.sort", "torchvision.nms"}

_MOST_EXPERTS, _SCORED_TOKENS = 1024, 64
_MOST_SORTED = 2**18  # scores that are kept of one call
_TIE = 8  # in epsilons of the largest score: how far apart rounding can put two scores that are really equal


class _Choice(NamedTuple):
    """What one `topk`, `argmax` or the like chose."""

    indices: Tensor
    scores: Tensor  # a row for each expert, with its scores for the first few tokens

    @classmethod
    def of(cls, scores: Tensor, chosen: Tensor, dim: int) -> "_Choice":
        table = torch.empty(0, device="cpu")
        if scores.size(dim) <= _MOST_EXPERTS:
            by_expert = scores.detach().movedim(dim, 0).reshape(scores.size(dim), -1)
            table = by_expert[:, :_SCORED_TOKENS].to("cpu", torch.float32, copy=True)
        return cls(chosen, table)

    def indices_among(self, other: "_Choice") -> Tensor:
        """The same experts as `other` numbers them, which may be in another order."""
        if self.scores.shape != other.scores.shape or not self.scores.numel():
            return self.indices
        distances = torch.cdist(self.scores, other.scores, compute_mode="donot_use_mm_for_euclid_dist")
        least, nearest = distances.min(1)
        is_reordered = len(nearest.unique()) == len(nearest) and least.sum() < distances.trace() / 4
        return nearest.to(self.indices.device)[self.indices] if is_reordered else self.indices


class Ties:
    """Of one pass. It follows the `earlier` one wherever they differ by no more than `epsilon` can explain."""

    def __init__(self, epsilon: float, earlier: "Ties | None" = None) -> None:
        self.epsilon = epsilon
        # Calls are matched by their order among those of one operator, since one model may have a `max` more.
        self.choices: dict[str, list[_Choice]] = defaultdict(list)
        self.scores: dict[str, list[Tensor]] = defaultdict(list)  # those that each sort went by
        self._earlier_choices = {name: iter(calls) for name, calls in earlier.choices.items()} if earlier else {}
        self._earlier_scores = {name: iter(calls) for name, calls in earlier.scores.items()} if earlier else {}

    def run(self, schema: Schema, operator: Operator, args: Args, kwargs: Kwargs) -> object:
        """Call one of the `RANKING_OPERATORS`."""
        name, arguments = schema.name, dict(zip(schema.arguments, args, strict=False)) | kwargs
        position = 1 if name == "torchvision.nms" else 0
        scores, dim = args[position], arguments.get("dim", None if name in _EXTREMES else -1)
        if schema.written or dim is None or not (scores.is_floating_point() and scores.ndim and scores.numel()):
            return operator(*args, **kwargs)
        if name in _EXTREMES or name == "aten.topk":
            own = tensors_in([operator(*args, **kwargs)])[-1]
            chosen = self._choose(name, scores, dim, own if own.ndim == scores.ndim else own.unsqueeze(dim))
            indices = chosen.clone().view(own.shape)  # the model may write to its own
            return indices if "arg" in name else (scores.gather(dim, chosen).view(own.shape), indices)
        ranked = self._scores_to_go_by(name, scores, dim) if scores.numel() <= _MOST_SORTED else scores
        result = operator(*args[:position], ranked, *args[position + 1 :], **kwargs)
        return (scores.gather(dim, result[1]), result[1]) if name == "aten.sort" else result

    def _choose(self, operator: str, scores: Tensor, dim: int, chosen: Tensor) -> Tensor:
        choice, earlier = _Choice.of(scores, chosen, dim), next(self._earlier_choices.get(operator, iter(())), None)
        is_other = earlier and earlier.indices.shape == chosen.shape and not chosen.equal(earlier.indices.to(chosen))
        if earlier and is_other and earlier.indices.max() < scores.shape[dim]:
            before = earlier.indices_among(choice).to(chosen.device)
            ours, theirs = (scores.gather(dim, indices).sort(dim).values for indices in (chosen, before))
            choice = choice._replace(indices=torch.where(self._are_tied(ours, theirs, dim), before, chosen))
        self.choices[operator].append(choice)
        return choice.indices

    def _scores_to_go_by(self, operator: str, scores: Tensor, dim: int) -> Tensor:
        """The earlier call's, if their order fits these too."""
        earlier = next(self._earlier_scores.get(operator, iter(())), None)
        if earlier is not None and earlier.shape == scores.shape:
            earlier = earlier.to(scores)
            is_tie = self._are_tied(scores.sort(dim).values, scores.gather(dim, earlier.argsort(dim)), dim)
            scores = torch.where(is_tie, earlier, scores)
        self.scores[operator].append(scores.detach().clone())
        return scores

    def _are_tied(self, ours: Tensor, theirs: Tensor, dim: int) -> Tensor:
        largest = ours.abs().amax(dim, True)
        sizes = largest.clamp(min=largest.median())  # a logit that happens to be near 0 is no more exact than the rest
        return (ours - theirs).abs().amax(dim, True) <= _TIE * self.epsilon * sizes
