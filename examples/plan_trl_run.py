"""Plan a run of trl's SFTTrainer, run it, and print both figures. It needs trl and peft, and runs on a CPU."""

import tempfile

import torch
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, PrinterCallback
from trl import SFTConfig, SFTTrainer

from toolkit.memory import estimate_memory, measure_memory


def make_trainer(folder):
    words = Tokenizer(models.WordLevel({f"word{index}": index for index in range(2000)}, unk_token="word0"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="word0", eos_token="word1")
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 4, "num_attention_heads": 4}
    # One document is far longer than the rest. Its batch is the one that has to fit.
    documents = [torch.randint(2, 2000, (length,)).tolist() for length in [30, 45, 400, 20, 60, 35, 25, 50]]
    quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    trainer = SFTTrainer(
        LlamaForCausalLM(LlamaConfig(vocab_size=2000, **sizes)),
        SFTConfig(folder, per_device_train_batch_size=4, num_train_epochs=2, use_cpu=True, bf16=False, **quiet),
        train_dataset=Dataset.from_dict({"input_ids": documents}),
        processing_class=tokenizer,
        peft_config=LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    trainer.remove_callback(PrinterCallback)
    return trainer


with tempfile.TemporaryDirectory() as folder:
    estimate = estimate_memory(make_trainer(folder))  # add device="RTX 4090" to plan it for that card
    print(estimate)
    with measure_memory("cpu") as measured:  # on a CPU it sees only what is made in the block, so the model is too
        make_trainer(folder).train()
print(f"planned {estimate.peak / 2**20:.1f} MiB, measured {measured.peak / 2**20:.1f} MiB")
