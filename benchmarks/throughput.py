"""What watching a model adds to a training step, beside counting every step with torch's own counter."""

import copy
import functools
import statistics

import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.harness import format_seconds, growth, seconds_of
from toolkit._base.text import Table
from toolkit.flops import ThroughputMeter

WARM_UP, STEPS = 30, 200
WORDS, IMAGE_TOKEN = 512, 2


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


def train(model, batch):
    model(**batch).loss.backward()
    model.zero_grad()


def added_by_torchs_counter(model, batches):
    def counted(batch):
        with FlopCounterMode(display=False):
            train(model, batch)

    return statistics.median(seconds_of(counted, batch) / seconds_of(train, model, batch) for batch in batches) - 1


def added_by_the_meter(model, batches):
    """A step's time, and the share that the meter adds to it."""
    # The machine's speed drifts, so each watched step is paired with a plain one, of a twin that has no hooks.
    twin = copy.deepcopy(model)
    plain, watched = [], []
    with ThroughputMeter.for_model(model, peak=1e15) as meter:
        for batch in batches:
            watched.append(seconds_of(train, model, batch) + seconds_of(meter.step))
            with meter.pause():
                plain.append(seconds_of(train, twin, batch))
    seconds = sum(plain[WARM_UP:])
    return seconds / STEPS, sum(watched[WARM_UP:]) / seconds - 1


def watched_run(steps):
    model, make_batch = llama(2, 32, rows=2)

    def run():
        with ThroughputMeter.for_model(model, peak=1e15) as meter:
            for _ in range(steps):
                train(model, make_batch())
                meter.step()

    return run


def main():
    torch.manual_seed(0)
    transformers.logging.set_verbosity_error()
    runs = {
        "Llama, 4 layers of width 256": functools.partial(llama, 4, 256, rows=8),
        "Llama, 8 layers of width 256": functools.partial(llama, 8, 256, rows=8),
        "Llama, 72 layers of width 32": functools.partial(llama, 72, 32, rows=2),
        "SmolVLM, 18 + 18 layers of width 96": functools.partial(smolvlm, 18, 96),
    }
    rows = []
    for name, make in runs.items():
        model, make_batch = make()
        batches = [make_batch() for _ in range(WARM_UP + STEPS)]
        by_torch = added_by_torchs_counter(model, batches[:5])
        seconds, ours = added_by_the_meter(model, batches)
        rows.append([name, format_seconds(seconds), f"{ours:+.1%}", f"{by_torch:+.0%}"])
    title = f"Time added to a step, over {STEPS} steps after a warm-up"
    print(Table(["", "step", "ThroughputMeter", "FlopCounterMode"], rows, "<>>>", [title]).text(), end="\n\n")
    growth("A watched run, steps", watched_run, 30, repeat=2)


if __name__ == "__main__":
    main()
