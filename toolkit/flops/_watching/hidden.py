"""Kernels that multiply matrices without calling an operator of torch's.

Quantised linear layers and the attention functions of transformers are counted from their shapes. Work that the
compiler hides is traced. Of any other such kernel, all that can be said is that it is there.
"""

import contextlib
import re
import time
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from toolkit._backends.torch.dispatch import tree_leaves
from toolkit._backends.torch.kernels import is_custom, next_node_number, nodes_behind, number_of
from toolkit._backends.transformers_attention import (
    AttentionFunction,
    attention_function,
    attention_replaced,
    foreign_attention,
)
from toolkit._tracing.calls import Call
from toolkit.errors import UnsupportedModelError
from toolkit.flops._count import FlopCount
from toolkit.flops._formulas import attention, attention_backward
from toolkit.flops._trace import trace_flops
from toolkit.flops._watching.batches import Sums
from toolkit.flops._watching.products import Products

_NAMES_OF_PRODUCTS = re.compile(r"attn|attention|flash|scan|delta_?rule|gemm|matmul|linear", re.IGNORECASE)
_FREE_TRACES = 8
_TRACING_BUDGET = 0.01  # the share of the run's time that further traces may take


class ForeignKernels:
    """Books the work of attention functions and quantised layers in which no operator was heard."""

    def __init__(self, products: Products) -> None:
        self._products = products
        self._before: dict[int, tuple[int, int]] = {}  # by the id of a layer that is running
        self.accounted_nodes: list[range] | None = []  # their numbers; kept only until the graph has been searched
        self.has_foreign_attention = False
        self.attention_calls = 0
        self.documents = Sums()  # the FLOPs of attention within documents, under True if they are the model's

    def watch_attention(self, model: Module, stack: contextlib.ExitStack) -> None:
        for name in foreign_attention(model):
            self.has_foreign_attention = True
            function = attention_function(name)
            if str(getattr(function, "__module__", "")).startswith("deepspeed"):
                raise UnsupportedModelError(f"DeepSpeed's sequence parallelism hides the lengths that {name} sees")
            if function is not None:
                stack.enter_context(attention_replaced(name, self._counting(function)))

    def begin_linear(self, layer: Module, args: Any, kwargs: Any) -> None:
        if not torch.compiler.is_compiling():
            self._before[id(layer)] = self._mark()

    def end_linear(self, layer: Any, args: Any, kwargs: Any, output: Any) -> None:
        if torch.compiler.is_compiling():
            return
        before = self._before.pop(id(layer), None)
        if before is not None and isinstance(output, Tensor) and self._heard_nothing_since(before):
            self._products.add(
                2 * layer.in_features * output.numel(), output, is_model=self._products.is_models_forward(output)
            )

    def unaccounted_in(self, output: Any) -> set[str]:
        """The names of the custom functions behind `output` that seem to multiply matrices, but were not heard to."""
        accounted, self.accounted_nodes = self.accounted_nodes or [], None
        values = tree_leaves(dict(output) if isinstance(output, dict) else output)
        names = set()
        for node in nodes_behind(values, first_number=0):
            if is_custom(node) and _NAMES_OF_PRODUCTS.search(node.name()):
                number = number_of(node)
                if number not in self._products.functions and not any(number in numbers for numbers in accounted):
                    names.add(node.name().removesuffix("Backward"))
        return names

    def _mark(self) -> tuple[int, int]:
        return self._products.this_thread().products, next_node_number()

    def _heard_nothing_since(self, mark: tuple[int, int]) -> bool:
        products, first_node = mark
        if self.accounted_nodes is not None and torch.is_grad_enabled():
            self.accounted_nodes.append(range(first_node, next_node_number()))
        return self._products.is_counting and self._products.this_thread().products == products

    def _counting(self, function: AttentionFunction) -> AttentionFunction:
        def counted(module: Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return function(module, query, key, value, *args, **kwargs)
            before = self._mark()
            result = function(module, query, key, value, *args, **kwargs)
            try:
                self.attention_calls += 1
                if self._heard_nothing_since(before):
                    self._book_attention(query, key, value, result[0], kwargs.get("cu_seq_lens_q"))
            except Exception as error:  # no fault in counting may end the run
                self._products.failure = error
            return result

        return counted

    def _book_attention(self, query: Tensor, key: Tensor, value: Tensor, output: Tensor, edges: Tensor | None) -> None:
        """`edges` are the positions at which documents, or images, begin and end in a packed row."""
        length = query.shape[-2] if query.shape[-2] == key.shape[-2] else 0
        operand = query.new_empty(0)  # has the dtype and device, and holds no memory until the backward pass
        pairs = None if edges is None or not length else edges.diff().long().square().sum()
        dense_pairs = len(query) * length**2

        def book(flops: int, *, is_model: bool) -> None:
            if pairs is None:
                self._products.add(flops, operand, is_model=is_model, attended_length=length)
            else:
                self._products.add(0, operand, is_model=is_model)
                self.documents.add(is_model, flops // dense_pairs * pairs)

        book(attention(query, key, value), is_model=self._products.is_models_forward(output))
        if output.requires_grad:
            backward = attention_backward(output, query, key, value)
            output.register_hook(lambda _: book(backward, is_model=True))


class Traces:
    """What calls cost by `trace_flops`, for runs whose compiled kernels cannot be heard. Their shapes seldom change."""

    def __init__(self) -> None:
        self._counts: dict[Hashable, FlopCount] = {}
        self._started = time.perf_counter()
        self._seconds = 0.0

    def count_of(
        self, model: Module, call: Call, unwatched: Callable[[], contextlib.AbstractContextManager[None]]
    ) -> FlopCount:
        key = (*call.kwargs, *_shapes_in(tree_leaves(tuple(call))))
        if key not in self._counts:
            start = time.perf_counter()
            if len(self._counts) >= _FREE_TRACES and self._seconds > _TRACING_BUDGET * (start - self._started):
                raise UnsupportedModelError("compiled kernels hide the work, and there are too many shapes to trace")
            with unwatched():
                self._counts[key] = trace_flops(model, inputs=call)
            self._seconds += time.perf_counter() - start
        return self._counts[key]


def _shapes_in(values: Iterable[Any]) -> list[torch.Size]:
    return [value.shape for value in values if isinstance(value, Tensor)]
