"""Fully randomised models that transformers builds and saves, and PEFT's adapters on them."""

import copy
import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

from budwood import nn
from budwood.models import Tokenizer, load_model
from budwood.models.adapters import build_adapter, load_for_model
from budwood.tensors import no_grad, tensor
from support.plain_models import cached_logits, plain_logits, random_tokens
from support.tiny_models import ARCHITECTURES, CONFIGS, VOCAB_SIZE, make_adapter, make_model, make_tokenizer

pytestmark = [pytest.mark.compare, pytest.mark.filterwarnings("ignore::UserWarning")]
torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

TOKENS = random_tokens(40)
ROWS = [random_tokens(length, seed) for seed, length in enumerate((5, 37, 18))]
PROMPT_LENGTHS = (2, 20, 1)
ORIGINAL = {"original_max_position_embeddings": 128}
YARN = {"rope_type": "yarn", "factor": 8.0} | ORIGINAL
ROPE_TYPES = {
    "default": {"rope_type": "default"},
    "linear": {"rope_type": "linear", "factor": 3.0},
    "llama3": {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    | ORIGINAL,
    "yarn": YARN,
    "yarn-tuned": YARN | {"beta_fast": 8, "beta_slow": 2, "mscale": 1.0, "mscale_all_dim": 0.5},
    "yarn-given-scale": {"rope_type": "yarn", "factor": 2.0, "attention_factor": 0.9},
}
# transformers overlooks these spellings where settings are nested by layer type, so only Llama has a peer.
FLAT_ROPE_TYPES = {
    "older-name": {"type": "linear", "factor": 3.0},
    "yarn-untruncated": YARN | {"truncate": False},
}


def build_peer(folder, architecture, **fields):
    """A model of transformers' own making, saved in `folder`."""
    tokens = {"vocab_size": VOCAB_SIZE, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(
        architecture, **tokens | CONFIGS[architecture] | copy.deepcopy(fields)
    )
    torch.manual_seed(0)
    peer = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, parameter in peer.named_parameters():
        is_gain = parameter.ndim == 1 and name.endswith("weight") and architecture != "gemma3_text"
        torch.nn.init.normal_(parameter, float(is_gain), 0.15)
    peer.save_pretrained(folder)
    return peer


def load_peer(folder):
    peer, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values())
    return peer


def peer_logits(peer, tokens):
    with torch.no_grad():
        return peer(torch.tensor([tokens])).logits[0].numpy()


def assert_same_logits(model, peer, tokens=TOKENS, adapter=None):
    logits = cached_logits(model, tokens, [len(tokens) - 3, 1, 1, 1], adapter)
    assert_allclose(logits, peer_logits(peer, tokens), rtol=0, atol=1e-4)


def adapt(peer, **options):
    options.setdefault("target_modules", "all-linear")
    adapted = peft.get_peft_model(peer, peft.LoraConfig(r=4, lora_alpha=8, **options)).eval()
    for name, parameter in adapted.named_parameters():
        if "lora_" in name:
            torch.nn.init.normal_(parameter, float("magnitude" in name), 0.1)
    return adapted


def assert_same_loss(model, peer):
    """Run both backward on rows of unequal length, which only the peer pads."""
    ids, labels = torch.zeros(3, 37, dtype=torch.long), torch.full((3, 37), -100)
    logit_rows, targets, offset = [], [], 0
    for index, (row, prompt) in enumerate(zip(ROWS, PROMPT_LENGTHS, strict=True)):
        ids[index, : len(row)], labels[index, prompt : len(row)] = (
            torch.tensor(row),
            torch.tensor(row[prompt:]),
        )
        logit_rows += range(offset + prompt - 1, offset + len(row) - 1)
        targets += row[prompt:]
        offset += len(row)
    expected = peer(input_ids=ids, attention_mask=ids != 0, labels=labels).loss
    loss = model.loss(nn.Batch(ROWS, logit_rows=logit_rows), tensor(targets)) / len(targets)
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    expected.backward()
    loss.backward()


def assert_same_gradient(ours, theirs, name):
    error = np.linalg.norm(ours.grad.numpy() - theirs.numpy()) / np.linalg.norm(theirs.numpy())
    assert_allclose(error, 0, atol=1e-3, err_msg=str(name))


@pytest.mark.parametrize(
    ("architecture", "fields"),
    [
        *((architecture, {}) for architecture in ARCHITECTURES),
        ("gpt2", {"n_inner": 50, "activation_function": "gelu", "scale_attn_by_inverse_layer_idx": True}),
        ("gpt2", {"scale_attn_weights": False, "tie_word_embeddings": False, "layer_norm_epsilon": 0.1}),
        ("llama", {"hidden_size": 64, "head_dim": 32, "attention_bias": True, "mlp_bias": True}),
        ("llama", {"num_key_value_heads": 1, "hidden_act": "relu", "tie_word_embeddings": True}),
        ("mistral", {"sliding_window": None, "head_dim": 20}),
        ("qwen2", {"use_sliding_window": False}),
        (
            "qwen3",
            {"attention_bias": True, "use_sliding_window": True, "sliding_window": 5, "max_window_layers": 0},
        ),
        (
            "smollm3",
            {"use_sliding_window": True, "sliding_window": 8, "no_rope_layers": [0, 1], "mlp_bias": True},
        ),
        ("gemma3_text", {"layer_types": ["full_attention", "sliding_attention"], "attention_bias": True}),
        ("gemma3_text", {"final_logit_softcapping": 2.0}),
    ],
)
def test_logits(tmp_path, architecture, fields):
    peer = build_peer(tmp_path, architecture, **fields)
    assert_same_logits(load_model(tmp_path), peer)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_config_from_transformers_4_and_the_plain_reference(tmp_path, architecture):
    peer = load_peer(make_model(tmp_path, architecture))
    assert_allclose(plain_logits(tmp_path, TOKENS), peer_logits(peer, TOKENS), rtol=0, atol=1e-4)
    assert_same_logits(load_model(tmp_path), peer)


@pytest.mark.parametrize("architecture", ARCHITECTURES[1:])
def test_what_a_config_leaves_out(tmp_path, architecture):
    config = json.loads((make_model(tmp_path, architecture, num_hidden_layers=6) / "config.json").read_text())
    needed = {
        name: value for name, value in config.items() if any(map(name.endswith, ("size", "heads", "_id")))
    }
    needed |= {
        name: config[name] for name in ("model_type", "num_hidden_layers", "head_dim") if name in config
    }
    (tmp_path / "config.json").write_text(json.dumps(needed))
    model, peer = load_model(tmp_path), load_peer(tmp_path)
    assert model.context_length == peer.config.max_position_embeddings
    assert_same_logits(model, peer)


@pytest.mark.parametrize("version", [4, 5])
@pytest.mark.parametrize(
    ("architecture", "kind"),
    [
        *(("llama", kind) for kind in ROPE_TYPES | FLAT_ROPE_TYPES),
        *(("gemma3_text", kind) for kind in ROPE_TYPES),
    ],
)
def test_rope_at_700_tokens(tmp_path, architecture, kind, version):
    scaling = (ROPE_TYPES | FLAT_ROPE_TYPES)[kind]
    if version == 4:
        peer = load_peer(make_model(tmp_path, architecture, head_dim=32, rope_scaling=scaling))
    else:
        peer = build_peer(tmp_path, architecture, head_dim=32, rope_scaling=scaling)
        assert "rope_scaling" not in json.loads((tmp_path / "config.json").read_text())
    assert_same_logits(load_model(tmp_path), peer, random_tokens(700))


def test_shards_and_pytorch_files(tmp_path):
    peer = build_peer(tmp_path / "pickled", "smollm3")
    peer.save_pretrained(tmp_path / "sharded", max_shard_size="60KB")
    assert len(list(tmp_path.glob("sharded/*.safetensors"))) > 2
    (tmp_path / "pickled" / "model.safetensors").unlink()
    torch.save(peer.state_dict(), tmp_path / "pickled" / "pytorch_model.bin")
    for name in ("sharded", "pickled"):
        assert_same_logits(load_model(tmp_path / name), peer)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_transformers_loads_a_saved_model(tmp_path, architecture):
    model = load_model(make_model(tmp_path / "in", architecture, dtype="bfloat16"), trainable=True)
    with no_grad():
        for parameter in model.parameters():
            parameter.mul_(1.01)
    model.save_pretrained(tmp_path / "out")
    assert_same_logits(model, load_peer(tmp_path / "out"))
    assert transformers.AutoConfig.from_pretrained(tmp_path / "out").dtype == torch.float32
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_gradient_of_every_weight(tmp_path, architecture):
    peer, model = build_peer(tmp_path, architecture), load_model(tmp_path, trainable=True)
    assert_same_loss(model, peer)
    ours = dict(model.named_parameters())
    assert ours.keys() == dict(peer.named_parameters()).keys()
    for name, theirs in peer.named_parameters():
        transposed = theirs.ndim == 2 and model.stores_transposed(name.removesuffix(".weight"))
        assert_same_gradient(ours[name], theirs.grad.T if transposed else theirs.grad, name)


@pytest.mark.parametrize("everywhere", [False, True], ids=["blocks", "dora-embedding-head"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_adapter_gradients(tmp_path, architecture, everywhere):
    peer, model = build_peer(tmp_path, architecture), load_model(tmp_path)
    layers = {
        path: x for path, x in model.adaptable().items() if everywhere or "mlp" in path or "attn" in path
    }
    adapted = adapt(peer, target_modules=list(layers), use_dora=everywhere)
    pairs = {}
    for path, layer in layers.items():
        layer.add_lora(4, 8, use_dora=everywhere)
        theirs = [p for name, p in peer.get_submodule(path).named_parameters() if "lora_" in name]
        theirs.sort(key=lambda parameter: -parameter.ndim)  # A and B, then the magnitude
        ours = [layer.lora.lora_A, layer.lora.lora_B, *([layer.lora.magnitude] if everywhere else [])]
        pairs |= {(path, index): pair for index, pair in enumerate(zip(ours, theirs, strict=True))}
    with no_grad():
        for ours, theirs in pairs.values():
            ours.copy_(tensor(theirs.detach().numpy()))
    assert_same_loss(model, adapted)
    for name, (ours, theirs) in pairs.items():
        assert_same_gradient(ours, theirs.grad, name)


@pytest.mark.parametrize("architecture", ["gpt2", "qwen2", "gemma3_text"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_rslora": True},
        {"rank_pattern": {r"0\.mlp\..*": 2}, "alpha_pattern": {r"1\..*_proj": 3}},
        {"use_dora": True},
        {"target_modules": r".*(embed_tokens|wte|wpe)"},
        {"target_modules": ["lm_head"]},
        {"target_modules": r".*(embed_tokens|wte|wpe|lm_head|_proj)", "use_dora": True, "use_rslora": True},
    ],
    ids=["plain", "rslora", "patterns", "dora", "embedding", "head", "all"],
)
def test_an_adapter_that_peft_saved(tmp_path, architecture, options):
    adapted = adapt(build_peer(tmp_path / "model", architecture), **options)
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    model = load_model(tmp_path / "model")
    assert_same_logits(model, adapted, adapter=build_adapter(model, load_for_model(tmp_path / "adapter")))


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_peft_reads_the_tiny_adapters_alike(tmp_path, architecture):
    targets = ["embed_tokens", "wte", "lm_head", "q_proj", "c_fc"]
    base = make_model(tmp_path / "model", architecture)
    folder = make_adapter(
        tmp_path / "adapter", base, targets=targets, use_dora=True, rank_pattern={"lm_head": 2}
    )
    model, adapted = load_model(base), peft.PeftModel.from_pretrained(load_peer(base), folder)
    assert_same_logits(model, adapted, adapter=build_adapter(model, load_for_model(folder)))


TEMPLATE = """{{- bos_token }}
{%- set state = namespace(turns=0) %}
{%- if tools %}
    {%- for tool in tools %}
Tool: {{ tool | tojson(indent=2) }}
    {% endfor %}
{%- endif %}
{% for message in messages %}
    {% if message.role == 'system' %}{% continue %}{% endif %}
    {% set state.turns = state.turns + 1 %}
<{{ message.role }} {{ state.turns }} {{ 'name' in message }}>
    {% if message.role == 'assistant' %}
        {% generation %}{{ message.reasoning_content }}
{{ message.content | trim }}{{ eos_token }}{% endgeneration %}
    {% else %}
{{ message.content | tojson }} {{ message.content }}
    {% endif %}
{% endfor %}
{% if add_generation_prompt %}
<assistant{{ '' if enable_thinking is not defined else ' ' ~ enable_thinking }}>{% endif %}
"""
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "안녕 <a> & '", "name": None},
    {"role": "assistant", "content": " the answer ", "thinking": "Hm. "},
    {"role": "user", "content": "Again "},
    {"role": "assistant", "content": "社区很好😊 "},
]


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
def test_chat_templates(tmp_path, kind):
    peer = transformers.AutoTokenizer.from_pretrained(make_tokenizer(tmp_path / "old", kind, TEMPLATE))
    peer.chat_template = {"default": TEMPLATE, "tool_use": "With tools\n" + TEMPLATE}
    peer.save_pretrained(tmp_path / "new")
    tokenizer = Tokenizer(tmp_path / "new")
    assert tokenizer.encode("the a 社") == peer.encode("the a 社")
    for messages, options in [
        (CHAT, {"add_generation_prompt": False}),
        (CHAT[:4], {"add_generation_prompt": True, "enable_thinking": False}),
        (
            CHAT[:2],
            {"add_generation_prompt": True, "tools": [{"name": "météo", "arguments": {"b": 1, "a": 2}}]},
        ),
        (CHAT, {"continue_final_message": True}),
    ]:
        assert tokenizer.render_chat(messages, **options) == peer.apply_chat_template(
            messages, tokenize=False, **options
        )
        assert (
            tokenizer.encode_chat(messages, **options)
            == peer.apply_chat_template(messages, **options).input_ids
        )

    text, spans = tokenizer.render_chat_with_spans(CHAT)
    _, offsets = tokenizer.encode_with_offsets(text, special=False)
    mask = [int(any(start < last and first < end for first, last in spans)) for start, end in offsets]
    assert mask == peer.apply_chat_template(CHAT, return_assistant_tokens_mask=True).assistant_masks
