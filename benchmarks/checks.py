"""What `check_trainer` costs, beside the training step that it checks: SmolLM2-135M with LoRA, under trl."""

import random
import tempfile

import datasets
import peft
import torch
import transformers
import trl

from benchmarks.harness import format_seconds, median_times, peak_memory
from toolkit._base.text import Table, format_bytes
from toolkit.trainer import check_trainer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = ["red", "small", "river", "house", "garden", "window", "music", "paper", "stone", "cloud"]


def make_trainer(folder, rows):
    rng = random.Random(0)
    texts = [" ".join(rng.choices(WORDS, k=rng.randint(20, 50))) for _ in range(rows)]
    data = datasets.Dataset.from_list([{"prompt": f"Repeat: {text}\n", "completion": f"{text}."} for text in texts])
    settings = {"use_cpu": True, "bf16": False, "report_to": "none", "gradient_checkpointing": False}
    args = trl.SFTConfig(folder, per_device_train_batch_size=2, gradient_accumulation_steps=2, **settings)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    return trl.SFTTrainer(model, args, train_dataset=data, peft_config=peft.LoraConfig(task_type="CAUSAL_LM"))


def main():
    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as folder:
        trainer = make_trainer(folder, rows=2000)
        optimizer, loader = trainer.create_optimizer(), trainer.get_train_dataloader()
        by_length = sorted(loader, key=lambda batch: batch["input_ids"].numel())
        trainer.current_gradient_accumulation_steps = 2

        def step(batch):
            batches, count = trainer.get_batch_samples(iter([batch] * 2), 2, trainer.args.device)
            for micro_batch in batches:
                trainer.training_step(trainer.model, dict(micro_batch), count)
            optimizer.step()
            optimizer.zero_grad()

        calls = {
            "a step of two median micro-batches": lambda: step(by_length[len(by_length) // 2]),
            "check_trainer, on 64 rows": lambda: check_trainer(trainer, max_rows=64),
            "check_trainer, on all 2,000 rows": lambda: check_trainer(trainer),
        }
        times = median_times(list(calls.values()), repeat=1)
        weights = sum(weight.nbytes for weight in trainer.model.parameters())
        longest = peak_memory(lambda: step(by_length[-1])) or 1
        rises = [longest, *(peak_memory(call) or 0 for call in list(calls.values())[1:])]
        rows = [
            [name, format_seconds(seconds), f"{seconds / times[0]:.1f}", format_bytes(rise), f"{rise / longest:.2f}×"]
            for name, seconds, rise in zip(calls, times, rises, strict=True)
        ]
        notes = [
            f"Memory is the rise above the {format_bytes(weights)} of weights; the step's is with its longest batch.",
            "Goals: at most 20 steps beside the reading, and 1.2× the memory.",
            repr(check_trainer(trainer, max_rows=64)),
        ]
        print(Table(["", "time", "steps", "memory", "of a step's"], rows, "<>>>>", [MODEL], notes).text())


if __name__ == "__main__":
    main()
