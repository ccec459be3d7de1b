"""Which files a save of Trainer, Accelerate or DeepSpeed must have, going by the order in which each writes them."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from toolkit._base.text import abridge
from toolkit.hub._audit.findings import Findings
from toolkit.hub._checkpoint.names import LATEST

_TRAINER_STATE = "trainer_state.json"
_TRAINER_FOLDER = re.compile(r"checkpoint-\d+")
_OPTIMIZER = re.compile(r"optimizer(\.pt|\.bin|_0)|rank\d+-of-\d+-optimizer\.pt")  # `optimizer_0` is FSDP's subfolder
_MOST_RANKS = 100_000  # so that a damaged count cannot take for ever


def check_trainer_save(folder_name: str, names: Collection[str], findings: Findings) -> None:
    """`Trainer._save_checkpoint` writes the model, the optimizer, the scheduler, the generators, and its state last."""
    has_generators = any(name.startswith("rng_state") for name in names)
    has_optimizer = any(map(_OPTIMIZER.fullmatch, names))
    has_scheduler = "scheduler.pt" in names
    is_in_a_run = bool(_TRAINER_FOLDER.fullmatch(folder_name))
    wrote_arguments = "training_args.bin" in names
    if _TRAINER_STATE not in names:
        # The model that a run ends with has only the arguments beside it, and another loop's save has not those.
        if wrote_arguments and (is_in_a_run or has_optimizer or has_scheduler or has_generators):
            findings.problems.append(
                f"{_TRAINER_STATE} is missing: Trainer writes it last, and cannot resume without it"
            )
    elif LATEST in names:
        return  # DeepSpeed keeps the optimizer, and perhaps the scheduler, in its own subfolder
    elif not (has_optimizer or has_scheduler or has_generators):
        findings.notes.append(
            "there is no optimizer state, so a run that resumes from this starts its optimizer afresh"
        )
    elif not (has_optimizer and has_scheduler):
        missing = "scheduler.pt" if has_optimizer else "optimizer.pt"
        findings.problems.append(f"{missing} is missing, so Trainer would resume with a fresh optimizer and scheduler")


def check_accelerate_save(names: Collection[str], findings: Findings) -> None:
    """`Accelerator.save_state` writes the models, the optimizers, the schedulers, and the generators last."""
    is_accelerates = "optimizer.bin" in names and "training_args.bin" not in names
    if is_accelerates and "random_states_0.pkl" not in names:
        findings.problems.append(
            "random_states_0.pkl is missing: Accelerate writes it last, so the save may be partial"
        )


def check_zero_save(prefix: str, names: Collection[str], model_states: Mapping[str, Any], findings: Findings) -> None:
    """Each rank writes files of its own, and every file of model states records how many ranks there were."""
    stage = model_states.get("ds_config", {}).get("zero_optimization", {}).get("stage", 0)
    has_optimizer_files = any(re.search(r"zero_pp_rank_.*_optim_states", name) for name in names)
    data_ranks = range(min(model_states.get("dp_world_size", 1), _MOST_RANKS))
    model_ranks = range(min(model_states.get("mp_world_size", 1), _MOST_RANKS // max(1, len(data_ranks))))
    # The optimizer's files start with `bf16_` in that precision.
    precision = "bf16_" if any(name.startswith("bf16_") for name in names) else ""
    expected = []
    for model_rank in model_ranks:
        model_part = f"mp_rank_{model_rank:02}"
        if stage != 3:
            expected.append(f"{model_part}_model_states.pt")
        for data_rank in data_ranks:
            if stage == 3:
                expected.append(f"zero_pp_rank_{data_rank}_{model_part}_model_states.pt")
            if stage or has_optimizer_files:
                expected.append(f"{precision}zero_pp_rank_{data_rank}_{model_part}_optim_states.pt")
    missing = [prefix + name for name in expected if name not in names]
    if missing:
        findings.problems.append(
            f"DeepSpeed's save from {len(data_ranks) * len(model_ranks)} ranks lacks {abridge(missing)}"
        )
