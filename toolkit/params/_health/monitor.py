"""Watching every step of a run. The files that import torch are imported when a monitor is made."""

from __future__ import annotations

import itertools
import math
import numbers
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Self

from toolkit._backends import deepspeed
from toolkit._backends.wrappers import optimizer_layers
from toolkit._base.arguments import check_factor, check_integer, check_number
from toolkit._base.imports import default_group, is_module
from toolkit._base.text import abridge, counted
from toolkit._learning import LEAST_UNTRAINED, no_gradient
from toolkit._names.patterns import fold
from toolkit.errors import NonFiniteError, NonFiniteGradientError, TrainingWarning
from toolkit.params._gradients import check_scaler, gradient_report
from toolkit.params._health.groups import groups_of
from toolkit.params._health.history import Spikes, largest_shares
from toolkit.params._statistics import measure, weight_of

if TYPE_CHECKING:
    from torch import Tensor
    from torch.amp import GradScaler
    from torch.distributed import ProcessGroup
    from torch.nn import Module
    from torch.optim import Optimizer

    from toolkit.params._health.reading import Reading


class GradientMonitor:
    """Stops a run at a non-finite gradient and names its cause; warns of spikes, and of weights that do not learn.

    >>> import torch
    >>> model = torch.nn.Linear(2, 1, bias=False)
    >>> with GradientMonitor(model) as monitor:
    ...     loss = model(torch.tensor([3.0, 4.0])).sum()
    ...     loss.backward()
    ...     monitor.check(loss)  # then optimizer.step()
    5.0

    Args:
        model: The outermost module: under FSDP or DeepSpeed, the wrapper. It is hooked until `close`.
        scaler: The run's `GradScaler`. With one, a step that overflows is skipped, and is no fault.
        spike: How many times its recent median a gradient norm must be for a warning.
        patience: How many steps in a row must change nothing for a warning.
        optimizer: With it, updates are judged too. One that Accelerate has prepared also says how the loss is scaled.
        group: The ranks that hold this model between them. By default, all ranks.
        other_optimizers: The model's other optimizers, as in a GAN. Parameters that only they hold are left out.

    Raises:
        TypeError: An argument is of the wrong type.
        ValueError: `spike` is not above 1, or `patience` is below 1.
    """

    def __init__(
        self,
        model: Module,
        *,
        scaler: GradScaler | None = None,
        spike: float = 10.0,
        patience: int = 20,
        optimizer: Optimizer | None = None,
        group: ProcessGroup | None = None,
        other_optimizers: Iterable[Optimizer] = (),
    ) -> None:
        if not is_module(model):
            raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}")
        check_scaler(scaler)
        others = list(other_optimizers)
        for other in others:
            if not hasattr(other, "param_groups"):
                raise TypeError(f"other_optimizers holds a {type(other).__name__}; expected a list of optimizers")
        self._spikes = Spikes(check_factor("spike", spike))
        self._patience = check_integer("patience", patience)
        from toolkit.params._health.batches import BatchLog
        from toolkit.params._health.clipping import SharingProbe
        from toolkit.params._health.probes import DeepSpeedProbe, Probe
        from toolkit.params._health.updates import Updates

        self._model = model
        self._subject = "one optimizer's part of the model" if others else "the model"
        self._group = group
        self._step = 0
        self._dead_steps = 0
        self._is_closed = False
        zero_optimizer = deepspeed.optimizer_of(model)
        if zero_optimizer is None and deepspeed.is_accelerate_wrapper(optimizer):
            zero_optimizer = optimizer_layers(optimizer)[1]
        self._uses_deepspeed = zero_optimizer is not None
        if self._uses_deepspeed:
            self._probe: Probe = DeepSpeedProbe(model, zero_optimizer)
        else:
            self._probe = SharingProbe(model, scaler or getattr(optimizer, "scaler", None), optimizer, others)
        self._batches = BatchLog(model)
        # DeepSpeed updates master weights of its own.
        self._updates = None if optimizer is None or self._uses_deepspeed else Updates(optimizer, self._patience)
        self._reading: Reading | None = None
        self._reached: set[str] = set()
        self._trained_steps = 0
        self._is_stalled = False  # whether some weights have been found not to move
        self._groups: tuple[list[str], dict[str, list[int]]] = [], {}  # with the names that they were made of

    def check(
        self,
        loss: Tensor | float | None = None,
        *,
        step: int | None = None,
        max_norm: float | None = None,
        in_median: bool = True,
    ) -> float:
        """Look at the gradients, once before each optimizer step, before or after clipping. A collective among ranks.

        Args:
            loss: The step's loss, for the messages. By default, the `"loss"` that the model returned, if any.
            step: The step's number, for the messages. By default, one more than the last, from 1.
            max_norm: Clip the model's gradients to this norm, in place of `clip_grad_norm_`. One read of the gradients
                then serves both. With a loss scaler, it may come before or after `unscale_`.
            in_median: Whether later spikes are measured against this step. Pass False if it has next to nothing to
                learn from, as when all rewards are equal.

        Returns:
            The gradient norm before clipping, without the loss scale. Any edit that shrinks a gradient counts as
            clipping; other edits are included. It is NaN or infinite in a step that the loss scaler will skip. Under
            DeepSpeed it is the root mean square of the norms of the step's batches on all ranks, which is above the
            norm that DeepSpeed logs.

        Raises:
            NonFiniteGradientError: A gradient is NaN or infinite, and no loss scaler will skip the step. Every rank
                raises. Its `module` names the culprit if running the batch again found one.
            TypeError: `loss` is neither a tensor nor a number.
            ValueError: The monitor has been closed, or `max_norm` is not above zero or is given under DeepSpeed.
        """
        import torch

        if self._is_closed:
            raise ValueError("this GradientMonitor has been closed; make a new one")
        if loss is not None and not isinstance(loss, (torch.Tensor, numbers.Real)):
            raise TypeError(f"loss is a {type(loss).__name__}; expected a tensor or a number, such as outputs.loss")
        if max_norm is not None:
            max_norm = check_number("max_norm", max_norm)
            if self._uses_deepspeed:
                raise ValueError("DeepSpeed does its own clipping: set gradient_clipping in its config, not max_norm=")
        self._probe.reads_late = max_norm is not None
        self._step = self._step + 1 if step is None else step
        losses = self._batches.losses() if loss is None else [loss if torch.is_tensor(loss) else torch.tensor(loss)]
        try:
            reading = self._reading = self._probe.read(losses, self._ranks())
            self._judge(reading, in_median)
        finally:
            self._batches.clear()
        if max_norm is not None and reading.norm > max_norm:
            self._probe.clip(reading.norm, max_norm)
        return reading.norm

    def to_log(self) -> dict[str, float]:
        """The figures of the last `check`, by name, for a logger. There are at most 33, at any depth.

        Returns:
            `grad_norm_before_clipping`; and for each group of parameters that differ only in their indices,
            `grad_norm/<group>` and, with `optimizer=`, `update_ratio/<group>`: the norm of a recent update over that
            of the weights, from a sample. Figures that are not finite are left out.
        """
        if self._reading is None:
            return {}
        squares = self._reading.before.tolist()
        figures = {"grad_norm_before_clipping": self._reading.norm}
        for group, positions in self._trained_groups(self._reading).items():
            figures[f"grad_norm/{group}"] = math.sqrt(sum(map(squares.__getitem__, positions)))
            if self._updates is not None and group in self._updates.ratios:
                figures[f"update_ratio/{group}"] = self._updates.ratios[group]
        return {name: value for name, value in figures.items() if math.isfinite(value)}

    def remember(self, function: Callable[..., object], *args: object) -> None:
        """Say that `function(*args)` is about to compute a loss of this step, and may be run again after a fault.

        That is needed only where the model itself is never called, or to search a loss that is computed outside it.
        From then on the model's own calls are no longer recorded.

        Args:
            function: Runs the forward pass, and returns the loss or a mapping with a `"loss"`.
            *args: Its arguments, such as the batch.
        """
        self._batches.detach()
        self._batches.has_own_loss = True
        self._batches.add(function, args, {})

    def close(self) -> None:
        """Remove the hooks, and let go of the batches."""
        was_never_asked = not (self._is_closed or self._reading) and self._probe.hooks.passes >= self._patience
        self._is_closed = True
        self._probe.close()
        self._batches.detach()
        self._batches.clear()
        if was_never_asked:
            passes = f"{self._probe.hooks.passes:,} backward passes"
            self._warn(
                f"the monitor saw {passes} and no step, so it has checked nothing. Step the optimizer that holds "
                f"{self._trainable_names()}; in a loop of your own, call check() before each step"
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _ranks(self) -> ProcessGroup | None:
        return self._group or default_group()

    def _trainable_names(self) -> str:
        return _listed([entry.name for entry in self._probe.entries if entry.tensor.requires_grad])

    def _judge(self, reading: Reading, in_median: bool) -> None:
        """All ranks have the same reading, so they agree on each further collective."""
        if not (math.isfinite(reading.norm_after) or self._probe.skips_overflows):
            self._raise_if_non_finite(reading)
        if 0 < reading.norm_after < math.inf and not reading.overflows:
            self._dead_steps = 0
            if 0 < reading.norm < math.inf and (spike := self._spikes.add(reading.norm, reading.tensors, in_median)):
                self._warn(f"at step {self._step}, {spike}. {largest_shares(reading.names, reading.before.tolist())}")
            for warning in filter(None, self._judge_learning(reading)):
                self._warn(f"at step {self._step}, {warning[0].lower()}{warning[1:].removesuffix('.')}")
            return
        if reading.ran_backward and not reading.reached.any():
            return  # the optimizer steps inside the backward pass, and leaves nothing to judge
        self._dead_steps += 1
        # In a run that has not begun to learn, the warning below says more.
        if reading.overflows and not self._probe.skips_overflows and self._spikes.add_overflow():
            self._warn(f"at step {self._step}, {_about_overflow(reading)}")
        if self._dead_steps == self._patience:
            steps, cause = counted(self._patience, "step"), self._cause_of_dead_step(reading)
            self._warn(f"at step {self._step}, {self._subject} has learnt nothing for {steps}: {cause}")

    def _judge_learning(self, reading: Reading) -> Iterator[str | None]:
        """In a step whose gradients are finite, and not all zero."""
        self._trained_steps += 1
        entries = self._probe.entries
        updates = self._updates
        if updates is not None:
            for warning in updates.step(entries, reading, self._trained_groups):
                self._is_stalled |= warning is not None
                yield warning
        if self._trained_steps <= self._patience:
            # What was frozen in any of these steps may have been meant to wait.
            is_frozen = [not entry.tensor.requires_grad for entry in entries]
            self._reached.update(itertools.compress(reading.names, (reading.before > 0) | is_frozen))
        if self._trained_steps == self._patience:
            # A layer that starts at zero, such as LoRA's, passes no gradient back until it has moved.
            if self._is_stalled or (updates is not None and updates.is_rate_zero):
                self._reached.update(itertools.compress(reading.names, reading.reached))
            held = set() if updates is None else updates.held()
            own = [entry for entry in entries if id(entry.tensor) in held] or entries  # others have other optimizers
            found = no_gradient({entry.name: entry.numel for entry in own if entry.tensor.requires_grad}, self._reached)
            yield found[1] if found and found[0] >= LEAST_UNTRAINED else None

    def _trained_groups(self, reading: Reading) -> dict[str, list[int]]:
        names = list(itertools.compress(reading.names, reading.reached))
        if names != self._groups[0]:
            positions = reading.reached.nonzero()[0].tolist()
            groups = groups_of(names, [self._probe.entries[position].numel for position in positions])
            self._groups = names, {name: [positions[index] for index in members] for name, members in groups.items()}
        return self._groups[1]

    def _raise_if_non_finite(self, reading: Reading) -> None:
        bad = _non_finite(reading.names, reading.after)
        if not self._uses_deepspeed:
            # A norm is infinite also when finite elements overflow it, so look at the elements.
            report = gradient_report(self._model, group=self._group)
            confirmed = {*report.nan, *report.inf}
            squares = zip(reading.names, reading.after, strict=True)
            bad = [name for name, square in squares if math.isnan(square) or name in confirmed]
        if not bad:
            return
        names = _non_finite(reading.names, reading.before)
        when = "before clipping" if names else "after reduction and clipping, which may have spread the fault"
        names = names or bad
        listed = f"the gradient of {counted(len(names), 'parameter')} was NaN or infinite {when}: {_listed(names)}"
        fault = self._find_fault()
        if isinstance(fault, NonFiniteError):
            sentences = [str(fault), _about_loss(reading.loss), _capitalised(listed)]
        else:
            sentences = [listed, _about_loss(reading.loss), _unnamed(fault)]
        if self._batches.used_float16() and (reading.loss is None or math.isfinite(reading.loss)):
            sentences.append("If a GradScaler is meant to skip this step, give it to the monitor as scaler=")
        sentences.append(self._about_weights())
        message = f"at step {self._step}, {'. '.join(filter(None, sentences))}"
        raise NonFiniteGradientError(message, module=fault.module if isinstance(fault, NonFiniteError) else None)

    def _about_weights(self) -> str:
        if self._uses_deepspeed:
            return (
                "Under Accelerate and the Trainer, DeepSpeed has already run its step, "
                "which may have changed the weights: resume from the last checkpoint"
            )
        weights = measure(self._probe.entries, weight_of, self._ranks())
        if all(weight is None or math.isfinite(weight.norm) for weight in weights):
            return "The optimizer has not stepped, so the weights are intact"
        return "Some weights were not finite before this step: resume from a checkpoint"

    def _cause_of_dead_step(self, reading: Reading) -> str:
        if not reading.reached.any():
            if not (names := self._trainable_names()):
                return "no parameter has a gradient, since none is trainable"
            return f"no gradient reaches {names}. Look for a detach() or a no_grad() between them and the loss"
        if self._probe.skips_overflows and not math.isfinite(reading.norm_after):
            fault = self._find_fault()
            sentences = [
                "the loss scaler skips every step, as the gradients are not finite",
                _about_loss(reading.loss),
                f"In the last step, {fault}" if isinstance(fault, NonFiniteError) else _unnamed(fault),
            ]
            return ". ".join(filter(None, sentences))
        if reading.overflows:
            return _about_overflow(reading)
        if reading.norm:
            return (
                f"the backward pass left a norm of {reading.norm:.4g}, but the gradients are zero or gone by now. "
                "Clipping does that with a limit of 0 or if the norm overflows their dtype, and so does zero_grad() "
                "before the step"
            )
        loss = "" if reading.loss is None else f" and the loss is {_kind_of(reading.loss)}"
        return (
            f"every gradient is zero{loss}. The usual causes are that every label is masked (-100), as by truncation; "
            "that all the answers to a prompt get the same reward, in reinforcement learning; or that the outputs are "
            "constant, as behind a dead ReLU, a clamp or a softmax over one class"
        )

    def _find_fault(self) -> NonFiniteError | str:
        if self._uses_deepspeed or self._probe.is_sharded:
            return "it is not safe to run a batch again under FSDP, DeepSpeed or tensor parallelism"
        return self._batches.find_fault(self._ranks())

    def _warn(self, message: str) -> None:
        group = self._ranks()
        if group is None or group.rank() == 0:
            warnings.warn(message, TrainingWarning, stacklevel=4)  # the caller of `check`


def _non_finite(names: list[str], squares: Iterable[float]) -> list[str]:
    return [name for name, square in zip(names, squares, strict=True) if not math.isfinite(square)]


def _about_overflow(reading: Reading) -> str:
    largest = reading.before.max()
    names = [name for name, square in zip(reading.names, reading.before, strict=True) if square >= largest]
    return (
        "the gradients are finite, but their norm overflows float32, so that clipping sets them all to zero. "
        f"The largest are in {_listed(names)}"
    )


def _listed(names: list[str]) -> str:
    """Last layers first, since a fault in the backward pass spreads from its module towards the first ones."""
    return abridge(fold(reversed(names)), 4)


def _capitalised(sentence: str) -> str:
    return sentence[0].upper() + sentence[1:]


def _kind_of(loss: float) -> str:
    if math.isfinite(loss):
        return "finite" if loss else "zero"
    return "NaN" if math.isnan(loss) else "infinite"


def _about_loss(loss: float | None) -> str | None:
    if loss is None:
        return None
    return "The loss was finite" if math.isfinite(loss) else f"The loss was already {_kind_of(loss)}"


def _unnamed(reason: str) -> str:
    if "remember(" in reason:
        return f"No module is named, because {reason}"
    return f"No module is named, because {reason}; toolkit.params.find_nonfinite searches a pass of your own"
