"""Throughput, MFU and an exact resume in a training loop of your own. It runs offline, on a CPU or a GPU, in seconds.

Kill it at any moment and run it again: it goes on from its last save in outputs/plain_loop, to the same end.
"""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from toolkit.checkpoints import CheckpointManager
from toolkit.flops import ThroughputMeter
from toolkit.runtime import cycle

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
config = LlamaConfig(vocab_size=512, hidden_size=128, intermediate_size=384, num_hidden_layers=2, num_attention_heads=4)
model = LlamaForCausalLM(config).to(device)
optimizer = torch.optim.AdamW(model.parameters())
rows = [torch.randint(config.vocab_size, (length,)) for length in torch.randint(20, 100, (56,))]


def collate(rows):
    """Rows of different lengths, padded to the longest, with no loss on a prompt of 16 tokens."""
    labels = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100).to(device)
    batch = {"input_ids": labels.clamp(min=0), "attention_mask": labels >= 0, "labels": labels}
    labels[:, :16] = -100
    return batch


held_out = collate(rows[:8])
batches = cycle(torch.utils.data.DataLoader(rows[8:], batch_size=8, shuffle=True, collate_fn=collate))
manager = CheckpointManager("outputs/plain_loop", keep=2, model=model, optimizer=optimizer, batches=batches)
done = manager.resume()
print(f"starting after step {done} of 15")

with ThroughputMeter.for_model(model, window=5) as meter:
    for step in range(done + 1, 16):
        model(**next(batches)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        rates = meter.step()
        if step % 5 == 0:
            with meter.pause(), torch.no_grad():  # neither the time nor the work of evaluating and saving counts
                loss = model(**held_out).loss
                manager.save(step)
            print(f"step {step}: held-out loss {loss:.4f}, {rates}")
