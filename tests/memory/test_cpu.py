"""Estimates for a CPU beside real steps."""

import random

import pytest
import torch
import transformers

from tests.flops.reference import TRANSFORMERS_5
from tests.memory import real
from tests.memory.real import SMALL_LLAMA
from toolkit.errors import UnsupportedModelError
from toolkit.memory import estimate_memory

RECORDED = real.recorded("cpu")
SIZES = {key: value for key, value in SMALL_LLAMA.items() if key not in ("model_type", "architectures")}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
EXPERTS = {"moe_intermediate_size": 64, "num_experts_per_tok": 2}


def small(model_type, model_class, **values):
    return SIZES | {"model_type": model_type, "architectures": [model_class]} | values


FAMILIES = [
    SMALL_LLAMA | {"tie_word_embeddings": True},
    small("mistral", "MistralForCausalLM", sliding_window=32),
    small("gemma3_text", "Gemma3ForCausalLM", head_dim=32, sliding_window=32, num_hidden_layers=7),
    small("gpt_neox", "GPTNeoXForCausalLM"),
    small("opt", "OPTForCausalLM", ffn_dim=256),
    small("bloom", "BloomForCausalLM"),
    small("qwen2_moe", "Qwen2MoeForCausalLM", num_experts=4, shared_expert_intermediate_size=128, **EXPERTS),
    small("mixtral", "MixtralForCausalLM", num_local_experts=4, output_router_logits=True),
    small("gpt_oss", "GptOssForCausalLM", num_local_experts=4, num_experts_per_tok=2, head_dim=32),
    small("roberta", "RobertaForMaskedLM"),
    small("bart", "BartForConditionalGeneration", d_model=128, encoder_layers=4, decoder_layers=4)
    | {"encoder_ffn_dim": 256, "decoder_ffn_dim": 256, "decoder_attention_heads": 4},
    small("t5", "T5ForConditionalGeneration", d_ff=256, d_kv=32, num_decoder_layers=5, decoder_start_token_id=0),
]


@pytest.mark.skipif(not TRANSFORMERS_5, reason="these were measured with the models of transformers 5")
@pytest.mark.parametrize("name", RECORDED)
def test_recorded_cases(name):
    arguments, measured = RECORDED[name]
    assert estimate_memory(**arguments, device="cpu").peak == pytest.approx(measured["peak"], rel=0.01)


@pytest.mark.parametrize("seed", range(len(FAMILIES)), ids=lambda seed: FAMILIES[seed]["model_type"])
def test_random_set_ups(seed):
    choose = random.Random(seed).choice
    setup = {
        "seq_len": choose([16, 96, 160]),
        "batch_size": choose([1, 2]),
        "precision": choose(["32-true", "32-true", "bf16-mixed", "bf16-true"]),
        "optimizer": choose(["adamw", "adamw_foreach", "adafactor", "sgd"]),
        "recompute": choose([None, "full"]),
        "accumulation": choose([1, 1, 2]),
        "lora": choose([None, None, 8]),
        "attn_implementation": choose([None, "eager"]),
    }
    estimate = estimate_memory(FAMILIES[seed], device="cpu", **setup)
    tolerance = 0.03 if TRANSFORMERS_5 else 0.05  # in transformers 4, an expert that gets no token has no gradient
    assert estimate.peak == pytest.approx(real.cpu_peak(FAMILIES[seed], **setup), rel=tolerance), setup


def test_autocasts_copies_of_the_weights_outlive_checkpointed_layers():
    setup = {"seq_len": 16, "recompute": "full", "optimizer": "sgd"}
    estimate = estimate_memory(SMALL_LLAMA, device="cpu", **setup)
    assert estimate.peak == pytest.approx(real.cpu_peak(SMALL_LLAMA, **setup), rel=0.01)
    assert estimate.activations > 0.75 * estimate.weights / 2  # all but the embedding


@pytest.mark.parametrize(
    "make",
    [lambda p: torch.optim.SGD(p, momentum=0.9), torch.optim.Adafactor, lambda p: torch.optim.Adam(p, amsgrad=True)],
)
def test_an_optimizer_of_ones_own(make):
    setup = {"seq_len": 8, "precision": "32-true", "optimizer": make}
    estimate = estimate_memory(SMALL_LLAMA, device="cpu", **setup)
    assert estimate.peak == pytest.approx(real.cpu_peak(SMALL_LLAMA, **setup), rel=0.01)


@pytest.mark.parametrize(
    "values",
    [
        small("vit", "ViTForImageClassification", image_size=64, patch_size=8),
        {"model_type": "resnet", "architectures": ["ResNetForImageClassification"], "hidden_sizes": [64, 64, 64, 64]},
    ],
    ids=["vit", "resnet"],
)
def test_vision_models(values):
    inputs = {"pixel_values": torch.rand(8, 3, 64, 64), "labels": torch.zeros(8, dtype=torch.long)}
    estimate = estimate_memory(values, inputs=inputs, precision="32-true", device="cpu")
    assert estimate.peak == pytest.approx(real.cpu_peak(values, inputs, precision="32-true"), rel=0.05)


@pytest.mark.parametrize(
    "pick",
    [
        lambda table, rows: table.gather(0, rows[None]),
        lambda table, rows: table.topk(2).values,
        lambda table, rows: table.index_select(0, rows),
        lambda table, rows: table[rows],
    ],
    ids=["gather", "topk", "index_select", "index"],
)
def test_the_gradient_of_a_lookup_is_written_into_its_zeros(pick):
    class Picks(torch.nn.Linear):
        def forward(self, states, rows):
            return transformers.modeling_outputs.CausalLMOutput(loss=pick(super().forward(states), rows).sum())

    inputs = {"states": torch.ones(1000, 1), "rows": torch.arange(3)}
    estimate = estimate_memory(Picks(1, 1000), inputs=inputs, precision="32-true", device="cpu")
    assert estimate.peak == pytest.approx(real.cpu_peak(lambda: Picks(1, 1000), inputs, precision="32-true"), rel=0.01)


def half_frozen():
    model = real.make_model(SMALL_LLAMA | {"num_hidden_layers": 8})
    for module in (model.model.embed_tokens, model.model.layers[:4]):
        module.requires_grad_(False)
    return model


def reentrant_lora():
    import peft

    model = real.make_model(SMALL_LLAMA)
    model.gradient_checkpointing_enable({"use_reentrant": True})
    model.enable_input_require_grads()
    config = peft.LoraConfig(r=4, task_type="CAUSAL_LM", lora_dropout=0.1, modules_to_save=["lm_head"])
    return peft.get_peft_model(model, config).train()


@pytest.mark.parametrize("make", [half_frozen, reentrant_lora])
def test_a_live_model_is_traced_as_it_is_and_left_so(make):
    model = make().eval()

    def state():
        modules = [(type(module), module.training, list(vars(module))) for module in model.modules()]
        tensors = [(id(p), p.dtype, p.requires_grad, p.grad, p.sum().item()) for p in model.parameters()]
        return modules, tensors, repr(vars(model.config)), torch.get_rng_state().tolist()

    before = state()
    setup = {"seq_len": 128, "precision": "32-true"}
    estimate = estimate_memory(model, device="cpu", **setup)
    estimate_memory(model, 8, precision="bf16-true", recompute="full", attn_implementation="flash_attention_2")
    assert state() == before
    assert estimate.peak == pytest.approx(real.cpu_peak(make, **setup), rel=0.01)


def test_options_mean_the_same_for_a_live_model_as_for_its_config():
    model = real.make_model(SMALL_LLAMA)
    setup = {"lora": 4, "recompute": "full", "quantize": "nf4", "precision": "bf16-true"}
    assert estimate_memory(model, 64, **setup).peak == pytest.approx(
        estimate_memory(SMALL_LLAMA, 64, **setup).peak, 1e-3
    )
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert not model.is_gradient_checkpointing


@pytest.mark.parametrize("scheme", ["nf4", "int8"])
def test_quantised_weights_are_those_of_bitsandbytes(scheme, tmp_path):
    pytest.importorskip("bitsandbytes")
    import peft

    real.make_model(SMALL_LLAMA).save_pretrained(tmp_path)
    options = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"} if scheme == "nf4" else {"load_in_8bit": True}
    settings = transformers.BitsAndBytesConfig(**options)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=settings, device_map="cpu", dtype=torch.bfloat16
    )
    model = peft.get_peft_model(model, real.peft_config(4))
    scales = [
        p.quant_state.absmax if scheme == "nf4" else p.SCB for p in model.parameters() if not p.is_floating_point()
    ]
    stored = sum(tensor.nbytes for tensor in (*model.parameters(), *scales, *model.buffers()))
    from_config = estimate_memory(SMALL_LLAMA, 32, lora=4, quantize=scheme, precision="bf16-true")
    live = estimate_memory(model, 32, precision="bf16-true")
    assert (from_config.weights, live.weights) == (stored, stored)
    assert live.peak == pytest.approx(from_config.peak, rel=0.02)


def test_8_bit_state_is_that_of_bitsandbytes():
    pytest.importorskip("bitsandbytes")
    model = real.make_model(SMALL_LLAMA)
    optimizer = real.make_optimizer(model, "adamw_8bit")
    optimizer.mng.register_module_override(model.model.embed_tokens, "weight", {"optim_bits": 32})  # as Trainer does
    real.train(model, optimizer, real.text_batch(8), precision="32-true", steps=1)
    optimizer.mng.initialize()
    tensors = [value for state in optimizer.state.values() for value in state.values() if torch.is_tensor(value)]
    state = sum(tensor.nbytes for tensor in {id(tensor): tensor for tensor in tensors}.values())
    assert estimate_memory(SMALL_LLAMA, 8, optimizer="adamw_8bit").optimizer == pytest.approx(state, rel=0.002)


def test_a_model_that_makes_its_mask_of_floats():
    bart = {"model_type": "bart", "vocab_size": 500, "d_model": 64, "encoder_layers": 2, "decoder_layers": 2}
    setup = {"seq_len": 128, "precision": "32-true", "attn_implementation": "sdpa"}
    bart |= {"architectures": ["BartForConditionalGeneration"]}
    assert estimate_memory(bart, device="cpu", **setup).peak == pytest.approx(real.cpu_peak(bart, **setup), rel=0.03)


def test_prompt_tuning():
    peft = pytest.importorskip("peft")
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=32)
    model = peft.get_peft_model(real.make_model(SMALL_LLAMA), config)
    setup = {"seq_len": 96, "precision": "32-true"}
    estimate = estimate_memory(SMALL_LLAMA, device="cpu", lora=config, **setup)
    assert estimate.gradients == model.get_nb_trainable_parameters()[0] * 4
    assert estimate.peak == pytest.approx(real.cpu_peak(SMALL_LLAMA, lora=config, **setup), rel=0.03)


def test_a_mask_of_floats_that_is_written_to_is_not_taken_for_ones():
    class Model(torch.nn.Linear):
        def forward(self, states):
            mask = torch.ones(2, 2)
            mask[:, 1:].mul_(super().forward(states)[:2, :1])
            return super().forward(states) if mask.bool().all() else states

    with pytest.raises(UnsupportedModelError, match="reads the values"):
        estimate_memory(Model(2, 2), inputs=torch.zeros(2, 2))
