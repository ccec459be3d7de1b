"""What torch's own counter sees in real steps, with its blind spots filled, beside what the meter reports."""

import math

import torch
from torch.utils.flop_counter import FlopCounterMode

from tests.flops.reference import TINY_LLAMA
from toolkit.flops import estimate_flops

PEAK = 1e15


def _added_in_place(added, left, right, *_, **__):
    return 2 * math.prod(left) * right[-1]


def _attention(query, key, value, *_, **__):
    return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])


def _attention_backward(gradient, query, key, value, *_, **__):
    return 2 * _attention(query, key, value)


def torch_counter():
    aten = torch.ops.aten
    blind_spots = {
        aten.addmm_: _added_in_place,
        aten._scaled_dot_product_flash_attention_for_cpu: _attention,
        aten._scaled_dot_product_flash_attention_for_cpu_backward: _attention_backward,
    }
    counter = FlopCounterMode(display=False, custom_mapping=blind_spots)
    counter.mod_tracker = _NoModules()  # torch's own tracker puts hooks on gradients, which fail on some models
    return counter


class _NoModules:
    parents = frozenset({"Global"})

    def __enter__(self):
        pass

    def __exit__(self, *_):
        pass


def counted_by_torch(step):
    with torch_counter() as counter:
        step()
    return counter.get_total_flops()


def training(model, *args, **kwargs):
    def step():
        output = model(*args, **kwargs)
        if not torch.is_tensor(output):
            output = output[0]
        output.float().sum().backward()

    return step


def text(rows, length):
    return torch.randint(3, 100, (rows, length))


def flops(rates):
    """The model's, and all that ran."""
    return round(rates.flops_per_second), round(rates.hfu * PEAK)


def expected(lengths, **options):
    count = estimate_flops(TINY_LLAMA, lengths, **options)
    return count.forward + count.backward, count.total


def is_torch_untouched():
    """Whether this thread's matmuls run without going through Python."""
    return "GenericMode" not in str(torch._C._dispatch_tls_local_include_set())
