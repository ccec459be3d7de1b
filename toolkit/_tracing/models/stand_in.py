"""The model that is traced: on the meta device, with the run's dtypes, adapters, quantisation and checkpointing."""

import contextlib
import copy
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, ModuleList

from toolkit._backends import transformers as kernels
from toolkit._backends.quantisers import is_bitsandbytes
from toolkit._backends.torch.nn import own_buffers, own_parameters
from toolkit._backends.trl import tiled_loss_installer
from toolkit._backends.wrappers import modules_by_prefix
from toolkit._base.imports import is_instance, transformers_in
from toolkit._base.text import format_bytes
from toolkit._inventory import Inventory, inventory
from toolkit._runs.sizes import Weights
from toolkit._runs.spec import Quantize, RunSpec, UnavailableOptionError
from toolkit._tracing.failures import explained
from toolkit._tracing.folding import layer_names, share_identical_layers
from toolkit._tracing.kernels.loss import output_head
from toolkit._tracing.kernels.quantised import packed_bytes, quantisable_layers, run_as_quantised
from toolkit._tracing.models.from_config import build_without_memory, model_from_config
from toolkit._tracing.models.meta_copy import meta_copy
from toolkit._tracing.workload import Workload
from toolkit.errors import MissingDependencyError, UnsupportedModelError

Source = Workload | Mapping[str, Any]
"""Live models, or the values of a config."""


@dataclass
class StandIn:
    workload: Workload
    inventory: Inventory  # of the models that it stands in for
    shared: set[Module] = field(default_factory=set)  # the layers that fill several places
    packed: dict[Module, int] = field(default_factory=dict)  # the bytes of each quantised layer's weight
    uses_flash: bool = False
    assumptions: list[str] = field(default_factory=list)
    unknown_memory: str | None = None  # why a trace will have the right FLOPs, but not the right allocations
    shards_quantised: bool | None = None  # whether a live model's 4-bit weights are stored as floats
    stored: int | None = None  # the parameters' bytes, if they were then cast for the passes

    @property
    def model(self) -> Module:
        return self.workload.model

    def weights(self) -> Weights:
        names = layer_names(self.workload)
        layers = ModuleList(names)
        inside = set(layers.parameters())
        inner = next(transformers_in(self.model), None)
        head = output_head(self.model)
        embeddings = {module.weight for module in self.model.modules() if isinstance(module, torch.nn.Embedding)}
        by_layer = {layer: self._parameter_bytes(layer) for layer in names}

        def total(measure: Callable[[Module], int], whole: Module = self.workload) -> int:
            shared = self.shared.intersection(whole.modules())
            return measure(whole) + sum((len(names[layer]) - 1) * measure(layer) for layer in shared)

        return Weights(
            total=total(self._parameter_bytes),
            stored=self.stored or total(self._parameter_bytes),
            quantised=total(lambda module: sum(self.packed.get(part, 0) for part in module.modules())),
            buffers=total(lambda module: sum(buffer.nbytes for buffer in module.buffers())),
            by_layer={name: by_layer[layer] for layer, places in names.items() for name in places},
            in_layers=total(self._parameter_bytes, layers),
            largest_in_layers=max((weight.nbytes for weight in inside), default=0),
            largest_outside_layers=max(
                (weight.nbytes for weight in set(self.workload.parameters()) - inside), default=0
            ),
            untied_tables=0 if head is None or head.weight in embeddings else head.weight.nbytes,
            embedding_shapes=tuple(tuple(weight.shape) for weight in embeddings),
            trainable_elements=total(
                lambda module: sum(p.numel() for p in module.parameters() if p.requires_grad), self.model
            ),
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
    stand_in = _from_live_models(source) if isinstance(source, Workload) else _from_config(source, run)
    workload = stand_in.workload
    if run.lora is not None:
        _import_peft()
    add_tiled_loss = tiled_loss_installer() if run.loss == "tiled" else None

    def set_up() -> Module:
        dtype = _stored_dtype(run)
        if isinstance(source, Workload) and dtype is not None and (run.dtype or not run.is_mixed):
            _cast(
                workload, dtype, keep=() if dtype is torch.float32 else _adapters(workload)
            )  # as peft would load them
        shares_first = _adapts_all_layers_alike(run.lora) and "every_n_layers" not in run.checkpoint_options
        if share_layers and shares_first:  # then adapters are built for one layer of each kind
            stand_in.shared = share_identical_layers(workload)
        _check_supported(stand_in, run)
        _choose_attention(stand_in, run)
        if run.quantize is not None:
            _quantise(stand_in, run.quantize, is_double=run.double_quantises)
        if run.recompute is not None:
            _checkpoint(workload.model, run.checkpoint_options)
        if add_tiled_loss is not None:
            add_tiled_loss(next(transformers_in(workload)))
        if run.lora is not None:
            workload.replace_model(_with_adapters(workload.model, run.lora))
        if share_layers and not shares_first:
            stand_in.shared = share_identical_layers(workload)
        if run.adapter_dtype is not None:
            _cast_parameters(_adapters(workload), getattr(torch, run.adapter_dtype))
        if run.casts_everything:
            if run.sharding == "fsdp" and not stand_in.packed:  # as Accelerate does, to accumulate in float32
                _cast_parameters(
                    [weight for weight in workload.model.parameters() if weight.requires_grad], torch.float32
                )
            stand_in.stored = stand_in.weights().total
            _cast(workload, getattr(torch, run.compute_dtype))
        if stand_in.packed and run.autocasts:
            for module in workload.modules():
                # peft's layers for bitsandbytes leave it to autocast to cast the adapters' input.
                if hasattr(module, "cast_input_dtype_enabled"):
                    vars(module)["cast_input_dtype_enabled"] = False
        return workload

    build_without_memory(set_up)
    return stand_in


def inventory_of_traceable(model: Module) -> Inventory:
    if any(map(torch.nn.parameter.is_lazy, model.parameters())):
        raise UnsupportedModelError("tracing would initialise the model's lazy layers; run one forward pass first")
    return inventory(model)


def _stored_dtype(run: RunSpec) -> torch.dtype | None:
    """None for whatever the config or the live model has."""
    name = run.dtype or ("float32" if run.is_mixed else run.compute_dtype)
    return None if name == "auto" else getattr(torch, name)


def _from_config(values: Mapping[str, Any], run: RunSpec) -> StandIn:
    attention = "eager" if run.attn_implementation == "eager" else None  # some models choose their classes by it
    model = model_from_config(values, _stored_dtype(run), attention)
    stand_in = StandIn(Workload(model), inventory(model))
    if values.get("quantization_config") and run.quantize is None:
        stand_in.assumptions.append("The config's quantization_config is ignored: the weights are counted unquantised.")
    return stand_in


def _from_live_models(workload: Workload) -> StandIn:
    found = inventory_of_traceable(workload)
    stand_in = StandIn(meta_copy(workload, found), found)
    modules = dict(modules_by_prefix(stand_in.workload))
    for other in workload.others():
        size = format_bytes(sum(entry.bytes for entry in inventory(other).parameters))
        stand_in.assumptions.append(f"The weights include {size} of another model, a {type(other).__name__}.")
    for entry in found.parameters:
        if entry.packed and is_bitsandbytes(entry.tensor):
            layer: Any = modules[entry.name.removesuffix("weight")]
            stand_in.packed[layer] = entry.bytes
            stand_in.shards_quantised = entry.tensor.is_floating_point()
            run_as_quantised(layer, "int8" if entry.dtype == "int8" else "nf4")
        elif entry.packed or entry.unknown:
            stand_in.unknown_memory = stand_in.unknown_memory or (
                f"{entry.name} is stored as {entry.dtype}, and only bitsandbytes' kernels are modelled. "
                "Pass the model's config with quantize='nf4' or 'int8', or run a step under measure_memory"
            )
    return stand_in


def _adapters(model: Module) -> set[Tensor]:
    names = ((module, name) for module in model.modules() for name in getattr(type(module), "adapter_layer_names", ()))
    return {weight for module, name in names for weight in getattr(module, name).parameters()}


def _cast_parameters(parameters: Iterable[Tensor], dtype: torch.dtype) -> None:
    for parameter in parameters:
        if parameter.is_floating_point() and parameter.dtype != dtype:
            parameter.data = parameter.data.to(dtype)


def _cast(model: Module, dtype: torch.dtype, keep: Collection[Tensor] = ()) -> None:
    parameters = [weight for weight in model.parameters() if weight.dtype != dtype and weight not in keep]
    if not parameters:  # it was loaded so, and any buffer of another dtype is meant to be
        return
    _cast_parameters(parameters, dtype)
    for module in model.modules():
        buffers: Any = own_buffers(module)
        for name, buffer in buffers.items():
            if buffer is not None and buffer.is_floating_point():
                buffers[name] = buffer.to(dtype)


def _check_supported(stand_in: StandIn, run: RunSpec) -> None:
    for module in stand_in.workload.modules():
        if isinstance(module, torch.nn.RNNBase | torch.jit.ScriptModule):
            stand_in.unknown_memory = (
                f"{type(module).__name__} runs kernels whose memory torch does not show; "
                "run a step under measure_memory instead"
            )
    if run.loss != "full" and output_head(stand_in.model) is None:
        raise UnavailableOptionError(
            f"a {run.loss} loss needs a language model's head that transformers' get_output_embeddings() finds, and "
            f"{type(stand_in.model).__name__} has none; use 'full', or pass your own loss as step=",
            "loss",
        )


def _choose_attention(stand_in: StandIn, run: RunSpec) -> None:
    models = list(transformers_in(stand_in.model))
    wanted = run.attn_implementation
    if wanted is not None and not (models and kernels.supports_attention(models[0], wanted)):
        name = type(models[0] if models else stand_in.model).__name__
        raise ValueError(f"{name} has no attn_implementation {wanted!r}; leave it out to use the model's own")
    for config in kernels.configs_in(stand_in.workload):
        attention = wanted or kernels.attention_of(config)
        if "flash" in attention:
            stand_in.uses_flash = True
        elif attention not in ("eager", "sdpa"):
            stand_in.unknown_memory = (
                f"the memory of {attention} is not modelled; pass attn_implementation='flash_attention_2' or 'sdpa'"
            )
        kernels.use_training_kernels(config, "eager" if attention == "eager" else "sdpa")


def _quantise(stand_in: StandIn, scheme: Quantize, *, is_double: bool) -> None:
    if stand_in.packed:
        raise ValueError("the model is quantised already; leave quantize out, or pass its config")
    has_adapters = _has_adapters(stand_in.model)
    for layer in quantisable_layers(stand_in.model):
        if not (has_adapters and layer.weight.requires_grad):
            stand_in.packed[layer] = packed_bytes(layer, scheme, is_double=is_double)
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


def _checkpoint(model: Module, options: Mapping[str, object]) -> None:
    if not _switch_checkpointing_on(model, options):
        raise UnavailableOptionError(
            f"{type(next(transformers_in(model), model)).__name__} has no switch for checkpointing; "
            "leave recompute out. Checkpointing in your own code is counted automatically",
            "recompute",
        )


def _switch_checkpointing_on(module: Any, options: Mapping[str, object]) -> bool:
    """In the outermost models that have a switch: transformers', diffusers' or timm's. Returns whether any has."""
    if is_instance(module, "transformers.modeling_utils", "PreTrainedModel"):
        if module.supports_gradient_checkpointing and not module.is_gradient_checkpointing:
            arguments = {"use_reentrant": options.get("use_reentrant", False)}
            module.gradient_checkpointing_enable(arguments, **{key: options[key] for key in options.keys() - arguments})
        return bool(module.supports_gradient_checkpointing)
    for name in ("enable_gradient_checkpointing", "set_grad_checkpointing"):
        if hasattr(type(module), name):
            with contextlib.suppress(ValueError, AssertionError):  # so say those that cannot
                getattr(module, name)()
                return True
    return sum(_switch_checkpointing_on(child, options) for child in module.children()) > 0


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
