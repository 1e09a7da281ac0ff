"""llama.cpp runs what is exported, and Budwood runs what llama.cpp writes."""

import json
from pathlib import Path

import pytest
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

import budwood as bw
from budwood.chat.prompt_format import PromptFormat
from budwood.models import load_tokenizer
from support.conversions import (
    AWKWARD,
    blocky_model,
    llama_cpp,
    llama_cpp_logits,
    llama_cpp_quantize,
    logits,
    relative_error,
)
from support.families import FAMILIES, make_family_adapter
from support.tiny_models import SPECIAL_TOKENS, START, START_ID, make_adapter

pytestmark = pytest.mark.compare

LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 16.0, "original_max_position_embeddings": 64}


@pytest.mark.parametrize("architecture", FAMILIES)
def test_each_architecture_gives_the_same_logits(tmp_path, architecture):
    base = blocky_model(tmp_path / "base", architecture)
    adapter = make_family_adapter(tmp_path / "adapter", bw.models.load_model(base))
    path = bw.export(base, tmp_path / "m.gguf", adapter, "f16").path
    assert relative_error(llama_cpp_logits(path), logits(base, adapter)) < 5e-3


@pytest.mark.parametrize(
    "settings",
    [
        {"rope_scaling": {"rope_type": "linear", "factor": 4.0}},
        {"rope_scaling": {"rope_type": "llama3", "factor": 8.0, **LLAMA3}},
        {"rope_scaling": {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 64}},
        {"attention_bias": True, "mlp_bias": True},
    ],
)
def test_llamas_options(tmp_path, settings):
    base = blocky_model(tmp_path / "base", **settings)
    path = bw.export(base, tmp_path / "m.gguf", type="f16").path
    assert relative_error(llama_cpp_logits(path), logits(base)) < 5e-3
    assert relative_error(logits(path), logits(base)) < 5e-3


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("gemma4_text", {"attention_k_eq_v": True, "num_global_key_value_heads": 1}),
        (
            "gemma4_text",
            {"num_kv_shared_layers": 0, "use_double_wide_mlp": False, "hidden_size_per_layer_input": 0},
        ),
        ("qwen3_5_text", {"linear_num_value_heads": 2}),
        ("phi3", {"rope_scaling": None, "partial_rotary_factor": 1.0}),
    ],
)
def test_the_families_options(tmp_path, architecture, settings):
    base = blocky_model(tmp_path / "base", architecture, **settings)
    path = bw.export(base, tmp_path / "m.gguf", type="f16").path
    assert relative_error(llama_cpp_logits(path), logits(base)) < 5e-3


@pytest.mark.parametrize(("kind", "share"), [("bf16", 2), ("q8_0", 2), ("q4_0", 0.25)])
def test_each_type_differs_only_by_llama_cpps_rounding_of_activations(tmp_path, kind, share):
    """Those get the weights' own type, or 8 bits, so the weights' rounding is the measure of theirs."""
    base = blocky_model(tmp_path / "base")
    path = bw.export(base, tmp_path / "m.gguf", type=kind).path
    rounding = relative_error(logits(path), logits(base))
    assert relative_error(llama_cpp_logits(path), logits(path)) < share * rounding < 0.1


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """K-quants need rows of 256."""
    folder = tmp_path_factory.mktemp("wide")
    base = blocky_model(folder / "base", hidden_size=256, intermediate_size=512, vocab_size=288)
    return bw.export(base, folder / "m.gguf", type="f16").path


@pytest.mark.parametrize(
    "kind", ["Q2_K", "Q3_K_M", "Q4_K_M", "Q5_K_M", "Q6_K", "IQ4_NL", "IQ4_XS", "Q4_1", "Q5_1"]
)
def test_llama_cpps_types_gain_little_error_and_little_size(tmp_path, wide, kind):
    path = llama_cpp_quantize(wide, tmp_path / "q.gguf", kind)
    exact = logits(path, weights="f32")
    own_error = relative_error(exact, logits(wide))
    assert relative_error(logits(path), exact) ** 2 < 0.1 * own_error**2  # KL goes with the square
    assert relative_error(llama_cpp_logits(path), exact) < 0.04
    layers = bw.models.load_model(path).adaptable().values()
    assert sum(layer.weight.nbytes for layer in layers) < 1.25 * path.stat().st_size


def split(pattern):
    level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), level])


def splitters():
    """The published models' own, as transformers has them."""
    from transformers.convert_slow_tokenizer import TikTokenConverter
    from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX as QWEN2
    from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX as QWEN35

    level = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return {
        "gpt-2": level,
        "smollm": pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), level]),
        "dbrx": split(TikTokenConverter().pattern),
        "qwen2": split(QWEN2),
        "qwen35": split(QWEN35),
    }


def train(kind):
    """A vocabulary that has seen the awkward texts, so that how they are split matters."""
    texts = [*Path(__file__).read_text().splitlines(), *AWKWARD[:-1] * 5]
    tokenizer = Tokenizer(models.BPE())
    if kind in splitters():
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        options = {"special_tokens": SPECIAL_TOKENS, "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
        tokenizer.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=900, **options))
        tokenizer.pre_tokenizer, tokenizer.decoder = splitters()[kind], decoders.ByteLevel()
        return tokenizer
    steps = [normalizers.Prepend("▁")] * (kind == "llama") + [normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = normalizers.Sequence(steps)
    reserved = [*SPECIAL_TOKENS, *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer.train_from_iterator(texts[:-25], trainers.BpeTrainer(vocab_size=900, special_tokens=reserved))
    description = json.loads(tokenizer.to_str())
    description["model"]["byte_fallback"] = True
    del description["added_tokens"][len(SPECIAL_TOKENS) :]
    tokenizer = Tokenizer.from_str(json.dumps(description))
    tokenizer.post_processor = processors.TemplateProcessing(f"{START} $A", None, [(START, START_ID)])
    return tokenizer


@pytest.mark.parametrize("kind", ["gpt-2", "smollm", "dbrx", "qwen2", "qwen35", "llama", "gemma"])
def test_awkward_text_has_the_same_ids_everywhere(tmp_path, kind):
    pytest.importorskip("transformers")
    base = blocky_model(tmp_path / "base", vocab_size=928)
    (original := train(kind)).save(str(base / "tokenizer.json"))
    path = bw.export(base, tmp_path / "m.gguf").path
    theirs, again = llama_cpp(path, vocab_only=True), load_tokenizer(path)
    for text in AWKWARD:
        ids = load_tokenizer(base).encode(text, False)
        assert theirs.tokenize(text.encode(), False, True) == again.encode(text, False) == ids
    text = AWKWARD[2]
    assert theirs.tokenize(text.encode()) == again.encode(text) == original.encode(text).ids
    assert again.decode(again.encode(text)) == text


@pytest.mark.hub
def test_a_tuned_model_gives_the_same_answers_there(tmp_path):
    base = bw.io.hub.find_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    adapter = make_adapter(tmp_path / "adapter", base, rank=1, alpha=0.3, targets=["v_proj"])
    PromptFormat(system="You are a gardener.", prompt_template="Briefly: {text}").save(adapter)
    path = bw.export(adapter, tmp_path / "m.gguf", type="f16").path
    ours, theirs = bw.LLM(adapter), llama_cpp(path, logits_all=False)
    for text in AWKWARD:
        assert theirs.tokenize(text.encode(), True, True) == ours.tokenizer.encode(text)
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    reply = theirs.create_chat_completion(messages, temperature=0, max_tokens=16, repeat_penalty=1)
    assert reply["choices"][0]["message"]["content"] == ours.chat(messages, temperature=0, max_tokens=16).text
