import torch

from toolkit._runs.spec import read_setup
from toolkit._tracing.calls import as_call
from toolkit._tracing.isolation.fake import FakeSandbox
from toolkit._tracing.models.samples import training_call
from toolkit._tracing.step import Tracer


def trace_of(source, length_or_inputs, **setup):
    tracer = Tracer(source, read_setup({"device": "cpu", "precision": "32-true"} | setup), "")
    if isinstance(length_or_inputs, int):
        return tracer.trace(training_call(tracer.stand_in.model, length_or_inputs, 1), made_up=True)
    return tracer.trace(as_call(length_or_inputs), made_up=False)


def without_memory(work, *arguments):
    return FakeSandbox().run(work, *arguments)


def weights(*shape):
    return torch.nn.Parameter(torch.empty(shape), requires_grad=False)
