"""From all that was seen of a step to the work of one device."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from toolkit._costs.counter import Matmul
from toolkit.flops._watching.batches import Batches, Sums
from toolkit.flops._watching.forecast import Cost, Forecast, Kind, Observation
from toolkit.flops._watching.windows import Windows
from toolkit.flops._window import Work


class Account(NamedTuple):
    """All that sets one matmul's FLOPs apart from another's."""

    is_model: bool  # they count for MFU, and not only for HFU
    device: torch.device
    dtype: torch.dtype
    is_convolution: bool
    attended_length: int  # if the matmul is part of attention among this many positions, and otherwise 0


def by_account(matmuls: Iterable[Matmul]) -> Counter[Account]:
    totals: Counter[Account] = Counter()
    for matmul in matmuls:
        traits = matmul.device, matmul.dtype, "convolution" in matmul.operator, matmul.attended_length
        other = matmul.surplus if matmul.is_model and matmul.phase != "recompute" else matmul.flops
        for is_model, flops in (True, matmul.flops - other), (False, other):
            if flops:
                totals[Account(is_model, *traits)] += flops
    return totals


class Seen:
    """The batches of a step, by where they were seen."""

    def __init__(self, windows: Windows) -> None:
        self.windows = windows
        self.recorded = Batches(windows)
        self.of_model = Batches(windows)
        self.of_children = Batches(windows)
        self.of_stacks = Batches(windows)  # shapes only

    def all(self) -> list[Batches]:
        return [self.recorded, self.of_model, self.of_children, self.of_stacks]

    def has_media(self) -> bool:
        return any(batches.has_media for batches in self.all())

    def with_the_tokens(self) -> Batches:
        """The same batch may be seen in several places. A call that names its token ids says the most about it."""
        named = [batches for batches in (self.of_model, self.of_children) if batches.names_its_text]
        return next((batches for batches in (*named, *self.all()) if batches.count), self.of_model)


@dataclass
class Step:
    """A step that the host has finished. Some of its totals may still be on their way from the device."""

    number: int
    kind: Kind
    seen: Seen
    documents: Sums  # the FLOPs of attention that was told where its documents end, under True if they are the model's
    flops: dict[Account, int] | None  # None if the step was not counted
    is_countable: bool
    skips_masked_keys: bool  # as FlashAttention does, outside a document or a window; eager and sdpa only mask them
    matmuls: int
    nodes: int
    seconds: float
    devices: int
    shared_by: int
    forecast: Forecast
    revises: bool = False  # whether it changed the cost of steps before it; known with its result

    def __post_init__(self) -> None:
        self._on_devices = [sums for sums in (*self.seen.all(), self.documents) if sums.fetch()]
        self._observed: Observation | None = None

    def is_ready(self) -> bool:
        return all(map(Sums.is_ready, self._on_devices))

    def result(self) -> Work:
        """The work of one device."""
        batches = self.seen.with_the_tokens()
        totals = batches.read()

        def share_of(name: str) -> float | None:
            is_known = batches.count and name not in batches.unknown
            return totals[name] / (self.devices * self.shared_by) if is_known else None

        tokens, real, trained = map(share_of, ("tokens", "real", "trained"))
        if not self.is_countable:
            return Work(tokens, None, None, real, trained)
        self._observed = self._observed or self._observe()
        cost = self._observed.cost
        if cost is None:
            return Work(tokens, 0, 0, real, trained, without_cost=tokens or 1)
        return Work(tokens, cost.model / self.devices, cost.hardware / self.devices, real, trained, tokens or 1)

    def _observe(self) -> Observation:
        everywhere = self.seen.all()
        totals: dict[Hashable, int] = defaultdict(int)
        for batches in everywhere:
            for name, amount in batches.read().items():
                totals[name] += amount
        longest = max(batches.longest for batches in everywhere)
        # A model may skip the images that are padding, which no shape in its batch shows.
        has_media = self.seen.has_media()
        can_forecast = any(batches.has_shapes for batches in ([self.seen.of_stacks] if has_media else everywhere))

        features = _over_all_lengths(totals)
        cost = None if self.flops is None else self._counted_cost(self.flops, totals)
        step = Observation(self.number, self.kind, features, longest, self.nodes, self.seconds, cost)
        if not can_forecast:
            self.forecast.forget()
        elif cost is None:
            self.forecast.fill_in(step)
        else:
            self.revises = self.forecast.learn(step, cost, matmuls=self.matmuls, has_media=has_media)
        return step

    def _counted_cost(self, flops: dict[Account, int], totals: dict[Hashable, int]) -> Cost:
        within_documents = self.documents.read()
        model = float(within_documents[True])
        hardware = model + within_documents[False]
        for account, amount in flops.items():
            # Of attention over a row, the model needs only the keys in each query's document and window.
            length = account.attended_length
            all_pairs = totals["rows", length] * length**2
            pairs = sum(share * totals["pairs", length, window] for window, share in self.seen.windows.items())
            needed = amount * pairs / all_pairs if all_pairs else amount
            if account.is_model:
                model += needed
            hardware += needed if self.skips_masked_keys else amount
        return Cost(model, hardware)


def _over_all_lengths(totals: dict[Hashable, int]) -> dict[Hashable, int]:
    """The totals that a cost may follow from. A pair of positions costs the same in a row of any length."""
    features: dict[Hashable, int] = defaultdict(int, {"steps": 1})
    for name, amount in totals.items():
        if isinstance(name, tuple) and name[0] in ("rows", "pairs"):
            name = name[0], *name[2:]
        features[name] += amount
    return features
