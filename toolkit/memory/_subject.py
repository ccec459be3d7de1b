"""The model that is traced: a stand-in with the precision, adapters, quantisation and checkpointing of the run."""

import copy
import functools
import warnings
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, ModuleList

from toolkit._backends import transformers as kernels
from toolkit._backends.quantisers import is_bitsandbytes
from toolkit._backends.torch.nn import own_buffers, own_parameters
from toolkit._backends.wrappers import modules_by_prefix
from toolkit._base.imports import is_config, is_instance, transformers_in
from toolkit._inventory import Inventory
from toolkit._tracing.layers import stacks_in
from toolkit._tracing.merging import merge_equal_layers
from toolkit._tracing.meta_models import StandIn, unsharded_twin
from toolkit._tracing.phantoms import haunt
from toolkit._tracing.runner import explained, prepare
from toolkit._tracing.sandbox import preserved_randomness
from toolkit.errors import MissingDependencyError, UnsupportedModelError
from toolkit.memory._loss import output_head
from toolkit.memory._quantised import packed_bytes, quantisable_layers, run_as_quantised
from toolkit.memory._setup import Quantize, Run


@dataclass
class Subject:
    model: Module
    packed: dict[Module, int] = field(default_factory=dict)  # what the weight of each quantised layer takes
    uses_flash: bool = False
    notes: list[str] = field(default_factory=list)
    repeats: Counter[Module] = field(default_factory=Counter)  # the further places that each merged layer fills

    def total(self, measure: Callable[[Module], int], part: Module | None = None) -> int:
        """`measure` of the model, or of a part that holds all its layers, as it would be if none were merged."""
        once = measure(self.model if part is None else part)
        return once + sum(places * measure(layer) for layer, places in self.repeats.items())

    def count_parameters(self, is_wanted: Callable[[Tensor], bool]) -> int:
        return self.total(lambda module: sum(tensor.numel() for tensor in filter(is_wanted, module.parameters())))

    def parameter_bytes(self, module: Module) -> int:
        """What the parameters at and below a module take, each once."""
        sizes: dict[Tensor, int] = {}
        for inner in module.modules():
            for name, parameter in own_parameters(inner).items():
                if parameter is not None:
                    is_packed = name == "weight" and inner in self.packed
                    sizes[parameter] = self.packed[inner] if is_packed else parameter.nbytes
        return sum(sizes.values())

    @functools.cached_property
    def buffer_bytes(self) -> int:
        return self.total(lambda module: sum(buffer.nbytes for buffer in module.buffers()))

    @functools.cached_property
    def packed_bytes(self) -> int:
        return self.total(lambda module: sum(self.packed.get(inner, 0) for inner in module.modules()))

    @functools.cached_property
    def _layers(self) -> Module:
        return ModuleList(layer for stack in stacks_in(self.model) for layer in stack)

    @functools.cached_property
    def bytes_in_layers(self) -> int:
        return self.total(self.parameter_bytes, self._layers)

    @functools.cached_property
    def largest_in_layers(self) -> int:
        return max((parameter.nbytes for parameter in self._layers.parameters()), default=0)

    @functools.cached_property
    def largest_outside_layers(self) -> int:
        outside = set(self.model.parameters()) - set(self._layers.parameters())
        return max((parameter.nbytes for parameter in outside), default=0)


@torch.inference_mode(False)
def make_subject(source: Module | dict[str, Any], run: Run, *, merge: bool) -> Subject:
    with preserved_randomness(), warnings.catch_warnings(action="ignore"):
        subject = _from_config(source, run) if isinstance(source, dict) else _from_live_model(source, run)
        if merge and _adapts_all_layers_alike(run.lora):
            subject.repeats = merge_equal_layers(subject.model)
        _check_supported(subject.model, run)
        _choose_attention(subject, run)
        if run.quantize is not None:
            _quantise(subject, run.quantize)
        if run.recompute is not None:
            _checkpoint(subject.model)
        if run.lora is not None:
            subject.model = _with_adapters(subject.model, run)
        if run.casts_everything:
            _cast(subject.model, _weight_dtype(run))
        if subject.packed and run.autocasts:
            for module in subject.model.modules():
                # peft's layers for bitsandbytes leave it to autocast to cast the adapters' input.
                if hasattr(module, "cast_input_dtype_enabled"):
                    vars(module)["cast_input_dtype_enabled"] = False
    if not any(parameter.requires_grad for parameter in subject.model.parameters()):
        cause = "quantised weights cannot be trained" if subject.packed else "every parameter is frozen"
        raise ValueError(f"{cause}, so there is nothing to train; add lora (a rank or a peft config), or train in full")
    haunt(subject.model)
    return subject


def _weight_dtype(run: Run) -> torch.dtype:
    dtype: torch.dtype = torch.float32 if run.autocasts else getattr(torch, run.compute_dtype)
    return dtype


def _from_config(values: dict[str, Any], run: Run) -> Subject:
    attention = "eager" if run.attn_implementation == "eager" else None  # some models choose their classes by it
    model, _ = prepare(values, StandIn(dtype=_weight_dtype(run), attention=attention))
    subject = Subject(model)
    if values.get("quantization_config") and run.quantize is None:
        subject.notes.append("The config's quantization_config is ignored: the weights are counted unquantised.")
    return subject


def _from_live_model(model: Module, run: Run) -> Subject:
    _, found = prepare(model, StandIn())
    twin = unsharded_twin(model, found, StandIn())
    subject = Subject(twin)
    _give_own_configs(twin)
    _keep_quantisation(subject, found)
    if not run.autocasts and _main_dtype(twin) != _weight_dtype(run):  # autocast leaves weights as they are
        _cast(twin, _weight_dtype(run), keep=_adapter_parameters(twin))  # as if it had been loaded in that dtype
    return subject


def _give_own_configs(twin: Module) -> None:
    """A twin shares its configs with the user's model, which must not see the changes made here."""
    copies: dict[int, Any] = {}
    for module in twin.modules():
        for name, value in vars(module).items():
            if is_config(value):
                vars(module)[name] = copy.deepcopy(value, copies)


def _keep_quantisation(subject: Subject, found: Inventory) -> None:
    modules = dict(modules_by_prefix(subject.model))
    for entry in found.parameters:
        if entry.unknown or (entry.packed and not is_bitsandbytes(entry.tensor)):
            raise UnsupportedModelError(
                f"{entry.name} is stored as {entry.dtype}, and only bitsandbytes' kernels are modelled. "
                "Pass the model's config with quantize='nf4' or 'int8', or run a step under measure_memory"
            )
        if entry.packed:
            layer = modules[entry.name.removesuffix("weight")]
            subject.packed[layer] = entry.bytes
            run_as_quantised(layer, "int8" if entry.dtype == "int8" else "nf4")


def _main_dtype(model: Module) -> torch.dtype | None:
    counts: Counter[torch.dtype] = Counter()
    for parameter in model.parameters():
        counts[parameter.dtype] += parameter.numel()
    return max(counts, key=counts.__getitem__, default=None)


def _adapter_parameters(model: Module) -> set[Tensor]:
    """peft keeps these in float32, beside weights of any dtype."""
    adapters: set[Tensor] = set()
    for module in model.modules():
        for name in getattr(type(module), "adapter_layer_names", ()):
            adapters.update(getattr(module, name).parameters())
    return adapters


def _cast(model: Module, dtype: torch.dtype, keep: Collection[Tensor] = ()) -> None:
    for parameter in model.parameters():
        if parameter.is_floating_point() and parameter not in keep:
            parameter.data = parameter.data.to(dtype)
    for module in model.modules():
        buffers: Any = own_buffers(module)
        for name, buffer in buffers.items():
            if buffer is not None and buffer.is_floating_point():
                buffers[name] = buffer.to(dtype)


def _check_supported(model: Module, run: Run) -> None:
    for module in model.modules():
        if isinstance(module, torch.nn.RNNBase | torch.jit.ScriptModule):
            raise UnsupportedModelError(
                f"{type(module).__name__} runs kernels whose memory torch does not show; "
                "run a step under measure_memory instead"
            )
    if run.loss == "chunked" and output_head(model) is None:
        raise ValueError(
            f"a chunked loss needs a language model's head, and {type(model).__name__} has none; use 'full'"
        )


def _choose_attention(subject: Subject, run: Run) -> None:
    models = list(transformers_in(subject.model))
    wanted = run.attn_implementation
    if wanted is not None and not (models and kernels.supports_attention(models[0], wanted)):
        name = type(models[0] if models else subject.model).__name__
        raise ValueError(f"{name} has no attn_implementation {wanted!r}; leave it out to use the model's own")
    for config in kernels.configs_in(subject.model):
        attention = wanted or kernels.attention_of(config)
        if "flash" in attention:
            subject.uses_flash = True
        elif attention not in ("eager", "sdpa"):
            raise UnsupportedModelError(
                f"the memory of {attention} is not modelled; pass attn_implementation='flash_attention_2' or 'sdpa'"
            )
        kernels.use_training_kernels(config, "sdpa" if "flash" in attention else attention)


def _quantise(subject: Subject, scheme: Quantize) -> None:
    if subject.packed:
        raise ValueError("the model is quantised already; leave quantize out, or pass its config")
    has_adapters = _has_adapters(subject.model)
    for layer in quantisable_layers(subject.model):
        weight: Any = layer.weight
        if not (has_adapters and weight.requires_grad):
            subject.packed[layer] = packed_bytes(layer, scheme)
            run_as_quantised(layer, scheme)
    if not has_adapters:
        subject.model.requires_grad_(False)
    stacked = subject.count_parameters(lambda parameter: parameter.ndim == 3)
    if stacked > subject.count_parameters(lambda _: True) / 10:
        subject.notes.append("bitsandbytes quantises only linear layers, so the stacked experts stay as they are.")


def _has_adapters(model: Module) -> bool:
    return any(is_instance(module, "peft.tuners.tuners_utils", "BaseTunerLayer") for module in model.modules())


def _checkpoint(model: Module) -> None:
    inner = next(transformers_in(model), None)
    if inner is None or not inner.supports_gradient_checkpointing:
        name = type(inner or model).__name__
        raise ValueError(
            f"{name} has no switch for checkpointing; leave recompute out. A model that checkpoints itself is followed"
        )
    if not inner.is_gradient_checkpointing:
        inner.gradient_checkpointing_enable({"use_reentrant": False})


def _adapts_all_layers_alike(lora: Any) -> bool:
    """Whether the adapters surely do not depend on a layer's number, as they may with a pattern or a list of layers."""
    if lora is None or isinstance(lora, int):
        return True
    if type(lora).__name__ != "LoraConfig" or lora.layers_to_transform is not None or lora.layer_replication:
        return False
    for key in ("target_modules", "exclude_modules", "target_parameters", "modules_to_save", "rank_pattern"):
        names = getattr(lora, key, None) or ()
        if names != "all-linear" and (isinstance(names, str) or not all(name.isidentifier() for name in names)):
            return False
    return True


def _with_adapters(model: Module, run: Run) -> Module:
    if _has_adapters(model):
        raise ValueError("the model has adapters already, and they are counted; leave lora out")
    try:
        import peft
    except ImportError as error:
        raise MissingDependencyError("lora needs peft, whose own layers are traced: pip install peft") from error

    config: Any = copy.deepcopy(run.lora)  # peft writes the names that it finds into the config
    if isinstance(config, int):
        config = peft.LoraConfig(r=config, target_modules="all-linear")
    elif not isinstance(getattr(config, "init_lora_weights", True), bool):
        config.init_lora_weights = True  # PiSSA and its like read the weights, and leave adapters of the same size
    with explained("add the adapters", "Check that peft.get_peft_model accepts the config"), torch.device("meta"):
        adapted: Module = peft.get_peft_model(model, config)
    return adapted
