"""What one device holds under each way of sharing the work.

The trace is that of one device with the whole model. A strategy says which part of the weights, gradients and optimizer
is kept here, and what it adds in order to communicate. The base class is a run on one device.
"""

from collections.abc import Iterator, Sequence
from typing import Protocol

from toolkit._runs.parallel_settings import DEEPSPEED_BUCKET
from toolkit._runs.sizes import Stage, TensorSpec, Weights
from toolkit._runs.spec import RunSpec

_FLOAT32 = 4


class Segment(Protocol):
    """A part of the step: one layer's forward or backward pass, or what lies between layers."""

    @property
    def layer(self) -> str | None: ...
    @property
    def stage(self) -> Stage: ...
    @property
    def backward(self) -> bool: ...
    @property
    def gradients(self) -> tuple[TensorSpec, ...]: ...
    @property
    def gradient_bytes(self) -> int: ...


class Strategy:
    offloads_gradients = False
    """Whether gradients follow the optimizer to the host, as soon as they are reduced."""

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

    def reduced_after(self) -> list[int] | None:
        """The bytes of whole gradients that are reduced as each segment ends; None if each is as it is made."""
        return None

    def idle_gradients(self) -> int:
        """What stays of the gradients between two steps."""
        return 0

    def unreduced_gradients(self) -> int:
        """What a micro-batch leaves beside `gradients()`, because only the last of a step communicates."""
        return 0

    def master_weights(self) -> int:
        return 0

    def copies_on_host(self) -> int:
        """What an offloaded optimizer needs beside its state: the weights that it updates, and their gradients."""
        return 2 * self.whole_gradients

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

    In mixed precision the shards of trained weights are float32, and are gathered and reduced in 16 bits. Accelerate
    (accelerate/utils/fsdp_utils.py) also makes units of an untied embedding and head, which the root otherwise holds.
    """

    offloads_gradients = True

    def _stored(self, size: int) -> int:
        return 2 * size if self.run.is_mixed else size

    def _unsharded(self) -> int:
        """FSDP2 leaves 4-bit weights whole unless they are stored as floats, and their scales in any case."""
        packed = self.sizes.quantised
        scales = packed // (32 if self.run.double_quantises else 9)
        return packed if self.run.shards_quantised is False else scales

    def weights(self) -> int:
        return self.share(self.sizes.stored - self._unsharded()) + self._unsharded()

    def gradients(self) -> int:
        return self.share(self._stored(self.whole_gradients))

    def unreduced_gradients(self) -> int:
        return self.whole_gradients if self.run.accumulation > 1 and not self.run.syncs_each_batch else 0

    def keeps_gradients(self) -> bool:
        return self.run.accumulation > 1 and self.run.syncs_each_batch

    def reduced_after(self) -> list[int]:
        return [segment.gradient_bytes if segment.layer or self._own_unit() else 0 for segment in self.segments]

    def copies_on_host(self) -> int:
        return self.gradients()

    def optimized(self) -> list[TensorSpec]:
        shards = []
        for spec in self.trained:
            rows, *rest = spec.shape or (1,)
            shape = (self.share(rows), *rest)
            shards.append(TensorSpec(shape, "float32", _FLOAT32) if self.run.is_mixed else spec._replace(shape=shape))
        return shards

    def in_segments(self) -> list[int]:
        return list(self._gathered())

    def _own_unit(self) -> int:
        """The bytes of the embedding, if it is gathered only while it runs."""
        return self.sizes.untied_tables if self.run.uses_trainer else 0

    def _gathered(self) -> Iterator[int]:
        root = self._bytes_outside_layers() - 2 * self._own_unit()  # from the start of one pass to the end of the other
        last_unit = 0
        being_reduced = 0  # the input of a reduce-scatter is kept until the next one begins
        kept: dict[str | None, int] = {}  # the layers that wait, gathered, for their backward pass
        for segment, layer in zip(self.segments, self._layer_bytes(), strict=True):
            if self.run.shards_quantised is False:
                layer -= layer * self.sizes.quantised // self.sizes.in_layers
            kept.pop(segment.layer, None)
            being_reduced *= segment.backward
            # Beside a unit's weights lies the buffer of an all-gather: its own, or in backward the next unit's.
            unit = layer or self._own_unit()
            last_unit = (layer if segment.backward else unit) or last_unit
            yield root + unit + last_unit + being_reduced + sum(kept.values())
            if segment.backward and (layer or (self._own_unit() and segment.gradient_bytes)):
                being_reduced = segment.gradient_bytes
            elif not (segment.backward or self.run.reshards):
                kept[segment.layer] = layer

    def after_backward(self) -> int:
        outside = [segment.gradient_bytes for segment in self.segments if segment.layer is None]
        last_unit = max(outside, default=0) if self._own_unit() else sum(outside)
        # Its gradients are copied into the input of the reduce-scatter, which on CPUs gloo copies once more.
        copies = 2 if self.run.device.is_cuda else 3
        to_be_added = self.share(self._stored(last_unit)) if self.keeps_gradients() else 0
        return copies * last_unit + to_be_added


class Zero1(Strategy):
    """DeepSpeed (deepspeed/runtime/zero/stage_1_and_2.py), by default with the buckets of transformers' "auto".

    The optimizer updates one flat float32 copy of this device's part of the weights, whatever the precision.
    """

    def master_weights(self) -> int:
        return _FLOAT32 * self.share(self.trained_elements)

    def optimized(self) -> list[TensorSpec]:
        return [TensorSpec((self.share(self.trained_elements),), "float32", _FLOAT32)]

    def copies_on_host(self) -> int:
        return self.master_weights()  # the gradients, in float32

    def bucket(self) -> int:
        """For "auto", the square of the hidden size. A model with no config gets DeepSpeed's own default."""
        width = self.sizes.hidden_size
        return (self.run.bucket or (width**2 if width else DEEPSPEED_BUCKET)) * self.run.compute_itemsize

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
    offloads_gradients = True

    def gradients(self) -> int:
        return self.share(self.whole_gradients)

    def after_backward(self) -> int:
        to_be_added = self.gradients() if self.run.accumulation > 1 else 0
        return super().after_backward() + to_be_added


class Zero3(Zero1):
    """deepspeed/runtime/zero/stage3.py and partitioned_param_coordinator.py."""

    offloads_gradients = True
    REUSE_DISTANCE = 10**9  # `stage3_max_reuse_distance`, in elements
    PREFETCH = 50_000_000  # `stage3_prefetch_bucket_size`, unless the buckets are "auto"
    SUB_GROUP = 10**9  # `sub_group_size`: the elements that the optimizer takes at a time

    def weights(self) -> int:
        return self.share(self.whole_weights)

    def gradients(self) -> int:
        return self.share(self.whole_gradients)

    def keeps_gradients(self) -> bool:
        return True  # in a buffer that is allocated once

    def idle_gradients(self) -> int:
        return self.gradients()

    def in_segments(self) -> list[int]:
        prefetched = min(self.bucket(), self.PREFETCH * self.run.compute_itemsize) if self.run.bucket else self.bucket()
        return [gathered + self.bucket() + prefetched for gathered in self._gathered()]

    def _gathered(self) -> Iterator[int]:
        """A weight stays gathered if the backward pass will need it within the reuse distance, there and back."""
        most_kept = self.REUSE_DISTANCE // 2 * self.run.compute_itemsize
        first_kept = max(0, self.whole_weights - most_kept)  # as a position in the model's bytes
        head = self.sizes.largest_outside_layers
        position = self.whole_weights - self.sizes.in_layers - head
        layers_seen = False
        for segment, layer in zip(self.segments, self._layer_bytes(), strict=True):
            layers_seen |= bool(layer)
            if segment.stage == "forward":
                position = min(position + layer, self.whole_weights)
            in_use = self.sizes.largest_in_layers if layer else head
            kept = position - first_kept + (head if layers_seen and not layer else 0)
            yield self.whole_weights if segment.stage == "generation" else max(in_use, kept)  # trl gathers all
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
