"""Running the user's step on a sandbox's copy, as often as the checks need."""

from __future__ import annotations

import contextlib
import inspect
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module, functional

from toolkit._backends.torch.autograd import in_custom_forward, running_node
from toolkit._backends.torch.dispatch import Args, Function, Kwargs, Operator, tree_leaves
from toolkit._backends.trainer import count_items, generate_once, set_accumulation, set_up_model
from toolkit._backends.wrappers import unwrapped
from toolkit._checking.report import NotCheckedError
from toolkit._tracing.calls import as_call
from toolkit._tracing.isolation.copies import Copier
from toolkit._tracing.isolation.sandbox import Sandbox
from toolkit._tracing.isolation.switches import Replacement, original_of, replaced
from toolkit._tracing.trainers.steps import ready_to_train
from toolkit._tracing.workload import Workload

if TYPE_CHECKING:
    from transformers import Trainer

_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}


class LoneSandbox(Sandbox):
    """Refuses collectives. Ranks may run the step unequally often, so one that waited for another could hang."""

    on_gather: Callable[[Tensor, int], None] | None = None  # (indices, size), as a hand-written loss picks its targets

    def dispatch(self, operator: Operator, args: Args, kwargs: Kwargs) -> object:
        if "c10d" in operator.namespace:
            raise NotCheckedError("the step talks to other ranks, and the checks never do; check it in one process")
        if operator is torch.ops.aten.gather.default and self.on_gather and args[0].is_floating_point():
            self.on_gather(args[2], args[0].size(args[1]) if args[0].ndim else 1)
        return super().dispatch(operator, args, kwargs)


class OutOfRange(NamedTuple):
    value: int
    size: int
    table: Tensor | None  # the embedding; None for a label
    batch: object


class CrossEntropy(NamedTuple):
    classes: int
    mean: float
    ignore_index: int


class Runner:
    """Ids and labels out of range are noted and replaced: on a GPU, one would end the process's CUDA context."""

    def __init__(self, workload: Workload, sandbox: LoneSandbox) -> None:
        self.workload = workload
        self.model = workload.model
        self.trainer: Trainer | None = None
        self.device = next(self.model.parameters(), torch.empty(0)).device
        self.out_of_range: list[OutOfRange] = []
        self.cross_entropies: list[CrossEntropy] = []  # of the latest pass
        self.on_embedding: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None  # (ids, table, output) -> output
        self._sandbox = sandbox
        self._batch: object = None
        sandbox.on_gather = self._before_gather

    @contextlib.contextmanager
    def ready(self) -> Iterator[None]:
        guards: list[Replacement] = [(functional, "embedding", self._embedding)]
        guards += [(functional, name, self._guarded_loss(name)) for name in ("cross_entropy", "nll_loss")]
        with contextlib.ExitStack() as stack:
            if (trainer := self.workload.trainer) is not None:
                dtype = _AUTOCAST.get(trainer.accelerator.mixed_precision) if trainer.accelerator.native_amp else None
                self.trainer = stack.enter_context(ready_to_train(trainer, self.workload.others(), self.device, dtype))
                set_up_model(self.trainer)
                generate_once(self.trainer)
            self.workload.set_training(True)
            vars(self.model)["train"] = lambda mode=True: self.model  # or a trainer would turn SyncBatchNorm on again
            with replaced(guards):
                yield

    def run(
        self, batch: object, backward: Callable[[Tensor], None] | None = None, among: Sequence[object] = ()
    ) -> float:
        """The loss of a micro-batch. `backward` is called in place of the loss's own.

        `among` is all the micro-batches of the trainer's optimizer step, if there are more than this one.
        """
        self._batch, self.cross_entropies = batch, []
        backward, losses = backward or self.backward, []

        def intercept(loss: Tensor, *args: Any, **kwargs: Any) -> None:
            if running_node() is not None or in_custom_forward():  # inside a kernel of the user's
                original_of(Tensor, "backward")(loss, *args, **kwargs)
            else:
                losses.append(float(loss.detach().sum()))
                backward(loss)

        with replaced([(Tensor, "backward", intercept)]):
            if self.trainer is None:
                loss = (self.workload.step or default_step)(self.model, self._own_copy(batch))
                if not losses:  # a step may call `backward` itself
                    _loss_in(loss).backward()
            else:
                trainer: Any = self.trainer
                set_accumulation(trainer, len(among) or 1)
                trainer.training_step(self.model, self._own_copy(batch), count_items(trainer, [*among] or [batch]))
        return sum(losses)

    def backward(self, loss: Tensor) -> None:
        if loss.requires_grad:
            self._sandbox.backward([loss])

    def seed(self, seed: int) -> None:
        """Restart the sandbox's own random numbers."""
        self._sandbox.randomness.restart(seed)
        random.seed(seed)
        np.random.seed(seed)

    def _own_copy(self, batch: object) -> Any:
        return Copier(lambda tensor: tensor.detach().to(self.device, copy=True))(batch)

    def _embedding(self, input: Tensor, weight: Tensor, *args: object, **kwargs: object) -> Tensor:
        output: Tensor = original_of(functional, "embedding")(
            self._in_range(input, len(weight), weight), weight, *args, **kwargs
        )
        return self.on_embedding(input, weight, output) if self.on_embedding and torch.is_grad_enabled() else output

    def _guarded_loss(self, name: str) -> Function:
        original = original_of(functional, name)
        signature = inspect.signature(original)

        def guarded(input: Tensor, target: Tensor, *args: object, **kwargs: object) -> Tensor:
            if target.is_floating_point() or input.ndim < 2:
                return original(input, target, *args, **kwargs)  # type: ignore[no-any-return]
            options = signature.bind(input, target, *args, **kwargs).arguments
            ignored = options.get("ignore_index", -100)
            target = self._in_range(target, input.shape[1], None, ignored)
            loss: Tensor = original(input, target, *args, **kwargs)
            count = 1 if options.get("reduction", "mean") == "mean" else max(1, int((target != ignored).sum()))
            self.cross_entropies.append(CrossEntropy(input.shape[1], float(loss.detach().sum()) / count, ignored))
            return loss

        return guarded

    def _before_gather(self, indices: Tensor, size: int) -> None:
        if self._in_range(indices, size, None) is not indices:
            raise NotCheckedError("a label is out of range")  # the backward pass would use it even if it were replaced

    def _in_range(self, ids: Tensor, size: int, table: Tensor | None, ignored: int = 0) -> Tensor:
        is_outside = ((ids < 0) | (ids >= size)) & (ids != ignored)
        if not is_outside.any():
            return ids
        self.out_of_range.append(OutOfRange(int(ids[is_outside].max()), size, table, self._batch))
        return ids.masked_fill(is_outside, 0)


@contextlib.contextmanager
def examples_apart() -> Iterator[None]:
    """A block without dropout, in which no gradient flows through batch norm's statistics. The mode stays training."""
    batch_norm, attention = (
        original_of(functional, "batch_norm"),
        original_of(functional, "scaled_dot_product_attention"),
    )

    def constant_statistics(
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> object:
        if training:
            statistics = torch.var_mean(input.detach(), [0, *range(2, input.ndim)], correction=0)
            running_var, running_mean = (value.to(input if weight is None else weight) for value in statistics)
        return batch_norm(input, running_mean, running_var, weight, bias, False, momentum, eps)

    def attention_without_dropout(*args: object, **kwargs: object) -> object:
        if len(args) > 4:
            return attention(*args[:4], 0.0, *args[5:], **kwargs)
        return attention(*args, **kwargs | {"dropout_p": 0.0})

    with replaced(
        [
            (functional, "batch_norm", constant_statistics),
            (functional, "dropout", lambda input, *_, **__: input),
            (functional, "scaled_dot_product_attention", attention_without_dropout),
        ]
    ):
        yield


def default_step(model: Module, batch: object) -> Tensor:
    call = as_call(batch)
    if not lacks_loss(model, batch):
        return _loss_in(model(*call.args, **call.kwargs))
    output, target = model(call.args[0]), call.args[1]
    if target.is_floating_point():
        return functional.mse_loss(output, target.view_as(output))
    if output.shape[:-1] == target.shape:
        output, target = output.flatten(0, -2), target.flatten()
    return functional.cross_entropy(output, target)


def lacks_loss(model: Module, batch: object) -> bool:
    """Whether the batch is (x, y), and the model takes x alone."""
    return len(as_call(batch).args) == 2 and len(inspect.signature(unwrapped(model).forward).parameters) == 1


def _loss_in(output: object) -> Tensor:
    named = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    for value in (named, *tree_leaves(output)):
        if isinstance(value, Tensor) and value.numel() == 1:
            return value
    raise NotCheckedError("the step returned no loss; pass step=, a function of (model, batch) that returns it")
