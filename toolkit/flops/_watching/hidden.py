"""Kernels that multiply matrices without calling an operator of torch's.

The attention functions of transformers are counted from their shapes, as the counter itself does for quantised layers.
Work that the compiler hides is traced. Of any other such kernel, all that can be said is that it is there.
"""

import contextlib
import functools
import re
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator

import torch
from torch import Tensor
from torch.nn import Module

from toolkit._backends.torch.autograd import is_custom, next_node_number, nodes_behind, number_of
from toolkit._backends.torch.dispatch import Function, Kwargs, tree_leaves
from toolkit._backends.transformers import attention_registry, foreign_attention
from toolkit._costs.counter import MatmulCounter
from toolkit._costs.formulas import attention, attention_backward
from toolkit._tracing.calls import Call
from toolkit._tracing.isolation.switches import original_of, replaced
from toolkit.errors import UnsupportedModelError
from toolkit.flops._count import FlopCount
from toolkit.flops._trace import trace_flops
from toolkit.flops._watching.batches import Sums

_NAMES_OF_MATMULS = re.compile(r"attn|attention|flash|scan|delta_?rule|gemm|matmul|linear", re.IGNORECASE)
_FREE_TRACES = 8
_TRACING_BUDGET = 0.01  # the share of the run's time that further traces may take


class ForeignKernels:
    """Counts the calls of attention functions in which no operator runs, such as FlashAttention's."""

    def __init__(self, counter: MatmulCounter) -> None:
        self._counter = counter
        self.accounted_nodes: list[range] | None = []  # their numbers; kept only until the graph has been searched
        self.has_foreign_attention = False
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
        accounted, self.accounted_nodes = self.accounted_nodes or [], None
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
        try:
            self.attention_calls += 1
            if self.accounted_nodes is not None and torch.is_grad_enabled():
                self.accounted_nodes.append(range(first_node, next_node_number()))
            if counter.is_counting and counter.count_on_this_thread() == matmuls:
                self._declare(query, key, value, result[0], kwargs)
        except Exception as error:  # no fault in counting may end the run
            counter.failure = error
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


class TracedCalls:
    """What a step's calls cost by `trace_flops`, for runs whose compiled kernels cannot be counted.

    Their shapes seldom change, so each shape is traced once, and a batch is kept only until then.
    """

    def __init__(self, model: Module) -> None:
        self._model = model
        self._counts: dict[Hashable, FlopCount] = {}
        self._untraced: dict[Hashable, Call] = {}
        self._in_step: Counter[tuple[Hashable, int]] = Counter()
        self._started = time.perf_counter()
        self._seconds = 0.0

    def __bool__(self) -> bool:
        return bool(self._in_step)

    def add(self, call: Call, text_length: int) -> None:
        key = (*call.kwargs, *(value.shape for value in tree_leaves(tuple(call)) if isinstance(value, Tensor)))
        self._in_step[key, text_length] += 1
        if key not in self._counts and len(self._untraced) <= _FREE_TRACES:
            self._untraced.setdefault(key, Call(call.args, dict(call.kwargs)))

    def clear(self) -> None:
        self._in_step.clear()
        self._untraced.clear()

    def counts(self) -> Iterator[tuple[FlopCount, int, int]]:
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
                self._counts[key] = trace_flops(self._model, inputs=self._untraced[key])
                self._seconds += time.perf_counter() - start
            yield self._counts[key], text_length, repeats
