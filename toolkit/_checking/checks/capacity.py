"""Whether the largest batch fits the device."""

from typing import Any

from toolkit._base.text import format_bytes
from toolkit._checking.checks.problem import Problem
from toolkit._checking.report import NotCheckedError
from toolkit._checking.run import Run
from toolkit._checking.runner import default_step
from toolkit.memory import estimate_memory


def does_not_fit(run: Run) -> Problem | None:
    given = run.given
    own = given.trainer.args.device if given.trainer else next(given.model.parameters()).device
    if given.device is None and given.capacity is None and own.type != "cuda":
        raise NotCheckedError("the run is not on a GPU; pass device= or capacity= to ask about one")
    setup: dict[str, Any] = {
        "device": given.device or (str(own) if own.type == "cuda" else "cpu"),
        "capacity": given.capacity,
    }
    if given.trainer is None:
        setup |= {"inputs": run.data.extremes["batch", "size"][1], "step": given.step or default_step}
        if given.optimizers:
            setup["optimizer"] = lambda _: list(given.optimizers)
    estimate = estimate_memory(given.trainer or given.model, **setup)
    if estimate.fits is None or estimate.capacity is None:
        raise NotCheckedError("; ".join(estimate.unmodelled) or "the device's capacity is not known")
    if estimate.fits:
        return None
    return Problem(
        f"The largest batch needs {format_bytes(estimate.required)}, and the device has "
        f"{format_bytes(estimate.capacity)}. The run will stop when it meets such a batch, which may be hours in. Use "
        "a smaller batch with more accumulation, shorter rows, or checkpointing; estimate_memory shows what is largest."
    )
