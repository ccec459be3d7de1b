"""Trainers, beside the peak that torch's profiler sees when they really train."""

import copy
import gc
import importlib.util

import pytest
import torch
import transformers
from torch import nn

from tests.memory import real
from tests.trainer import real_runs
from tests.trainer.runs import pad, sequences
from toolkit.errors import UnsupportedModelError
from toolkit.memory import estimate_memory, largest_batch

needs_trl = pytest.mark.skipif(not importlib.util.find_spec("trl"), reason="trl is not installed")
TINY = real.SMALL_LLAMA | {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 6}


def trainer_of(folder, lengths=(64,) * 4, *, model=None, kind=transformers.Trainer, parts=None, **settings):
    quiet = {"use_cpu": True, "report_to": "none", "save_strategy": "no", "disable_tqdm": True, "num_train_epochs": 2}
    is_seq2seq = kind is transformers.Seq2SeqTrainer
    make_arguments = transformers.Seq2SeqTrainingArguments if is_seq2seq else transformers.TrainingArguments
    arguments = make_arguments(str(folder), **{"per_device_train_batch_size": 2} | quiet | settings)
    rows = [{name: row.tolist() for name, row in example.items()} for example in sequences(lengths)]
    parts = {"train_dataset": rows, "eval_dataset": rows * 3, "data_collator": collate} | (parts or {})
    return kind(model or real.make_model(TINY), arguments, **parts)


def collate(rows):
    batch = pad([{name: torch.tensor(row) for name, row in example.items()} for example in rows])
    return batch | {"attention_mask": batch["input_ids"].ne(0).long()}


class Distilling(transformers.Trainer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.teacher = real.make_model(TINY | {"hidden_size": 256}).eval()
        self.agreement = []

    def compute_loss(self, model, inputs, **_):
        logits = model(**inputs).logits
        with torch.no_grad():
            wanted = self.teacher(**inputs).logits
        self.agreement.append((logits.argmax(-1) == wanted.argmax(-1)).float().mean().item())
        return nn.functional.kl_div(logits.log_softmax(-1), wanted.softmax(-1), reduction="batchmean")


class WithRmsProp(transformers.Trainer):
    def create_optimizer(self, *_):
        self.optimizer = torch.optim.RMSprop(self.model.model.layers[1:4].parameters(), momentum=0.9, centered=True)
        return self.optimizer


def with_its_own_optimizer(folder):
    model = real.make_model(TINY)
    return trainer_of(folder, [4], model=model, parts={"optimizers": (torch.optim.Adamax(model.parameters()), None)})


def translating(folder):
    sizes = {"vocab_size": 300, "d_model": 32, "d_kv": 32, "d_ff": 32, "num_layers": 2, "decoder_start_token_id": 0}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes))
    model.generation_config.min_length = 48
    settings = {"predict_with_generate": True, "generation_max_length": 48, "generation_num_beams": 4}
    parts = {"compute_metrics": lambda _: {}}
    kind = transformers.Seq2SeqTrainer
    return trainer_of(folder, [24] * 3, model=model, kind=kind, parts=parts, eval_strategy="epoch", **settings)


def evaluating(folder, **parts):
    parts = {"compute_metrics": lambda _: {}, **parts}
    return trainer_of(folder, parts=parts, eval_strategy="epoch", per_device_eval_batch_size=4)


def with_trl(make, **settings):
    def trainer(folder):
        made = make(folder, 4, **settings)
        longest = sorted(made.train_dataset, key=lambda row: -len(str(row)))
        made.train_dataset = type(made.train_dataset).from_list(longest[: 4 if make is not real_runs.grpo else 2])
        return made

    return trainer


LONG_ANSWERS = {"generation_kwargs": {"min_new_tokens": 6}}
CASES = {
    "autocast and accumulation": (lambda f: trainer_of(f, bf16=True, gradient_accumulation_steps=2), "backward"),
    "one long row": (lambda f: trainer_of(f, [9, 12, 150, 7, 20, 11]), "backward"),
    "checkpointing": (lambda f: trainer_of(f, [200] * 2, gradient_checkpointing=True), "backward"),
    "a subclass with a teacher": (lambda f: trainer_of(f, kind=Distilling), None),
    "a subclass's optimizer": (lambda f: trainer_of(f, [4], kind=WithRmsProp), "optimizer"),
    "a given optimizer": (with_its_own_optimizer, "optimizer"),
    "gathered logits": (evaluating, "evaluation"),
    "gathered ids": (lambda f: evaluating(f, preprocess_logits_for_metrics=lambda x, _: x.argmax(-1)), "backward"),
    "generation in evaluation": (translating, "evaluation"),
    "SFT": pytest.param(
        with_trl(real_runs.sft, lora=True, bf16=True, gradient_checkpointing=True), None, marks=needs_trl
    ),
    "DPO": pytest.param(with_trl(real_runs.dpo), "backward", marks=needs_trl),
    "GRPO": pytest.param(with_trl(real_runs.grpo, **LONG_ANSWERS), None, marks=needs_trl),
}


@pytest.mark.parametrize(("make", "phase"), CASES.values(), ids=CASES)
def test_the_peak_is_that_of_the_real_run(make, phase, tmp_path):
    gc.collect()
    truth = real.profiled_peak(lambda: (make(tmp_path).train(), gc.collect()))
    estimate = estimate_memory(make(tmp_path))
    assert estimate.peak == pytest.approx(truth, rel=0.1 if make is translating else 0.03)
    assert estimate.phase == (phase or estimate.phase)


@needs_trl
def test_generation_makes_the_peak_when_many_answers_are_drawn_at_once(tmp_path):
    trainer = real_runs.grpo(tmp_path, 1, gradient_accumulation_steps=192, per_device_train_batch_size=2)
    trainer.reward_funcs = [lambda **_: pytest.fail("a reward function may cost money")]
    trainer.generation_config.max_new_tokens = 1000
    estimate = estimate_memory(trainer, device="H100")
    cache = 384 * (40 + 999) * 2 * 2 * 64 * 4  # answers, positions, layers, keys and values, width, bytes
    assert estimate.phase == "generation"
    assert cache < estimate.at_peak["activations"] < 2.5 * cache
    assert "another model, a LlamaForCausalLM" in str(estimate)


@needs_trl
def test_on_a_gpu_trls_head_has_one_tile_of_logits_and_the_files_say_the_same(tmp_path):
    trainer = real_runs.sft(tmp_path, 1, bf16=True, gradient_checkpointing=True, max_length=64)
    ids = torch.ones(4, 64, dtype=torch.long)
    batch = {"input_ids": ids, "labels": ids, "attention_mask": ids.tril(62)}
    estimate = estimate_memory(trainer, inputs=batch, device="H100")
    tile = 4 * 63 * 32768 * 2
    assert tile < estimate.activations < 1.1 * tile
    from_files = estimate_memory(trainer.model.config, args=trainer.args, device="H100")
    assert from_files.peak == pytest.approx(estimate.peak, rel=0.01)


def test_keywords_win_and_the_largest_batch_is_found(tmp_path):
    trainer = trainer_of(tmp_path, gradient_accumulation_steps=4)
    own, changed = estimate_memory(trainer), estimate_memory(trainer, batch_size=1, accumulation=1, optimizer="sgd")
    assert (own.setup["batch_size"], own.setup["accumulation"], own.setup["seq_len"]) == (2, 4, 64)
    assert (changed.setup["batch_size"], changed.optimizer) == (1, 0)
    size = largest_batch(trainer, capacity="64MiB")
    assert [estimate_memory(trainer, batch_size=size + more, capacity="64MiB").fits for more in (0, 1)] == [True, False]


def test_a_trainer_that_has_trained_gives_the_same_figure(tmp_path):
    trainer = trainer_of(tmp_path, bf16=True)
    before = estimate_memory(trainer).peak
    trainer.train()
    assert estimate_memory(trainer).peak == before


def test_the_run_that_follows_is_the_same_to_the_bit(tmp_path):
    def weights(asks):
        transformers.set_seed(0)
        trainer = trainer_of(
            tmp_path, [5, 9, 7, 3], model=real.make_model(TINY | {"attention_dropout": 0.1}), bf16=True
        )
        if asks:
            estimate_memory(trainer)
        trainer.train()
        return trainer.model.state_dict()

    torch.testing.assert_close(weights(True), weights(False), rtol=0, atol=0)


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        while True:
            yield from self.rows


def test_an_endless_stream_is_read_to_a_bound_and_an_iterator_not_at_all(tmp_path):
    rows = [{"input_ids": [5] * length, "labels": [5] * length} for length in (3, 30)]
    estimate = estimate_memory(trainer_of(tmp_path, max_steps=1, parts={"train_dataset": Stream(rows)}))
    assert estimate.setup["seq_len"] == 30
    assert "20,000 rows of a stream, and the rest may hold a longer one" in estimate.notes[0]
    once = Stream(iter(copy.copy(rows)))
    with pytest.raises(UnsupportedModelError, match="reading would use it up"):
        estimate_memory(trainer_of(tmp_path, max_steps=1, parts={"train_dataset": once}))
    assert list(once.rows) == rows


def test_every_row_of_a_large_table_is_measured(tmp_path):
    datasets = pytest.importorskip("datasets")
    ids = [[5] * (77 if index == 41_234 else 3) for index in range(50_000)]
    table = datasets.Dataset.from_dict({"input_ids": ids, "labels": ids}).shuffle(seed=0)
    estimate = estimate_memory(trainer_of(tmp_path, parts={"train_dataset": table}))
    assert (estimate.setup["seq_len"], estimate.notes[0].endswith("all 50,000 rows.")) == (77, True)


def test_a_setting_that_is_not_modelled_withholds_the_verdict(tmp_path):
    trainer = trainer_of(tmp_path)
    trainer.args.torch_compile = True
    estimate = estimate_memory(trainer, device="H100")
    assert (estimate.fits, estimate.unmodelled) == (None, ("torch_compile=True",))
    assert "No verdict, since this is not modelled: torch_compile=True" in str(estimate)
    with pytest.raises(ValueError, match="torch_compile"):
        largest_batch(trainer, device="H100")


@pytest.mark.parametrize("arguments", [{"seq_len": 8}, {"lora": 4}, {"loss": "chunked"}, {"step": print}])
def test_what_a_trainer_decides_itself_is_refused(arguments, tmp_path):
    with pytest.raises(ValueError, match=f"leave .*{next(iter(arguments))}"):
        estimate_memory(trainer_of(tmp_path), **arguments)
