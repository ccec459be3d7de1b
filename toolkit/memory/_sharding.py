"""What one device holds under each way of sharing the work.

The trace is that of one device with the whole model. A strategy says which part of the weights, gradients and optimizer
is kept here, and what it adds in order to communicate. The base class is a run on one device.
"""

import math
from collections.abc import Iterator

import torch

from toolkit._base.imports import transformers_in
from toolkit.memory._allocations import GradientReady
from toolkit.memory._setup import Run
from toolkit.memory._subject import Subject
from toolkit.memory._trace import Passage

_FLOAT32 = 4


class Strategy:
    reduces_by_layer = False
    """Gradients stay whole until their layer is done, or if they belong to none, until the end of the pass."""

    def __init__(self, subject: Subject, run: Run, passages: list[Passage]) -> None:
        self.subject = subject
        self.run = run
        self.passages = passages
        self.trained = [kind for passage in passages for kind in passage.trained][::-1]  # in the model's order
        self.trained_elements = sum(math.prod(kind.shape) for kind in self.trained)
        self.whole_gradients = sum(passage.gradient_bytes for passage in passages)
        self.whole_weights = subject.total(subject.parameter_bytes)

    def share(self, size: int) -> int:
        return -(-size // self.run.devices)

    def weights(self) -> int:
        return self.whole_weights

    def gradients(self) -> int:
        return self.whole_gradients

    def keeps_gradients(self) -> bool:
        """Whether a micro-batch can begin with the gradients in place."""
        return self.run.accumulation > 1

    def master_weights(self) -> int:
        return 0

    def optimized(self) -> list[GradientReady]:
        """The tensors that this device's optimizer updates."""
        return self.trained

    def in_passages(self) -> list[int]:
        """The workspace during each passage."""
        return [0] * len(self.passages)

    def after_backward(self) -> int:
        """The workspace as the last gradients are reduced."""
        return 0

    def in_optimizer(self) -> int:
        return 0

    def _layer_bytes(self) -> list[int]:
        """The whole weights of each passage's layer; 0 between layers."""
        layers = {passage.layer for passage in self.passages}
        sizes = {layer: 0 if layer is None else self.subject.parameter_bytes(layer) for layer in layers}
        return [sizes[passage.layer] for passage in self.passages]

    def _bytes_outside_layers(self) -> int:
        return self.whole_weights - self.subject.bytes_in_layers


class Ddp(Strategy):
    """Buckets hold a second copy of all gradients, unless `gradient_as_bucket_view` is set, as it is not by default."""

    def in_passages(self) -> list[int]:
        return [self.whole_gradients] * len(self.passages)

    def after_backward(self) -> int:
        return self.whole_gradients

    def in_optimizer(self) -> int:
        return self.whole_gradients


class Fsdp(Strategy):
    """`fully_shard` on each layer and on the root (torch/distributed/fsdp/_fully_shard/_fsdp_param_group.py).

    In mixed precision the shards are float32, and are gathered and reduced in 16 bits.
    """

    reduces_by_layer = True

    def _stored(self, size: int) -> int:
        return 2 * size if self.run.is_mixed else size

    def weights(self) -> int:
        packed = self.subject.packed_bytes
        return self.share(self._stored(self.whole_weights - packed) + packed)

    def gradients(self) -> int:
        return self.share(self._stored(self.whole_gradients))

    def optimized(self) -> list[GradientReady]:
        shards = []
        for shape, dtype in self.trained:
            rows, *rest = shape or (1,)
            shards.append(GradientReady((self.share(rows), *rest), torch.float32 if self.run.is_mixed else dtype))
        return shards

    def in_passages(self) -> list[int]:
        return list(self._gathered())

    def _gathered(self) -> Iterator[int]:
        root = self._bytes_outside_layers()  # gathered from the start of one pass to the end of the other
        last_layer = 0
        being_reduced = 0  # the input of a reduce-scatter is kept until the next one begins
        for passage, layer in zip(self.passages, self._layer_bytes(), strict=True):
            # Beside a layer's weights lies the buffer of an all-gather: its own, or in backward the next layer's.
            last_layer = layer or last_layer
            yield root + layer + last_layer + being_reduced
            if passage.backward and layer:
                being_reduced = passage.gradient_bytes

    def after_backward(self) -> int:
        root = sum(passage.gradient_bytes for passage in self.passages if passage.layer is None)
        # The root's gradients are copied into the input of the reduce-scatter, which on CPUs gloo copies once more.
        copies = 2 if self.run.device.is_cuda else 3
        to_be_added = self.share(self._stored(root)) if self.keeps_gradients() else 0
        return copies * root + to_be_added


class Zero1(Strategy):
    """DeepSpeed (deepspeed/runtime/zero/stage_1_and_2.py), with the buckets that transformers' "auto" gives it.

    The optimizer updates one flat float32 copy of this device's part of the weights, whatever the precision.
    """

    def master_weights(self) -> int:
        return _FLOAT32 * self.share(self.trained_elements)

    def optimized(self) -> list[GradientReady]:
        return [GradientReady((self.share(self.trained_elements),), torch.float32)]

    def bucket(self) -> int:
        """The square of the hidden size, in elements. A model with no config gets DeepSpeed's own default."""
        model = next(transformers_in(self.subject.model), None)
        width = None if model is None else getattr(model.config.get_text_config(), "hidden_size", None)
        elements: int = width**2 if width else 500_000_000
        dtype: torch.dtype = getattr(torch, self.run.compute_dtype)
        return elements * dtype.itemsize

    def in_passages(self) -> list[int]:
        return [self.bucket() if passage.backward else 0 for passage in self.passages]

    def after_backward(self) -> int:
        # A gradient too large for the bucket, as an embedding's is, is reduced by itself, through a copy.
        return self.bucket() + 2 * max(kind.size for kind in self.trained)

    def in_optimizer(self) -> int:
        # This device's gradients are flattened, and then widened to float32.
        flat = self.share(self.whole_gradients)
        return flat if flat == self.master_weights() else flat + self.master_weights()


class Zero2(Zero1):
    def gradients(self) -> int:
        return self.share(self.whole_gradients)

    def after_backward(self) -> int:
        to_be_added = self.gradients() if self.run.accumulation > 1 else 0
        return super().after_backward() + to_be_added


class Zero3(Zero1):
    """deepspeed/runtime/zero/stage3.py and partitioned_param_coordinator.py."""

    REUSE_DISTANCE = 10**9  # `stage3_max_reuse_distance`, in elements
    SUB_GROUP = 10**9  # `sub_group_size`: the elements that the optimizer takes at a time

    def weights(self) -> int:
        return self.share(self.whole_weights)

    def gradients(self) -> int:
        return self.share(self.whole_gradients)

    def keeps_gradients(self) -> bool:
        return True  # in a buffer that is allocated once

    def in_passages(self) -> list[int]:
        return [gathered + 2 * self.bucket() for gathered in self._gathered()]  # one bucket reduces, one prefetches

    def _gathered(self) -> Iterator[int]:
        """A weight stays gathered if the backward pass will need it within the reuse distance, there and back."""
        dtype: torch.dtype = getattr(torch, self.run.compute_dtype)
        most_kept = self.REUSE_DISTANCE // 2 * dtype.itemsize
        first_kept = max(0, self.whole_weights - most_kept)  # as a position in the model's bytes
        head = self.subject.largest_outside_layers
        position = self.whole_weights - self.subject.bytes_in_layers - head
        layers_seen = False
        for passage, layer in zip(self.passages, self._layer_bytes(), strict=True):
            layers_seen |= bool(layer)
            if not passage.backward:
                position += layer
            in_use = self.subject.largest_in_layers if layer else head
            kept = position - first_kept + (head if layers_seen and not layer else 0)
            yield max(in_use, kept)
            if passage.backward:
                position -= layer

    def in_optimizer(self) -> int:
        return self.bucket() + _FLOAT32 * min(self.SUB_GROUP, self.share(self.trained_elements))


STRATEGIES: dict[str | None, type[Strategy]] = {
    None: Strategy,
    "ddp": Ddp,
    "fsdp": Fsdp,
    "zero1": Zero1,
    "zero2": Zero2,
    "zero3": Zero3,
}
