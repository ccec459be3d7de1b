"""One pass of a model in a sandbox, kept as a graph of sketches.

Hooks sketch each tensor that enters or leaves a module, once. The sandbox sees every operator, and so knows from which
earlier activations each was computed, whatever code lies between the modules.
"""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from toolkit._backends.torch.dispatch import (
    LOG_SOFTMAX,
    Args,
    Function,
    Kwargs,
    Operator,
    Schema,
    is_any_autocast_enabled,
    is_wrapper_subclass,
    modes_suspended,
    schema_of,
    tensors_in,
    tree_map_only,
)
from toolkit._tracing.isolation.copies import Copier
from toolkit._tracing.isolation.sandbox import Sandbox, storage_of
from toolkit.checks._outputs.fused import lines_of
from toolkit.checks._outputs.graph import Activation, Gradient, Recording
from toolkit.checks._outputs.operators import ADJUSTED_OPERATORS, run_adjusted
from toolkit.checks._outputs.rounding import (
    Jitter,
    autocast_epsilon,
    epsilon_of,
    is_rounded,
    largest_error,
    loss_error,
    representable,
)
from toolkit.checks._outputs.scripts import LAYER_OPERATORS, copied_weights, hookable_modules
from toolkit.checks._outputs.sketch import Sketch, sketch_of
from toolkit.checks._outputs.structures import (
    as_arguments,
    dtype_and_device,
    named_outputs,
    needs_float64,
    tensors_returned,
    weight_dims,
    without_padding,
)
from toolkit.checks._outputs.ties import RANKING_OPERATORS


def record(model: Module, inputs: object, recording: Recording) -> Recording:
    """Fill in an empty `recording`."""
    return _Recorder(model, recording, None).run_on(inputs)


def measure_rounding(recording: Recording, model: Module, inputs: object, jitter: Jitter) -> None:
    """Run the model again with jitter, and raise each `rounding` to how far that moves the tensor."""
    again = _Recorder(model, recording.followed(recording.roots), jitter).run_on(inputs)
    recording.has_overflowed |= again.has_overflowed
    twins = {place: activation for activation in again.activations for place in activation.places}
    for activation in recording.activations:
        twin = twins.get(activation.places[0])
        is_measured = twin is not None and twin.sketch.layout == activation.sketch.layout
        if twin is not None and is_measured:
            activation.rounding = max(activation.rounding, activation.sketch.distance(twin.sketch))
            for gradient, other in zip(activation.gradients, twin.gradients, strict=False):
                drift = gradient.sketch.distance(other.sketch) if gradient.sketch and other.sketch else 0
                gradient.rounding = max(gradient.rounding, drift)
                gradient.jittered_lines = other.lines
        if not is_measured or activation.sketch.is_tiny:  # a few numbers, such as a loss, may agree by luck
            activation.rounding = max(activation.rounding, *(parent.rounding for parent in activation.parents), 0)
        for gradient in activation.gradients:
            gradient.rounding = max(gradient.rounding, activation.rounding)


class _Recorder(Sandbox):
    def __init__(self, model: Module, recording: Recording, jitter: Jitter | None) -> None:
        super().__init__(lone_draw=None)
        self._model, self._recording, self._jitter = model, recording, jitter
        self._gradients, self._ties = bool(recording.roots), recording.ties
        self._origins: dict[int, frozenset[Activation]] = {}  # by storage: the activations that it was computed from
        self._seen: dict[int, dict[object, Activation]] = {}  # by storage: its views that are recorded and unchanged
        self._makers: dict[int, str] = {}  # by storage: the module that returned it, if that made no activation
        self._calls: list[tuple[str, list[Gradient]]] = []  # the modules that are running
        self._counts: Counter[tuple[str, str]] = Counter()
        self._unwatched: dict[int, str] = {}  # the parameters' names, by id
        self._scripts: set[str] = set()
        self._arrivals = itertools.count(1)
        self._epsilon = 0.0  # of the coarsest operator since a module last began or ended

    def run_on(self, inputs: object) -> Recording:
        self.run(self._pass, self._model, inputs)
        return self._recording

    def _pass(self, model: Module, inputs: object) -> None:
        with modes_suspended():
            names = self._hook_modules(model)
        for module in model.modules():
            module.training = False  # an exported model refuses `eval()`
        with torch.set_grad_enabled(self._gradients):
            args, kwargs = as_arguments(model, inputs)
            args, kwargs = Copier(functools.partial(self._fed, model))((args, kwargs))
            args, kwargs = self._enter(names[model], model, args, kwargs)
            leaves = dict(named_outputs(self._leave(names[model], model, args, model(*args, **kwargs))))
            outputs = {key: leaf for key, leaf in leaves.items() if isinstance(leaf, Tensor) and _is_plain(leaf)}
            with modes_suspended():
                for key, tensor in outputs.items():
                    maker = self._makers.get(storage_of(tensor), names[model])
                    output = self._recording.outputs[key] = self._note(tensor, maker, names[model], "output")
                    # Jitter does not reach into what the model returns, unless that is a tensor or a tuple.
                    output.rounding = max(output.rounding, largest_error(epsilon_of("", tensor)) / math.sqrt(3))
                    if tensor.numel() == 1 and output.rounding and (size := math.sqrt(output.sketch.squares.sum())):
                        output.rounding = max(output.rounding, self._recording.loss_error / size)
                latest = frozenset([*self._recording.outputs.values(), *self._recording.activations[-3:]])
                for key, leaf in leaves.items():
                    if key not in outputs and leaf is not None:
                        self._note_other_output(key, leaf, names[model], latest)
            terms = [
                _along_a_direction(outputs[key], seed) * scale
                for seed, (key, scale) in enumerate(self._recording.roots.items())
                if key in outputs and outputs[key].requires_grad
            ]
            if terms:
                self._calls.append((names[model], []))  # as the caller of what checkpointing runs again
                self.backward(terms)

    def _hook_modules(self, model: Module) -> dict[Module, str]:
        """Prepare the copy. Returns the names of its modules."""
        names: dict[Module, str] = {}
        in_scripts: dict[int, Tensor] = {}
        for name, module in hookable_modules(self._model).items():
            names[self.copy(module)] = name
            if isinstance(module, torch.jit.ScriptModule):
                self._scripts.add(name)
                in_scripts |= copied_weights(module, self.copy(module))
        for weight in in_scripts.values():
            weight.requires_grad_(self._gradients and weight.is_floating_point())
        for name, weight in self._model.named_parameters() if self._gradients else ():
            self._unwatched[id(in_scripts[id(weight)] if id(weight) in in_scripts else self.copy(weight))] = name
        for module, name in names.items():
            if module is not model:  # a script's own methods refuse, though a call from Python runs its hooks
                Module.register_forward_pre_hook(module, functools.partial(self._enter, name), with_kwargs=True)
                Module.register_forward_hook(module, functools.partial(self._leave, name))
        return names

    def _note_other_output(self, key: str, value: object, module: str, latest: frozenset[Activation]) -> None:
        """Floats outside a tensor have no known origin, so they get the model's precision and its `latest` tensors."""
        recording = self._recording
        array = np.asarray(value if isinstance(value, int | float | complex | np.generic | np.ndarray) else None)
        if array.dtype.kind not in "biufc" or not array.size:
            recording.skipped.append(f"{key} ({type(value).__name__})")
            return
        sketch = sketch_of(torch.from_numpy(array.astype(complex if array.dtype.kind == "c" else float, order="C")))
        activation = Activation(len(recording.activations), module, [], frozenset(), sketch, 0.0)
        if array.dtype.kind in "fc":
            activation.parents, activation.rounding = latest, max(recording.epsilon, float(np.finfo(array.dtype).eps))
        recording.activations.append(activation)
        recording.outputs[key] = self._placed(activation, module, module, "output")

    def _fed(self, model: Module, tensor: Tensor) -> Tensor:
        """An input, on the model's device and in its dtype."""
        dtype, device = dtype_and_device(model, tensor)
        if not (tensor.is_floating_point() and storage_of(tensor)):  # a sparse tensor has no storage
            return tensor.detach().to(device, dtype, copy=True)
        is_exact = not is_rounded(tensor) and not needs_float64(tensor)
        values = representable(tensor.detach(), self._ties.epsilon) if is_exact else tensor.detach()
        fed = self._disturbed(values.to(device, dtype, copy=True))
        return fed.requires_grad_(self._gradients and is_rounded(fed)).clone()

    def _stand_in(self, tensor: Tensor) -> Tensor:
        """Biases, norms and buffers are rounded too. For a matrix, the jitter of its input has the same effect."""
        if tensor.is_inference() and (self._gradients or tensor.requires_grad):  # autograd refuses such a tensor
            data = tensor.data.clone() if self._gradients else tensor.data
            tensor = torch.nn.Parameter(data, requires_grad=False) if isinstance(tensor, torch.nn.Parameter) else data
        stand_in = super()._stand_in(tensor)
        if not _is_plain(tensor) or not tensor.is_floating_point():
            return stand_in
        self._recording.epsilon = max(self._recording.epsilon, epsilon_of("", tensor))
        if self._jitter and tensor.ndim == 1 and is_rounded(tensor):
            stand_in.data = self._jitter(tensor.detach(), epsilon_of("", tensor))
        return stand_in.requires_grad_(self._gradients and isinstance(tensor, torch.nn.Parameter))

    def _call(self, function: Function, args: Args, kwargs: Kwargs) -> object:
        if is_any_autocast_enabled():  # which does not show by the time that an operator is dispatched
            self._recording.declared_epsilon = max(self._recording.declared_epsilon, autocast_epsilon())
        return super()._call(function, args, kwargs)

    def _execute(self, operator: Operator, args: Args, kwargs: Kwargs) -> object:
        if operator is LOG_SOFTMAX and args[0].numel() and not self._jitter:
            self._recording.loss_error = max(
                self._recording.loss_error, loss_error(args[0], args[1], self._ties.epsilon)
            )
        schema = schema_of(operator)
        if schema.name in RANKING_OPERATORS:
            return self._ties.run(schema, operator, args, kwargs)
        if schema.name in ADJUSTED_OPERATORS:
            epsilon, has_jitter = self._ties.epsilon, self._jitter is not None
            return run_adjusted(super()._execute, operator, args, kwargs, epsilon=epsilon, has_jitter=has_jitter)
        result = super()._execute(operator, args, kwargs)
        is_in_script = self._calls and self._calls[-1][0] in self._scripts
        if self._jitter and is_in_script and schema.name in LAYER_OPERATORS and isinstance(result, Tensor):
            return self._jitter(result, epsilon_of(schema.name, result)) if is_rounded(result) else result
        return result

    def _on_result(self, schema: Schema, tensor: Tensor, storage: int, read: list[int]) -> None:
        if not (storage and tensor.numel()):
            return
        self._seen.pop(storage, None)
        self._makers.pop(storage, None)
        epsilon = epsilon_of(schema.name, tensor)
        self._epsilon = max(self._epsilon, epsilon)
        if tensor.dtype is torch.float32:
            self._recording.declared_epsilon = max(self._recording.declared_epsilon, epsilon)
        self._recording.operators = hash((self._recording.operators, schema.name, epsilon, tensor.is_cpu))
        if schema.name == "aten.empty":  # a kernel that we cannot see may fill it
            self._origins[storage] = frozenset(self._recording.activations[-3:])
        elif not self._jitter:
            self._origins[storage] = frozenset().union(*filter(None, map(self._origins.get, read)))

    def _enter(self, name: str, module: Module, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        is_root = not self._calls
        caller = name if is_root else self._calls[-1][0]
        # Ports write their masks and positions in many ways, but a lookup shows which indices count.
        is_lookup = isinstance(module, torch.nn.Embedding) and not is_root
        gradients: list[Gradient] = []
        with modes_suspended():
            noted = {
                tensor: self._note(tensor, caller, name, "input")
                for tensor in tensors_in((*args, *kwargs.values()))
                if _is_plain(tensor) and (is_lookup or self._recorded(tensor) or is_rounded(tensor))
            }
            if self._gradients and not is_root and getattr(module, "inplace", False):
                # It would drop the hook of a view. But it is its input's last user, and so makes that one's gradient.
                for activation in noted.values():
                    _credit_gradient(activation, name)
            elif self._gradients and torch.is_grad_enabled():
                args, kwargs, gradients = self._watch_inputs(name, args, kwargs, noted)
        self._calls.append((name, gradients))
        self._epsilon = 0.0
        return args, kwargs

    def _watch_inputs(
        self, name: str, args: Args, kwargs: Kwargs, noted: Mapping[Tensor, Activation]
    ) -> tuple[Args, Kwargs, list[Gradient]]:
        """The arguments with a view of each input, whose gradient is this module's share alone."""
        is_root = not self._calls
        gradients = []

        @functools.cache  # an attention gets one tensor three times, and passes back one gradient for it
        def watched(tensor: Tensor) -> Tensor:
            if not (tensor.requires_grad and tensor in noted):
                return tensor
            alias = tensor if is_root else tensor.view_as(tensor)
            gradients.append(self._watch(alias, Gradient(name, (name, "input"), noted[tensor].sketch, is_root)))
            return alias

        def is_left_whole(item: object) -> bool:
            """A list or a cache is, since the module may add to it for its caller."""
            return not (is_root or item is kwargs or isinstance(item, tuple))

        new_args, new_kwargs = tree_map_only(Tensor, watched, (args, kwargs), is_leaf=is_left_whole)
        return new_args, new_kwargs, gradients

    def _leave(self, name: str, module: Module, args: Args, output: object) -> object:
        while (call := self._calls.pop())[0] != name:  # a module may have raised, and its caller carried on
            pass
        gradients = call[1]
        with modes_suspended():
            if isinstance(output, Tensor):
                output = self._disturbed(output)
            elif self._jitter and type(output) is tuple:
                output = tuple(self._disturbed(item) if isinstance(item, Tensor) else item for item in output)
            for tensor in filter(_is_plain, tensors_returned(output)):
                if not epsilon_of("", tensor):  # such as indices, which count only if the model returns them
                    self._makers.setdefault(storage_of(tensor), name)
                    continue
                activation = self._note(tensor, name, name, "output")
                if len(activation.places) == 1 and not self._jitter:
                    activation.weight_dims = weight_dims(module)
                if self._calls:  # it is handed on, so the next caller's code makes its gradient
                    _credit_gradient(activation, self._calls[-1][0])
                    for gradient in gradients if args and tensor is args[0] else ():  # as from a dropout that is off
                        gradient.module = self._calls[-1][0]
                if tensor.requires_grad and self._calls and len(activation.places) == 1:
                    gradient = Gradient(self._calls[-1][0], (name, "output"), activation.sketch, is_leaf=False)
                    gradients.append(self._watch(tensor, gradient))
                if self._gradients:
                    activation.gradients += [*gradients, *self._watch_parameters(name, module, activation)]
                    gradients = []
        self._recording.epsilon, self._epsilon = max(self._recording.epsilon, self._epsilon), 0.0
        return output

    def _disturbed(self, tensor: Tensor) -> Tensor:
        if not (self._jitter and _is_plain(tensor)) or self._recorded(tensor) or not is_rounded(tensor):
            return tensor
        disturbed = self._jitter(tensor, max(self._epsilon, epsilon_of("", tensor)))
        self._allocated.add(storage_of(disturbed))  # the sandbox did not see that, and would copy it on write
        self._seen.pop(storage_of(disturbed), None)
        return disturbed

    def _recorded(self, tensor: Tensor) -> Activation | None:
        return self._seen.get(storage_of(tensor), {}).get(_view_of(tensor))

    def _sketch(self, tensor: Tensor) -> Sketch:
        """One model may put the batch first and the other the sequence. Inside both, the order first seen is used."""
        if tensor.ndim == 3 and self._calls and (leading := self._recording.leading_axes) is not None:
            first, second, _ = tensor.shape
            is_swapped = leading.setdefault(frozenset((first, second)), first) != first
            tensor = tensor.transpose(0, 1) if is_swapped else tensor
        if (is_padding := self._recording.is_padding) is not None:
            tensor = without_padding(tensor, is_padding)
        return sketch_of(tensor, keeps_sample=not self._jitter)  # that pass only measures distances

    def _note(self, tensor: Tensor, maker: str, module: str, side: str) -> Activation:
        activation = self._recorded(tensor)
        if activation is None:
            key, activations = storage_of(tensor), self._recording.activations
            parents = self._origins.get(key, frozenset())
            sketch = self._sketch(tensor)
            activation = Activation(len(activations), maker, [], parents, sketch, epsilon_of("", tensor) / 3)
            activations.append(activation)
            self._seen.setdefault(key, {})[_view_of(tensor)] = activation
            is_slice = tensor.nbytes < tensor.untyped_storage().nbytes()  # which does not speak for the rest
            self._origins[key] = frozenset([activation, *(parents if is_slice else ())])
        elif not self._calls and activation.sketch.shape != tensor.shape:  # the model returns it as it lies
            activation.sketch = self._sketch(tensor)
        return self._placed(activation, maker, module, side)

    def _placed(self, activation: Activation, sender: str, module: str, side: str) -> Activation:
        activation.senders.append(sender)
        activation.places.append((module, side, self._counts[module, side]))
        self._counts[module, side] += 1
        return activation

    def _watch_parameters(self, name: str, module: Module, output: Activation) -> Iterator[Gradient]:
        for label, parameter in module.named_parameters():
            if parameter.requires_grad and _is_plain(parameter) and id(parameter) in self._unwatched:
                full_name = self._unwatched.pop(id(parameter))
                if "parametrizations." in full_name or isinstance(vars(module).get(label.rpartition("_")[0]), Tensor):
                    continue  # `weight_v` or `weight_orig` may equal the weight that is made from it, and is not that
                caller = self._calls[-1][0] if self._calls else name
                gradient = Gradient(name, (name, label), sketch_of(parameter), is_leaf=True, caller=caller)
                if parameter.ndim == 1:  # kernels add up a bias's gradient row by row, in its own dtype
                    gradient.rounding = epsilon_of("", parameter) * math.sqrt(output.sketch.layout[0]) / 2
                self._recording.parameters[full_name] = gradient
                yield self._watch(parameter, gradient)

    def _watch(self, tensor: Tensor, gradient: Gradient) -> Gradient:
        is_parameter = gradient.caller is not None and tensor.is_floating_point()

        def arrive(value: Tensor | None) -> None:
            if value is not None:
                with modes_suspended():
                    dense = value.to_dense()
                    dense = dense if dense.shape == gradient.of.shape else dense.transpose(0, 1)  # see `_sketch`
                    gradient.sketch, gradient.order = sketch_of(dense), next(self._arrivals)
                    gradient.lines = lines_of(dense) if is_parameter else None
                    self._recording.has_overflowed |= dense.dtype is torch.float16 and not dense.isfinite().all()

        tensor.register_hook(arrive)
        return gradient


def _credit_gradient(output: Activation, module: str) -> None:
    for gradient in output.gradients:
        if gradient.place[1] == "output":
            gradient.module = module


def _along_a_direction(tensor: Tensor, seed: int) -> Tensor:
    """A number whose gradient is a fixed random direction."""
    direction = torch.randn(tensor.numel(), generator=torch.Generator().manual_seed(seed), device="cpu")
    return (tensor * direction.to(tensor).view(tensor.shape)).sum()


def _is_plain(tensor: Tensor) -> bool:
    return not is_wrapper_subclass(tensor) and bool(storage_of(tensor)) and tensor.numel() > 0


def _view_of(tensor: Tensor) -> object:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype
