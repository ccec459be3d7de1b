"""trl's trainers, whose head is fused with the loss; and the run that follows a check."""

import random

import pytest
import torch
import transformers

from tests.checks import runs
from toolkit.trainer import check_trainer


def text(least, most):
    return "".join(f" w{word}" for word in runs.words(least, most))


def trl_trainer(name, rows, given=None, **settings):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    usual = {"use_cpu": True, "bf16": False, "report_to": "none", "per_device_train_batch_size": 4}
    return getattr(trl, f"{name}Trainer")(
        runs.llama(),
        args=getattr(trl, f"{name}Config")(runs.FOLDER.name, gradient_accumulation_steps=2, **usual | settings),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=runs.tokenizer(),
        **given or {},
    )


def kinds(trainer, *checked):
    report = check_trainer(trainer)
    assert set(checked) <= set(report.checked), str(report)
    return [finding.kind for finding in report.findings]


@pytest.fixture(autouse=True)
def seed():
    random.seed(0)


def test_packing_with_lora():
    lora = pytest.importorskip("peft").LoraConfig(r=2, task_type="CAUSAL_LM")
    rows = [{"prompt": text(3, 6), "completion": text(2, 9)} for _ in range(40)]
    trainer = trl_trainer("SFT", rows, {"peft_config": lora}, packing=True, max_length=48)
    assert kinds(trainer, "document-leak", "stop-token", "labels-shifted", "accumulation", "updates-lost") == []


@pytest.mark.parametrize(("end", "expected"), [([runs.EOS], []), ([], ["stop-token"])])
def test_prompt_tuning(end, expected):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(runs.llama(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    assert kinds(runs.trainer(model, runs.answers(end=end)), "labels-shifted", "future-leak") == expected


def test_the_shift_is_read_through_a_fused_head():
    rows = [{"input_ids": ids[:-1], "labels": ids[1:]} for ids in (runs.words(12, 12) for _ in range(16))]
    assert kinds(trl_trainer("SFT", rows)) == ["labels-shifted"]


@pytest.mark.parametrize(("max_length", "expected"), [(64, []), (18, ["truncation"])])
def test_preferences(max_length, expected):
    rows = [{"prompt": text(3, 6), "chosen": text(2, 25), "rejected": text(2, 25)} for _ in range(24)]
    assert kinds(trl_trainer("DPO", rows, {"ref_model": runs.llama()}, max_length=max_length), "stop-token") == expected


def test_templated_answers_that_are_all_cut_at_the_same_word():
    answer = text(30, 30)
    rows = [{"prompt": text(4, 4), "completion": answer} for _ in range(24)]
    assert kinds(trl_trainer("SFT", rows, max_length=16)) == ["truncation"]


def test_grpo_calls_no_reward_function():
    calls = []

    def reward(completions, **_):
        calls.append(completions)
        return [0.0] * len(completions)

    rows = [{"prompt": text(3, 6)} for _ in range(8)]
    trainer = trl_trainer("GRPO", rows, {"reward_funcs": reward}, num_generations=2, max_completion_length=5)
    assert (kinds(trainer, "no-gradient", "future-leak", "updates-lost"), calls) == ([], [])


def test_the_run_that_follows_is_the_same_to_the_bit():
    def weights(ask):
        transformers.set_seed(0)
        tok = runs.word_tokenizer(pad_token="w2", mask_token="w3")
        collator = transformers.DataCollatorForLanguageModeling(tok, seed=1)
        rows = [{"input_ids": runs.words(20, 30)} for _ in range(24)]
        model = runs.bert(transformers.BertForMaskedLM)
        trainer = runs.trainer(model, rows, collator, tok=tok, max_steps=3, gradient_accumulation_steps=2)
        ask(trainer)
        trainer.train()
        return torch.nn.utils.parameters_to_vector(model.parameters())

    assert torch.equal(weights(check_trainer), weights(lambda trainer: None))
