"""A tour of toolkit on real models: fetch, add tokens, check, plan, fine-tune, decode, detect and draw."""

import argparse
import logging
import sys
from importlib.util import find_spec
from pathlib import Path

import torch
import transformers
from matplotlib.cbook import get_sample_data

from toolkit import checks, flops, hub, memory, params, tokenizer, vision
from toolkit.errors import ToolkitError, UnreachableError
from toolkit.runtime import cycle
from toolkit.testing import CaptureStd

DETECTOR = "facebook/detr-resnet-50"
IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
GROUNDING = {"<box>": "start of a box", "</box>": "end of a box"}
LEAN = {"recompute": "full", "loss": "chunked"}
SAMPLES = {
    "Where is the cat?": "<box>10,20,40,60</box>",
    "Where is the dog?": "<box>55,15,90,70</box>",
    "Where is the bird?": "<box>5,5,25,30</box>",
}


def heading(text):
    print(f"\n── {text} ".ljust(100, "─"))


def fetch(name):
    heading(f"hub: {name}, checked before it is loaded")
    print(hub.cached_file(name, "config.json"))
    hub.get_checkpoint_shard_files(name)  # into the standard cache, where transformers finds them
    print(hub.verify_checkpoint(name))


def load(name):
    heading("testing: whatever loading prints, from Python or from C")
    with CaptureStd(replay=False) as captured:
        tok = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    print(f"kept off the screen: {len(captured.out)} characters of stdout and {len(captured.err)} of stderr")
    return tok, model


def teach_grounding(tok, model):
    """Add the tokens, and return a batch whose loss is on the answers alone."""
    heading("tokenizer: new tokens, and what the loss is computed on")
    tokenizer.smart_tokenizer_and_embedding_resize({"pad_token": "<pad>"}, tok, model)
    print(tokenizer.add_tokens(GROUNDING, tok, model, pad_to_multiple_of=64), end="\n\n")

    texts = [question + answer + tok.eos_token for question, answer in SAMPLES.items()]
    batch = tok(texts, padding=True, padding_side="right", return_token_type_ids=False, return_tensors="pt")
    answered = (batch.input_ids == tok.convert_tokens_to_ids("<box>")).cumsum(1).bool()
    batch["labels"] = batch.input_ids.where(answered & batch.attention_mask.bool(), -100)
    tokenizer.show_tokens(tok, batch.input_ids[0], batch.labels[0]).show()
    return batch


def check(tok, model, batch):
    heading("checks: the same batch with a common mistake, found before it costs a run")
    careless = {**batch, "labels": batch.labels.where(batch.labels != tok.eos_token_id, -100)}
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-4)
    print(checks.check_run(model, [careless], optimizer=optimizer, tokenizer=tok), end="\n\n")
    print("without the mistake:", repr(checks.check_run(model, [batch], optimizer=optimizer, tokenizer=tok)))


def plan(model):
    heading("memory: what a longer run of this model would take on a GPU")
    print(memory.estimate_memory(model, 1024, batch_size=16, device="T4", precision="16-mixed"), end="\n\n")
    for name, recipe in {"as it is": {}, "with checkpointing and a chunked loss": LEAN}.items():
        batch_size = memory.largest_batch(model, 1024, device="T4", precision="16-mixed", **recipe)
        print(f"largest batch, {name}: {batch_size}")


def fine_tune(model, batch, steps):
    heading("params: where the parameters are")
    print(params.display_parameters(model, max_level=4)[0])
    params.print_trainable_params(model)

    heading("flops: the cost of a step, and the rate reached")
    print(cost := flops.trace_flops(model, inputs=dict(batch)), end="\n\n")
    meter = flops.ThroughputMeter(cost)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-4, fused=True)
    for step, inputs in zip(range(1, steps + 1), cycle([batch]), strict=False):
        loss = model(**inputs).loss  # without dropout: three sentences are there to be learnt by heart
        loss.backward()
        gradients = params.gradient_report(model)
        gradients.raise_if_nonfinite()
        optimizer.step()
        optimizer.zero_grad()
        rate = meter.step(cost.tokens)
        if step in (1, steps) or step % 5 == 0:
            print(f"step {step:2}  loss {loss.item():6.3f}  gradient norm {gradients.total_norm:6.2f}  {rate}")


def generate(tok, model):
    heading("tokenizer: generations, without the prompt and with the new tokens")
    prompts = tok(list(SAMPLES), padding=True, padding_side="left", return_token_type_ids=False, return_tensors="pt")
    ids = model.generate(**prompts, max_new_tokens=16, do_sample=False)
    length = prompts.input_ids.shape[1]
    answers = tokenizer.decode_generate_ids(tok, ids, keep=GROUNDING, prompt_length=length, stop_at_eos=True)
    for question, answer in zip(SAMPLES, answers, strict=True):
        print(f"{question:20}{answer!r}")


@torch.no_grad()
def detect(photo, folder):
    heading(f"vision: {DETECTOR} on a photograph")
    if not find_spec("timm"):
        print("skipped: this detector's backbone needs timm, which brings torchvision. `make demo` has both")
        return
    hub.get_checkpoint_shard_files(DETECTOR)
    with CaptureStd(replay=False):
        config = transformers.AutoConfig.from_pretrained(DETECTOR)
        config.use_pretrained_backbone = False  # or transformers 4 downloads weights only to overwrite them
        detector = transformers.AutoModelForObjectDetection.from_pretrained(DETECTOR, config=config)
        processor = transformers.AutoImageProcessor.from_pretrained(DETECTOR)
    pixels = processor(photo, return_tensors="pt").pixel_values
    output = detector(pixels)
    scores, classes = output.logits[0].softmax(-1)[:, :-1].max(-1)  # the last class is "no object"
    sure = scores > 0.9
    labels = [detector.config.id2label[index] for index in classes[sure].tolist()]
    print("found:", ", ".join(labels) or "nothing")

    # The normalised batch and the detector's fractional boxes go in as they are.
    drawn = vision.draw_boxes(
        pixels, output.pred_boxes[0, sure], labels, scores[sure], format="cxcywh", scale=1, **IMAGENET
    )
    captions = ["photograph", "normalised tensor, undone", "detections"]
    grid = vision.image_grid([photo, pixels, drawn], captions, columns=3, cell_size=photo.size, **IMAGENET)
    folder.mkdir(parents=True, exist_ok=True)
    for name, picture in {"boxes.png": vision.to_pil(drawn), "grid.png": grid}.items():
        picture.save(folder / name)
        print("saved", (folder / name).resolve())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a causal language model: Hub id or folder")
    parser.add_argument("--image", default=get_sample_data("grace_hopper.jpg", asfileobj=False), help="a picture")
    parser.add_argument("--steps", type=int, default=25, help="how long to fine-tune")
    parser.add_argument("--output", type=Path, default=Path("outputs"), help="the folder for the PNGs")
    args = parser.parse_args()

    torch.manual_seed(0)
    transformers.logging.set_verbosity_error()
    logging.getLogger("toolkit.hub").setLevel(logging.ERROR)  # it reports each retry
    try:
        photo = vision.to_pil(args.image)
        for name in (args.model, DETECTOR):
            hub.cached_file(name, "config.json")  # fail now, not halfway through
        fetch(args.model)
        tok, model = load(args.model)
        batch = teach_grounding(tok, model)
        check(tok, model, batch)
        plan(model)
        fine_tune(model, batch, args.steps)
        generate(tok, model)
        detect(photo, args.output)
    except UnreachableError as error:
        sys.exit(f"The tour needs the network once, to download its models. {error}")
    except (ToolkitError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
