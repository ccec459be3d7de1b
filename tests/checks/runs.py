"""Runs with one planted mistake each, and healthy ones like them. Each is a Trainer, or check_run's keywords."""

import copy
import random
import tempfile

import torch
import transformers
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from tests.support.models import tiny_llama
from tests.support.tokenizers import word_tokenizer
from toolkit.checks import check_run
from toolkit.trainer import check_trainer

EOS, PAD, BOS, FULL_STOP = 1, 2, 3, 4
FOLDER = tempfile.TemporaryDirectory()
RUNS = {}  # name -> (function, the kind of its mistake or None)


def faulty(kind):
    return lambda function: RUNS.setdefault(function.__name__, (function, kind))[0]


healthy = faulty(None)


def check(run, **options):
    return check_run(**run, **options) if isinstance(run, dict) else check_trainer(run, **options)


def tokenizer(pad="w2"):
    return word_tokenizer(pad_token=pad, bos_token="w3", model_input_names=["input_ids", "attention_mask"])


def llama(**settings):
    return tiny_llama(
        **{"hidden_size": 32, "intermediate_size": 32, "eos_token_id": EOS, "bos_token_id": BOS} | settings
    )


def bert(kind, **settings):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    return kind(transformers.BertConfig(vocab_size=100, pad_token_id=PAD, **sizes, **settings))


def t5():
    sizes = {"d_model": 32, "d_ff": 32, "d_kv": 8, "num_layers": 1, "num_heads": 2, "vocab_size": 100}
    return transformers.T5ForConditionalGeneration(
        transformers.T5Config(**sizes, pad_token_id=PAD, decoder_start_token_id=PAD)
    )


def words(least, most):
    return random.choices(range(5, 100), k=random.randint(least, most))


def answers(end=(FULL_STOP, EOS), start=(BOS,), longest=12, limit=None, count=24):
    pairs = [([*start, *words(3, 6)], [*words(1, longest), *end]) for _ in range(count)]
    return [{"input_ids": (a + b)[:limit], "labels": ([-100] * len(a) + b)[:limit]} for a, b in pairs]


def reviews(first=0):
    return [{"input_ids": words(4, 14), "labels": first + number % 3} for number in range(24)]


def trainer(model, rows, collator=None, *, tok=None, kind=transformers.Trainer, given=None, **settings):
    tok = tok or tokenizer()
    usual = {"use_cpu": True, "report_to": "none", "per_device_train_batch_size": 4, "save_strategy": "no"}
    args = transformers.TrainingArguments(FOLDER.name, disable_tqdm=True, **usual | settings)
    if collator is None and isinstance(rows[0].get("labels"), list):
        collator = transformers.DataCollatorForSeq2Seq(tok)
    return kind(model, args, collator, rows, processing_class=tok, **given or {})


def loop(model, batches, step=None, **rest):
    return {"model": model, "batches": batches, "step": step, "optimizer": torch.optim.AdamW(model.parameters())} | rest


def features(*shape):
    return DataLoader(TensorDataset(torch.randn(24, *shape), torch.randint(3, (24,))), 6, shuffle=True)


def mlp():
    return nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 3))


def next_tokens(ignored=0):
    """(x, y) batches that are shifted already, and padded with 0."""
    rows = [nn.utils.rnn.pad_sequence([torch.tensor(words(4, 13)) for _ in range(4)], True) for _ in range(5)]
    return [(ids[:, :-1], ids[:, 1:].masked_fill(ids[:, 1:] == 0, ignored)) for ids in rows]


def ignoring(index, **options):
    return lambda model, batch: functional.cross_entropy(model(batch[0]).mT, batch[1], ignore_index=index, **options)


class Recurrent(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.embedding, self.gru = nn.Embedding(100, 16), nn.GRU(16, 16, **options)
        self.head = nn.Linear(32 if self.gru.bidirectional else 16, 100)

    def forward(self, ids):
        return self.head(self.gru(self.embedding(ids))[0])


class BagOfWords(nn.Module):
    def __init__(self, counts_padding):
        super().__init__()
        self.embedding, self.head, self.counts_padding = nn.Embedding(100, 16, 0), nn.Linear(16, 3), counts_padding

    def forward(self, ids):
        return self.head(self.embedding(ids).sum(1) / ((ids != 0) | self.counts_padding).sum(1, keepdim=True))


# The data.


@healthy
def instruction_tuning():
    model, held_out = llama(attention_dropout=0.1), {"eval_dataset": answers()}
    return trainer(model, answers(), given=held_out, gradient_accumulation_steps=3, warmup_steps=4)


@healthy
def pad_is_eos_and_masked_by_position():
    return trainer(llama(), answers(), tok=tokenizer(pad="<eos>"), gradient_checkpointing=True)


@faulty("stop-token")
def pad_is_eos_and_masked_by_id():
    tok, rows = tokenizer(pad="<eos>"), [{"input_ids": row["input_ids"]} for row in answers()]
    return trainer(llama(), rows, transformers.DataCollatorForLanguageModeling(tok, mlm=False), tok=tok)


@faulty("stop-token")
def eos_masked_after_another_special_token():
    rows = [row | {"labels": [*row["labels"][:-1], -100]} for row in answers(end=(99, EOS))]
    return trainer(llama(), rows, tok=word_tokenizer(pad_token="w2", additional_special_tokens=["w99"]))


@healthy
def turns_end_with_a_token_of_the_template():
    tok = word_tokenizer(pad_token="w2", additional_special_tokens=["w99"], chat_template="{{ messages }} w99")
    return trainer(llama(), [row | {"labels": [*row["labels"][:-1], -100]} for row in answers(end=(99, EOS))], tok=tok)


@faulty("stop-token")
def targets_without_eos():
    return trainer(t5(), [{"input_ids": words(3, 9), "labels": words(2, 12)} for _ in range(24)])


@healthy
def translation():
    return trainer(t5(), [{"input_ids": words(3, 9), "labels": [*words(2, 12), EOS]} for _ in range(24)])


@healthy
def running_text():
    return trainer(llama(), [dict.fromkeys(["input_ids", "labels"], words(16, 16)) for _ in range(24)])


@healthy
def documents_split_into_chunks():
    texts = [[*words(20, 60), EOS] for _ in range(12)]
    chunks = [text[start : start + 16] for text in texts for start in range(0, len(text), 16)]
    return trainer(llama(), [{"input_ids": ids, "labels": ids} for ids in chunks])


@healthy
def made_up_ids_without_a_tokenizer():
    return loop(llama(), DataLoader(answers(end=()), 4, collate_fn=transformers.DataCollatorForSeq2Seq(tokenizer())))


@faulty("double-bos")
def two_bos():
    return trainer(llama(), answers(start=(BOS, BOS)))


@faulty("labels-shifted")
def shifted_twice():
    return trainer(llama(), [{"input_ids": ids[:-1], "labels": ids[1:]} for ids in (words(9, 9) for _ in range(24))])


@faulty("labels-shifted")
def never_shifted():
    return loop(Recurrent(batch_first=True), [(ids, ids) for ids in torch.randint(100, (4, 4, 9))])


@faulty("no-labels")
def half_the_rows_masked():
    return trainer(llama(), answers() + [row | {"labels": [-100] * len(row["labels"])} for row in answers()])


@faulty("no-labels")
def a_few_blocks_masked():
    blocks = [words(12, 12) for _ in range(100)]
    rows = [{"input_ids": ids, "labels": [-100] * 12 if number < 14 else ids} for number, ids in enumerate(blocks)]
    return trainer(llama(), rows, per_device_train_batch_size=3)


@faulty("padding-trained")
def padding_not_ignored():
    return loop(Recurrent(batch_first=True), next_tokens())


@healthy
def padding_ignored_by_its_id():
    return loop(Recurrent(batch_first=True), next_tokens(), ignoring(0, reduction="sum"))


@healthy
def padding_ignored_as_minus_one():
    return loop(Recurrent(batch_first=True), next_tokens(-1), ignoring(-1))


@faulty("id-range")
def one_id_beyond_the_embedding():
    rows = answers(count=100)
    rows[77]["input_ids"][1] = 100
    return trainer(llama(), rows)


@faulty("id-range")
def classes_from_one():
    return trainer(bert(transformers.BertForSequenceClassification, num_labels=3), reviews(first=1))


@faulty("id-range")
def classes_from_one_under_label_smoothing():
    model = bert(transformers.BertForSequenceClassification, num_labels=3)
    return trainer(model, reviews(first=1), label_smoothing_factor=0.1)


@healthy
def a_class_that_equals_the_pad_id():
    return trainer(bert(transformers.BertForSequenceClassification, num_labels=3), reviews())


@faulty("truncation")
def answers_cut():
    return trainer(llama(), answers(longest=30, limit=20))


@faulty("truncation")
def eos_added_after_the_cut():
    rows = [{"input_ids": words(3, 9), "labels": [*[*words(2, 30), FULL_STOP][:14], EOS]} for _ in range(40)]
    return trainer(t5(), rows)


@faulty("eval-overlap")
def evaluation_rows_in_training():
    rows = answers()
    return trainer(llama(), rows, given={"eval_dataset": {"new": answers(), "old": rows[:6] + answers(count=6)}})


def _with_a_new_token(is_trained):
    model, tok = llama(), tokenizer()
    tok.add_tokens(["<tool>"])
    model.resize_token_embeddings(101)
    model.get_input_embeddings().requires_grad_(is_trained)
    return trainer(model, answers(start=(100,)), tok=tok)


@faulty("frozen-tokens")
def new_token_frozen():
    return _with_a_new_token(False)


@healthy
def new_token_trained():
    return _with_a_new_token(True)


# Leaks.


@faulty("future-leak")
def bidirectional_language_model():
    return trainer(bert(transformers.BertLMHeadModel), answers())


@healthy
def masked_language_model():
    tok = word_tokenizer(pad_token="w2", mask_token="w3")
    rows, collator = (
        [{"input_ids": words(20, 30)} for _ in range(24)],
        transformers.DataCollatorForLanguageModeling(tok),
    )
    return trainer(bert(transformers.BertForMaskedLM), rows, collator, tok=tok)


def _time_major(**options):
    return loop(Recurrent(**options), [(ids[:-1], ids[1:]) for ids in torch.randint(100, (4, 9, 4))])


@healthy
def time_major():
    return _time_major()


@faulty("future-leak")
def time_major_and_bidirectional():
    return _time_major(bidirectional=True)


def _packed(**settings):
    batches = DataLoader(answers(), 3, collate_fn=transformers.DataCollatorWithFlattening())
    return loop(llama(), batches, lambda model, batch: model(**batch, **settings).loss, tokenizer=tokenizer())


@healthy
def packed():
    return _packed()


@faulty("document-leak")
def packed_with_a_cache():
    return _packed(use_cache=True)


@faulty("batch-leak")
def batch_first_forgotten():
    return loop(Recurrent(), next_tokens(-100))


@faulty("batch-leak")
def softmax_over_the_batch():
    model = nn.Sequential(nn.Linear(8, 3), nn.LogSoftmax(0))
    return loop(model, features(8), lambda model, batch: functional.nll_loss(model(batch[0]), batch[1]))


@faulty("batch-leak")
def mean_over_padding():
    return loop(BagOfWords(True), [(ids, torch.randint(3, (4,))) for ids, _ in next_tokens()])


@healthy
def mean_without_padding():
    return loop(BagOfWords(False), [(ids, torch.randint(3, (4,))) for ids, _ in next_tokens()])


@healthy
def batch_norm_and_a_zero_layer():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(16, 3))
    nn.init.zeros_(model[1].weight)
    return loop(model, features(3, 4, 4))


@healthy
def batch_norm_by_hand():
    class Norm(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.zeros(32))

        def forward(self, x):
            return x - (x.mean(0) if self.training else self.mean)

    return loop(mlp().insert(1, Norm()), features(8))


@healthy
def contrastive():
    def step(model, batch):
        first, second = (functional.normalize(model(batch[0] + torch.randn_like(batch[0]))) for _ in range(2))
        return functional.cross_entropy(first @ second.T / 0.01, torch.arange(6))

    return loop(nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Linear(16, 6)), features(8), step)


@faulty("batch-leak")
def left_padding_without_a_mask():
    tok = word_tokenizer(pad_token="<eos>", bos_token="<eos>", padding_side="left")
    collator = transformers.DataCollatorForSeq2Seq(tok)
    return trainer(llama(), answers(), lambda rows: {key: collator(rows)[key] for key in rows[0]}, tok=tok)


@healthy
def gradient_penalty():
    def step(model, batch):
        inputs = batch[0].requires_grad_()
        (slope,) = torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)
        return slope.square().mean() + functional.cross_entropy(model(inputs), batch[1])

    return loop(mlp(), features(8), step)


@healthy
def graph_network():
    class Graph(nn.Sequential):
        def forward(self, nodes, edges):
            return self[2](edges @ self[0](nodes))

    batches = [(torch.randn(9, 8), torch.rand(9, 9) / 9, torch.randint(3, (9,))) for _ in range(3)]
    return loop(Graph(*mlp()), batches, lambda model, batch: functional.cross_entropy(model(*batch[:2]), batch[2]))


# Gradients and the optimizer.


def _with_loss(divide, **settings):
    def loss(outputs, labels, num_items_in_batch):
        total = functional.cross_entropy(outputs.logits[:, :-1].mT, labels[:, 1:], reduction="sum")
        return divide(total, (labels[:, 1:] >= 0).sum(), num_items_in_batch)

    return trainer(llama(), answers(), given={"compute_loss_func": loss}, gradient_accumulation_steps=2, **settings)


@healthy
def own_loss_over_the_whole_count():
    return _with_loss(lambda total, own, whole: total / whole)


@healthy
def own_loss_summed():
    return _with_loss(lambda total, own, whole: total)


@faulty("accumulation")
def means_added_up():
    return _with_loss(lambda total, own, whole: total / own, per_device_train_batch_size=1)


@faulty("accumulation")
def mean_of_means():
    run = trainer(llama(), answers(), gradient_accumulation_steps=2)
    run.model_accepts_loss_kwargs = False
    return run


@faulty("no-gradient")
def stray_detach():
    return loop(mlp(), features(8), lambda model, b: functional.cross_entropy(model[2](model[0](b[0]).detach()), b[1]))


@healthy
def idle_experts():
    class Mixture(nn.Module):
        def __init__(self):
            super().__init__()
            self.router, self.branches = nn.Linear(8, 64), nn.ModuleList(nn.Linear(8, 3) for _ in range(64))

        def forward(self, x):
            weights, chosen = self.router(x).softmax(1).max(1)
            return (
                torch.stack([self.branches[index](row) for index, row in zip(chosen, x, strict=True)])
                * weights[:, None]
            )

    return loop(Mixture(), features(8))


@healthy
def teacher_outside_the_optimizer():
    def step(models, batch):
        return functional.mse_loss(models["student"](batch[0]), models["teacher"](batch[0]).detach())

    models = nn.ModuleDict({"student": mlp(), "teacher": mlp()})
    return loop(models, features(8), step, optimizer=torch.optim.SGD(models["student"].parameters()))


@faulty("not-optimized")
def another_models_optimizer():
    run = loop(mlp(), features(8))
    return run | {"model": copy.deepcopy(run["model"])}


@faulty("not-optimized")
def layers_in_a_plain_list():
    model = mlp()
    model.extra = [nn.Linear(8, 8)]
    return loop(model, features(8), lambda model, b: functional.cross_entropy(model(model.extra[0](b[0])), b[1]))


@faulty("updates-lost")
def bfloat16_at_a_small_rate():
    return trainer(llama().bfloat16(), answers(), learning_rate=1e-6)


@faulty("updates-lost")
def rate_of_zero():
    return trainer(llama(), answers(), learning_rate=0.0)


@healthy
def compensated_bfloat16():
    class Kahan(torch.optim.Optimizer):
        def __init__(self, params, lr=1e-6):
            super().__init__(params, {"lr": lr})

        @torch.no_grad()
        def step(self):
            for group in self.param_groups:
                for weight in group["params"]:
                    exact = self.state[weight].setdefault("exact", weight.float())
                    weight.copy_(exact.sub_(weight.grad.sign(), alpha=group["lr"]))

    model = llama().bfloat16()
    return trainer(model, answers(), given={"optimizers": (Kahan(model.parameters()), None)})


@healthy
def regression_warming_up_from_zero():
    run = loop(nn.Linear(8, 1), [(torch.randn(6, 8), 100 * torch.randn(6))] * 3)
    torch.optim.lr_scheduler.LambdaLR(run["optimizer"], lambda step: min(1, step / 10))
    return run


@faulty("nonfinite")
def adam_in_float16():
    return trainer(llama().half(), answers(), optim="adamw_torch")


@faulty("nonfinite")
def nan_in_one_late_batch():
    batches = [(torch.randn(6, 8), torch.randint(3, (6,))) for _ in range(12)]
    batches[11][0][2, 2] = torch.nan
    return loop(mlp(), batches)


@faulty("initial-loss")
def pixels_not_scaled():
    return loop(nn.Linear(8, 3), [(255 * torch.rand(6, 8), torch.randint(3, (6,)))])
