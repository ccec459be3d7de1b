"""What one device holds under each way of sharing the work.

The trace is that of one device with the whole model. A strategy says which part of the weights, gradients and optimizer
is kept here, and what it adds in order to communicate. The base class is a run on one device.
"""

from collections.abc import Iterator, Sequence
from typing import Protocol

from toolkit._runs.sizes import TensorSpec, Weights
from toolkit._runs.spec import RunSpec

_FLOAT32 = 4


class Segment(Protocol):
    """A part of the step: one layer's forward or backward pass, or what lies between layers."""

    @property
    def layer(self) -> str | None: ...
    @property
    def backward(self) -> bool: ...
    @property
    def gradients(self) -> tuple[TensorSpec, ...]: ...
    @property
    def gradient_bytes(self) -> int: ...


class Strategy:
    reduces_by_layer = False
    """Gradients stay whole until their layer is done, or if they belong to none, until the end of the pass."""

    def __init__(self, run: RunSpec, sizes: Weights, segments: Sequence[Segment]) -> None:
        self.run = run
        self.sizes = sizes
        self.segments = segments
        self.trained = [spec for segment in segments for spec in segment.gradients][::-1]  # in the model's order
        self.trained_elements = sum(spec.numel for spec in self.trained)
        self.whole_gradients = sum(segment.gradient_bytes for segment in segments)
        self.whole_weights = sizes.total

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

    def optimized(self) -> list[TensorSpec]:
        """The tensors that this device's optimizer updates."""
        return self.trained

    def in_segments(self) -> list[int]:
        """The workspace during each segment."""
        return [0] * len(self.segments)

    def after_backward(self) -> int:
        """The workspace as the last gradients are reduced."""
        return 0

    def in_optimizer(self) -> int:
        return 0

    def _layer_bytes(self) -> list[int]:
        """The whole weights of each segment's layer; 0 between layers."""
        return [0 if segment.layer is None else self.sizes.by_layer[segment.layer] for segment in self.segments]

    def _bytes_outside_layers(self) -> int:
        return self.whole_weights - self.sizes.in_layers


class Ddp(Strategy):
    """Buckets hold a second copy of all gradients, unless `gradient_as_bucket_view` is set, as it is not by default."""

    def in_segments(self) -> list[int]:
        return [self.whole_gradients] * len(self.segments)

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
        packed = self.sizes.quantised
        return self.share(self._stored(self.whole_weights - packed) + packed)

    def gradients(self) -> int:
        return self.share(self._stored(self.whole_gradients))

    def optimized(self) -> list[TensorSpec]:
        shards = []
        for spec in self.trained:
            rows, *rest = spec.shape or (1,)
            shape = (self.share(rows), *rest)
            shards.append(TensorSpec(shape, "float32", _FLOAT32) if self.run.is_mixed else spec._replace(shape=shape))
        return shards

    def in_segments(self) -> list[int]:
        return list(self._gathered())

    def _gathered(self) -> Iterator[int]:
        root = self._bytes_outside_layers()  # gathered from the start of one pass to the end of the other
        last_layer = 0
        being_reduced = 0  # the input of a reduce-scatter is kept until the next one begins
        for segment, layer in zip(self.segments, self._layer_bytes(), strict=True):
            # Beside a layer's weights lies the buffer of an all-gather: its own, or in backward the next layer's.
            last_layer = layer or last_layer
            yield root + layer + last_layer + being_reduced
            if segment.backward and layer:
                being_reduced = segment.gradient_bytes

    def after_backward(self) -> int:
        root = sum(segment.gradient_bytes for segment in self.segments if segment.layer is None)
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

    def optimized(self) -> list[TensorSpec]:
        return [TensorSpec((self.share(self.trained_elements),), "float32", _FLOAT32)]

    def bucket(self) -> int:
        """The square of the hidden size, in elements. A model with no config gets DeepSpeed's own default."""
        width = self.sizes.hidden_size
        return (width**2 if width else 500_000_000) * self.run.compute_itemsize

    def in_segments(self) -> list[int]:
        return [self.bucket() if segment.backward else 0 for segment in self.segments]

    def after_backward(self) -> int:
        # A gradient too large for the bucket, as an embedding's is, is reduced by itself, through a copy.
        return self.bucket() + 2 * max(spec.nbytes for spec in self.trained)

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

    def in_segments(self) -> list[int]:
        return [gathered + 2 * self.bucket() for gathered in self._gathered()]  # one bucket reduces, one prefetches

    def _gathered(self) -> Iterator[int]:
        """A weight stays gathered if the backward pass will need it within the reuse distance, there and back."""
        most_kept = self.REUSE_DISTANCE // 2 * self.run.compute_itemsize
        first_kept = max(0, self.whole_weights - most_kept)  # as a position in the model's bytes
        head = self.sizes.largest_outside_layers
        position = self.whole_weights - self.sizes.in_layers - head
        layers_seen = False
        for segment, layer in zip(self.segments, self._layer_bytes(), strict=True):
            layers_seen |= bool(layer)
            if not segment.backward:
                position += layer
            in_use = self.sizes.largest_in_layers if layer else head
            kept = position - first_kept + (head if layers_seen and not layer else 0)
            yield max(in_use, kept)
            if segment.backward:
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
