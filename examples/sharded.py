"""Counts, gradient health, MFU and a verified checkpoint of a sharded model. It runs offline, on two CPU ranks:

torchrun --nproc-per-node 2 examples/sharded.py              # FSDP2
torchrun --nproc-per-node 2 examples/sharded.py --deepspeed  # ZeRO-3

Only the two classes differ. Run it again, and it resumes from its last save in outputs/.
"""

import argparse
import os
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM

from toolkit.checkpoints import CheckpointManager
from toolkit.flops import ThroughputMeter
from toolkit.hub import verify_checkpoint
from toolkit.params import GradientMonitor, count_parameters, gradient_report

BATCH_SIZE = 4
STEPS = 20


class Fsdp2:
    def __init__(self, model):
        from torch.distributed.fsdp import fully_shard

        mesh = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh)
        self.model = model
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
        self.manager = CheckpointManager("outputs/fsdp2", keep=2, model=model, optimizer=self.optimizer)

    def backward(self, loss):
        loss.backward()

    def step(self):
        self.optimizer.step()
        self.optimizer.zero_grad()

    def resume(self):
        return self.manager.resume()

    def save(self, step):
        return self.manager.save(step)


class Zero3:
    def __init__(self, model):
        os.environ["DS_ACCELERATOR"] = "cpu"
        import deepspeed

        deepspeed.ops.__compatible_ops__ = {}  # on a CPU it would first spend minutes compiling an all-reduce
        warnings.simplefilter("ignore", FutureWarning)  # torch warns of DeepSpeed's calls at every step
        optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
        zero = {"stage": 3, "reduce_bucket_size": 1_000_000}  # the default bucket takes gigabytes
        config = {"train_micro_batch_size_per_gpu": BATCH_SIZE, "zero_optimization": zero}
        self.model, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

    def backward(self, loss):
        self.model.backward(loss)

    def step(self):
        self.model.step()

    def resume(self):
        if Path("outputs/zero3/latest").exists():
            self.model.load_checkpoint("outputs/zero3")
        return self.model.global_steps

    def save(self, step):
        self.model.save_checkpoint("outputs/zero3")  # DeepSpeed has its own format
        return "outputs/zero3"


def say(result):
    if dist.get_rank() == 0:
        print(result)


def train(run):
    done = run.resume()
    say(f"starting after step {done} of {STEPS}")
    with GradientMonitor(run.model) as monitor, ThroughputMeter.for_model(run.model) as meter:
        for step in range(done + 1, STEPS + 1):
            ids = (torch.randint(512, (BATCH_SIZE, 1)) + torch.arange(64)) % 512  # the model learns to count
            loss = run.model(input_ids=ids, labels=ids).loss
            run.backward(loss)
            monitor.check(loss)  # raises on every rank at a NaN, and warns of a spike or a dead run
            if step == 1:
                say(gradient_report(run.model))  # every rank must call it, though only one prints
            run.step()
            rates = meter.step()
            if step % 5 == 0:
                say(f"step {step:2}  loss {loss.item():.2f}  {rates}")
            if step % 10 == 0:
                with meter.pause():
                    folder = run.save(step)  # every rank must call it
                    if dist.get_rank() == 0:
                        print(verify_checkpoint(folder, values=True))


def main():
    parser = argparse.ArgumentParser(description="Train a small sharded Llama on CPU ranks.")
    parser.add_argument("--deepspeed", action="store_true", help="shard with ZeRO-3, not FSDP2")
    use_deepspeed = parser.parse_args().deepspeed
    dist.init_process_group("gloo")

    torch.manual_seed(0)  # every rank starts from the same weights
    config = LlamaConfig(
        vocab_size=512, hidden_size=128, intermediate_size=384, num_hidden_layers=2, num_attention_heads=4
    )
    model = LlamaForCausalLM(config)
    run = Zero3(model) if use_deepspeed else Fsdp2(model)
    say(count_parameters(run.model))

    torch.manual_seed(dist.get_rank())  # and draws batches of its own
    train(run)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
