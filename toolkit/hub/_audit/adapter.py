"""Checking a peft adapter against the layers that its config would add to its base model."""

from __future__ import annotations

import importlib.util
import re
from typing import TYPE_CHECKING, Any

from toolkit._base.json import parse_object
from toolkit._names.matching import Shapes
from toolkit.errors import HubError
from toolkit.hub._audit.findings import Findings
from toolkit.hub._audit.model import Config, Misfit, build, check_not_compiled, libraries_silenced, one_line
from toolkit.hub._sources import Access, open_source

if TYPE_CHECKING:
    from torch.nn import Module

_HEADS = {
    "CAUSAL_LM": "ForCausalLM",
    "FEATURE_EXTRACTION": "Model",
    "QUESTION_ANS": "ForQuestionAnswering",
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
}
_LORA_MATRIX = re.compile(r"(?P<layer>.*)\.lora_(?P<half>[AB])\.weight")


def check_adapter(config: Config, name: str, saved: Shapes, access: Access, findings: Findings) -> None:
    """Check the weights against the adapter config called `name`. `access` is for the base model's config."""
    if not isinstance(config.get("peft_type"), str):
        findings.add_problem(f'{name} has no "peft_type", so peft cannot load it')
        return
    base_name = config.get("base_model_name_or_path")
    misfits, reason = [], "it names no base model"
    if importlib.util.find_spec("peft") is None:
        reason = "peft is not installed"
    elif base_name:
        try:
            with open_source(base_name, access, ["config.json"]) as source:
                base = parse_object(source.fetch("config.json").read_bytes(), base_name)
            with libraries_silenced():
                import peft  # noqa: F401 (an import inside the sandbox would make its constants meta tensors)

                for class_name in _base_classes(config, base):
                    misfits.append(_compare(build(base | {"architectures": [class_name]}), config, saved))
                    if not misfits[-1].unexpected:  # so this is the class that it was trained on
                        break
        except HubError:
            reason = f"the config of its base model, {base_name}, is neither on disk nor in the cache"
        except Exception as error:  # peft raises errors of every kind
            reason = one_line(error)
            if not misfits and "not found in the base model" in str(error):
                findings.add_problem(f"{name} does not fit its base model: {reason}")
                return
    if misfits:
        min(misfits, key=lambda misfit: len(misfit.unexpected)).report(findings, f"the adapter of {name}")
        return
    findings.notes.append(f"the adapter was not checked against its base model: {reason}")
    check_not_compiled(saved, findings)
    if config.get("peft_type") == "LORA":
        _compare_lora_alone(config, saved).report(findings, f"the adapter of {name}")


def _base_classes(config: Config, base: Config) -> list[str]:
    """The classes that the base may have been loaded as. peft records the class only when there is no task."""
    import transformers

    recorded = (config.get("auto_mapping") or {}).get("base_model_class")
    own = (base.get("architectures") or [""])[0]
    for_task = re.sub(r"(For[A-Z]\w*|LMHeadModel|Model)$", _HEADS.get(config.get("task_type", ""), r"\1"), own)
    names = [recorded] if recorded else list(dict.fromkeys([for_task, own]))
    return [name for name in names if hasattr(transformers, name)] or names


def _compare(base: Module, config: Config, saved: Shapes) -> Misfit:
    """A saved head or embedding counts only by its name, since the user's code gives it its size."""
    import peft
    from peft.mapping import PEFT_TYPE_TO_PREFIX_MAPPING

    from toolkit._tracing.models.from_config import build_without_memory

    # Initialisations such as PiSSA's need the base's values, and change no shape.
    settings = {key: value for key, value in config.items() if key not in ("init_lora_weights", "loftq_config")}
    adapter_config: Any = peft.PeftConfig.from_peft_type(**settings)
    model = build_without_memory(lambda: peft.get_peft_model(base, adapter_config))
    written = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    marker = "prompt_" if adapter_config.is_prompt_learning else PEFT_TYPE_TO_PREFIX_MAPPING[adapter_config.peft_type]
    # What the layers share, such as VeRA's projections, lies outside the base model.
    own = {name for name in written if marker in name or not name.startswith("base_model.model.")}
    expected = {name: tuple(tensor.shape) for name, tensor in written.items() if name in own}
    found: Shapes = {name: shape for name, shape in saved.items() if marker in name or name in own}
    if not expected.keys() <= found.keys():
        found = _as_peft_loads(model, adapter_config, found)
    modules_to_save = {name: saved.get(name, tensor.shape) for name, tensor in written.items() if name not in own}
    return _misfit(
        {**found, **{name: saved[name] for name in modules_to_save if name in saved}}, expected | modules_to_save
    )


def _as_peft_loads(model: Module, adapter_config: Any, saved: Shapes) -> Shapes:
    """An adapter from before transformers renamed or fused the base's layers is converted as it is loaded."""
    import torch

    try:
        from peft.utils.transformers_weight_conversion import convert_peft_adapter_state_dict_for_transformers
    except ImportError:  # transformers 4 converts nothing
        return saved
    tensors = {name: torch.empty(shape, device="meta") for name, shape in saved.items()}
    converted = convert_peft_adapter_state_dict_for_transformers(model, adapter_config, tensors, "default")
    return {name.replace(".default.", "."): tuple(tensor.shape) for name, tensor in converted.items()}


def _compare_lora_alone(config: Config, saved: Shapes) -> Misfit:
    """Without the base: each layer has both of its matrices, and they have the config's rank."""
    is_rank_known = isinstance(config.get("r"), int) and not (
        config.get("rank_pattern") or config.get("target_parameters")
    )
    expected = {}
    for match in filter(None, map(_LORA_MATRIX.fullmatch, saved)):
        for half, axis in ("A", 0), ("B", 1):
            name = f"{match['layer']}.lora_{half}.weight"
            shape = list(saved.get(name, ()))
            if is_rank_known and len(shape) == 2:
                shape[axis] = config["r"]
            expected[name] = tuple(shape)
    return _misfit({name: saved[name] for name in expected if name in saved}, expected)


def _misfit(found: Shapes, expected: Shapes) -> Misfit:
    return Misfit(
        {name: shape for name, shape in expected.items() if name not in found},
        {name: shape for name, shape in found.items() if name not in expected},
        {name: (found[name], shape) for name, shape in expected.items() if found.get(name, shape) != shape},
    )
