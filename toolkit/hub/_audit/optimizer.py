"""Whether an optimizer's state belongs to the model that it was saved with."""

import re
from collections import Counter, defaultdict

from toolkit._base.text import abridge, counted
from toolkit.hub._audit.findings import Findings, Use
from toolkit.hub._checkpoint.shards import Headers

_STATE = re.compile(r"(?P<parameter>(optimizer\.)?state\..+?)\.(?P<kind>[^.]+)")
# What torch's optimizers keep in the parameter's own shape. Others factor, project or quantise their state.
_SHAPED_LIKE_THE_PARAMETER = {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "square_avg", "sum"}


def check_optimizer(
    name: str, headers: Headers, weights: Counter[tuple[int, ...]], parameters: int, findings: Findings
) -> None:
    """The state has numbers for names, so each of its entries claims one of the `weights` that has its shape.

    `parameters` is how many the model has, or 0 if that is unknown.
    """
    states: dict[str, dict[str, tuple[int, ...]]] = defaultdict(dict)
    for match in filter(None, map(_STATE.fullmatch, headers)):
        if match["kind"] != "step":
            states[match["parameter"]][match["kind"]] = headers[match[0]].shape
    claims = Counter(
        shape for state in states.values() if state.keys() <= _SHAPED_LIKE_THE_PARAMETER for shape in {*state.values()}
    )
    # A lone number may be a parameter outside the model, such as a learned temperature.
    strays = [shape for shape in (claims - weights).elements() if shape not in ((), (1,))]
    if strays:
        findings.add_problem(
            f"{name} does not fit the model: it has state for {counted(len(strays), 'parameter')} that the weights "
            f"lack, of the shapes {abridge([list(shape) for shape in dict.fromkeys(strays)], 3)}",
            Use.RESUMING,
        )
    elif 0 < len(states) < parameters:
        findings.notes.append(
            f"{name} covers {len(states):,} of {parameters:,} parameters, which is right if the rest are frozen"
        )
