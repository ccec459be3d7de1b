"""The model that is traced: on the meta device, with the run's dtypes, adapters, quantisation and checkpointing."""

import copy
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, ModuleList

from toolkit._backends import transformers as kernels
from toolkit._backends.quantisers import is_bitsandbytes
from toolkit._backends.torch.nn import own_buffers, own_parameters
from toolkit._backends.wrappers import modules_by_prefix
from toolkit._base.imports import is_instance, transformers_in
from toolkit._inventory import Inventory, inventory
from toolkit._runs.sizes import Weights
from toolkit._runs.spec import Quantize, RunSpec
from toolkit._tracing.failures import explained
from toolkit._tracing.folding import layer_names, share_identical_layers
from toolkit._tracing.kernels.loss import output_head
from toolkit._tracing.kernels.quantised import packed_bytes, quantisable_layers, run_as_quantised
from toolkit._tracing.models.from_config import build_without_memory, model_from_config
from toolkit._tracing.models.meta_copy import meta_copy
from toolkit.errors import MissingDependencyError, UnsupportedModelError

Source = Module | Mapping[str, Any]
"""A live model, or the values of a config."""


@dataclass
class StandIn:
    model: Module
    inventory: Inventory  # of the model that it stands in for
    shared: set[Module] = field(default_factory=set)  # the layers that fill several places
    packed: dict[Module, int] = field(default_factory=dict)  # the bytes of each quantised layer's weight
    uses_flash: bool = False
    assumptions: list[str] = field(default_factory=list)
    unknown_memory: str | None = None  # why a trace will have the right FLOPs, but not the right allocations

    def weights(self) -> Weights:
        names = layer_names(self.model)
        layers = ModuleList(names)
        inside = set(layers.parameters())
        inner = next(transformers_in(self.model), None)
        by_layer = {layer: self._parameter_bytes(layer) for layer in names}

        def total(measure: Callable[[Module], int], whole: Module = self.model) -> int:
            return measure(whole) + sum((len(names[layer]) - 1) * measure(layer) for layer in self.shared)

        return Weights(
            total=total(self._parameter_bytes),
            quantised=total(lambda module: sum(self.packed.get(part, 0) for part in module.modules())),
            buffers=total(lambda module: sum(buffer.nbytes for buffer in module.buffers())),
            by_layer={name: by_layer[layer] for layer, places in names.items() for name in places},
            in_layers=total(self._parameter_bytes, layers),
            largest_in_layers=max((weight.nbytes for weight in inside), default=0),
            largest_outside_layers=max((weight.nbytes for weight in set(self.model.parameters()) - inside), default=0),
            trainable_elements=total(lambda module: sum(p.numel() for p in module.parameters() if p.requires_grad)),
            hidden_size=None if inner is None else getattr(inner.config.get_text_config(), "hidden_size", None),
        )

    def _parameter_bytes(self, module: Module) -> int:
        """What the parameters at and below a module take, each once."""
        sizes: dict[Tensor, int] = {}
        for inner in module.modules():
            for name, parameter in own_parameters(inner).items():
                if parameter is not None:
                    is_packed = name == "weight" and inner in self.packed
                    sizes[parameter] = self.packed[inner] if is_packed else parameter.nbytes
        return sum(sizes.values())


def make_stand_in(source: Source, run: RunSpec, *, share_layers: bool) -> StandIn:
    stand_in = _from_live_model(source) if isinstance(source, Module) else _from_config(source, run)
    if run.lora is not None:
        _import_peft()

    def set_up() -> Module:
        if isinstance(source, Module) and not run.autocasts:  # autocast leaves weights as they are
            _convert(stand_in.model, _weight_dtype(run))
        shares_first = _adapts_all_layers_alike(run.lora)  # then adapters are built for one layer of each kind
        if share_layers and shares_first:
            stand_in.shared = share_identical_layers(stand_in.model)
        _check_supported(stand_in, run)
        _choose_attention(stand_in, run)
        if run.quantize is not None:
            _quantise(stand_in, run.quantize)
        if run.recompute is not None:
            _checkpoint(stand_in.model)
        if run.lora is not None:
            stand_in.model = _with_adapters(stand_in.model, run.lora)
        if share_layers and not shares_first:
            stand_in.shared = share_identical_layers(stand_in.model)
        if run.casts_everything:
            _cast(stand_in.model, _weight_dtype(run))
        if stand_in.packed and run.autocasts:
            for module in stand_in.model.modules():
                # peft's layers for bitsandbytes leave it to autocast to cast the adapters' input.
                if hasattr(module, "cast_input_dtype_enabled"):
                    vars(module)["cast_input_dtype_enabled"] = False
        return stand_in.model

    build_without_memory(set_up)
    return stand_in


def inventory_of_traceable(model: Module) -> Inventory:
    if any(map(torch.nn.parameter.is_lazy, model.parameters())):
        raise UnsupportedModelError("tracing would initialise the model's lazy layers; run one forward pass first")
    return inventory(model)


def _weight_dtype(run: RunSpec) -> torch.dtype:
    dtype: torch.dtype = torch.float32 if run.autocasts else getattr(torch, run.compute_dtype)
    return dtype


def _from_config(values: Mapping[str, Any], run: RunSpec) -> StandIn:
    attention = "eager" if run.attn_implementation == "eager" else None  # some models choose their classes by it
    model = model_from_config(values, _weight_dtype(run), attention)
    stand_in = StandIn(model, inventory(model))
    if values.get("quantization_config") and run.quantize is None:
        stand_in.assumptions.append("The config's quantization_config is ignored: the weights are counted unquantised.")
    return stand_in


def _from_live_model(model: Module) -> StandIn:
    found = inventory_of_traceable(model)
    stand_in = StandIn(meta_copy(model, found), found)
    modules = dict(modules_by_prefix(stand_in.model))
    for entry in found.parameters:
        if entry.packed and is_bitsandbytes(entry.tensor):
            layer: Any = modules[entry.name.removesuffix("weight")]
            stand_in.packed[layer] = entry.bytes
            run_as_quantised(layer, "int8" if entry.dtype == "int8" else "nf4")
        elif entry.packed or entry.unknown:
            stand_in.unknown_memory = stand_in.unknown_memory or (
                f"{entry.name} is stored as {entry.dtype}, and only bitsandbytes' kernels are modelled. "
                "Pass the model's config with quantize='nf4' or 'int8', or run a step under measure_memory"
            )
    return stand_in


def _convert(model: Module, dtype: torch.dtype) -> None:
    """As if the model had been loaded in this dtype. peft keeps its adapters in float32 beside weights of any."""
    counts: Counter[torch.dtype] = Counter()
    for parameter in model.parameters():
        counts[parameter.dtype] += parameter.numel()
    if dtype is torch.float32 or max(counts, key=counts.__getitem__, default=None) != dtype:
        adapters: set[Tensor] = set()
        for module in model.modules():
            for name in getattr(type(module), "adapter_layer_names", ()):
                adapters.update(getattr(module, name).parameters())
        _cast(model, dtype, keep=() if dtype is torch.float32 else adapters)


def _cast(model: Module, dtype: torch.dtype, keep: Collection[Tensor] = ()) -> None:
    for parameter in model.parameters():
        if parameter.is_floating_point() and parameter.dtype != dtype and parameter not in keep:
            parameter.data = parameter.data.to(dtype)
    for module in model.modules():
        buffers: Any = own_buffers(module)
        for name, buffer in buffers.items():
            if buffer is not None and buffer.is_floating_point():
                buffers[name] = buffer.to(dtype)


def _check_supported(stand_in: StandIn, run: RunSpec) -> None:
    for module in stand_in.model.modules():
        if isinstance(module, torch.nn.RNNBase | torch.jit.ScriptModule):
            stand_in.unknown_memory = (
                f"{type(module).__name__} runs kernels whose memory torch does not show; "
                "run a step under measure_memory instead"
            )
    if run.loss == "chunked" and output_head(stand_in.model) is None:
        name = type(stand_in.model).__name__
        raise ValueError(f"a chunked loss needs a language model's head, and {name} has none; use 'full'")


def _choose_attention(stand_in: StandIn, run: RunSpec) -> None:
    models = list(transformers_in(stand_in.model))
    wanted = run.attn_implementation
    if wanted is not None and not (models and kernels.supports_attention(models[0], wanted)):
        name = type(models[0] if models else stand_in.model).__name__
        raise ValueError(f"{name} has no attn_implementation {wanted!r}; leave it out to use the model's own")
    for config in kernels.configs_in(stand_in.model):
        attention = wanted or kernels.attention_of(config)
        if "flash" in attention:
            stand_in.uses_flash = True
        elif attention not in ("eager", "sdpa"):
            stand_in.unknown_memory = (
                f"the memory of {attention} is not modelled; pass attn_implementation='flash_attention_2' or 'sdpa'"
            )
        kernels.use_training_kernels(config, "eager" if attention == "eager" else "sdpa")


def _quantise(stand_in: StandIn, scheme: Quantize) -> None:
    if stand_in.packed:
        raise ValueError("the model is quantised already; leave quantize out, or pass its config")
    has_adapters = _has_adapters(stand_in.model)
    for layer in quantisable_layers(stand_in.model):
        if not (has_adapters and layer.weight.requires_grad):
            stand_in.packed[layer] = packed_bytes(layer, scheme)
            run_as_quantised(layer, scheme)
    if not has_adapters:
        stand_in.model.requires_grad_(False)
    stacked = sum(entry.numel for entry in stand_in.inventory.parameters if len(entry.shape) == 3)
    if stacked > stand_in.inventory.total / 10:
        stand_in.assumptions.append(
            "bitsandbytes quantises only linear layers, so the stacked experts stay as they are."
        )


def _has_adapters(model: Module) -> bool:
    return any(is_instance(module, "peft.tuners.tuners_utils", "BaseTunerLayer") for module in model.modules())


def _checkpoint(model: Module) -> None:
    inner = next(transformers_in(model), None)
    if inner is None or not inner.supports_gradient_checkpointing:
        raise ValueError(
            f"{type(inner or model).__name__} has no switch for checkpointing; leave recompute out. "
            "Checkpointing in your own code is counted automatically"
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


def _import_peft() -> None:
    """Outside the sandbox, or the tensors that it and bitsandbytes make as they are imported would be meta ones."""
    try:
        import peft  # noqa: F401
    except ImportError as error:
        raise MissingDependencyError("lora needs peft, whose own layers are traced: pip install peft") from error


def _with_adapters(model: Module, lora: Any) -> Module:
    import peft

    if _has_adapters(model):
        raise ValueError("the model has adapters already, and they are counted; leave lora out")
    config = copy.deepcopy(lora)  # peft writes the names that it finds into the config
    if isinstance(config, int):
        config = peft.LoraConfig(r=config, target_modules="all-linear")
    elif not isinstance(getattr(config, "init_lora_weights", True), bool):
        config.init_lora_weights = True  # PiSSA and its like read the weights, and leave adapters of the same size
    with explained("add the adapters", "Check that peft.get_peft_model accepts the config"):
        adapted: Module = peft.get_peft_model(model, config)
    return adapted
