"""What each watcher adds to a training step of about 100 ms: `python -m benchmarks.throughput [WORD ...]`.

A run is forked: one copy stays plain, and each of the others gets a watcher. They take turns step by step, on one
thread, with everything on: `optimizer=`, and `to_log` in every tenth step. There are two figures. Both are means,
since medians would hide the work that is done only now and then.

- "inside" is the time in the watcher's own code, its hooks included. Clipping is timed with it in every run, and
  the plain run's is taken off, since the monitor shares its read of the gradients, or does the clipping itself.
- "in all" is the difference from the plain run, with its standard error. It also has torch's cost of calling the hooks,
  and what the watcher does to the caches, but it needs a quiet machine.

Words on the command line choose rows.
"""

import contextlib
import ctypes
import functools
import logging
import multiprocessing
import statistics
import sys
import tempfile
import time
import types
import warnings

import accelerate
import peft
import pytorch_lightning
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

import toolkit.lightning
import toolkit.trainer
from benchmarks.harness import format_seconds, growth
from toolkit._backends.torch import hooks, interception
from toolkit._base.text import Table
from toolkit.flops import ThroughputMeter
from toolkit.flops._watching import calls, waiting, watcher
from toolkit.params import GradientMonitor
from toolkit.params._health import batches, passes

WARM_UP, STEPS, LOG_EVERY = 30, 100, 10
WORDS, IMAGE_TOKEN = 512, 2
MONITOR, METER = "GradientMonitor", "ThroughputMeter"
CLIPPING_MONITOR, EARLY_MONITOR = "GradientMonitor, max_norm=", "GradientMonitor, before clipping"
CALLBACKS = {MONITOR: "GradientCallback", METER: "ThroughputCallback"}
ENTRY_POINTS = {
    torch.nn.utils: ["clip_grad_norm_"],
    accelerate.Accelerator: ["clip_grad_norm_"],
    GradientMonitor: ["check", "to_log"],
    batches.BatchLog: ["_on_call", "_on_result"],
    passes.BackwardHooks: ["_on_gradient", "_end_pass"],
    ThroughputMeter: ["step"],
    toolkit.flops.Throughput: ["to_log"],
    hooks: ["_push", "_pop"],
    calls.Calls: ["_begin_call", "_end_call", "_begin_stack", "collect_compiled"],
    waiting.Waiting: ["_begin_wait"],
    watcher.Watcher: ["_on_gradient"],
} | {
    kind: [name for name in vars(kind) if name.startswith("on_")]
    for kind in (getattr(home, name) for home in (toolkit.trainer, toolkit.lightning) for name in CALLBACKS.values())
}


class Stopwatch:
    """Adds up the time inside the watchers. It patches them, so each forked run makes its own."""

    def __init__(self):
        self.seconds, self._depth = 0.0, 0
        for owner, names in ENTRY_POINTS.items():
            for name in names:
                setattr(owner, name, self._timed(getattr(owner, name), 1))
        make_kernel = interception.Interception._kernel

        def timed_kernel(owner, name, operator):  # without the matmul itself
            handle = types.SimpleNamespace(redispatch_boxed=self._timed(operator._handle.redispatch_boxed, -1))
            return self._timed(make_kernel(owner, name, types.SimpleNamespace(_handle=handle)), 1)

        interception.Interception._kernel = timed_kernel
        # The meter counts more often in longer steps, and must not take the other runs' turns for part of its step.
        watcher.time = types.SimpleNamespace(perf_counter=time.thread_time)

    def _timed(self, function, change):
        @functools.wraps(function)
        def timed(*args, **kwargs):
            self._move(change)
            try:
                return function(*args, **kwargs)
            finally:
                self._move(-change)

        return timed

    def _move(self, change):
        # The wall clock would count other processes, and the thread's clock its own system call: take the less.
        self._depth += change
        if self._depth == 1 == change:
            self._began = time.thread_time(), time.perf_counter()
        elif self._depth == 0:
            self.seconds += min(time.perf_counter() - self._began[1], time.thread_time() - self._began[0])


def sizes(layers, width):
    return {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers, "num_attention_heads": 4}


def llama(layers, width, rows):
    """A model, and a maker of batches of varying length."""

    def batch():
        ids = torch.randint(WORDS, (rows, int(torch.randint(28, 33, ()))))
        return {"input_ids": ids, "labels": ids}

    config = transformers.LlamaConfig(vocab_size=WORDS, use_cache=False, **sizes(layers, width))
    return transformers.LlamaForCausalLM(config), batch


def smolvlm(layers, width):
    """Each row has room for three tiles, and the model skips those that are padding."""

    def batch():
        ids, pixels = torch.randint(3, WORDS, (2, 64)), torch.rand(2, 3, 3, 32, 32)
        for row, tiles in enumerate(torch.randint(1, 4, (2,))):
            pixels[row, tiles:] = 0
            ids[row, : 16 * tiles] = IMAGE_TOKEN
        return {"input_ids": ids, "pixel_values": pixels, "labels": ids}

    config = transformers.SmolVLMConfig(
        vision_config=sizes(layers, width) | {"image_size": 32, "patch_size": 4},
        text_config=sizes(layers, width) | {"model_type": "llama", "vocab_size": WORDS},
        image_token_id=IMAGE_TOKEN,
        pad_token_id=0,
        use_cache=False,
    )
    return transformers.SmolVLMForConditionalGeneration(config), batch


def lora(layers, width, rows):
    model, batch = llama(layers, width, rows)
    return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")), batch


def resnet(rows):
    config = transformers.ResNetConfig(
        depths=[2] * 4, hidden_sizes=[32, 64, 128, 256], embedding_size=32, layer_type="basic", num_labels=10
    )
    model = transformers.ResNetForImageClassification(config)
    return model, lambda: {"pixel_values": torch.rand(rows, 3, 64, 64), "labels": torch.randint(10, (rows,))}


def own_loop(model, data, kind):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-4)
    monitor = GradientMonitor(model, optimizer=optimizer) if kind not in (None, METER) else None
    meter = ThroughputMeter.for_model(model) if kind == METER else None
    for step, batch in enumerate(data):
        loss = model(**batch).loss
        loss.backward()
        if kind == EARLY_MONITOR:  # as in a loop that never clips, it then has no read to share
            monitor.check(loss)
        if kind == CLIPPING_MONITOR:
            monitor.check(loss, max_norm=1.0)
        else:
            torch.nn.utils.clip_grad_norm_(trained, 1.0)
        if kind == MONITOR:
            monitor.check(loss)
        optimizer.step()
        optimizer.zero_grad()
        figures = meter.step() if meter else monitor
        if figures and step % LOG_EVERY == 0:
            figures.to_log()


def in_trainer(model, data, kind):
    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            return data

    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder, max_steps=10**6, logging_steps=LOG_EVERY, report_to="none", use_cpu=True, disable_tqdm=True
        )
    trainer = Trainer(model, arguments)
    trainer.remove_callback(transformers.PrinterCallback)
    if kind:
        getattr(toolkit.trainer, CALLBACKS[kind])().attach(trainer)
    trainer.train()


def in_lightning(model, data, kind):
    class Module(pytorch_lightning.LightningModule):
        def training_step(self, batch):
            loss = self.model(**batch).loss
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 1e-4)

    module = Module()
    module.model = model
    pytorch_lightning.Trainer(
        callbacks=[getattr(toolkit.lightning, CALLBACKS[kind])()] if kind else [],
        logger=pytorch_lightning.loggers.logger.DummyLogger(),
        log_every_n_steps=LOG_EVERY,
        gradient_clip_val=1.0,
        accelerator="cpu",
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(module, data)


def take_turns(pipe, loop, model, make_batch, kind):
    """A forked run. It makes one step for each True that it is sent, and answers with its two clocks."""
    stopwatch = Stopwatch()

    def data():
        while pipe.recv():
            yield make_batch()
            pipe.send((time.thread_time(), stopwatch.seconds))
        raise GeneratorExit

    with contextlib.suppress(GeneratorExit):
        loop(model, data(), kind)
    if kind is None:
        pipe.send(seconds_of_peers(model, make_batch))


def seconds_of_peers(model, make_batch):
    """What torch's own tools add: one read of the gradients for their norm, and counting the FLOPs."""
    norms, counts = [], []
    for batch in (make_batch() for _ in range(5)):
        model.zero_grad()
        start = time.thread_time()
        model(**batch).loss.backward()
        after_pass = time.thread_time()
        torch.nn.utils.get_total_norm([each.grad for each in model.parameters() if each.grad is not None])
        after_norm = time.thread_time()
        with FlopCounterMode(display=False):
            model(**batch).loss.backward()
        norms.append(after_norm - after_pass)
        counts.append(time.thread_time() - after_norm - (after_pass - start))
    return {MONITOR: statistics.median(norms), METER: statistics.median(counts)}


def costs(loop, model, make_batch):
    """For each watcher: the step's time, the watcher's two figures, and what torch's own tool adds."""
    kinds = [MONITOR, CLIPPING_MONITOR, EARLY_MONITOR, METER] if loop is own_loop else list(CALLBACKS)
    pipes, runs = {}, []
    for kind in None, *kinds:
        pipes[kind], theirs = multiprocessing.Pipe()
        arguments = theirs, loop, model, make_batch, kind
        runs.append(multiprocessing.get_context("fork").Process(target=take_turns, args=arguments, daemon=True))
        runs[-1].start()
        theirs.close()
    clocks = {kind: [] for kind in pipes}
    for _ in range(WARM_UP + STEPS):
        for kind, pipe in pipes.items():
            pipe.send(True)
            clocks[kind].append(pipe.recv())
    for pipe in pipes.values():
        pipe.send(False)
    peers = pipes[None].recv()
    for run in runs:
        run.join()

    steps = {kind: torch.tensor(clocks[kind], dtype=torch.float64).diff(dim=0)[-STEPS:].T for kind in clocks}
    plain, clipping = steps[None]
    for kind in kinds:
        added, inside = (steps[kind][0] - plain) / plain.mean(), (steps[kind][1] - clipping) / plain.mean()
        in_all = f"{added.mean():+.1%} ± {added.std() / STEPS**0.5:.1%}"
        peer = f"{peers[kind] / plain.mean():.1%}" if kind in peers else ""
        yield [format_seconds(plain.mean().item()), kind, f"{inside.mean():.2%}", in_all, peer]


def watched_run(steps):
    model, make_batch = llama(2, 32, rows=2)
    return lambda: own_loop(model, (make_batch() for _ in range(steps)), METER)


def main(words):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    with contextlib.suppress(AttributeError):  # glibc: keep freed memory, or page faults differ by 10% between runs
        for trim_or_mmap_threshold in -1, -3:
            ctypes.CDLL(None).mallopt(trim_or_mmap_threshold, 2**30)
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")  # taking turns looks like waiting for data
    usual = functools.partial(llama, 4, 256, rows=10)
    runs = {
        "Llama": (own_loop, usual),
        "the same in Trainer": (in_trainer, usual),
        "the same in Lightning": (in_lightning, usual),
        "LoRA": (own_loop, functools.partial(lora, 4, 256, rows=14)),
        "ResNet": (own_loop, functools.partial(resnet, rows=32)),
        "SmolVLM, images of mixed sizes": (own_loop, functools.partial(smolvlm, 12, 96)),
        "Llama, 72 thin layers": (own_loop, functools.partial(llama, 72, 32, rows=2)),
        "Llama, wide, on 30 tokens": (own_loop, functools.partial(llama, 2, 768, rows=1)),
    }
    rows = []
    for name, (loop, make) in runs.items():
        if not words or any(word in name for word in words):
            model, make_batch = make()
            sizes = [parameter.numel() for parameter in model.parameters() if parameter.requires_grad]
            trained = f"{sum(sizes) / 1e6:.1f}M in {len(sizes)} tensors"
            rows += [[name, trained, *cells] for cells in costs(loop, model.train(), make_batch)]
    heads = ["", "trained", "step", "watcher", "inside", "in all", "get_total_norm, FlopCounterMode"]
    title = f"Time added to a step, over {STEPS} steps after a warm-up; goal 1%"
    print(Table(heads, rows, "<>><>>>", [title]).text(), end="\n\n")
    if not words:
        growth("A watched run, steps", watched_run, 30, repeat=2)


if __name__ == "__main__":
    main(sys.argv[1:])
