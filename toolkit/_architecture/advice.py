"""What to tell a user whose config cannot be counted: advice that works for that config."""

import os
from pathlib import Path

from toolkit._architecture.renamed import foreign_keys, type_of_named_class
from toolkit._architecture.values import Values, named_class
from toolkit._base.imports import is_module
from toolkit._base.text import abridge

# The shape of each argument of some diffusers models. A string stands for the config's value of that key.
_DIFFUSERS_INPUTS: dict[str, dict[str, tuple[int | str, ...]]] = {
    "FluxTransformer2DModel": {
        "hidden_states": (1, 4096, "in_channels"),
        "encoder_hidden_states": (1, 512, "joint_attention_dim"),
        "pooled_projections": (1, "pooled_projection_dim"),
        "img_ids": (4096, 3),
        "txt_ids": (512, 3),
    },
    "SD3Transformer2DModel": {
        "hidden_states": (1, "in_channels", "sample_size", "sample_size"),
        "encoder_hidden_states": (1, 333, "joint_attention_dim"),
        "pooled_projections": (1, "pooled_projection_dim"),
    },
    "WanTransformer3DModel": {
        "hidden_states": (1, "in_channels", 21, 60, 104),
        "encoder_hidden_states": (1, 512, "text_dim"),
    },
}


def how_to_count(source: object, values: Values) -> str:
    """How to count a model that has no formula. Only here, on the way to an error, is transformers imported."""
    if is_module(source):
        return "trace_flops(model, seq_len) counts it by running it"
    if _transformers_can_build(values):
        return "trace_flops(config, seq_len) counts it by running the model on the meta device"
    advice = (
        "The installed transformers cannot build it either, and no code from a repo is run. Build the model with its "
        "own code or a newer transformers, under `with torch.device('meta')`, and call trace_flops(model, seq_len)"
    )
    named_type = type_of_named_class(values)
    if named_type is None:
        return advice
    return (
        f"It names {named_class(values)}, but has keys which that class ignores: "
        f"{abridge(foreign_keys(values, named_type))}. "
        f"If they change no layer, set model_type to {named_type!r}. {advice}"
    )


def _transformers_can_build(values: Values) -> bool:
    import transformers

    types = set(map(str.lower, transformers.CONFIG_MAPPING.keys()))
    classes = set(map(str.lower, dir(transformers)))
    class_name = named_class(values)
    return values["model_type"] in types and (class_name is None or class_name.lower() in classes)


def how_to_trace_diffusers(source: object, values: Values) -> str:
    """The message for a diffusers config, which ends in lines to paste."""
    name = values["_class_name"]
    if not isinstance(name, str) or not name.isidentifier():
        name = "ModelClass"
    if name.endswith("Pipeline"):
        return f"this describes a whole diffusers {name}; pass the folder of one of its models, such as transformer/"
    config = "config"
    if isinstance(source, str | os.PathLike):
        config = f"diffusers.{name}.load_config({str(Path(source).expanduser())!r})"
    return (
        "this is a diffusers config, which does not say how large the model's inputs are. "
        "Build the model without memory, and trace it on inputs of the size that you use:\n"
        "    import diffusers, torch\n"
        "    from toolkit.flops import trace_flops\n"
        "    with torch.device('meta'):\n"
        f"        model = diffusers.{name}.from_config({config})\n"
        f"        inputs = {_diffusers_inputs(name, values)}\n"
        "    print(trace_flops(model, inputs=inputs))"
    )


def _diffusers_inputs(name: str, values: Values) -> str:
    if name not in _DIFFUSERS_INPUTS:
        return "dict(...)  # a tensor for each argument of model.forward"
    shapes = _DIFFUSERS_INPUTS[name] | {"timestep": (1,)}
    if values.get("guidance_embeds"):
        shapes["guidance"] = (1,)
    lines = []
    for argument, shape in shapes.items():
        sizes = [f"model.config.{size}" if isinstance(size, str) else str(size) for size in shape]
        lines.append(f"            {argument}=torch.ones({', '.join(sizes)}),\n")
    return f"dict(\n{''.join(lines)}        )"
