"""Kernels that multiply matrices without calling an operator of torch's.

The attention functions of transformers are counted from their shapes, as the counter itself does for quantised layers.
Work that the compiler hides is traced. Of any other such kernel, all that can be said is that it is there.
"""

import contextlib
import functools
import re
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator

import torch
from torch import Tensor
from torch.nn import Module

from toolkit._backends.torch.autograd import is_custom, next_node_number, nodes_behind, number_of
from toolkit._backends.torch.compiler import GeneratedKernels, replays_cuda_graphs
from toolkit._backends.torch.dispatch import Function, Kwargs, tree_leaves
from toolkit._backends.transformers import attention_registry, foreign_attention
from toolkit._costs.counter import MatmulCounter
from toolkit._costs.experts import MoE
from toolkit._costs.formulas import attention, attention_backward
from toolkit._tracing.calls import Call
from toolkit._tracing.isolation.switches import original_of, replaced
from toolkit.errors import UnsupportedModelError
from toolkit.flops._count import FlopCount
from toolkit.flops._trace import trace_flops
from toolkit.flops._watching.batches import Sums
from toolkit.flops._watching.step import Account

_NAMES_OF_MATMULS = re.compile(r"attn|attention|flash|scan|delta_?rule|gemm|matmul|linear", re.IGNORECASE)
_FREE_TRACES = 8
_TRACING_BUDGET = 0.01  # the share of the run's time that further traces may take

Untimed = Callable[[], contextlib.AbstractContextManager[None]]
"""Makes a block whose time is no training time."""


class ForeignKernels:
    """Counts the calls of attention functions in which no operator runs, such as FlashAttention's."""

    def __init__(self, counter: MatmulCounter) -> None:
        self._counter = counter
        self._accounted_nodes: list[range] | None = []  # their numbers, until the graph has been searched
        self.has_foreign_attention = False
        self.clear()

    def clear(self) -> None:
        self.attention_calls = 0
        self.documents = Sums()  # the FLOPs of attention within documents, under True if they are the model's

    def watch_attention(self, model: Module, on_our_thread: Callable[[], bool], undo: contextlib.ExitStack) -> None:
        for name in foreign_attention(model):
            self.has_foreign_attention = True
            registry = attention_registry(name)
            if registry is not None:
                function = original_of(registry, name)
                if str(getattr(function, "__module__", "")).startswith("deepspeed"):
                    raise UnsupportedModelError(f"DeepSpeed's sequence parallelism hides the lengths that {name} sees")
                undo.enter_context(
                    replaced([(registry, name, functools.partial(self._attend, function))], on_our_thread)
                )

    def unaccounted_in(self, output: object) -> set[str]:
        """The names of the custom functions behind `output` that seem to multiply matrices, but were not counted."""
        accounted, self._accounted_nodes = self._accounted_nodes, None
        if accounted is None:  # one search is enough
            return set()
        names = set()
        for node in nodes_behind(tree_leaves(dict(output) if isinstance(output, dict) else output)):
            is_suspect = (
                is_custom(node) and _NAMES_OF_MATMULS.search(node.name()) and not self._counter.has_seen_inside(node)
            )
            if is_suspect and not any(number_of(node) in numbers for numbers in accounted):
                names.add(node.name().removesuffix("Backward"))
        return names

    def _attend(
        self,
        function: Function,
        module: Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *args: object,
        **kwargs: object,
    ) -> object:
        counter = self._counter
        matmuls, first_node = counter.count_on_this_thread(), next_node_number()
        result = function(module, query, key, value, *args, **kwargs)
        self.attention_calls += 1
        if self._accounted_nodes is not None and torch.is_grad_enabled():
            self._accounted_nodes.append(range(first_node, next_node_number()))
        if counter.is_counting and counter.count_on_this_thread() == matmuls:
            counter.guarded(lambda: self._declare(query, key, value, result[0], kwargs))
        return result

    def _declare(self, query: Tensor, key: Tensor, value: Tensor, output: Tensor, options: Kwargs) -> None:
        length = query.shape[-2] if query.shape[-2] == key.shape[-2] else 0
        edges = options.get("cu_seq_lens_q") if length else None  # where documents, or images, begin in a packed row
        lengths = None if edges is None else edges.diff().long()
        pairs = (
            None if lengths is None else (lengths * lengths.clamp(max=options.get("sliding_window") or length)).sum()
        )
        dense_pairs = len(query) * length**2

        def declare(flops: int, result: Tensor) -> None:
            matmul = self._counter.declare("attention", flops if pairs is None else 0, result, attended_length=length)
            if pairs is not None:
                self.documents.add(matmul.is_model and matmul.phase != "recompute", flops // dense_pairs * pairs)

        declare(attention(query, key, value), output)
        if output.requires_grad:
            output.register_hook(functools.partial(declare, attention_backward(output, query, key, value)))


class HiddenWork:
    """Whether a step's kernels can be counted, and if not, what its calls cost by `trace_flops`.

    The shapes of such runs seldom change, so each shape is traced once, and a batch is kept only until then.
    """

    def __init__(self, model: Module, counter: MatmulCounter, foreign: ForeignKernels, untimed: Untimed) -> None:
        self._model, self._counter, self._foreign, self._untimed = model, counter, foreign, untimed
        # These back ends have linear layers, or whole graphs, of their own.
        self._has_hidden_device = any(parameter.device.type in ("mps", "xla") for parameter in model.parameters())
        self.keeps_calls = self._has_hidden_device
        self._generated_kernels = GeneratedKernels()
        self._has_compiled_surplus: bool | None = None
        self._counts: dict[Hashable, FlopCount] = {}
        self._untraced: dict[Hashable, Call] = {}
        self._in_step: Counter[tuple[Hashable, int]] = Counter()
        self._started = time.perf_counter()
        self._seconds = 0.0

    def add(self, call: Call, text_length: int) -> None:
        key = (*call.kwargs, *(value.shape for value in tree_leaves(tuple(call)) if isinstance(value, Tensor)))
        self._in_step[key, text_length] += 1
        if key not in self._counts and len(self._untraced) <= _FREE_TRACES:
            self._untraced.setdefault(key, Call(call.args, dict(call.kwargs)))

    def clear(self) -> None:
        self._in_step.clear()
        self._untraced.clear()

    def is_hidden(self, moes: Iterable[MoE]) -> bool:
        # Other code in the process may be compiled too, such as generation, which says nothing of the training passes.
        is_compiled = self._counter.has_compiled_training
        if self._has_hidden_device or (is_compiled and (replays_cuda_graphs() or self._compiler_hides_surplus(moes))):
            return True
        if self._foreign.has_foreign_attention:
            return not self._foreign.attention_calls
        return is_compiled and self._generated_kernels.has_matmuls()

    def traced_flops(self, usual: dict[Account, int], shared_by: int) -> dict[Account, int]:
        """The FLOPs of the step's calls, on the device and in the dtype of the `usual` work, or else of the weights."""
        if not self._in_step:
            raise UnsupportedModelError("compiled kernels hide the work, and the model itself was not called")
        like = max(usual, key=usual.__getitem__) if usual else next(self._model.parameters())
        flops: Counter[Account] = Counter()
        for count, text_length, repeats in self._traces():
            attention_share = count.by_part.get("attention", 0) / max(count.forward, 1)
            for is_model, each in (True, count.forward + count.backward), (False, count.recompute + count.surplus):
                amount = repeats * each // shared_by
                in_attention = round(amount * attention_share)
                flops[Account(is_model, like.device, like.dtype, False, 0)] += amount - in_attention
                flops[Account(is_model, like.device, like.dtype, False, text_length)] += in_attention
        return flops

    def _compiler_hides_surplus(self, moes: Iterable[MoE]) -> bool:
        """Hooks do nothing in compiled code, so one trace says whether its MoE blocks have a surplus."""
        if self._has_compiled_surplus is None and self._in_step and any(moe.has_surplus is None for moe in moes):
            self._has_compiled_surplus = False
            with contextlib.suppress(UnsupportedModelError, torch.OutOfMemoryError):
                count, _, _ = next(self._traces())
                self._has_compiled_surplus = count.surplus > 0
        return bool(self._has_compiled_surplus)

    def _traces(self) -> Iterator[tuple[FlopCount, int, int]]:
        """For each shape of call in the step: its count, the length of its text, and how often it was made."""
        for (key, text_length), repeats in self._in_step.items():
            if key not in self._counts:
                start = time.perf_counter()
                is_spent = len(self._counts) >= _FREE_TRACES and self._seconds > _TRACING_BUDGET * (
                    start - self._started
                )
                if is_spent or key not in self._untraced:
                    raise UnsupportedModelError(
                        "compiled kernels hide the work, and there are too many shapes to trace"
                    )
                with self._untimed():
                    self._counts[key] = trace_flops(self._model, inputs=self._untraced[key])
                self._seconds += time.perf_counter() - start
            yield self._counts[key], text_length, repeats
