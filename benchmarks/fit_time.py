"""Fit the constants of `estimate_time` to published runs, and say how well they hold for a source that is left out.

Run `python -m benchmarks.fit_time`, and copy the constants into `toolkit/planning/_pricing.py`.
"""

import numpy as np
from scipy.optimize import least_squares
from tqdm import tqdm

from tests.planning.published import FOR_TIME_ONLY, RUNS, arguments_of
from toolkit._base.text import Table
from toolkit._tracing.job import Job
from toolkit.planning._machine import find_machine
from toolkit.planning._pricing import Constants, price
from toolkit.planning._time import work_in

# Round figures from what is known of GPUs. The fit is pulled towards them, which decides what the runs leave open.
PRIOR = Constants(0.85, 0.5, 0.55, 0.8, 4e-6, 1.5e-5, 1.5, 0.3, 0.6, 0.4, 3e-4, 0.7, 2e10)
PULL = 0.05
# No share exceeds 1. A copy reaches about 0.92 of a card's bandwidth, and NCCL about 0.82 of NVLink's.
MOST = {"matmul": 1, "attention": 1, "bandwidth": 0.92, "compiled": 1, "link": 0.82, "pcie": 1, "hidden": 1}
SOURCES = np.array([run["source"] for run in RUNS])


def forecaster(published):
    """The forecast over the measured rate, as a function of the constants."""
    setup = arguments_of(published)
    model, seq_len, batch_size = (setup.pop(name) for name in ("model_or_config", "seq_len", "batch_size"))
    interconnect, per_node, is_compiled = (setup.pop(name, None) for name in FOR_TIME_ONLY)
    job = Job(model, seq_len, None, None, None, setup, fetch=None)
    run, machine = job.run, find_machine(job.run, interconnect, per_node or 8)
    work = work_in(job, job.trace(batch_size)[1], machine)
    measured = seq_len * batch_size * run.accumulation / published["tokens_per_second"]
    return lambda constants: measured / sum(price(work, run, machine, constants, is_compiled=is_compiled).values())


def weights_of(sources):
    """Every source weighs the same, however many runs it has."""
    return np.array([1 / (sources == source).sum() for source in sources]) / len(set(sources))


def fit(forecasters, sources):
    def residuals(logs):
        constants = Constants(*np.exp(logs))
        errors = np.log([forecast(constants) for forecast in forecasters])
        robust = np.sign(errors) * np.sqrt(
            np.hypot(errors, 0.03) - 0.03
        )  # an outlier counts as its size, not its square
        return np.concatenate([robust * np.sqrt(weights_of(sources)), PULL * (logs - np.log(PRIOR))])

    most = np.log([MOST.get(name, np.inf) for name in Constants._fields])
    return Constants(*np.exp(least_squares(residuals, np.log(PRIOR), bounds=(-np.inf, most)).x))


def row(title, ratios, sources):
    errors = np.abs(np.array(ratios) - 1)
    quantiles = np.quantile(errors, [0.5, 0.9], weights=weights_of(sources), method="inverted_cdf")
    return [title, str(len(errors)), *(f"{error:.1%}" for error in quantiles)]


def main():
    forecasters = np.array([forecaster(run) for run in tqdm(RUNS, "tracing", disable=None)])
    fitted = fit(forecasters, SOURCES)
    print(*(f"{name} = {value:.3g}" for name, value in fitted._asdict().items()), sep="\n", end="\n\n")
    rows = [row("all, with the constants that ship", [forecast(Constants()) for forecast in forecasters], SOURCES)]
    rows.append(row("all, as fitted now", [forecast(fitted) for forecast in forecasters], SOURCES))
    unseen = np.zeros(len(RUNS))
    for source in dict.fromkeys(SOURCES):
        is_out = source == SOURCES
        constants = fit(forecasters[~is_out], SOURCES[~is_out])
        unseen[is_out] = [forecast(constants) for forecast in forecasters[is_out]]
        rows.append(row(f"{source}, left out of the fit", unseen[is_out], SOURCES[is_out]))
    rows.append(row("all, each left out of its fit", unseen, SOURCES))
    print(Table(["runs", "", "median error", "90th percentile"], rows, "<>>>").text())


if __name__ == "__main__":
    main()
