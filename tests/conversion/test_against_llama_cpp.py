"""llama.cpp runs what is exported, and Budwood runs what llama.cpp writes."""

import json
from pathlib import Path

import pytest
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

import budwood as bw
from budwood.io.gguf.pretokenizers import RULES
from budwood.io.gguf.reader import GGUFFile
from budwood.models import load_tokenizer
from support.conversions import (
    AWKWARD,
    blocky_model,
    llama_cpp,
    llama_cpp_logits,
    llama_cpp_quantize,
    llama_cpp_text,
    logits,
    relative_error,
    rewrite,
)
from support.families import FAMILIES, make_family_adapter
from support.tiny_models import SPECIAL_TOKENS, START, START_ID
from support.training_runs import QUIET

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
    if kind == "gemma by lines":  # no token of the published ones joins a line feed to anything else
        tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex("\n+"), "isolated")
    texts = [text for text in texts if AWKWARD[2] != text]  # which is left to the tokens for bytes
    tokenizer.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=900, special_tokens=reserved))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([])
    description = json.loads(tokenizer.to_str())
    description["model"]["byte_fallback"] = True
    del description["added_tokens"][len(SPECIAL_TOKENS) :]
    tokenizer = Tokenizer.from_str(json.dumps(description))
    tokenizer.post_processor = processors.TemplateProcessing(f"{START} $A", None, [(START, START_ID)])
    return tokenizer


def trained_model(folder, kind, architecture="llama"):
    pytest.importorskip("transformers")
    base = blocky_model(folder, architecture, vocab_size=928, vocab_size_per_layer_input=928)
    train(kind).save(str(base / "tokenizer.json"))
    return base


def assert_same_tokens(path, original):
    theirs, again = llama_cpp(path, vocab_only=True), load_tokenizer(path)
    for text in AWKWARD:
        ids = original.encode(text, False)
        assert theirs.tokenize(text.encode(), False, True) == again.encode(text, False) == ids
    for text in AWKWARD[:3]:
        assert theirs.tokenize(text.encode()) == again.encode(text) == original.encode(text)
        assert again.decode(again.encode(text)) == text
        assert llama_cpp_text(theirs, again.encode(text, False)).removeprefix(" ") == text


@pytest.mark.parametrize("kind", ["gpt-2", "smollm", "dbrx", "qwen2", "qwen35", "llama", "gemma"])
def test_awkward_text_has_the_same_ids_everywhere(tmp_path, kind):
    base = trained_model(tmp_path / "base", kind)
    assert_same_tokens(bw.export(base, tmp_path / "m.gguf").path, load_tokenizer(base))


@pytest.fixture(scope="module")
def byte_level(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bytes")
    return bw.export(trained_model(folder / "base", "gpt-2"), folder / "m.gguf").path


@pytest.mark.parametrize("rule", [name for names in RULES.values() for name in names])
def test_each_rule_that_is_read_splits_as_llama_cpps_does(tmp_path, byte_level, rule):
    fields = {"tokenizer.ggml.pre": rule, "tokenizer.ggml.add_bos_token": None}  # each has its own default
    path = rewrite(byte_level, tmp_path / "m.gguf", fields)
    assert_same_tokens(path, load_tokenizer(path))


@pytest.mark.parametrize(("architecture", "kind"), [("gemma3_text", "llama"), ("gemma4_text", "gemma4")])
def test_gemmas_tokenizers(tmp_path, architecture, kind):
    base = trained_model(tmp_path / "base", "gemma by lines", architecture)
    tokenizer = Tokenizer.from_file(str(base / "tokenizer.json"))
    tokenizer.add_tokens([AddedToken("▁▁▁▁", normalized=False)])  # as in Gemma 3, where merges make it too
    tokenizer.add_special_tokens(["<|tool_call>"])
    tokenizer.save(str(base / "tokenizer.json"))
    path = bw.export(base, tmp_path / "m.gguf").path
    assert GGUFFile(path).fields["tokenizer.ggml.model"] == kind
    assert_same_tokens(path, load_tokenizer(base))
    theirs, ids = llama_cpp(path, vocab_only=True), load_tokenizer(base).encode("<|tool_call>    ", False)
    assert ids == [tokenizer.token_to_id(token) for token in ("<|tool_call>", "▁▁▁▁")]
    assert llama_cpp_text(theirs, ids) == ("<|tool_call>    " if kind == "gemma4" else "    ")
    no_start = rewrite(path, tmp_path / "no start.gguf", {"tokenizer.ggml.add_bos_token": False})
    assert_same_tokens(no_start, load_tokenizer(no_start))


def test_gemma_4_with_tokens_that_span_lines_is_written_as_sentencepiece(tmp_path):
    base = trained_model(tmp_path / "base", "gemma", "gemma4_text")
    assert_same_tokens(bw.export(base, tmp_path / "m.gguf").path, load_tokenizer(base))


@pytest.mark.parametrize(("strips", "name"), [(True, "garden"), (False, "my-Phi-3")])
def test_the_files_name_does_not_decide_whether_phi_3s_tokens_swallow_spaces(tmp_path, strips, name):
    base = trained_model(tmp_path / "base", "llama")
    tokenizer = Tokenizer.from_file(str(base / "tokenizer.json"))
    stripping = [
        AddedToken(token, rstrip=strips, normalized=False) for token in ("</s>", *SPECIAL_TOKENS[1:])
    ]
    tokenizer.add_special_tokens(["<unk>", "<s>", *stripping])
    tokenizer.save(str(base / "tokenizer.json"))
    assert_same_tokens(bw.export(base, tmp_path / f"{name}.gguf").path, load_tokenizer(base))


@pytest.mark.hub
def test_a_tuned_model_gives_the_same_answers_there(tmp_path):
    rows = [{"prompt": "What is budwood?", "completion": "Sticks for grafting."}]
    settings = {"system": "Be a gardener.", "prompt_template": "Briefly: {prompt}", **QUIET}
    bw.finetune("HuggingFaceTB/SmolLM2-135M-Instruct", rows, tmp_path / "tuned", steps=8, lr=2e-3, **settings)
    path = bw.export(tmp_path / "tuned", tmp_path / "m.gguf", type="f16").path
    ours, theirs = bw.LLM(tmp_path / "tuned"), llama_cpp(path, logits_all=False)
    assert_same_tokens(path, ours.tokenizer)
    for question in ("What is the capital of France?", rows[0]["prompt"]):
        messages = [{"role": "user", "content": question}]
        reply = theirs.create_chat_completion(messages, temperature=0, max_tokens=16, repeat_penalty=1)
        answer = ours.chat(messages, temperature=0, max_tokens=16).text
        assert reply["choices"][0]["message"]["content"] == answer
    assert answer == rows[0]["completion"]
