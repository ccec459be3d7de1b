"""`ThroughputCallback` in real Trainer runs. Each step takes one second of a clock that the tests control."""

import pytest
import torch
import transformers
from torch import nn

from tests.flops.reference import TINY_LLAMA, build, measure
from tests.trainer.runs import PEAK, Clock, loss_logs, make_trainer, pad, sequences, tiny_llama
from toolkit.flops import estimate_flops
from toolkit.trainer import GradientCallback, ThroughputCallback

KEYS = {"tokens_per_second", "flops_per_second", "mfu", "hfu"}
LENGTHS = [9, 31, 4, 17, 200, 1, 12, 50]


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr("toolkit.flops._window.time", clock := Clock())
    return clock


@pytest.fixture
def train(tmp_path, clock):
    def run(model, data, *, window=1, **settings):
        trainer = make_trainer(tmp_path, model, data, callbacks=[clock], **settings)
        ThroughputCallback(peak=PEAK, window=window).attach(trainer)
        trainer.train()
        first, *rest = loss_logs(trainer)
        assert not KEYS & first.keys()
        return rest

    return run


def column(logs, key):
    return [entry[key] for entry in logs]


def test_varying_lengths_with_accumulation_evaluation_and_saving(train):
    pauses = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 3}
    logs = train(tiny_llama(), sequences(LENGTHS), gradient_accumulation_steps=2, **pauses)
    counts = [estimate_flops(TINY_LLAMA, LENGTHS[i : i + 2]) for i in (2, 4, 6)]
    assert column(logs, "tokens_per_second") == [count.tokens for count in counts]
    assert column(logs, "flops_per_second") == [count.total for count in counts]
    assert column(logs, "mfu") == column(logs, "hfu") == pytest.approx([count.total / PEAK for count in counts])


def test_a_window_of_padded_batches_over_two_epochs(train):
    logs = train(tiny_llama(), sequences([5, 8, 20, 3, 7]), per_device_train_batch_size=2, num_train_epochs=2, window=3)
    epoch = estimate_flops(TINY_LLAMA, [8, 8, 20, 20, 7])
    assert (logs[-1]["tokens_per_second"], logs[-1]["flops_per_second"]) == (epoch.tokens / 3, epoch.total / 3)


def test_loading_data_counts_as_training_time(train, clock):
    def slow(examples):
        clock.now += 3
        return pad(examples)

    assert train(tiny_llama(), sequences([8] * 5), collate=slow)[0]["tokens_per_second"] == 8 / 4


@pytest.mark.parametrize("pause", ["eval", "save"])
@pytest.mark.parametrize("strategy", ["epoch", "steps"])
def test_a_pause_changes_no_figure_of_a_slow_loader(train, clock, pause, strategy):
    def slow(examples):
        clock.now += 3
        return pad(examples)

    def rates(**settings):
        logs = train(tiny_llama(), sequences([8] * 3), collate=slow, num_train_epochs=3, **settings)
        return column(logs, "tokens_per_second"), column(logs, "waiting")

    assert rates(**{f"{pause}_strategy": strategy, f"{pause}_steps": 2}) == rates()


def test_checkpointing_raises_hfu_and_not_mfu(train):
    settings = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}}
    (log,) = train(tiny_llama(), sequences([10, 23]), **settings)
    count = estimate_flops(TINY_LLAMA, 23, recompute="full")
    assert (log["mfu"], log["hfu"]) == pytest.approx((23 * count.per_token / PEAK, count.total / PEAK))


def test_lora(train):
    peft = pytest.importorskip("peft")
    model, eager = (
        peft.get_peft_model(m, peft.LoraConfig(r=2, task_type="CAUSAL_LM")) for m in (tiny_llama(), build(TINY_LLAMA))
    )
    assert column(train(model, sequences([10, 23, 7])), "flops_per_second") == [measure(eager, s)[1] for s in (23, 7)]


def test_packed_documents_do_not_attend_to_one_another(train):
    packs = [[4, 9], [20, 1, 6]]
    logs = train(
        tiny_llama(),
        [sequences(pack) for pack in packs],
        collate=lambda batch: transformers.DataCollatorWithFlattening()(
            [{"input_ids": e["input_ids"].tolist()} for e in batch[0]]
        ),
    )
    assert column(logs, "flops_per_second") == [estimate_flops(TINY_LLAMA, packs[1]).total]


def test_an_encoder_decoder_has_two_lengths(train):
    values = {
        "model_type": "t5",
        "vocab_size": 100,
        "d_model": 16,
        "d_kv": 4,
        "d_ff": 20,
        "num_layers": 1,
        "decoder_start_token_id": 0,
    }
    model = build(values, "T5ForConditionalGeneration")
    data = [
        {"input_ids": a["input_ids"], "labels": b["labels"]}
        for a, b in zip(sequences([9, 30, 7]), sequences([8, 3, 19]), strict=True)
    ]
    for log, example in zip(train(model, data), data[1:], strict=True):
        with torch.utils.flop_counter.FlopCounterMode(display=False) as counter:
            model(**pad([example])).loss.backward()
        assert log["flops_per_second"] == counter.get_total_flops()


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv1d(3, 4, 1), nn.BatchNorm1d(4), nn.AdaptiveAvgPool1d(1), nn.Flatten())

    def forward(self, signal, labels):
        return {"loss": nn.functional.cross_entropy(self.layers(signal), labels)}


def signals(lengths):
    return [{"signal": torch.rand(3, length), "labels": torch.tensor(1)} for length in lengths]


def test_a_model_without_text_counts_examples(train):
    logs = train(
        Classifier(), signals([10] * 8), per_device_train_batch_size=3, collate=torch.utils.data.default_collate
    )
    assert column(logs, "tokens_per_second") == [3, 2]
    assert column(logs, "flops_per_second") == [rows * 2 * (2 * 10 * 3 * 4) for rows in (3, 2)]


def test_every_batch_may_have_a_shape_of_its_own(train):
    logs = train(Classifier(), signals(range(2, 42)), collate=torch.utils.data.default_collate)
    assert column(logs, "flops_per_second") == [2 * (2 * length * 3 * 4) for length in range(3, 42)]


def test_an_unknown_device_logs_all_but_the_utilisations(tmp_path, monkeypatch):
    monkeypatch.setattr("toolkit.flops._peaks.device_name", lambda device: "NVIDIA Z1")
    trainer = make_trainer(tmp_path, tiny_llama(), sequences([8, 8]), callbacks=[ThroughputCallback()])
    with pytest.warns(UserWarning, match="no mfu or hfu.*NVIDIA Z1.*peak="):
        trainer.train()
    assert KEYS & loss_logs(trainer)[-1].keys() == {"tokens_per_second", "flops_per_second"}


def test_figures_reach_tensorboard_only_if_attached(tmp_path, monkeypatch, recwarn):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")

    def tags(folder):
        (file,) = folder.rglob("events.out.*")
        return {tag.removeprefix("train/") for tag in events.EventAccumulator(str(file)).Reload().Tags()["scalars"]}

    trainer = make_trainer(tmp_path / "attached", tiny_llama(), sequences([8, 8]), report_to="tensorboard")
    ThroughputCallback().attach(trainer)
    trainer.train()
    assert tags(tmp_path / "attached") >= KEYS
    assert 0 < loss_logs(trainer)[-1]["mfu"] < 1
    assert not [warning for warning in recwarn if "ThroughputCallback" in str(warning.message)]

    trainer = make_trainer(
        tmp_path / "passed", tiny_llama(), sequences([8, 8]), report_to="tensorboard", callbacks=[ThroughputCallback]
    )
    with pytest.warns(UserWarning, match=r"tensorboard.*attach\(trainer\)"):
        trainer.train()
    assert not tags(tmp_path / "passed") & KEYS
    assert loss_logs(trainer)[-1].keys() >= KEYS


def test_the_callbacks_do_not_change_training(tmp_path):
    def weights(*callbacks):
        torch.manual_seed(0)
        model = build(TINY_LLAMA | {"attention_dropout": 0.5})
        make_trainer(tmp_path, model, sequences(LENGTHS), callbacks=list(callbacks), learning_rate=0.01).train()
        assert not model._forward_pre_hooks
        assert not any(parameter._backward_hooks for parameter in model.parameters())
        return model.state_dict()

    torch.testing.assert_close(weights(ThroughputCallback(peak=PEAK), GradientCallback()), weights(), rtol=0, atol=0)


@pytest.mark.parametrize("settings", [{"peak": 0}, {"peak": float("nan")}, {"window": 0}])
def test_bad_settings(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        ThroughputCallback(**settings)
