"""The tokens in a step's batches. Counts that depend on values are made on the device, and read once it is done."""

import threading
from collections import defaultdict
from collections.abc import Collection, Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from toolkit._backends.torch.dispatch import Args, Kwargs, tree_leaves
from toolkit._tracing.calls import Call, count_tokens
from toolkit.flops._window import Event, event_now

_IGNORED_LABEL = -100
_LOCK = threading.Lock()  # DataParallel calls a model's replicas in several threads


class Sums:
    """Named totals of numbers and of tensors with one element, which are never waited for."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = defaultdict(int)
        self._tensors: dict[Hashable, Tensor] = {}
        self._copies: list[tuple[list[Hashable], Tensor, Event]] = []

    def add(self, name: Hashable, amount: int | Tensor) -> None:
        with _LOCK:
            if isinstance(amount, Tensor) and not amount.is_cpu:
                key = (name, amount.device)
                self._tensors[key] = self._tensors[key] + amount if key in self._tensors else amount
            else:
                self._numbers[name] += int(amount)

    def fetch(self) -> bool:
        """Queue the copies to the host, and say whether there are any. Nothing is added after this."""
        if not self._tensors:
            return False
        for device in {amount.device for amount in self._tensors.values()}:
            keys: list[Any] = [key for key, amount in self._tensors.items() if amount.device == device]
            copy = torch.stack([self._tensors[key] for key in keys])
            copy = copy.to("cpu", non_blocking=device.type in ("cuda", "xpu"))
            self._copies.append(([name for name, _ in keys], copy, event_now(device)))
        self._tensors = {}
        return True

    def is_ready(self) -> bool:
        return all(event.query() for _, _, event in self._copies)

    def read(self) -> dict[Hashable, int]:
        while self._copies:
            names, copy, _ = self._copies.pop()
            for name, amount in zip(names, copy.tolist(), strict=True):
                self._numbers[name] += amount
        return self._numbers


class Batches(Sums):
    """Totals over the batches of one step.

    "tokens" are all positions, "real" those that are no padding and "trained" those with a label. ("rows", n) is the
    number of rows of length n, and ("pairs", n, window) that of the query-key pairs in them which a layer with
    that window needs: for each position, the keys of its own document, or a window of those. The other totals
    describe shapes, and serve only to forecast what a step costs.
    """

    def __init__(self, windows: Collection[int | None]) -> None:
        super().__init__()
        self._windows = windows
        self.count = 0
        self.unknown: set[str] = set()  # the totals that some batch gave no means to count
        self.names_its_text = False
        self.has_shapes = False
        self.longest = 0
        self.has_media = False  # images or sound

    def add_batch(self, call: Call) -> None:
        self.count += 1
        self.names_its_text |= "input_ids" in call.kwargs or "inputs_embeds" in call.kwargs
        text = text_of(call)
        self.add_shapes(call, "training", text)
        if text is None:
            self.add("tokens", count_tokens(call))
            self.unknown |= {"real", "trained"} if holds_tensors(call) else {"tokens", "real", "trained"}
            return
        rows, length = text.shape[:2]
        self.add("tokens", rows * length)

        mask = call.kwargs.get("attention_mask")
        if mask is None:
            self.add("real", rows * length)
        elif _is_table(mask) and mask.shape == (rows, length):
            self.add("real", _count_nonzero(_as_array(mask)))
        else:
            self.unknown.add("real")

        labels = call.kwargs.get("shift_labels", call.kwargs.get("labels"))
        if labels is not None and _is_table(labels):
            is_labelled = _as_array(labels) != _IGNORED_LABEL
            self.add("trained", _count_nonzero(is_labelled))
            self.add("first labels", _count_nonzero(is_labelled[:, :1]))  # a causal model predicts none of these
        else:
            self.unknown.add("trained")

        positions = call.kwargs.get("position_ids")
        is_packed = mask is None and positions is not None and _is_table(positions) and positions.shape[1] == length
        self.add(("rows", length), rows)
        for window in self._windows:
            keys = min(length, window or length)
            pairs = _pairs_in_documents(positions.expand(rows, length), keys) if is_packed else rows * length * keys  # type: ignore[union-attr]
            self.add(("pairs", length, window), pairs)

    def add_shapes(self, call: Call, kind: str, text: Tensor | None) -> None:
        length = 0 if text is None else text.shape[1]
        self.longest = max(self.longest, length)
        self.add((kind, "calls"), 1)
        for name, value in [*enumerate(call.args), *call.kwargs.items()]:
            for tensor in tree_leaves(value) if isinstance(value, (list, tuple, dict)) else (value,):
                if isinstance(tensor, Tensor) and tensor.ndim:
                    self.has_shapes = True
                    self._add_shape((kind, name), tensor, length)
                    self.has_media |= tensor is not text and _is_media(name, tensor)
            if str(name).endswith("grid_thw") and _is_table(value):
                # Qwen's vision models get all patches in one row. Those of each frame attend to one another.
                frames, patches = value[:, 0], value[:, 1:].prod(dim=1)
                self.add((kind, name, "pairs"), (frames * patches.square()).sum())

    def add_layer_input(self, layer_number: int, args: Args, kwargs: Kwargs) -> None:
        """Note what reaches a layer of a stack. Only this shows how many images were not just padding."""
        states = next((value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)), None)
        if states is None or states.ndim < 2:
            return
        self.has_shapes = True
        kind = (layer_number, torch.is_grad_enabled())
        self.add((kind, "size"), states.numel())
        self.add((kind, "self-attention"), states.numel() * states.shape[-2])
        edges = kwargs.get("cu_seqlens")  # of the windows, or images, that are packed in one row
        if isinstance(edges, Tensor):
            self.add((kind, "pairs"), edges.diff().long().square().sum())

    def _add_shape(self, name: tuple[str, object], tensor: Tensor, text_length: int) -> None:
        size = tensor.numel()
        for dimension, extent in enumerate(tensor.shape):
            self.add((*name, dimension), extent)
        self.add((*name, "size"), size)
        if tensor.ndim == 2:
            self.add((*name, "self-attention"), size * tensor.shape[1])
            self.add((*name, "cross-attention"), size * text_length)


def text_of(call: Call) -> Tensor | None:
    """The token ids of a call, or their embeddings: a tensor whose first dimensions are rows and positions."""
    embeddings = call.kwargs.get("inputs_embeds")
    if isinstance(embeddings, Tensor) and embeddings.ndim == 3:
        return embeddings
    ids = call.kwargs.get("input_ids", call.args[0] if call.args else None)
    return ids if _is_table(ids) and ids.dtype in (torch.int32, torch.int64) else None  # type: ignore[union-attr]


def holds_tensors(call: Call) -> bool:
    """Whether a batch shows its tensors, which an object of the user's own class does not."""
    values = *call.args, *call.kwargs.values()
    return any(map(torch.is_tensor, values)) or any(map(torch.is_tensor, tree_leaves(values)))


def _as_array(table: Tensor) -> Tensor | np.ndarray:
    """Between two steps, when the caches hold the code of neither, numpy takes a third of torch's time."""
    return table.numpy() if type(table) is Tensor and table.is_cpu and not table.is_floating_point() else table


def _count_nonzero(table: Tensor | np.ndarray) -> Tensor | int:
    return int(np.count_nonzero(table)) if isinstance(table, np.ndarray) else table.count_nonzero()


def _is_media(name: object, tensor: Tensor) -> bool:
    return tensor.is_floating_point() and (tensor.ndim > 2 or str(name).startswith("pixel_values"))


def _is_table(value: object) -> bool:
    return isinstance(value, Tensor) and value.ndim == 2


def _pairs_in_documents(positions: Tensor, window: int) -> Tensor:
    """The sum of `n * min(n, window)` over the documents' lengths. Each begins where the positions stop rising."""
    index = torch.arange(positions.shape[1], device=positions.device)
    is_start = torch.diff(positions, prepend=positions[:, :1]) <= 0
    offsets = index - (index * is_start).cummax(dim=1).values
    return torch.where(offsets < window, 2 * offsets + 1, window).sum()  # the first n odd numbers add up to n squared
