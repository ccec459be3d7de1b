"""Running every check, in one sandbox."""

import contextlib

from toolkit._backends.torch.dispatch import modes_suspended
from toolkit._base.arguments import check_integer
from toolkit._base.imports import is_dtensor
from toolkit._checking.checks import CHECKS, ESTIMATED
from toolkit._checking.report import CheckReport, Finding, NotCheckedError
from toolkit._checking.run import Given, Run, reason_of
from toolkit._checking.runner import LoneSandbox, Runner
from toolkit._devices import find_device
from toolkit._inventory import inventory
from toolkit._tracing.workload import Workload


def examine(given: Given) -> CheckReport:
    if given.max_rows is not None:
        check_integer("max_rows", given.max_rows)
    if given.device is not None or given.capacity is not None:
        find_device(given.device or "cuda", given.capacity)  # a wrong one raises now, and is not merely skipped
    sandbox, stack, skipped = LoneSandbox(lone_draw=None), contextlib.ExitStack(), dict[str, str]()

    def start() -> Runner:
        with modes_suspended():  # or merely looking at a sharded parameter would copy it
            _check_runnable(given)
            workload = sandbox.copy(Workload(given.model, given.step, given.trainer))
        runner = Runner(workload, sandbox)
        stack.enter_context(runner.ready())
        return runner

    def work() -> None:
        with stack:
            skipped.update(_apply(run, [kind for kind in CHECKS if kind not in ESTIMATED]))

    run = Run(given, start)
    sandbox.run(work)
    skipped.update(_apply(run, ESTIMATED))
    return CheckReport(
        findings=tuple(sorted(run.findings.values(), key=lambda finding: finding.severity != "error")),
        checked=tuple(kind for kind in CHECKS if kind not in skipped),
        skipped=skipped,
        rows_read=run.data.rows if "data" in vars(run) else 0,
        notes=tuple(run.notes),
        step_error=run.failures.get("observation"),
    )


def _apply(run: Run, kinds: list[str]) -> dict[str, str]:
    """Add these kinds' findings to the run. Returns why any was skipped."""
    skipped = {}
    for kind in kinds:
        try:
            problem = CHECKS[kind](run)
        except Exception as error:
            skipped[kind] = reason_of(error)
        else:
            if problem is not None:
                run.findings[kind] = Finding(kind, "error" if problem.is_error else "warning", problem.message)
    return skipped


def _check_runnable(given: Given) -> None:
    parameters = inventory(given.model).parameters
    if any(entry.local_bytes < entry.bytes or is_dtensor(entry.tensor) or entry.tensor.is_meta for entry in parameters):
        raise NotCheckedError("the weights are sharded or offloaded, so this rank cannot run the step alone")
    trainer = given.trainer
    is_sharded_later = trainer is not None and (trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled)
    if (
        trainer
        and is_sharded_later
        and any(entry.tensor.device.type != trainer.args.device.type for entry in parameters)
    ):
        raise NotCheckedError(
            "the weights reach the device only when training starts; check a small model in its place"
        )
