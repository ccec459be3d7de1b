"""On two real ranks: no check waits for the other rank, and training goes on as it would have."""

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.utils.data import DataLoader

from tests.checks import runs
from tests.support import backends
from tests.support.models import loss_of
from tests.support.ranks import run_ranks
from toolkit.checks import check_run

WHOLE, SHARDED = ["ddp", "zero2"], ["fsdp1", "fsdp2", "zero3"]


def on_each_rank():
    results = {}
    transformers.set_seed(0)
    tok = runs.tokenizer()
    batches = DataLoader(runs.answers(end=()), 4, collate_fn=transformers.DataCollatorForSeq2Seq(tok))
    for backend in filter(backends.is_available, WHOLE + SHARDED):
        model = backends.wrap(backend, runs.llama())
        if dist.get_rank() == 0:  # one rank alone, and then both
            check_run(model, batches, tokenizer=tok)
        report = check_run(model, batches, tokenizer=tok)
        loss = loss_of(model)
        model.backward(loss) if backend.startswith("zero") else loss.backward()
        results[backend] = report, loss.item()

    def gathering(model, batch):
        loss = model(**batch).loss
        dist.all_reduce(loss.detach().clone())
        return loss

    if dist.get_rank() == 0:
        results["collective"] = check_run(runs.llama(), batches, step=gathering)
    trainer = runs.means_added_up()
    results["trainer"] = runs.check(trainer), trainer.accelerator.num_processes
    trainer.args.max_steps = 1
    trainer.train()
    results["weights"] = torch.nn.utils.parameters_to_vector(trainer.model.parameters()).tolist()
    return results


@pytest.fixture(scope="module")
def ranks():
    return run_ranks(on_each_rank, timeout=200)


@pytest.mark.parametrize("backend", WHOLE + SHARDED)
def test_the_data_is_checked_under_every_back_end_and_the_step_where_weights_are_whole(ranks, backend):
    if not backends.is_available(backend):
        pytest.skip(backends.UNAVAILABLE)
    for report, loss in (rank[backend] for rank in ranks):
        assert [finding.kind for finding in report.findings] == ["stop-token"]
        assert loss == pytest.approx(loss_of(runs.llama()).item())
        if backend in WHOLE:
            assert {"future-leak", "no-gradient"} <= set(report.checked), str(report)
        else:
            assert "sharded" in report.skipped["future-leak"]


def test_a_step_with_a_collective_is_skipped(ranks):
    assert "talks to other ranks" in ranks[0]["collective"].skipped["no-gradient"]


def test_a_trainer_is_checked_and_then_trains(ranks):
    for report, processes in (rank["trainer"] for rank in ranks):
        assert ([finding.kind for finding in report.findings], processes) == (["accumulation"], 2)
    assert ranks[0]["weights"] == ranks[1]["weights"]
