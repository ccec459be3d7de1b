"""The report, bad arguments, and the data that is read."""

import itertools
import json

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from tests.checks import runs
from toolkit.checks import CheckReport, Finding, check_run
from toolkit.errors import CheckFailedError
from toolkit.trainer import check_trainer

BATCH = (torch.ones(6, 8), torch.zeros(6, dtype=torch.long))


def test_a_report_prints_raises_and_is_json():
    report = runs.check(runs.pad_is_eos_and_masked_by_id())
    assert str(report).startswith("1 error in 15 checks; 4 skipped\n\nerror: stop-token\n  24 of 24 rows never train")
    assert max(map(len, str(report).splitlines())) <= 100
    assert "&lt;eos&gt;" in report._repr_html_()
    assert "<eos>" not in report._repr_html_()
    assert json.loads(json.dumps(report.to_dict()))["findings"][0]["kind"] == "stop-token"
    with pytest.raises(CheckFailedError, match="never train `<eos>`"):
        report.raise_if_failed()


def test_a_warning_is_no_failure():
    report = CheckReport((Finding("truncation", "warning", "Some rows\x1b[2J."),), ("truncation",), {})
    report.raise_if_failed()
    assert report.ok
    assert "\x1b" not in str(report)


def test_a_step_that_fails_is_no_clean_bill():
    report = check_run(runs.mlp(), [BATCH], step=lambda model, batch: batch["x"])
    assert not {"no-gradient", "nonfinite", "batch-leak"} & set(report.checked)
    assert "TypeError" in report.skipped["no-gradient"]
    assert "The step could not be run" in str(report).splitlines()[1]


def test_an_iterator_is_refused_and_not_used_up():
    class Holder(IterableDataset):
        def __init__(self, rows):
            self.rows = rows

        def __iter__(self):
            return self.rows

    batches = iter([BATCH] * 3)
    for given in (batches, DataLoader(Holder(batches), None)):
        with pytest.raises(TypeError, match="would use it up"):
            check_run(runs.mlp(), given)
    assert len(list(batches)) == 3


def test_an_endless_stream_is_read_up_to_the_bound():
    class Endless:
        def __iter__(self):
            return itertools.repeat(BATCH)

    report = check_run(runs.mlp(), Endless(), max_rows=60)
    assert report.rows_read == 60
    assert "Read 60 training rows and not the rest" in str(report)


def test_a_loader_keeps_its_order_and_its_rows():
    def collate(rows):
        return torch.stack([row.pop("x").mul_(2) for row in rows]), torch.zeros(len(rows), dtype=torch.long)

    def epoch(ask):
        rows = [{"x": torch.full((8,), number / 10)} for number in range(12)]
        loader = DataLoader(rows, 4, shuffle=True, collate_fn=collate, generator=torch.Generator().manual_seed(0))
        ask(loader)
        return torch.cat([x for x, _ in loader])

    assert torch.equal(epoch(lambda loader: check_run(runs.mlp(), loader)), epoch(lambda loader: None))


def test_workers_are_not_started():
    loader = DataLoader(TensorDataset(*BATCH), 3, num_workers=1, persistent_workers=True)
    assert check_run(runs.mlp(), loader).rows_read == 6
    assert loader._iterator is None


def test_a_step_may_train_by_itself():
    run = runs.loop(runs.mlp(), runs.features(8))
    optimizer, before = run["optimizer"], run["model"][0].weight.clone()

    def step(model, batch):
        loss = torch.nn.functional.cross_entropy(model(batch[0]), batch[1])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    report = runs.check(run | {"step": step})
    assert (report.findings, "no-gradient" in report.checked) == ((), True)
    assert torch.equal(run["model"][0].weight, before)
    assert not optimizer.state


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"model": "gpt2"}, TypeError, "expected a torch.nn.Module"),
        ({"batches": {"x": BATCH[0]}}, TypeError, r"pass \[batch\]"),
        ({"batches": BATCH}, TypeError, r"pass \[batch\]"),
        ({"batches": []}, ValueError, "empty"),
        ({"step": 3}, TypeError, "step is"),
        ({"optimizer": "adamw"}, TypeError, "optimizer is"),
        ({"tokenizer": "gpt2"}, TypeError, "tokenizer is"),
        ({"max_rows": 0}, ValueError, "max_rows"),
        ({"device": "Voodoo 2"}, ValueError, "not on record"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        check_run(**{"model": runs.mlp(), "batches": [BATCH]} | change)


def test_a_model_is_no_trainer():
    with pytest.raises(TypeError, match="use check_run"):
        check_trainer(runs.mlp())
