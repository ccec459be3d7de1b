"""The oracle is the model that was saved: after loading, the two must compute the same."""

import ast
import copy
import itertools
import warnings

import pytest
import safetensors.torch
import torch
import transformers
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from tests.checkpoints.loop import network
from tests.hub.architectures import ARCHITECTURES, tiny
from toolkit import hub
from toolkit.checkpoints import load_weights
from toolkit.errors import CorruptFileError, TrainingWarning


def same(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


def compile_a_layer(model):
    return nn.Sequential(torch.compile(model[0]), *model[1:])


WRAPPERS = {
    "bare": lambda model: model,
    "DataParallel": nn.DataParallel,
    "compile": lambda model: torch.compile(nn.DataParallel(model)),
    "one layer compiled": compile_a_layer,
    "checkpointing": checkpoint_wrapper,
    "Lightning": lambda model: nn.ModuleDict({"net": model}),
}
NESTINGS = [
    lambda state: state,
    lambda state: {"epoch": 3, "state_dict": state, "optimizer_states": [{"state": {0: {"exp_avg": torch.ones(7)}}}]},
    lambda state: {"run": {"generators": [state]}, "rng": torch.get_rng_state()},
]


@pytest.mark.parametrize(("saved_as", "loaded_as"), list(itertools.product(WRAPPERS, repeat=2)))
def test_any_wrapper_on_either_side(tmp_path, saved_as, loaded_as):
    trained = network()
    for nest in NESTINGS[: 2 if loaded_as == "Lightning" else 3]:
        torch.save(state := nest(WRAPPERS[saved_as](trained).state_dict()), tmp_path / "last.ckpt")
        for source in state, tmp_path:
            report = load_weights(WRAPPERS[loaded_as](model := network()), source)
            same(model, trained)
            assert (len(report.loaded), model[4].weight is model[3].weight) == (11, True)


def test_peft_on_either_side(tmp_path):
    import peft

    def adapted(model):
        return peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))

    ids, base = torch.arange(5)[None], tiny("llama")
    base.save_pretrained(tmp_path / "base")
    (trained := adapted(base)).save_pretrained(tmp_path / "adapter")
    model = adapted(tiny("llama"))
    assert all("lora_" in name for name in load_weights(model, tmp_path / "base", strict=False).missing)
    assert len(load_weights(model, tmp_path / "adapter", strict=False).loaded) == 4
    assert torch.equal(model(ids).logits, trained(ids).logits)
    with pytest.raises(ValueError, match=r"not in the model: .*layers\.\[0-1\]\.self_attn\.q_proj\.lora_A"):
        load_weights(tiny("llama"), trained.state_dict())
    load_weights(bare := tiny("llama"), trained.state_dict(), strict=False)
    same(bare, trained.unload())


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_what_save_pretrained_wrote(tmp_path, name):
    (trained := tiny(name)).save_pretrained(tmp_path, max_shard_size="20KB")
    load_weights(nn.DataParallel(model := tiny(name)), tmp_path)
    same(model, trained)


@pytest.mark.download("distilbert/distilgpt2")
def test_a_published_checkpoint_with_stale_buffers():
    reference = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    with torch.device("meta"):
        model = type(reference)(reference.config)
    with warnings.catch_warnings(action="ignore"):  # transformers 4 has masks that it cannot compute
        load_weights(model, "distilbert/distilgpt2", revision="main")
    same(model, reference)


def test_two_entries_that_fit_need_a_key():
    trained, ema, model = network(), network(), network()
    checkpoint = {"model": trained.state_dict(), "ema": torch.optim.swa_utils.AveragedModel(ema).state_dict()}
    with pytest.raises(ValueError, match=r"choose one of 'model', 'ema\.module' with key="):
        load_weights(model, checkpoint)
    for key, expected in ("model", trained), ("ema", ema), ("ema.module", ema):
        load_weights(model, checkpoint, key=key, strict=True)
        same(model, expected)
    load_weights(model, trained.state_dict() | {"ema": ema.state_dict()}, key="", strict=False)
    same(model, trained)
    with pytest.raises(KeyError, match="its entries are model, ema"):
        load_weights(model, checkpoint, key="teacher")


def test_shapes_tell_a_student_from_its_teacher():
    student = nn.Linear(2, 2)
    checkpoint = {"teacher": nn.Linear(4, 4).state_dict(), "student": student.state_dict()}
    model = nn.Linear(2, 2)
    assert load_weights(model, checkpoint).ignored == ("teacher.weight", "teacher.bias")
    same(model, student)


@pytest.mark.parametrize("nest", [lambda state: state, lambda state: {"state_dict": {"module": state}}])
@pytest.mark.parametrize(
    "edits",
    [
        {"layers": "blocks"},
        {"self_attn": "attention", "mlp": "ffn"},
        {"model.": "transformer.", "embed_tokens": "wte"},
        {"model.": "model.language_model."},
        {"model.": ""},
    ],
)
def test_the_suggested_rename_mends_the_misfit(edits, nest):
    state = (trained := tiny("llama")).state_dict()
    for old, new in edits.items():
        state = {name.replace(old, new, 1): tensor for name, tensor in state.items()}
    model = nn.ModuleDict(tiny("llama").named_children())
    with pytest.raises(ValueError, match="would agree with: rename=") as caught:
        load_weights(model, nest(state))
    (rename,) = [line.partition("rename=")[2] for line in str(caught.value).splitlines() if "rename=" in line]
    load_weights(model, nest(state), rename=ast.literal_eval(rename))
    same(model, trained)


def test_no_rename_is_guessed_between_equal_shapes():
    state = tiny("llama").state_dict()
    state = {name.replace("gate_proj", "w1").replace("up_proj", "w3"): tensor for name, tensor in state.items()}
    assert load_weights(tiny("llama"), state, strict=False).rename == {}


def test_without_strict_what_fits_is_loaded_but_never_nothing():
    trained, model = tiny("llama", vocab_size=50), tiny("llama", num_hidden_layers=4)
    report = load_weights(model, trained.state_dict() | {"value_head.weight": torch.ones(1)}, strict=False)
    assert torch.equal(model.model.layers[1].mlp.up_proj.weight, trained.model.layers[1].mlp.up_proj.weight)
    assert (len(report.loaded), len(report.missing), report.unexpected) == (19, 18, ("value_head.weight",))
    assert report.to_dict()["mismatched"]["lm_head.weight"] == [[50, 16], [96, 16]]
    assert "model.layers.[2-3].self_attn.q_proj.weight" in str(report)
    with pytest.raises(ValueError, match="No tensor of the checkpoint fits"):
        load_weights(model, network().state_dict(), strict=False)
    with pytest.raises(ValueError, match="No tensor of the checkpoint fits"):
        load_weights(nn.ModuleDict({"fc": nn.Linear(1, 1)}), {"head": nn.Linear(1, 1).state_dict()}, strict=False)


@pytest.mark.parametrize(
    ("change", "options", "words"),
    [
        ({"4.bias": torch.ones(8)}, {}, r"4\.bias saved as \[8\] and expected as \[7\]"),
        ({"4.weight": torch.ones(7, 7)}, {}, "were saved with different values"),
        ({"4.bias": torch.ones(7, device="meta")}, {}, "meta device"),
        ({}, {"rename": {r"^module\.": ""}}, "is in no saved name"),
        ({}, {"rename": {"4": "5", "4.bias": "b"}}, "Put this rule first"),
        ({}, {"rename": {"3": "4"}}, "the same name"),
    ],
)
def test_an_error_changes_nothing(tmp_path, change, options, words):
    torch.save(state := network().state_dict() | change, tmp_path / "model.pt")
    twin = copy.deepcopy(model := network())
    for source in state, tmp_path:
        with pytest.raises((ValueError, CorruptFileError), match=words):
            load_weights(model, source, **options)
    same(model, twin)


def test_a_damaged_last_shard_changes_nothing(tmp_path):
    tiny("llama").save_pretrained(tmp_path, max_shard_size="12KB")
    max(tmp_path.glob("*.safetensors")).write_bytes(b"")
    twin = copy.deepcopy(model := tiny("llama"))
    with pytest.raises(CorruptFileError):
        load_weights(model, tmp_path)
    same(model, twin)


def test_dtypes_and_memory_formats_are_the_models(tmp_path):
    trained = nn.Conv2d(300, 300, 3).bfloat16()  # of several pieces
    safetensors.torch.save_model(trained, tmp_path / "model.safetensors")
    for source in tmp_path, hub.open_checkpoint(tmp_path), hub.load_checkpoint(tmp_path):
        for model in nn.Conv2d(300, 300, 3), nn.Conv2d(300, 300, 3).to(memory_format=torch.channels_last):
            address = model.weight.data_ptr()
            load_weights(model, source)
            assert torch.equal(model.weight, trained.weight.float())
            assert model.weight.data_ptr() == address


def test_a_model_on_the_meta_device(tmp_path):
    (trained := tiny("llama", tie_word_embeddings=True)).save_pretrained(tmp_path)
    with torch.device("meta"):
        model = tiny("llama", tie_word_embeddings=True)
    model.model.norm.requires_grad_(False)
    optimizer, random_state = torch.optim.SGD(model.parameters()), torch.get_rng_state()
    if transformers.__version__ < "5":
        with pytest.warns(TrainingWarning, match="inv_freq got no values"):
            load_weights(model, tmp_path)
    else:
        load_weights(model, tmp_path)
        assert torch.equal(model(ids := torch.arange(5)[None]).logits, trained(ids).logits)
    assert model.lm_head.weight is model.model.embed_tokens.weight is optimizer.param_groups[0]["params"][0]
    assert (model.model.norm.weight.requires_grad, torch.equal(random_state, torch.get_rng_state())) == (False, True)


def test_a_buffer_that_no_checkpoint_has_is_named():
    model = nn.Linear(1, 1, device="meta")
    model.register_buffer("table", torch.ones(1, device="meta"), persistent=False)
    with pytest.warns(TrainingWarning, match="table got no values"):
        load_weights(model, nn.Linear(1, 1).state_dict())


@pytest.mark.parametrize("key", ["model", ""])
def test_an_entry_that_nearly_fits_is_a_rival(key):
    trained, ema, model = (nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)) for _ in range(3))
    partial = {name: tensor for name, tensor in trained.state_dict().items() if name != "1.bias"}
    state = ({key: partial} if key else partial) | {"ema": ema.state_dict()}
    with pytest.raises(ValueError, match=f"choose one of 'ema', '{key}' with key="):
        load_weights(model, state)
    assert load_weights(model, state, key=key, strict=False).missing == ("1.bias",)
    same(model[0], trained[0])


def test_a_file_of_numpy_arrays(tmp_path):
    trained, model = nn.BatchNorm1d(2), nn.BatchNorm1d(2)
    trained(torch.randn(3, 2))
    torch.save({name: tensor.numpy() for name, tensor in trained.state_dict().items()}, tmp_path / "arrays.pt")
    load_weights(model, tmp_path / "arrays.pt")
    same(model, trained)


@pytest.mark.skipif(not hasattr(torch, "float4_e2m1fn_x2"), reason="this torch has no 4-bit floats")
def test_packed_4_bit_floats(tmp_path):
    from safetensors.torch import save_file

    codes = torch.arange(8, dtype=torch.uint8).reshape(2, 4)
    save_file({"weight": codes.view(torch.float4_e2m1fn_x2)}, tmp_path / "model.safetensors")
    model = torch.nn.Module()
    model.register_buffer("weight", torch.zeros_like(codes).view(torch.float4_e2m1fn_x2))
    load_weights(model, tmp_path / "model.safetensors")
    assert torch.equal(model.weight.view(torch.uint8), codes)
