"""What the checks may ask about a run. Each answer is worked out once, or raises `NotCheckedError` with the reason."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module, Parameter

from toolkit._backends.torch.autograd import leaf_of, nodes_behind
from toolkit._backends.torch.dispatch import modes_suspended
from toolkit._backends.wrappers import optimizer_layers
from toolkit._base.imports import transformers_in
from toolkit._checking.data import Array, Data, Fields, extremes_of, fields_of
from toolkit._checking.observation import UNKNOWN, UNTRAINED, Observation, shift_between
from toolkit._checking.probe import Probe
from toolkit._checking.report import Finding, NotCheckedError
from toolkit._checking.rows import Row, Rule, documents_in, field_holding, find_rule, padding_in, rows_in
from toolkit._checking.runner import Runner, lacks_loss
from toolkit._checking.trial import Block, Group, sampling
from toolkit._checking.vocabulary import Vocabulary
from toolkit._inventory import inventory
from toolkit._tracing.trainers.data import loader_of
from toolkit._tracing.trainers.settings import read_trainer
from toolkit._tracing.trainers.steps import optimizer_of
from toolkit._tracing.workload import Step
from toolkit.errors import UnsupportedModelError

if TYPE_CHECKING:
    from torch.optim import Optimizer
    from transformers import PreTrainedTokenizerBase, Trainer

_T = TypeVar("_T")
_MOST_TRIES = 3  # batches, to find one in which something is trained
_MOST_EXTREMES = 5


@dataclass(frozen=True)
class Given:
    """The user's own objects, which are only read."""

    model: Module
    batches: Iterable[object] = ()
    step: Step | None = None
    trainer: Trainer | None = None
    optimizers: tuple[Optimizer, ...] = ()
    tokenizer: PreTrainedTokenizerBase | None = None
    max_rows: int | None = None
    device: str | None = None
    capacity: int | str | None = None


class Layout(NamedTuple):
    """How the observed batch's positions line up. Time-major arrays are transposed here."""

    targets: Array
    ids: Array | None  # the tokens at the same positions, if there is an output for each
    shift: int | None
    rule: Rule | None
    is_time_major: bool = False


def _once(function: Callable[[Run], _T]) -> functools.cached_property[_T]:
    """A cached property that remembers a failure too, so that a broken step is not run again by every check."""

    @functools.wraps(function)
    def remembering(run: Run) -> _T:
        if function.__name__ not in run.failures:
            try:
                return function(run)
            except Exception as error:
                run.failures[function.__name__] = reason_of(error)
        raise NotCheckedError(run.failures[function.__name__])

    return functools.cached_property(remembering)


def reason_of(error: Exception) -> str:
    if isinstance(error, NotCheckedError | UnsupportedModelError):
        return str(error)
    return f"trying it raised {type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}"


class Run:
    def __init__(self, given: Given, start: Callable[[], Runner]) -> None:
        self.given = given
        self.findings: dict[str, Finding] = {}  # so far
        self.notes: list[str] = []
        self.failures: dict[str, str] = {}
        self.blocks: dict[str, Block] = {}  # of the observed pass's gradients
        self.unregistered: set[Tensor] = set()  # parameters that the loss depends on, and that no model lists
        self._start = start

    @_once
    def runner(self) -> Runner:
        return self._start()

    @property
    def has_started(self) -> bool:
        return "runner" in vars(self)

    @_once
    def data(self) -> Data:
        trainer = self.given.trainer
        batches = self.given.batches if trainer is None else loader_of(trainer)
        data = Data(batches, self.given.max_rows, fingerprint=getattr(trainer, "eval_dataset", None) is not None)
        if not data.batches:
            raise NotCheckedError("the data has no batches")
        self.notes.append(data.described("training"))
        return data

    @_once
    def vocabulary(self) -> Vocabulary:
        matrices = (values for fields in self.data.fields[:100] for values in fields.values())
        return Vocabulary(self.given.tokenizer, self.given.model, matrices)

    @_once
    def observation(self) -> Observation:
        """Of an early batch, with padding or several documents if any has them."""
        runner = self.runner
        registered = set(runner.workload.parameters())

        def backward(loss: Tensor) -> None:
            leaves = {leaf for leaf in map(leaf_of, nodes_behind([loss])) if isinstance(leaf, Parameter)}
            self.unregistered = {leaf for leaf in leaves if leaf not in registered}
            runner.backward(loss)

        for batch in sorted(self.data.batches, key=self._is_plain)[:_MOST_TRIES]:
            with sampling(runner.model) as self.blocks:
                observation = Observation(runner, batch, backward)
            if (observation.targets != UNTRAINED).any():
                break
        if not (self.given.step or self.given.trainer) and lacks_loss(runner.model, batch):
            loss = "cross_entropy" if observation.cross_entropies else "mse_loss"
            self.notes.append(f"No step= was given, so the loss was taken to be {loss}(model(x), y).")
        return observation

    @_once
    def extreme_losses(self) -> list[tuple[object, float]]:
        """Each batch that goes beyond the observed one in some way, such as its largest id, with its loss."""
        seen = extremes_of(self.observation.batch)
        beyond = {id(batch): batch for key, (value, batch) in self.data.extremes.items() if value > seen.get(key, 0)}
        return [(batch, self.runner.run(batch, lambda _: None)) for batch in list(beyond.values())[:_MOST_EXTREMES]]

    @_once
    def fields(self) -> Fields:
        return fields_of(self.observation.batch)

    @_once
    def layout(self) -> Layout:
        seen = self.observation
        if seen.output is None:
            raise NotCheckedError("no gradient reaches a layer's output")
        pad = self.vocabulary.pad if seen.targets.shape[1] > 1 else None
        ignored = [*(entropy.ignore_index for entropy in seen.cross_entropies[:1]), pad]
        # Where nothing is masked, the labels equal the ids. Then they are the field that other batches mask.
        masked = {name for fields in self.data.fields for name, values in fields.items() if (values < 0).any()}
        fields = dict(sorted(self.fields.items(), key=lambda item: item[0] not in masked))
        rule = find_rule(fields, seen.targets, [value for value in ignored if value is not None])
        targets = seen.targets if rule is None else rule.targets(self.fields, seen.targets.shape[1])
        aligned = [tokens.ids for tokens in reversed(seen.tokens) if tokens.ids.shape == targets.shape]
        layouts = [Layout(targets, ids, shift_between(ids, targets), rule) for ids in aligned]
        layouts += [Layout(targets.T, ids.T, 1, None, True) for ids in aligned if shift_between(ids.T, targets.T) == 1]
        best = min(layouts, key=lambda layout: (layout.shift != 1, layout.shift is None), default=None)
        return best or Layout(targets, None, None, rule)

    @_once
    def inputs(self) -> list[Array]:
        """The token ids of each row or packed document, without padding."""
        if not self.is_observed:
            name = "input_ids" if "input_ids" in self.data.fields[0] else None
        else:
            name = next(
                filter(None, (field_holding(self.fields, tokens.ids) for tokens in self.observation.tokens)), None
            )
        if name is None:
            raise NotCheckedError("the batches hold no token ids")
        batches = [fields for fields in self.data.fields if name in fields]
        return [row.ids for fields in batches for row in rows_in(fields, name, fields[name], self.vocabulary)]

    @_once
    def rows(self) -> list[Row]:
        """What is trained in each row or packed document."""
        if not self.is_observed:
            rule, beside = self._conventional_rule()
        elif self.layout.rule is None:
            return self._observed_rows()
        else:
            rule, beside = self.layout.rule, self._field_beside(self.layout.rule)
        batches = [fields for fields in self.data.fields if rule.name in fields]
        if beside == rule.name and not self.predicts_tokens:  # classes, among which the pad id means nothing
            return [Row(labels, labels, 0) for fields in batches for labels in rule.labels(fields)]
        return [row for fields in batches for row in rows_in(fields, beside, rule.labels(fields), self.vocabulary)]

    @_once
    def predicts_tokens(self) -> bool:
        """Whether each position is trained on a later token of the same text."""
        if not self.is_observed:
            return any(model.can_generate() for model in transformers_in(self.given.model))
        return (self.layout.shift or 0) > 0

    @_once
    def probe(self) -> Probe:
        return Probe(self)

    @_once
    def optimizers(self) -> tuple[Module, list[Optimizer]]:
        """With the model that they belong to: the user's, or the copy for which a trainer has made one."""
        if self.given.optimizers:
            return self.given.model, list(self.given.optimizers)
        if self.given.trainer is None:
            raise NotCheckedError("no optimizer= was given")
        if self.given.trainer.is_deepspeed_enabled:
            raise NotCheckedError("DeepSpeed makes the optimizer when training starts")
        trainer = cast("Trainer", self.runner.trainer)
        if "optimizer" in read_trainer(self.given.trainer):  # making it would register the copy with bitsandbytes
            self.notes.append("torch's AdamW stood in for the optimizer from bitsandbytes.")
            return self.runner.model, [torch.optim.AdamW(self.runner.model.parameters(), trainer.args.learning_rate)]
        return self.runner.model, [optimizer_of(trainer)]

    @_once
    def groups(self) -> list[Group]:
        model, optimizers = self.optimizers
        with modes_suspended():
            names = {entry.tensor: entry.name for entry in inventory(model).parameters if entry.trainable}
        innermost: list[Any] = [optimizer_layers(optimizer)[-1] for optimizer in optimizers]
        return [
            Group(optimizer, group, [names[weight] for weight in group["params"] if weight in names])
            for optimizer in innermost
            for group in optimizer.param_groups
        ]

    def padding_of(self, ids: Array) -> Array:
        """Of tokens that the model looked up in the observed pass."""
        name = field_holding(self.fields, ids)
        fields = {key: values[:, : ids.shape[1]] for key, values in self.fields.items()}
        return padding_in(fields, name, ids, self.vocabulary)

    @functools.cached_property
    def is_observed(self) -> bool:
        """Whether the step ran, and a gradient reached a layer."""
        try:
            return self.observation.output is not None
        except NotCheckedError:
            return False

    def _field_beside(self, rule: Rule) -> str:
        """The field whose tokens the labels stand beside. Labels that are shifted already stand for themselves."""
        ids, shift = self.layout.ids, self.layout.shift
        beside = None if ids is None or (shift, rule.shift) == (1, 0) else field_holding(self.fields, ids)
        is_aligned = beside is not None and self.fields[beside].shape == self.fields[rule.name].shape
        return beside if beside and is_aligned else rule.name

    def _observed_rows(self) -> list[Row]:
        targets, ids, shift, _, _ = self.layout
        if ids is None or shift != 1 or not field_holding(self.fields, ids) or (targets == UNKNOWN).any():
            raise NotCheckedError("the loss has no class or token labels that could be found in the batch")
        self.notes.append("The step makes its own labels, so those of one batch alone were checked.")
        labels = np.pad(targets[:, :-1], [(0, 0), (1, 0)], constant_values=UNTRAINED)
        return list(rows_in(self.fields | {"input_ids": ids}, "input_ids", labels, self.vocabulary))

    def _conventional_rule(self) -> tuple[Rule, str]:
        """Where the step cannot run, a transformers model is taken to read its labels as they all do."""
        model, fields = next(transformers_in(self.given.model), None), self.data.fields[0]
        if model is None or "labels" not in fields:
            raise NotCheckedError(self.failures.get("observation", "no gradient reaches a layer's output"))
        self.notes.append("The step was not run, so the labels were read as transformers' models read them.")
        is_beside = "input_ids" in fields and fields["input_ids"].shape == fields["labels"].shape
        if model.config.is_encoder_decoder or not is_beside:
            return Rule("labels", 0), "labels"
        return Rule("labels", int(self.predicts_tokens)), "input_ids"

    def _is_plain(self, batch: object) -> bool:
        fields = fields_of(batch)
        return not any(
            padding_in(fields, name, ids, self.vocabulary).any() or documents_in(fields, ids.shape).any()
            for name, ids in fields.items()
            if ids.max() > 1
        )
