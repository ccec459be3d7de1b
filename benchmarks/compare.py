"""`compare_outputs` on SmolLM2-135M, against a budget of six forward passes and against the usual paste."""

import copy
import functools

import torch
from transformers import AutoModelForCausalLM

from benchmarks.harness import race
from toolkit.checks import compare_outputs

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


@torch.no_grad()
def forward_passes(models, ids):
    for model in models:
        model(ids)


def backward_passes(models, ids):
    for model in models:
        torch.autograd.grad(model(ids).logits.sum(), list(model.parameters()))


def hooks_and_allclose(first, second, ids):
    def outputs(model):
        kept = {}
        hooks = [
            module.register_forward_hook(lambda _, __, output, name=name: kept.update({name: output}))
            for name, module in model.named_modules()
        ]
        forward_passes([model], ids)
        for hook in hooks:
            hook.remove()
        return {name: output for name, output in kept.items() if torch.is_tensor(output)}

    ours, theirs = outputs(first), outputs(second)
    return next((name for name in ours if not torch.allclose(ours[name], theirs[name], atol=1e-4)), None)


def main():
    first = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    eager = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32, attn_implementation="eager")
    faulty = copy.deepcopy(first)
    faulty.model.layers[2].input_layernorm.variance_epsilon = 1e-3
    faulty_port = copy.deepcopy(eager)  # other operators and a faint fault: a close verdict, and so a fourth pass
    faulty_port.model.layers[2].input_layernorm.variance_epsilon = 1e-3
    for title, second, length in [
        ("eager against sdpa", eager, 32),
        ("eager against sdpa", eager, 128),
        ("eager against sdpa", eager, 512),
        ("a wrong epsilon", faulty, 128),
        ("eager with a wrong epsilon", faulty_port, 128),
        ("eager with a wrong epsilon", faulty_port, 512),
    ]:
        ids = torch.randint(first.config.vocab_size, (1, length), generator=torch.Generator().manual_seed(0))
        contenders = {
            "compare_outputs": functools.partial(compare_outputs, first, second, ids),
            "six forward passes": functools.partial(forward_passes, [first, second] * 3, ids),
            "hooks and allclose": functools.partial(hooks_and_allclose, first, second, ids),
        }
        race(f"SmolLM2-135M, {title}, {length} tokens", contenders, repeat=3 if length > 200 else 9, goal=1)
    ids = ids[:, :128]
    contenders = {
        "compare_outputs": functools.partial(compare_outputs, first, eager, ids, gradients=True),
        "six forward and backward passes": functools.partial(backward_passes, [first, eager] * 3, ids),
    }
    race("SmolLM2-135M, eager against sdpa with gradients, 128 tokens", contenders, repeat=3, goal=1)


if __name__ == "__main__":
    main()
