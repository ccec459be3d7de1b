"""The dispatch mode that notes each operator of a step, with its module, its cost and its memory."""

import contextlib
import functools
from collections.abc import Collection, Iterator

import torch
from torch import Tensor
from torch.nn import Module

from toolkit._backends.torch.autograd import next_node_number, number_of, running_node
from toolkit._backends.torch.dispatch import (
    Args,
    DispatchMode,
    Kwargs,
    Operator,
    modes_suspended,
    schema_of,
    tensors_in,
    torch_flop_formulas,
)
from toolkit._backends.wrappers import modules_by_prefix
from toolkit._base.dtype_names import dtype_name
from toolkit._costs.counter import UNKNOWN_KERNEL, Matmul, MatmulCounter
from toolkit._costs.experts import moes_in
from toolkit._costs.formulas import FORMULAS
from toolkit._costs.parts import part_of_operator, parts_of_modules
from toolkit._runs.sizes import Stage, TensorSpec
from toolkit._tracing.allocations import Allocations
from toolkit._tracing.folding import LayerPass, LayerSkipper, Recording, unfold
from toolkit._tracing.trace import OpRecord, Trace
from toolkit._tracing.uncounted import Uncounted


class Recorder(DispatchMode):
    """Records one step of a model's copy, which it changes.

    `shared` are the layers that fill several places, and `packed` the names of the modules with quantised weights.
    """

    def __init__(self, model: Module, *, shared: Collection[Module] = (), packed: Collection[str] = ()) -> None:
        self._model = model
        self._modules = [(prefix.removesuffix("."), module) for prefix, module in modules_by_prefix(model)]
        self._names = {module: name for name, module in reversed(self._modules)}
        self._allocations = Allocations()
        self._recordings = [Recording(None, "forward", events=self._allocations.events)]
        self._matmuls: list[tuple[list[OpRecord], int, Module, Matmul]] = []  # each with the place of its record
        self._module_of_node: dict[int, Module] = {}
        self._completed: set[int] = set()
        self._uncounted = Uncounted(model, [module for name, module in self._modules if name in packed])
        self._skipper = LayerSkipper(model, shared, self._begin_layer)

        formulas = {**torch_flop_formulas(), **FORMULAS}
        self._counter = MatmulCounter(model, formulas=formulas, on_declared=self._note_declared)
        for moe in moes_in(model):
            self._counter.add_moe(moe)
        self._hooks = contextlib.ExitStack()
        for module in self._names:
            self._counter.stack.watch(module, self._hooks)
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.register_hook(self._mark_gradient)
                parameter.register_post_accumulate_grad_hook(self._complete_gradient)

    def end_layers(self) -> None:
        """Say that what is freed from here on is not the last layer's doing."""
        self._begin_layer(None)
        self._direct_events()

    @contextlib.contextmanager
    def stage(self, stage: Stage) -> Iterator[None]:
        """A block that is no part of the forward pass. Generation and evaluation include all that they call."""
        outer = self._recordings[-1].stage
        self._begin_stage(stage if outer == "forward" else outer)
        yield
        self._begin_stage(outer)

    def is_inside_a_model(self) -> bool:
        return bool(self._counter.stack.calls)

    def _begin_stage(self, stage: Stage) -> None:
        self._skipper.in_backward = stage == "backward"
        self._recordings.append(Recording(None, stage))
        self._direct_events()

    def finish(self) -> Trace:
        self._skipper.check_passes()
        self._allocations.close()
        self._hooks.close()
        if self._counter.failure is not None:
            raise self._counter.failure
        with modes_suspended():
            parts = parts_of_modules(self._model)
        uncounted = self._uncounted.among(self._counter.called)
        for operators, position, module, matmul in self._matmuls:
            if matmul.operator == UNKNOWN_KERNEL and not matmul.is_void:
                uncounted.add(module)
            flops, part = 0 if matmul.is_void else matmul.flops, part_of_operator(matmul.operator, parts[module])
            operators[position] = operators[position]._replace(flops=flops, surplus=flops and matmul.surplus, part=part)
        return Trace(
            segments=unfold(self._recordings, self._skipper.calls),
            modules=tuple(dict.fromkeys(name for name, _ in self._modules)),
            uncounted=tuple(dict.fromkeys(name for name, module in self._modules if module in uncounted)),
        )

    def dispatch(self, operator: Operator, args: Args, kwargs: Kwargs) -> object:
        self._allocations.note_operator(None, [], [])
        result = operator(*args, **kwargs)
        schema = schema_of(operator)
        inputs, outputs = tensors_in((*args, *kwargs.values())), tensors_in([result])
        module = self._running_module()
        matmul = None if schema.is_view else self._counter.on_operator(schema.name, args, result)
        is_backward = self._recordings[-1].stage == "backward"
        if not is_backward:
            self._uncounted.note_operator(schema, inputs, outputs, module, has_flops=matmul is not None)
        if schema.is_view:
            return result

        storages = self._allocations.new_storages(inputs, outputs)
        if storages:
            self._direct_events()
        allocated = self._allocations.allocate(storages)
        self._allocations.add_scratch(schema.name, inputs, outputs)
        if is_backward:
            self._allocations.note_operator(operator, inputs, outputs)
        phase = self._counter.phase() if matmul is None else matmul.phase
        specs = tuple(map(spec_of, inputs)), tuple(map(spec_of, outputs))
        record = OpRecord(
            schema.name, *specs, self._names[module], phase, allocated, unmasked=kwargs.get("unmasked", 1.0)
        )
        self._add(record, module, matmul)
        return result

    def _add(self, record: OpRecord, module: Module, matmul: Matmul | None) -> None:
        operators = self._recordings[-1].operators
        if matmul is not None:  # its FLOPs may still change, and are filled in at the end
            self._matmuls.append((operators, len(operators), module, matmul))
        operators.append(record)

    def _note_declared(self, module: Module, matmul: Matmul) -> None:
        if matmul.phase == "forward":
            self._uncounted.note_declared(module)
        self._add(OpRecord(matmul.operator, (), (), self._names[module], matmul.phase, 0), module, matmul)

    def _running_module(self) -> Module:
        """No module is called in the backward pass, so there it is the one that made the node that is running."""
        calls, node = self._counter.stack.calls, running_node()
        if calls:
            self._module_of_node.setdefault(next_node_number() - 1, calls[-1].module)
            return calls[-1].module
        return self._model if node is None else self._module_of_node.get(number_of(node), self._model)

    def _begin_layer(self, layer: LayerPass | None) -> None:
        self._recordings.append(Recording(layer, self._recordings[-1].stage))
        # A layer's input is freed only after it has returned, so its events go on until the next allocation.
        if layer is not None:
            self._direct_events()

    def _direct_events(self) -> None:
        recording = self._recordings[-1]
        self._allocations.events, self._allocations.owner = recording.events, recording.layer

    def _mark_gradient(self, gradient: Tensor | None) -> None:
        block = self._allocations.block_of(gradient)
        if block is not None:
            block.is_gradient = True

    def _complete_gradient(self, parameter: Tensor) -> None:
        if id(parameter) not in self._completed:  # reentrant checkpointing completes a shared weight's gradient twice
            self._completed.add(id(parameter))
            self._allocations.events.append(spec_of(parameter))
            self._uncounted.note_gradient(parameter)


def spec_of(tensor: Tensor) -> TensorSpec:
    return _spec(() if tensor.is_nested else tensor.shape, tensor.dtype)


@functools.lru_cache(4096)
def _spec(shape: tuple[int, ...], dtype: torch.dtype) -> TensorSpec:
    return TensorSpec(tuple(shape), dtype_name(dtype), dtype.itemsize)
