"""Classify each matmul as forward, backward or recomputation, and as the model's work or other work.

The counter is told of operators as they run, and asks autograd why they do.

- No node of the graph is running: it is the forward pass.
- A node is running: it is a gradient, unless it shows the signs of a forward pass. Checkpointing calls modules and has
  gradients on. A custom function, such as a chunked loss, does neither, but there a matmul that is repeated has the
  very layouts that it had in the forward pass, while each gradient transposes an operand.

Some things are known only later, so a `Matmul` may be amended until it is taken: whether experts ran on tokens that
were not routed to them, whether a layer's kernel ran without any operator, and whether a custom function outside the
model belongs to its loss. What the backward pass must know is left in the metadata of the graph's nodes.

The counter sees only the modules that it is asked to watch. A trace watches all. The meter, to be cheap, watches the
model, its children, MoE blocks and layers with kernels of their own, which is enough for the same result.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Literal, TypeVarTuple

import torch
from torch import Tensor
from torch.nn import Module

from toolkit._backends.torch.autograd import (
    Node,
    in_checkpoint,
    in_custom_forward,
    is_compiled_graph,
    is_custom,
    leaf_of,
    next_node_number,
    node_of,
    nodes_behind,
    number_of,
    running_node,
)
from toolkit._backends.torch.dispatch import FUSED_ATTENTION, Args, Kwargs, tensors_in, tree_leaves
from toolkit._backends.torch.hooks import CallStack
from toolkit._costs.experts import ALL, MoE
from toolkit._costs.formulas import ADDED_MATMULS, BATCHED_MATMULS, FORMULAS, Formula, declared_cost, operands_of

Phase = Literal["forward", "backward", "recompute"]
_Arguments = TypeVarTuple("_Arguments")

UNKNOWN_KERNEL = "unknown"
_ROUTED_SHARE = "toolkit.routed_share"  # these two are keys in a node's metadata
_SILENT_BACKWARD = "toolkit.silent_backward"
_ATTENTION_BACKWARD = {f"{name}_backward" for name in FUSED_ATTENTION}


@dataclass(slots=True, eq=False)
class Matmul:
    """A matmul, a convolution or a fused attention."""

    operator: str
    flops: int
    phase: Phase
    is_model: bool  # False for a pass without gradients, and for another model's
    device: torch.device
    dtype: torch.dtype
    attended_length: int = 0  # if it is part of self-attention, the number of positions
    routed_share: Fraction = ALL  # the rest is an MoE's surplus
    is_void: bool = False  # it was declared for a kernel that then turned out to run operators

    @property
    def surplus(self) -> int:
        is_all_needed = self.routed_share is ALL or self.phase == "recompute"
        return 0 if is_all_needed else round(self.flops * (1 - self.routed_share))


@dataclass(slots=True)
class ModuleCall:
    module: Module
    node: Node | None  # the one that was running as the call began
    is_training: bool | None  # whether gradients were on; None inside a custom function
    first_matmul: int
    first_node: int
    used_custom_function: bool = False


@dataclass
class _CustomFunction:
    """What the forward of one `torch.autograd.Function` ran."""

    layouts: set[Hashable] = field(default_factory=set)
    batched_allowance: int = 0  # the FLOPs of batched matmuls that its gradients can need
    unconfirmed: list[Matmul] = field(default_factory=list)  # those outside the model, until its backward runs

    def note(self, operator: str, operands: list[Tensor], flops: int) -> None:
        if operator in BATCHED_MATMULS:
            self.batched_allowance += 2 * flops
        else:
            self.layouts.add(_layouts(operator, operands))

    def is_gradient(self, operator: str, operands: list[Tensor], flops: int) -> bool:
        if operator not in BATCHED_MATMULS:
            return _layouts(operator, operands) not in self.layouts
        # Attention's gradients have the very layouts of its forward, so only their amount tells them from repeats.
        if flops > self.batched_allowance:
            return False
        self.batched_allowance -= flops
        return True


@dataclass
class _Thread:
    """What one thread has run. Autograd and DataParallel have threads of their own."""

    matmuls: list[Matmul] = field(default_factory=list)
    follows_training: bool = False  # whether the last matmul that could be told was in a training forward pass
    expert_calls: dict[MoE, list[tuple[list[Matmul], range]]] = field(default_factory=lambda: defaultdict(list))


class MatmulCounter:
    """Counts the matmuls of `model`'s steps. `on_declared` is told of those that come from a layer's sizes."""

    def __init__(
        self,
        model: Module,
        *,
        formulas: Mapping[str, Formula] = FORMULAS,
        on_declared: Callable[[Module, Matmul], None] = lambda module, matmul: None,
    ) -> None:
        self.is_counting = True
        self.is_compiled_training: bool | None = None  # for compiled code to set, since it keeps no stack of calls
        self.has_compiled_training = False
        self.failure: Exception | None = None  # of a guarded call
        self.stack = CallStack(self._enter, self._leave)
        self.called: set[Module] = set()
        self._uncounted_call = ModuleCall(model, None, None, 0, 0)
        self._model = model
        self._formulas = formulas
        self._on_declared = on_declared
        self._moe_of_expert: dict[Module, MoE] = {}
        self._moes_of_block: dict[Module, list[MoE]] = defaultdict(list)
        self._has_other_models = False
        self._threads: dict[int, _Thread]
        self.reset()

    def add_moe(self, moe: MoE) -> None:
        """Its block and its experts must be watched."""
        self._moe_of_expert |= dict.fromkeys(moe.experts, moe)
        self._moes_of_block[moe.block].append(moe)

    def take(self) -> list[Matmul]:
        """All that has run since the last call. No watched module may be running."""
        threads, self._threads = list(self._threads.values()), defaultdict(_Thread)
        return [matmul for thread in threads for matmul in thread.matmuls if not matmul.is_void]

    def guarded(self, function: Callable[[*_Arguments], object], *args: *_Arguments) -> None:
        """Make a call from a hook, where no fault in counting may end the user's run."""
        try:
            function(*args)
        except Exception as error:
            self.failure = error

    def count_on_this_thread(self) -> int:
        return len(self._thread.matmuls)

    def has_seen_inside(self, node: Node) -> bool:
        """Whether this custom function's work is counted: its forward ran a matmul, or its layer declares its cost."""
        return number_of(node) in self._functions or _SILENT_BACKWARD in node.metadata

    def on_operator(self, operator: str, args: Args, result: object) -> Matmul | None:
        formula = self._formulas.get(operator)
        if formula is None:
            return None
        operands = operands_of(operator, args)
        left = operands[0]
        if left.is_meta or left.layout is not torch.strided or left.is_nested:
            return None
        flops = formula(*args, out_val=result)
        node = running_node()
        phase = self.phase()
        if phase != "backward" and _is_rotary_table(operator, operands):
            return None

        function = None
        if in_custom_forward():
            function = self._functions[next_node_number() - 1]
            function.note(operator, operands, flops)
            if self.stack.calls:
                self.stack.calls[-1].used_custom_function = True
        elif node is not None and phase == "backward":
            phase = "backward" if self._is_gradient(node, operator, operands, flops) else "recompute"

        # Autocast may not have cast the operands yet.
        output = result[0] if isinstance(result, tuple) else result
        is_cast = left.dtype is torch.float32 and isinstance(output, Tensor) and output.itemsize == 2
        dtype = output.dtype if is_cast else left.dtype  # type: ignore[union-attr]
        matmul = Matmul(operator, flops, phase, False, left.device, dtype, _attended_length(operator, operands))
        return self._add(matmul, node, operands, function)

    def declare(self, operator: str, flops: int, output: Tensor, *, attended_length: int = 0) -> Matmul:
        """Count the work of a kernel that runs no operator of torch's. `output` stands for its result."""
        node = running_node()
        matmul = Matmul(operator, flops, self.phase(), False, output.device, output.dtype, attended_length)
        return self._add(
            matmul, node, [output], self._functions[next_node_number() - 1] if in_custom_forward() else None
        )

    def reset(self) -> None:
        """Begin a new step."""
        self.stack.clear()
        self.is_compiled_training = None
        self._threads = defaultdict(_Thread)
        self._functions: dict[int, _CustomFunction] = defaultdict(_CustomFunction)  # by the number of their node
        self._training_calls: list[range] = []  # the numbers of the nodes that each made
        self._parameter_ids: set[int] = set()
        self._reaches_model = object()  # the key under which nodes remember the answer, for this step

    @property
    def _thread(self) -> _Thread:
        return self._threads[threading.get_ident()]

    def phase(self) -> Phase:
        """That of what this thread is running, short of the repeats inside a custom function."""
        node = running_node()
        if node is None:
            return "forward"
        calls = self.stack.calls
        if in_custom_forward() or (calls and calls[-1].node is node):
            return "recompute"
        # Gradients are on as well for a gradient that will itself be differentiated, as in a gradient penalty.
        return "recompute" if torch.is_grad_enabled() and (is_custom(node) or in_checkpoint()) else "backward"

    def _is_gradient(self, node: Node, operator: str, operands: list[Tensor], flops: int) -> bool:
        silent = node.metadata.get(_SILENT_BACKWARD)
        if silent:
            silent[0].is_void = True
        if not is_custom(node):
            return True
        self.has_compiled_training |= is_compiled_graph(node)
        function = self._functions.get(number_of(node))
        if function is None:
            return True
        if function.unconfirmed:
            is_model = self._depends_on_model([node])
            while function.unconfirmed:
                function.unconfirmed.pop().is_model = is_model
        return function.is_gradient(operator, operands, flops)

    def _add(
        self, matmul: Matmul, node: Node | None, operands: list[Tensor], function: _CustomFunction | None
    ) -> Matmul:
        thread = self._thread
        thread.matmuls.append(matmul)
        if node is not None:
            thread.follows_training = False
            matmul.is_model = not self._has_other_models or self._depends_on_model([node])
            matmul.routed_share = node.metadata.get(_ROUTED_SHARE, ALL)
            return matmul
        calls = self.stack.calls
        is_training = calls[0].is_training if calls else None
        if self.is_compiled_training is not None:
            is_training = self.is_compiled_training
        if is_training is not None:
            thread.follows_training = is_training
        elif function is not None:  # it hides whether gradients were on, and a compiled graph is one
            function.unconfirmed.append(matmul)
        else:  # a loss that is computed outside the model, or another model
            trained = [operand for operand in operands if operand.requires_grad] if torch.is_grad_enabled() else []
            is_weight = any(operand.is_leaf and self._is_parameter(operand) for operand in trained)
            thread.follows_training = is_weight or (bool(trained) and self._depends_on_model(map(node_of, trained)))
        matmul.is_model = thread.follows_training
        return matmul

    def _depends_on_model(self, nodes: Iterable[Node | None]) -> bool:
        """Whether the graph leads from any of these nodes to a call of the model, or to one of its parameters."""
        starts = [node for node in nodes if node is not None]
        waiting, visited = list(starts), set()
        while waiting:
            node = waiting.pop()
            known = node.metadata.get(self._reaches_model)
            if node in visited or known is False:
                continue
            leaf, number = leaf_of(node), number_of(node)
            if known or (
                any(number in made for made in self._training_calls) if leaf is None else self._is_parameter(leaf)
            ):
                return True
            visited.add(node)
            waiting += [earlier for earlier, _ in node.next_functions if earlier is not None]
        for node in visited:
            node.metadata[self._reaches_model] = False
        self._has_other_models = True
        return False

    def _is_parameter(self, leaf: Tensor) -> bool:
        self._parameter_ids = self._parameter_ids or set(map(id, self._model.parameters()))
        return id(leaf) in self._parameter_ids

    def _enter(self, module: Module, args: Args, kwargs: Kwargs) -> ModuleCall:
        if not self.is_counting:  # only the depth of the stack matters
            return self._uncounted_call
        self.called.add(module)
        is_training = None if in_custom_forward() else torch.is_grad_enabled()
        return ModuleCall(module, running_node(), is_training, len(self._thread.matmuls), next_node_number())

    def _leave(self, call: ModuleCall, args: Args, kwargs: Kwargs, output: object) -> None:
        if self.is_counting and call is not self._uncounted_call:
            self.guarded(self._settle_call, call, (*args, *kwargs.values()), output)

    def _settle_call(self, call: ModuleCall, arguments: Args, output: object) -> None:
        thread = self._thread
        if len(self.stack.calls) == 1 and call.is_training:
            self._training_calls.append(range(call.first_node, next_node_number()))
        is_silent = call.first_matmul == len(thread.matmuls)
        if (is_silent or call.used_custom_function) and isinstance(output, Tensor):
            self._declare_layer(call, tensors_in(arguments), output, is_silent)
        if call.module in self._moe_of_expert:
            work = thread.matmuls[call.first_matmul :], range(call.first_node, next_node_number())
            thread.expert_calls[self._moe_of_expert[call.module]].append(work)
        for moe in self._moes_of_block.get(call.module, ()):
            self._set_surplus_aside(moe, tensors_in(arguments), output)

    def _declare_layer(self, call: ModuleCall, inputs: list[Tensor], output: Tensor, is_silent: bool) -> None:
        """Credit a layer with what its sizes say, in each pass in which it runs no operator."""
        module = call.module
        cost = declared_cost(module, inputs[0], output) if inputs else None
        if cost is not None and is_silent:
            self._on_declared(module, self.declare(cost.operator, cost.forward, output))
        if cost is None and (is_silent or all(weight.ndim < 2 for weight in module.parameters(recurse=False))):
            return
        operator, flops = (UNKNOWN_KERNEL, 0) if cost is None else (cost.operator, cost.backward)
        declared: list[Matmul] = []  # the backward pass, once it begins. The first operator in it makes this void.
        device, dtype = output.device, output.dtype

        def begin_backward(gradients: object) -> None:
            if self.is_counting and not declared:
                declared.append(
                    self._add(Matmul(operator, flops, "backward", False, device, dtype), running_node(), [], None)
                )
                self._on_declared(module, declared[0])

        for node in nodes_behind([output], call.first_node):
            if node.next_functions:  # a parameter's own node is shared by all the calls that use it
                node.metadata.setdefault(_SILENT_BACKWARD, declared)
                node.register_prehook(begin_backward)

    def _set_surplus_aside(self, moe: MoE, inputs: list[Tensor], output: object) -> None:
        calls = self._thread.expert_calls.pop(moe, [])
        matmuls = [matmul for made, _ in calls for matmul in made]
        flops = sum(matmul.flops for matmul in matmuls)
        if not (flops and inputs) or output is None:
            return
        share = moe.routed_share(inputs[0], flops)
        if moe.block.training:
            moe.has_surplus = moe.has_surplus or share < ALL
        if share < ALL:
            for matmul in matmuls:
                matmul.routed_share = share
            numbers = {number for _, made in calls for number in made}
            for node in nodes_behind(tree_leaves(output), min(numbers, default=next_node_number())):
                if number_of(node) in numbers:
                    node.metadata[_ROUTED_SHARE] = share


def _is_rotary_table(operator: str, operands: list[Tensor]) -> bool:
    """Rotary embeddings make their angles as an outer product of two constants, which is no work of the model's."""
    if operator not in BATCHED_MATMULS:
        return False
    frequencies, positions = operands[:2]
    _, rows, inner = frequencies.shape
    return inner == 1 < rows and not (frequencies.requires_grad or positions.requires_grad)


def _attended_length(operator: str, operands: list[Tensor]) -> int:
    if operator in BATCHED_MATMULS:  # each matmul of self-attention has the length on two of its sides
        (_, rows, inner), columns = operands[0].shape, operands[1].shape[2]
        return rows if rows in (inner, columns) else inner if inner == columns else 0
    if operator in FUSED_ATTENTION or operator in _ATTENTION_BACKWARD:
        query, key = operands[:2] if operator in FUSED_ATTENTION else operands[1:3]
        return query.shape[-2] if query.shape[-2] == key.shape[-2] else 0
    return 0


def _layouts(operator: str, operands: list[Tensor]) -> Hashable:
    kind = "aten.mm" if operator in ADDED_MATMULS else operator
    return kind, *((operand.shape, operand.stride(-1) == 1) for operand in operands[:2])
