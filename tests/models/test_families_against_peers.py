"""Every decoder family as transformers builds and saves it, with every parameter random, and PEFT on it."""

import copy
import json

import numpy as np
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose

import budwood as bw
from budwood import nn
from budwood.cli.app import app
from budwood.models import load_model
from budwood.training.adapters import add_adapter, save_adapter
from budwood.training.config import FinetuneConfig
from support.families import FAMILIES, LONG_FROM, WRAPPERS, family_config, random_parameter
from support.plain_models import random_tokens
from support.tiny_models import make_tokenizer

pytestmark = [pytest.mark.compare, pytest.mark.filterwarnings("ignore::UserWarning")]
torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

TOKENS = random_tokens(300)  # past every window, and past the first span of 256 keys
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 48}
TOWERS = {
    "gemma3": _TOWER | {"image_size": 32, "patch_size": 2},
    "gemma4": _TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 8},
    "mistral3": _TOWER | {"model_type": "pixtral", "image_size": 28, "head_dim": 8},
    "qwen3_5": _QWEN_TOWER,
    "qwen3_5_moe": _QWEN_TOWER,
}


def build_peer(folder, family, save=None, **fields):
    """Save a random model in its published layout, and open it as a user of transformers would."""
    config = copy.deepcopy(family_config(family, **fields))
    if family in WRAPPERS:
        config["vision_config"] = dict(TOWERS[family])
    auto = (
        transformers.AutoModelForImageTextToText if family in WRAPPERS else transformers.AutoModelForCausalLM
    )
    peer, rng = auto.from_config(transformers.AutoConfig.for_model(**config)), np.random.default_rng(0)
    for name, tensor in peer.state_dict().items():
        tensor.copy_(torch.tensor(random_parameter(rng, name, tuple(tensor.shape), family)))
    peer.save_pretrained(folder, **(save or {}))
    return make_tokenizer(folder)


def load_peer(folder):
    is_mistral3 = json.loads((folder / "config.json").read_text())["model_type"] == "mistral3"
    auto = transformers.AutoModelForImageTextToText if is_mistral3 else transformers.AutoModelForCausalLM
    peer, report = auto.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"]
    return peer


def assert_same_logits(folder, peer, tokens=TOKENS, adapter=None):
    limits, adapters = bw.SchedulerLimits(max_step_tokens=47), {"a": adapter} if adapter else None
    logits = bw.LLM(folder, kv="f32", limits=limits, adapters=adapters).logits(tokens, adapter and "a")
    with torch.no_grad():
        assert_allclose(logits, peer(torch.tensor([tokens])).logits[0], rtol=0, atol=1e-4)


def run_backward(model, peer):
    """On rows of which the first three share a prefix. Only Budwood computes it once."""
    starts, rows = (
        [0, 40, 2, 0],
        [TOKENS[:50], TOKENS[:40] + TOKENS[60:69], TOKENS[:2] + TOKENS[70:90], TOKENS[90:95]],
    )
    expected = 0
    for row, start in zip(rows, starts, strict=True):
        logits = peer(input_ids=torch.tensor([row[:-1]])).logits[0, start:]
        expected += torch.nn.functional.cross_entropy(logits, torch.tensor(row[start + 1 :]), reduction="sum")
    own = [row[start:] for row, start in zip(rows, starts, strict=True)]
    loss = model.loss(
        nn.Batch([row[:-1] for row in own], starts=starts), bw.tensor([t for row in own for t in row[1:]])
    )
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    expected.backward()
    loss.backward()


def assert_same_gradient(ours, theirs, name):
    assert np.linalg.norm(ours - theirs.numpy()) < 1e-3 * np.linalg.norm(theirs.numpy()), name


@pytest.fixture(scope="module", params=FAMILIES)
def folder(request, tmp_path_factory):
    return build_peer(tmp_path_factory.mktemp("peer") / request.param, request.param)


def test_logits_and_a_saved_copy(folder, tmp_path):
    peer = load_peer(folder)
    assert_same_logits(folder, peer)
    assert_same_logits(folder, peer, TOKENS[: LONG_FROM - 1])
    load_model(folder).save_pretrained(tmp_path / "saved")
    assert_same_logits(folder, load_peer(tmp_path / "saved"), TOKENS[:20])


def test_lora_from_gradients_to_baking(folder, tmp_path):
    model, adapter, rng = load_model(folder), tmp_path / "adapter", np.random.default_rng(0)
    add_adapter(model, FinetuneConfig(rank=3))
    loras = {path: layer.lora for path, layer in model.adaptable().items() if layer.lora is not None}
    for lora in loras.values():
        lora.lora_B.detach().numpy()[...] = rng.normal(0, 0.05, lora.lora_B.shape)
    save_adapter(model, adapter, str(folder), 0.0, {})

    peer = peft.PeftModel.from_pretrained(load_peer(folder), adapter, is_trainable=True).eval()
    assert sum(p.requires_grad for p in peer.parameters()) == 2 * len(loras)
    run_backward(model, peer)
    for path, lora in loras.items():
        theirs = peer.base_model.model.get_submodule(path)
        assert_same_gradient(lora.lora_A.grad.numpy(), theirs.lora_A.default.weight.grad, path)
        assert_same_gradient(lora.lora_B.grad.numpy(), theirs.lora_B.default.weight.grad, path)

    peer.save_pretrained(tmp_path / "resaved", save_embedding_layers=False)
    assert_same_logits(folder, peer, TOKENS[:50], tmp_path / "resaved")
    for command in (["check"], ["bake", "--out", tmp_path / "baked"]):
        result = CliRunner().invoke(app, ["lora", *map(str, [*command, adapter, "--base", folder])])
        assert result.exit_code == 0, (result.output, result.exception)
    assert_same_logits(tmp_path / "baked", peer, TOKENS[:50])


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "qwen3_moe", "lfm2_moe", "lfm2", "gemma4_text"])
def test_the_gradient_of_every_weight(tmp_path, family):
    peer, model = load_peer(build_peer(tmp_path, family)), load_model(tmp_path, trainable=True)
    run_backward(model, peer)
    ours = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
    for name, theirs in peer.named_parameters():
        path, _, stack = name.rpartition(".")
        if path.endswith("experts"):
            parts = slice(2) if stack == "gate_up_proj" else slice(2, 3)
            experts = [list(expert.parameters())[parts] for expert in model.get_submodule(path)]
            grads = [
                [np.zeros(p.shape) if p.grad is None else p.grad.numpy() for p in expert]
                for expert in experts
            ]
            assert_same_gradient(np.stack([np.concatenate(each) for each in grads]), theirs.grad, name)
        else:
            assert_same_gradient(ours.pop(name).numpy(), theirs.grad, name)
    assert all(".experts." in name for name in ours)


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("gemma4_text", {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "attention_bias": True}),
        ("gemma4_text", {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0}),
        ("lfm2", {"layer_types": None, "full_attn_idxs": [2], "block_auto_adjust_ff_dim": False}),
        ("lfm2_moe", {"use_expert_bias": False, "norm_topk_prob": False}),
        ("lfm3", {"use_sandwich_norm": False, "use_attention_gate": False, "attention_bias": True}),
        ("lfm3", {"layer_types": None, "num_hidden_layers": 5}),
        ("phi3", {"rope_scaling": None, "partial_rotary_factor": 1.0, "sliding_window": None}),
        (
            "qwen3_moe",
            {
                "norm_topk_prob": True,
                "decoder_sparse_step": 3,
                "use_sliding_window": True,
                "sliding_window": 9,
            },
        ),
        ("qwen3_5_text", {"layer_types": None, "num_hidden_layers": 4, "attention_bias": True}),
    ],
)
def test_other_settings(tmp_path, family, fields):
    peer = load_peer(build_peer(tmp_path, family, **fields))
    assert_same_logits(tmp_path, peer, TOKENS[:70])
    # As an author writes them, without the fields that transformers derives.
    written = {name: value for name, value in family_config(family, **fields).items() if value is not None}
    (tmp_path / "config.json").write_text(json.dumps(written))
    assert_same_logits(tmp_path, peer, TOKENS[:70])


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe", "lfm2_moe", "gemma3", "mistral3", "lfm3"])
def test_the_layout_that_transformers_has_in_memory(tmp_path, family):
    """Experts are stacked there, and a wrapper's prefix is another."""
    build_peer(tmp_path, family, {"save_original_format": False})
    assert_same_logits(tmp_path, load_peer(tmp_path), TOKENS[:40])


def test_an_adapter_for_a_whole_multimodal_model(tmp_path):
    folder = build_peer(tmp_path / "model", "qwen3_5")
    peer = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    peer = peft.get_peft_model(
        peer, peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    )
    peer.eval().save_pretrained(tmp_path / "adapter")
    assert_same_logits(folder, peer, TOKENS[:40], tmp_path / "adapter")
