"""Runs of trl's trainers and of vision models, each logged step beside what torch's counter saw in it."""

import random
from unittest import mock

import torch
import transformers

from tests.flops.counting import PEAK, torch_counter
from tests.trainer.runs import Clock, loss_logs, make_trainer
from toolkit.trainer import ThroughputCallback

WORDS = 576
LAYERS = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
SETTINGS = {
    "logging_steps": 1,
    "per_device_train_batch_size": 4,
    "report_to": "none",
    "use_cpu": True,
    "bf16": False,
    "save_strategy": "no",
    "disable_tqdm": True,
    "gradient_checkpointing": False,
}


class CountedByTorch(transformers.TrainerCallback):
    def __init__(self):
        self.flops = []

    def on_step_begin(self, *args, **kwargs):
        self.counter = torch_counter().__enter__()

    def on_optimizer_step(self, *args, **kwargs):
        self.counter.__exit__(None, None, None)
        self.flops.append(self.counter.get_total_flops())


def logs_and_truth(trainer):
    """For each step but the first, its log, in which a step takes one second, and its FLOPs by torch's counter."""
    clock, counted = Clock(), CountedByTorch()
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.add_callback(clock)
    trainer.add_callback(counted)
    ThroughputCallback(peak=PEAK, window=1).attach(trainer)
    with mock.patch("toolkit.flops._window.time", clock):
        trainer.train()
    return list(zip(loss_logs(trainer), counted.flops, strict=True))[1:]


def trl_as_on_cuda():
    """On CUDA, trl scores only the positions that have a label."""
    return mock.patch("trl.trainer.utils._use_triton", return_value=True)


def language_model():
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=WORDS, pad_token_id=0, **LAYERS))


def _tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(WORDS)}, unk_token="w1"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w2")


def _texts(*columns):
    import datasets

    rng = random.Random(0)

    def sentence():
        return "".join(f" w{rng.randrange(3, WORDS)}" for _ in range(rng.randint(5, 40)))

    return datasets.Dataset.from_list([{column: sentence() for column in columns} for _ in range(200)])


def sft(folder, steps, *, lora=False, **settings):
    import trl

    model = language_model()
    if lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM"))
    arguments = trl.SFTConfig(str(folder), max_steps=steps, **SETTINGS | settings)
    return trl.SFTTrainer(model, arguments, train_dataset=_texts("prompt", "completion"), processing_class=_tokenizer())


def dpo(folder, steps, **settings):
    import trl

    arguments = trl.DPOConfig(str(folder), max_steps=steps, **SETTINGS | settings)
    data = _texts("prompt", "chosen", "rejected")
    return trl.DPOTrainer(
        language_model(), language_model(), arguments, train_dataset=data, processing_class=_tokenizer()
    )


def grpo(folder, steps, *, method="GRPO", **settings):
    import trl

    def reward(completions, **_):
        return [float(len(completion) % 5) for completion in completions]

    language_model().save_pretrained(folder / "start")  # trl loads its reference model from there
    settings |= {"num_generations": 2, "max_completion_length": 6, "beta": 0.1}
    arguments = getattr(trl, f"{method}Config")(str(folder), max_steps=steps, **SETTINGS | settings)
    data, trainer = _texts("prompt"), getattr(trl, f"{method}Trainer")
    return trainer(str(folder / "start"), reward, arguments, train_dataset=data, processing_class=_tokenizer())


def trainer_of(folder, vision_model, steps):
    """`vision_model` is one of the functions below, which give a model and a maker of batches."""
    model, make_batch = vision_model()
    rng = random.Random(0)
    return make_trainer(folder, model, [make_batch(rng) for _ in range(steps)], collate=lambda batches: batches[0])


def smolvlm():
    """Every batch has room for three tiles in each row, and the tiles that are all zero are skipped."""
    vision = LAYERS | {"image_size": 32, "patch_size": 4}
    text = LAYERS | {"model_type": "llama", "vocab_size": WORDS}
    config = transformers.SmolVLMConfig(vision_config=vision, text_config=text, image_token_id=2, pad_token_id=0)

    def batch(rng):
        ids, pixels = torch.randint(3, WORDS, (2, 64)), torch.rand(2, 3, 3, 32, 32)
        for row in range(2):
            tiles = rng.randint(1, 3)
            pixels[row, tiles:] = 0
            ids[row, : 16 * tiles] = 2
        return {"input_ids": ids, "pixel_values": pixels, "labels": ids}

    return transformers.SmolVLMForConditionalGeneration(config), batch


def qwen_vl():
    vision = {"depth": 2, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 64}
    vision |= {"patch_size": 4, "window_size": 16, "fullatt_block_indexes": [1]}
    rope = {"rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}}
    text = LAYERS | rope | {"vocab_size": WORDS, "num_key_value_heads": 2}
    config = transformers.Qwen2_5_VLConfig(
        vision_config=vision, text_config=text, image_token_id=2, vision_start_token_id=1
    )

    def batch(rng):
        height, width = 2 * rng.randint(1, 6), 2 * rng.randint(1, 6)
        ids = torch.tensor([[1] + [2] * (height * width // 4) + [7] * rng.randint(3, 30)])
        images = {"pixel_values": torch.rand(height * width, 96), "image_grid_thw": torch.tensor([[1, height, width]])}
        return {"input_ids": ids, "labels": ids, "mm_token_type_ids": (ids == 2).int(), **images}

    return transformers.Qwen2_5_VLForConditionalGeneration(config), batch


def detr():
    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], out_features=["stage2"])
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
    config = transformers.DetrConfig(
        backbone_config=backbone, backbone=None, use_timm_backbone=False, use_pretrained_backbone=False, **sizes
    )

    def batch(rng):
        target = {"class_labels": torch.tensor([1]), "boxes": torch.tensor([[0.5, 0.5, 0.2, 0.2]])}
        return {"pixel_values": torch.rand(2, 3, rng.randint(32, 96), rng.randint(32, 96)), "labels": [target] * 2}

    return transformers.DetrForObjectDetection(config), batch
