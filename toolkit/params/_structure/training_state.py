"""Separating a model's tensors from the optimizer's and the trainer's, in a checkpoint that holds them all."""

import re
from collections.abc import Collection

# An optimizer's `state_dict()` keeps its tensors under `state`, as in `optimizer_states.0.state.7.exp_avg`.
_OPTIMIZER = re.compile(r"(?P<prefix>(?:[^.]+\.)?[^.]*opt[^.]*)(?:\.\d+)?\.state\.", re.IGNORECASE)
# The keys under which Lightning and the usual training loops save other tensors beside a model.
_OTHER_STATE = re.compile(
    r"(?P<prefix>callbacks|loops|(?:lr_)?schedulers?|(?:loss_|grad_)?scaler"
    r"|ema|model_ema|ema_model|ema_state_dict|state_dict_ema)\."
)
_RANDOM_STATE = re.compile(r"(?P<prefix>\w*rng_states?|(?:\w+_)?rng)(?:\.|$)")  # one tensor, or one for each device


def training_state_prefixes(names: Collection[str]) -> dict[str, str]:
    """Map each name that is not the model's to its group, such as `optimizer`. Empty if no model would be left."""
    prefixes = {}
    for name in names:
        match = _OPTIMIZER.match(str(name)) or _OTHER_STATE.match(str(name)) or _RANDOM_STATE.match(str(name))
        if match:
            prefixes[name] = match["prefix"]
    return prefixes if len(prefixes) < len(names) else {}
