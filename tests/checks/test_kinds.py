"""Each planted mistake gives its own finding and no other, and the healthy runs give none."""

import re
from pathlib import Path

import pytest
import torch
import transformers

from tests.checks import runs
from toolkit._checking.checks import CHECKS


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("name", runs.RUNS)
def test_a_run_gives_its_own_finding_alone(name, seed):
    build, kind = runs.RUNS[name]
    transformers.set_seed(seed)
    report = runs.check(build())
    assert [finding.kind for finding in report.findings] == ([kind] if kind else []), str(report)
    assert sorted([*report.checked, *report.skipped]) == sorted(CHECKS)
    assert [reason for reason in report.skipped.values() if "raised" in reason] == []


def test_every_kind_is_planted_and_is_in_the_manual():
    page = (Path(__file__).parents[2] / "docs/checks.md").read_text(encoding="utf-8")
    assert set(re.findall(r"^\| `([a-z-]+)` \|", page, re.MULTILINE)) == set(CHECKS)
    assert {kind for _, kind in runs.RUNS.values()} == {None, *CHECKS} - {"does-not-fit"}


@pytest.mark.parametrize("build", [runs.instruction_tuning, runs.batch_norm_and_a_zero_layer])
def test_the_largest_batch_is_held_against_the_capacity(build):
    run = build()
    assert [finding.kind for finding in runs.check(run, capacity="1KiB").findings] == ["does-not-fit"]
    roomy = runs.check(run, device="A100 80GB")
    assert (roomy.findings, "does-not-fit" in roomy.checked) == ((), True)


def test_the_counts_are_those_of_the_rows():
    transformers.set_seed(0)
    run = runs.answers_cut()
    cut = sum(row["input_ids"][-1] != runs.EOS for row in run.train_dataset)
    assert runs.check(run).findings[0].message.startswith(f"{cut} of 24 rows are cut off at 20 tokens")
    assert runs.check(runs.one_id_beyond_the_embedding()).findings[0].message.startswith("1 of 100 rows have an id")
    assert runs.check(runs.evaluation_rows_in_training()).findings[0].message.startswith("6 of 12 evaluation (old)")


@pytest.mark.parametrize("model", [runs.llama, lambda: runs.bert(transformers.BertForSequenceClassification)])
def test_accumulation_agrees_with_what_training_really_does(model):
    """Some of transformers' own classifiers take num_items_in_batch and ignore it, depending on the version."""

    def build(size, steps):
        transformers.set_seed(0)
        made = model()
        for module in made.modules():
            module.p = module.dropout_prob = 0.0
        rows = runs.answers(count=8) if model is runs.llama else [row | {"labels": 1} for row in runs.reviews()[:8]]
        settings = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "max_steps": 1}
        return runs.trainer(made, rows, per_device_train_batch_size=size, gradient_accumulation_steps=steps, **settings)

    def update(run):
        before = torch.nn.utils.parameters_to_vector(run.model.parameters()).detach()
        run.train()
        return torch.nn.utils.parameters_to_vector(run.model.parameters()).detach() - before

    whole = update(build(8, 1))
    differs = bool((update(build(4, 2)) - whole).norm() > 0.5 * whole.norm())
    errors = [finding.kind for finding in runs.check(build(4, 2)).findings if finding.severity == "error"]
    assert errors == ["accumulation"] * differs
