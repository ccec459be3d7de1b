"""What Trainer, Accelerate and DeepSpeed need to resume, going by what each writes and reads, and in which order."""

import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from toolkit._base.text import abridge
from toolkit.hub._audit.findings import Findings, Use
from toolkit.hub._checkpoint.names import FSDP_SUBFOLDER

_TRAINER_STATE = "trainer_state.json"
_TRAINER_FOLDER = re.compile(r"checkpoint-\d+")
# `optimizer_0` is FSDP's subfolder.
_OPTIMIZER = re.compile(r"optimizer(\.pt|\.bin|_0|(_0)?_rank\d+\.bin)|rank\d+-of-\d+-optimizer\.pt")
_FSDP_WEIGHTS_BY_OPTIMIZER = {"optimizer.bin": "pytorch_model_fsdp.bin", "optimizer_0": FSDP_SUBFOLDER}
_ACCELERATE_FILE = re.compile(r"random_states_\d+\.pkl|scheduler\.bin")
# `save_state` numbers its objects of each kind: `model.safetensors`, then `model_1.safetensors`.
_ACCELERATE_OBJECT = re.compile(
    r"(?P<stem>(pytorch_)?(?P<kind>model|optimizer|scheduler|custom_checkpoint))(_(?P<index>\d{1,3}))?"
    r"(?P<suffix>\.(safetensors|bin|pkl))"
)
_NUMBERED_SAVE = re.compile(r"(?P<stem>.*?)(?P<number>\d+)")
_NAME_OF_A_STEP = re.compile(r"(?i)checkpoint|ckpt|step|iter|epoch")  # `run_1` and `run_2` may hold other objects
_MOST_RANKS = 100_000  # so that a damaged count cannot take for ever

EngineState = Mapping[str, Any]
"""What a file of DeepSpeed's model states holds."""


def check_training_state(
    folder: Path, names: Collection[str], world_size: int, engine: EngineState | None, findings: Findings
) -> None:
    """`names` are the folder's files and subfolders, and `world_size` is what Trainer's arguments record, or 1."""
    has_optimizer = engine is not None or any(map(_OPTIMIZER.fullmatch, names))
    has_arguments = "training_args.bin" in names
    is_in_a_run = bool(_TRAINER_FOLDER.fullmatch(folder.name))
    has_more = has_optimizer or any(name.startswith(("rng_state", "scheduler.pt")) for name in names)
    findings.has_training_state |= has_optimizer
    if any(map(_ACCELERATE_FILE.fullmatch, names)) or ("optimizer.bin" in names and not has_arguments):
        lacking = _lacking_objects(folder, names) | _lacking_for_accelerate(names, has_optimizer)
    elif _TRAINER_STATE in names and has_more:
        lacking = _lacking_for_trainer(names, has_optimizer, world_size, engine)
    elif _TRAINER_STATE not in names and ((has_arguments and has_more) or (is_in_a_run and _could_be_trainers(names))):
        lacking = {_TRAINER_STATE: "Trainer writes it last, and cannot resume without it"}
    else:
        lacking = {}
    for name, consequence in lacking.items():
        findings.add_problem(f"{name} is missing: {consequence}", Use.RESUMING)
    if not (has_optimizer or lacking) and (_TRAINER_STATE in names or "random_states_0.pkl" in names):
        findings.notes.append(
            "there is no optimizer state, so a run that resumes from this starts its optimizer afresh"
        )


def _could_be_trainers(names: Collection[str]) -> bool:
    """Whether a `checkpoint-N` may be Trainer's, killed early. It writes its arguments before `optimizer.pt`."""
    return "training_args.bin" in names or not {"optimizer.pt", ".metadata", "model_index.json"} & set(names)


def _lacking_for_trainer(
    names: Collection[str], has_optimizer: bool, world_size: int, engine: EngineState | None
) -> dict[str, str]:
    """Trainer passes over most missing files with at most a line in its log, and trains on."""
    lacking = {}
    if not has_optimizer:
        optimizer = "optimizer_0/" if FSDP_SUBFOLDER in names else "optimizer.pt"
        lacking[optimizer] = "Trainer would resume with a fresh optimizer and scheduler"
    if "scheduler.pt" not in names and not (engine and engine.get("lr_scheduler")):
        lacking["scheduler.pt"] = "Trainer would " + (
            "fail" if engine else "resume with a fresh optimizer and scheduler"
        )
    for optimizer, weights in _FSDP_WEIGHTS_BY_OPTIMIZER.items():
        if optimizer in names and weights not in names:
            lacking[weights] = "under FSDP, Trainer resumes from these weights"
    if "rng_state.pth" not in names:
        is_one_process = world_size == 1 and not any(name.startswith("rng_state_") for name in names)
        absent = ["rng_state.pth"] if is_one_process else absent_ranks("rng_state_{}.pth", names, max(2, world_size))
        if absent:
            lacking[abridge(absent, 3)] = "a resumed run would draw other random numbers, as for dropout"
    return lacking


def _lacking_for_accelerate(names: Collection[str], has_optimizer: bool) -> dict[str, str]:
    """`save_state` writes the models, the optimizers, the schedulers, and each rank's random state last."""
    lacking = {}
    if not has_optimizer and "scheduler.bin" in names:
        lacking["optimizer.bin"] = "there is a scheduler for it, and load_state would fail"
    if absent := absent_ranks("random_states_{}.pkl", names):
        lacking[abridge(absent, 3)] = "Accelerate writes it last, so the save may be partial"
    return lacking


def _lacking_objects(folder: Path, names: Collection[str]) -> dict[str, str]:
    """Nothing lists Accelerate's objects. A gap in their numbers shows a lost one, and so does the save before."""
    present = _accelerate_objects(names)
    expected = {}
    for (kind, count), match in present.items():
        for index in range(count):
            number = f"_{index}" if index or kind == "custom_checkpoint" else ""
            expected[kind, index] = f"{match['stem']}{number}{match['suffix']}", f"there is a {match[0]}"
    if previous := _previous_save(folder):
        for key, match in _accelerate_objects(path.name for path in previous.iterdir()).items():
            expected[key] = match[0], f"{previous.name} has it"
    return {name: f"{why}, and load_state would fail" for key, (name, why) in expected.items() if key not in present}


def _accelerate_objects(names: Iterable[str]) -> dict[tuple[str, int], re.Match[str]]:
    matches = filter(None, map(_ACCELERATE_OBJECT.fullmatch, sorted(names)))
    return {(match["kind"], int(match["index"] or 0)): match for match in matches}


def _previous_save(folder: Path) -> Path | None:
    """Accelerate's last finished save beside this one, whose name differs only in a lower number."""
    own = _NUMBERED_SAVE.fullmatch(folder.name)
    if not (own and _NAME_OF_A_STEP.search(own["stem"])):
        return None
    matches = (_NUMBERED_SAVE.fullmatch(path.parent.name) for path in folder.parent.glob("*/random_states_0.pkl"))
    saves = {int(match["number"]): match[0] for match in matches if match and match["stem"] == own["stem"]}
    earlier = [number for number in saves if number < int(own["number"])]
    return folder.with_name(saves[max(earlier)]) if earlier else None


def check_trainer_state(state: Mapping[str, Any], name: str, findings: Findings) -> None:
    """Trainer takes a default for what the file lacks, and then fails or starts from step 0."""
    if not isinstance(state.get("global_step"), int):
        findings.add_problem(f'{name} has no "global_step", so Trainer cannot resume from it', Use.RESUMING)


def absent_ranks(template: str, names: Iterable[str], at_least: int = 1) -> list[str]:
    """The files of this template, with a rank in its `{}`, that are missing below the highest rank."""
    before, _, after = template.partition("{}")
    pattern = re.compile(rf"{re.escape(before)}(\d+){re.escape(after)}")
    ranks = {int(match[1]) for match in map(pattern.fullmatch, names) if match}
    count = min(max(at_least, max(ranks, default=0) + 1), _MOST_RANKS)
    return [f"{before}{rank}{after}" for rank in range(count) if rank not in ranks]


def check_zero_save(prefix: str, names: Collection[str], model_states: EngineState, findings: Findings) -> None:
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
        findings.add_problem(
            f"DeepSpeed's save from {len(data_ranks) * len(model_ranks)} ranks lacks {abridge(missing)}"
        )
