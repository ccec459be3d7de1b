"""trl's tiled loss, and keeping a copy of one of its trainers from reaching outside the process.

Run on trl 1.21.
"""

from __future__ import annotations

import contextlib
import fnmatch
import importlib.util
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from toolkit._base.imports import is_module
from toolkit.errors import MissingDependencyError

if TYPE_CHECKING:
    from transformers import PreTrainedModel, Trainer

TILED_LOSS_ARGUMENTS = {"fused_lm_head": True}


def tiled_loss_installer() -> Callable[[PreTrainedModel], None]:
    """What gives a model the head that `SFTTrainer` does. It runs when the model is given `TILED_LOSS_ARGUMENTS`."""
    utils = importlib.import_module("trl.trainer.utils") if importlib.util.find_spec("trl") else None
    if utils is None or not hasattr(utils, "add_fused_lm_head"):
        raise MissingDependencyError("loss='tiled' traces trl's own head: pip install --upgrade trl, or use 'chunked'")
    return lambda model: utils.add_fused_lm_head(model, outputs=("log_probs", "entropy", "is_top1"))


def cuda_replacements(add_matmul: Callable[..., None]) -> list[tuple[object, str, Callable[..., object]]]:
    """What to replace so that trl takes its paths for a GPU, on which Triton's kernels work in place.

    `add_matmul(sum, left, right)` stands for a matmul of 16-bit operands that adds to a float32 sum.
    """
    utils, tiles = sys.modules.get("trl.trainer.utils"), sys.modules.get("trl.kernels.chunked_logprob")
    replacements: list[tuple[object, str, Callable[..., object]]] = [
        (utils, "_use_triton", lambda device: True),
        (
            utils,
            "_supports_trl_loss_kernel",
            lambda logits, index=None, _=None: index is None or index.ndim < logits.ndim,
        ),
        (tiles, "_forward_tile", lambda *args, **kwargs: None),
        (tiles, "_backward_tile", lambda *args, **kwargs: None),
        (tiles, "_addmm_fp32", add_matmul),
    ]
    return [(owner, name, function) for owner, name, function in replacements if hasattr(owner, name)]


def keep_inside(trainer: Trainer) -> None:
    """Have a copy of a trainer generate by itself, and call no reward function, tool or environment of the user's.

    Those may run code, or call a service that charges. Reward models still run.
    """

    def by_position(completions: list[object], **_: object) -> list[float]:
        return [float(position) for position in range(len(completions))]

    state = vars(trainer)
    if "reward_funcs" in state:
        state["reward_funcs"] = [reward if is_module(reward) else by_position for reward in state["reward_funcs"]]
    for name in state.keys() & {"tools", "environments", "environment_factories", "rollout_func"}:
        state[name] = None
    for name in state.keys() & {"use_vllm", "use_transformers_continuous_batching"}:
        state[name] = False
    if "_dist" in state:
        state["_dist"] = type(state["_dist"])(trainer.accelerator)
    if "maybe_activation_offload_context" in state:
        state["maybe_activation_offload_context"] = contextlib.nullcontext()


def has_equal_rewards(trainer: Trainer | None, otherwise: bool) -> bool:
    """Whether each prompt's answers all got one reward in the last generation; `otherwise` once that is logged."""
    metrics = getattr(trainer, "_metrics", {}).get("train", {})
    if not (shares := metrics.get("frac_reward_zero_std")):
        return otherwise
    # RLOO takes that share after it has added the KL penalty. Each function's own spread is over all the prompts.
    spreads = [values[-1] for name, values in metrics.items() if values and fnmatch.fnmatch(name, "rewards/*/std")]
    return bool(shares[-1] == 1) or (bool(spreads) and all(spread < 1e-6 for spread in spreads))
