"""Counting, tabulating and gradient statistics, beside transformers, torchinfo and the usual loop."""

import contextlib
import copy
import fnmatch
import functools
import io
import warnings

import timm.optim
import torch
import torchinfo
import transformers

from benchmarks.harness import growth, race
from toolkit.params import (
    GradientMonitor,
    compare_parameters,
    count_parameters,
    display_parameters,
    find_nonfinite,
    freeze,
    gradient_report,
    optimizer_report,
    parameter_groups,
    summary,
)

DEEP = "a Llama of 10,803 tiny tensors"  # llama(1200)


@functools.cache
def llama(layers, hidden=16, vocabulary=100):
    config = transformers.LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=hidden,
        intermediate_size=3 * hidden,
        num_attention_heads=2,
        vocab_size=vocabulary,
    )
    model = transformers.LlamaForCausalLM(config)
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    return model


class Linears(transformers.PreTrainedModel):
    """Small layers on the meta device. Numbered ones fold into one row of a table; named ones do not."""

    def __init__(self, count, prefix=""):
        super().__init__(transformers.PretrainedConfig())
        layers = {f"{prefix}{number}": torch.nn.Linear(8, 8, device="meta") for number in range(count)}
        self.layers = torch.nn.ModuleDict(layers)


def usual_loop(model):
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    return {
        name: (g.norm().item(), g.min().item(), g.max().item(), g.isnan().any().item()) for name, g in gradients.items()
    }


def one_pass(model, ids, watcher):
    with warnings.catch_warnings(action="ignore"), watcher():  # detect_anomaly warns that it is slow
        model(input_ids=ids, labels=ids).loss.backward()
    model.zero_grad()


def searches():
    for title, model, tokens in [("a Llama of 24 thin layers", llama(24), 32), ("a Llama of 4M", small_llama(), 512)]:
        run = functools.partial(one_pass, model, torch.randint(100, (4, tokens // 4)))
        watchers = {
            "find_nonfinite": functools.partial(find_nonfinite, model),
            "detect_anomaly": torch.autograd.detect_anomaly,
            "neither": torch.enable_grad,
        }
        contenders = {name: functools.partial(run, watcher) for name, watcher in watchers.items()}
        race(f"A forward and backward pass, {title}, {tokens} tokens", contenders, repeat=9, goal=1)

    def searched(layers):
        model = llama(layers)
        return functools.partial(one_pass, model, torch.randint(100, (1, 8)), lambda: find_nonfinite(model))

    growth("find_nonfinite, layers", searched, 12)


def small_llama():
    return llama(4, 256, 1000)


def monitor_growth():
    with contextlib.ExitStack() as monitors:

        def checking(layers):
            model = llama(layers)
            return monitors.enter_context(GradientMonitor(model)).check

        growth("GradientMonitor.check, layers", checking, 120)


def race_count(title, model, goal=None):
    contenders = {
        "count_parameters": lambda: count_parameters(model),
        "num_parameters, twice": lambda: (model.num_parameters(), model.num_parameters(only_trainable=True)),
    }
    race(f"Total and trainable parameters, {title}", contenders, repeat=15, goal=goal)


def race_table(title, model, goal=None):
    contenders = {
        "display_parameters": lambda: display_parameters(model),
        "torchinfo.summary": lambda: str(torchinfo.summary(model, depth=10, verbose=0)),
    }
    race(f"A table of parameters, {title}", contenders, goal=goal)


def counts():
    linears = Linears(5000)
    race_count("5,000 small Linears on the meta device", linears, goal=1.5)
    race_count(DEEP, llama(1200))
    race_table("5,000 small Linears on the meta device", linears, goal=3)
    race_table("the same under names that do not fold, so 15,000 rows", Linears(5000, prefix="layer"))
    race_table(DEEP, llama(1200))
    for function in (count_parameters, display_parameters):
        growth(f"{function.__name__}, Linears", lambda count, f=function: functools.partial(f, Linears(count)), 5000)


def gradients():
    for title, model, goal in [("a Llama of 147M parameters", llama(6, 1024, 32000), 3), (DEEP, llama(1200), 2)]:
        contenders = {
            "gradient_report": functools.partial(gradient_report, model),
            "norm/min/max/isnan loop": functools.partial(usual_loop, model),
        }
        race(f"Gradient statistics, {title}", contenders, goal=goal)
    growth("gradient_report, layers", lambda layers: functools.partial(gradient_report, llama(layers)), 120)


def summaries():
    model = Linears(5000, prefix="layer")
    contenders = {
        "summary": lambda: summary(model, io.StringIO()),
        "torchinfo.summary": lambda: str(torchinfo.summary(model, verbose=0)),
        "repr, without counts": lambda: repr(model),
    }
    race("A count for each module, 5,000 named Linears", contenders)
    growth("summary, Linears", lambda count: functools.partial(summary, Linears(count, "layer"), io.StringIO()), 1000)


def optimizers():
    model = llama(1200)
    optimizer = torch.optim.AdamW(model.parameters())

    def missing_by_hand():
        held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        return [name for name, parameter in model.named_parameters() if id(parameter) not in held]

    def reporting(layers):
        return functools.partial(optimizer_report, llama(layers), torch.optim.AdamW(llama(layers).parameters()))

    contenders = {"optimizer_report": reporting(1200), "a loop that finds only the missing": missing_by_hand}
    race(f"Checking an optimizer, {DEEP}", contenders)
    growth("optimizer_report, layers", reporting, 120)
    contenders = {
        "parameter_groups": lambda: parameter_groups(model, weight_decay=0.1),
        "timm's param_groups_weight_decay": lambda: timm.optim.param_groups_weight_decay(model, 0.1),
        "Trainer.get_decay_parameter_names": lambda: transformers.Trainer.get_decay_parameter_names(None, model),
    }
    race(f"Choosing what gets weight decay, {DEEP}", contenders)


def freezing():
    model = Linears(5000)  # not a cached Llama, whose gradients the other races need

    def freeze_by_hand():
        for name, parameter in model.named_parameters():
            if fnmatch.fnmatchcase(name, "*.bias"):
                parameter.requires_grad = False

    contenders = {"freeze": lambda: freeze(model, "*.bias"), "an fnmatch loop, without checks": freeze_by_hand}
    race("Freezing the biases of 5,000 Linears", contenders)
    growth("freeze, Linears", lambda count: functools.partial(freeze, Linears(count), "*.bias"), 500)

    def one_pattern_each(count):
        return functools.partial(freeze, Linears(count), *[f"*.{number}.*" for number in range(0, count, 4)])

    growth("freeze with a wildcard for every fourth, Linears", one_pattern_each, 500)


def comparisons():
    """benchmarks/hub.py compares checkpoints on disk."""

    def states(model):
        return model.state_dict(), copy.deepcopy(model.state_dict())

    def changed_by_hand(before, after):
        return [name for name in before if not torch.equal(before[name], after[name])]

    for title, model in [("a Llama of 147M parameters", llama(6, 1024, 32000)), (DEEP, llama(1200))]:
        pair = states(model)
        contenders = {
            "compare_parameters": functools.partial(compare_parameters, *pair),
            "a torch.equal loop": functools.partial(changed_by_hand, *pair),
        }
        race(f"Comparing equal state dicts, {title}", contenders, repeat=15, goal=0.5)
    growth("compare_parameters, layers", lambda n: functools.partial(compare_parameters, *states(llama(n))), 120)


def main():
    counts()
    gradients()
    monitor_growth()  # before the searches, which clear the gradients of their models
    summaries()
    optimizers()
    freezing()
    comparisons()
    searches()


if __name__ == "__main__":
    main()
