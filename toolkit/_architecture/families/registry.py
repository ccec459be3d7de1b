"""The table of families, and the checks that come before any reader.

Decorators put a reader in the table. They apply from the bottom up, so a `family` has all the `defaults` and `aliases`
below it, the nearest winning. A relative that shares a reader is stacked on top, with only the defaults that differ.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from toolkit._architecture.layers import Layers
from toolkit._architecture.values import Config, NoFormulaError, Values, named_class

Reader = Callable[[Config], Layers]


class Family(NamedTuple):
    read: Reader
    classes: Sequence[str] = ()
    defaults: Mapping[str, object] = {}
    aliases: Mapping[str, str] = {}

    def config(self, values: Values) -> Config:
        return Config(values, self.defaults, self.aliases)


Decorator = Callable[[Reader | Family], Family]

FAMILIES: dict[str, Family] = {}
ACTIVATION_PARAMETERS = {"prelu": 1, "xielu": 2}  # all other activation functions have none
_ACTIVATION_KEYS = (
    "hidden_act",
    "hidden_activation",
    "activation_function",
    "activation",
    "classifier_activation",
    "mlp_hidden_act",
    "mamba_hidden_act",
)
# Their config classes refuse a width that the heads do not divide, even if `head_dim` is given.
_HEADS_DIVIDE_THE_WIDTH = {
    "arcee",
    "cwm",
    "deepseek_v2",
    "exaone",
    "gemma2",
    "gemma3_text",
    "internlm3",
    "llama",
    "minicpm3",
    "vaultgemma",
}


def family(model_type: str, *classes: str) -> Decorator:
    """Register the reader below for `model_type`. `classes` names the model classes that it describes."""

    def register(below: Reader | Family) -> Family:
        FAMILIES[model_type] = _as_family(below)._replace(classes=classes)
        return FAMILIES[model_type]

    return register


def defaults(**values: object) -> Decorator:
    """The config class's defaults. A key that has none here is null, which for a flag means false."""
    return lambda below: _as_family(below)._replace(defaults={**_as_family(below).defaults, **values})


def aliases(**other_names: str) -> Decorator:
    """For each key that the reader asks for, the other name that the config class accepts."""
    return lambda below: _as_family(below)._replace(aliases={**_as_family(below).aliases, **other_names})


def _as_family(below: Reader | Family) -> Family:
    return below if isinstance(below, Family) else Family(below)


def read_layers(values: Values) -> Layers:
    """The layers of the model that a config describes."""
    model_type = values["model_type"]
    if model_type not in FAMILIES:
        raise NoFormulaError(f"there is no formula for model_type {model_type!r}")
    known = FAMILIES[model_type]
    config = known.config(values)

    # Letter case is ignored because early Llama checkpoints say LLaMAForCausalLM.
    class_name = named_class(values)
    if class_name and class_name.lower() not in map(str.lower, known.classes):
        raise config.unsupported(f"the head of {class_name!r}, only with that of {known.classes[0]}")
    config.require("pruned_heads", {})
    for key in _ACTIVATION_KEYS:
        # A reader counts an activation's parameters only if its family has such an activation by default.
        if key not in known.defaults and str(values.get(key)) in ACTIVATION_PARAMETERS:
            raise config.unsupported(f"the learned activation {values[key]!r}")
    if model_type in _HEADS_DIVIDE_THE_WIDTH:
        config.quotient("hidden_size", "num_attention_heads")
    layers = known.read(config)
    if "per_layer_config" not in config.keys_read:
        config.require("per_layer_config", {})
    return layers
