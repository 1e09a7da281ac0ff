"""Checkpoints in every layout, damaged ones, and saving."""

import json
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file, save_file

from budwood import _core
from budwood.errors import (
    BudwoodError,
    FormatError,
    InvalidArgumentError,
    NotFoundError,
    OverwriteError,
    StateError,
    UnsupportedError,
)
from budwood.models import generation_defaults, load_model, load_model_and_tokenizer, load_tokenizer
from support.plain_models import cached_logits, plain_logits, random_tokens
from support.tiny_models import ARCHITECTURES, VOCAB_SIZE, make_adapter, make_model, write_json

TOKENS = random_tokens(20)
NORM = "model.norm.weight"


def logits(folder, **options):
    return cached_logits(load_model(folder, **options), TOKENS)


def edit_config(folder, **fields):
    write_json(folder / "config.json", json.loads((folder / "config.json").read_text()) | fields)


def edit_weights(folder, edit):
    weights = load_file(folder / "model.safetensors")
    edit(weights)
    (folder / "model.safetensors").unlink()
    save_file(weights, folder / "model.safetensors")


def formats(model):
    return {path: layer.weight.format for path, layer in model.adaptable().items()}


def test_a_loaded_model_describes_itself(tmp_path):
    model, tokenizer = load_model_and_tokenizer(make_model(tmp_path, "qwen3"))
    assert (model.vocab_size, model.context_length, tokenizer.vocab_size) == (VOCAB_SIZE, 1024, VOCAB_SIZE)
    assert (model.kv_spec.layers, model.kv_spec.kv_heads, model.kv_spec.head_dim) == (2, 2, 32)
    assert model.config["model_type"] == "qwen3"
    assert model.state_dict().keys() == load_file(tmp_path / "model.safetensors").keys()
    assert not model.training
    assert not any(parameter.requires_grad for parameter in model.parameters())


@pytest.mark.parametrize(
    ("dtype", "packed"), [("bfloat16", "bf16"), ("float16", "f16"), ("float32", "f32"), ("float64", "f32")]
)
def test_weights_stay_as_stored(tmp_path, dtype, packed):
    model = load_model(make_model(tmp_path, "gpt2", dtype=dtype))
    assert set(formats(model).values()) == {packed}
    assert_allclose(cached_logits(model, TOKENS), plain_logits(tmp_path, TOKENS), atol=1e-4)
    assert set(formats(load_model(tmp_path, "f32")).values()) == {"f32"}


def test_int4_keeps_embeddings_and_the_head_in_int8(tmp_path):
    held = formats(load_model(make_model(tmp_path), "int4"))
    assert held.pop("lm_head") == held.pop("model.embed_tokens") == "int8"
    assert set(held.values()) == {"int4"}


@pytest.mark.parametrize(("weights", "error"), [("int8", 0.04), ("int4", 0.4)])
@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_quantised_logits_stay_close(tmp_path, architecture, weights, error):
    expected = plain_logits(make_model(tmp_path, architecture), TOKENS)
    assert np.linalg.norm(logits(tmp_path, weights=weights) - expected) < error * np.linalg.norm(expected)


@pytest.mark.parametrize("options", [{}, {"weights": "int4"}, {"trainable": True}])
@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_small_pieces_and_a_misaligned_file_change_no_bit(tmp_path, monkeypatch, architecture, options):
    expected = logits(make_model(tmp_path, architecture, dtype="bfloat16"), **options)
    monkeypatch.setattr("budwood.models.loading.weights._PIECE_BYTES", 1)
    assert_array_equal(logits(tmp_path, **options), expected)
    data = (tmp_path / "model.safetensors").read_bytes()
    length = int.from_bytes(data[:8], "little")
    shifted = (length + 1).to_bytes(8, "little") + data[8 : 8 + length] + b" " + data[8 + length :]
    (tmp_path / "model.safetensors").write_bytes(shifted)
    assert_array_equal(logits(tmp_path, **options), expected)


def test_shards_load_like_one_file(tmp_path):
    assert_array_equal(logits(make_model(tmp_path / "a", shards=3)), logits(make_model(tmp_path / "b")))


@pytest.mark.parametrize("trainable", [False, True])
@pytest.mark.parametrize("kept", [["model.embed_tokens"], ["lm_head"], ["model.embed_tokens", "lm_head"]])
def test_tied_layers_share_one_weight(tmp_path, kept, trainable):
    expected = plain_logits(make_model(tmp_path, tie_word_embeddings=True), TOKENS)

    def keep(weights):
        table = weights.pop("model.embed_tokens.weight")
        weights.update({f"{path}.weight": table.copy() for path in kept})

    edit_weights(tmp_path, keep)
    model = load_model(tmp_path, trainable=trainable)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_allclose(cached_logits(model, TOKENS), expected, atol=1e-4)


def test_a_head_of_its_own_wins_over_the_config(tmp_path):
    expected = logits(make_model(tmp_path))
    edit_config(tmp_path, tie_word_embeddings=True)
    assert_array_equal(logits(tmp_path), expected)


def test_gpt2_without_its_prefix_and_with_masks(tmp_path):
    expected = logits(make_model(tmp_path, "gpt2"))

    def as_published(weights):
        for name in list(weights):
            weights[name.removeprefix("transformer.")] = weights.pop(name)
        weights["h.0.attn.bias"] = np.tri(8, dtype=np.uint8)[None, None]

    edit_weights(tmp_path, as_published)
    assert_array_equal(logits(tmp_path), expected)


def test_the_mapping_is_released_and_training_never_touches_the_file(tmp_path):
    stored = (make_model(tmp_path) / "model.safetensors").read_bytes()
    model = load_model(tmp_path, trainable=True)
    for parameter in model.parameters():
        parameter.detach().zero_()
    assert (tmp_path / "model.safetensors").read_bytes() == stored
    if sys.platform == "linux":
        with open("/proc/self/maps") as maps:  # noqa: PTH123
            assert str(tmp_path) not in maps.read()


@pytest.mark.parametrize(
    ("edit", "error", "message"),
    [
        (lambda w: w.pop(NORM), FormatError, f"missing: '?{NORM}"),
        (lambda w: w.pop("lm_head.weight"), FormatError, "missing: '?lm_head.weight"),
        (lambda w: w.update({"score.weight": w[NORM].copy()}), FormatError, "llama model: '?score.weight"),
        (lambda w: w.update({NORM: np.ones(47, np.float32)}), FormatError, rf"{NORM} is \[47\], not \[48\]"),
        (lambda w: w.update({NORM: np.ones(48, np.int8)}), UnsupportedError, f"quantised.*{NORM}.*I8"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(tmp_path, edit, error, message):
    edit_weights(make_model(tmp_path), edit)
    with pytest.raises(error, match=message):
        load_model(tmp_path)


def test_a_folder_that_is_not_a_whole_model(tmp_path):
    with pytest.raises(NotFoundError, match="holds an adapter"):
        load_model(make_adapter(tmp_path / "adapter", make_model(tmp_path)))
    (tmp_path / "config.json").unlink()
    with pytest.raises(NotFoundError, match=r"no config\.json"):
        load_model(tmp_path)


def test_a_cut_weights_file(tmp_path):
    path = make_model(tmp_path) / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(FormatError, match="10 bytes"):
        load_model(tmp_path)


@pytest.mark.parametrize(
    ("architecture", "fields", "message"),
    [
        ("llama", {"model_type": "t5"}, "'t5' is not supported; Budwood has gpt2, llama"),
        ("llama", {"model_type": "gemma3n"}, "'gemma3n' is not supported"),
        ("llama", {"quantization_config": {"quant_method": "gptq"}}, "already quantised.*gptq"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "'dynamic' is not supported"),
        ("llama", {"rope_parameters": {"rope_type": "mrope"}}, "'mrope' is not supported"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"hidden_act": "mish"}, "hidden_act 'mish'"),
        ("qwen3", {"layer_types": ["full_attention", "linear_attention"]}, "'linear_attention'"),
        (
            "gemma3_text",
            {"rope_parameters": {"sliding_attention": {"rope_type": "x"}}},
            "'x' is not supported",
        ),
        ("gemma3_text", {"use_bidirectional_attention": True}, "describes an encoder"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(tmp_path, architecture, fields, message):
    edit_config(make_model(tmp_path, architecture), **fields)
    with pytest.raises(UnsupportedError, match=message):
        load_model(tmp_path)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_no_value_in_a_config_gives_a_foreign_error(tmp_path, architecture):
    yarn = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 64}
    config = json.loads((make_model(tmp_path, architecture, rope_scaling=yarn) / "config.json").read_text())
    names = [*config, "layer_types", "no_rope_layers", "rope_parameters", "head_dim", "quantization_config"]
    refusals = 0
    for value in (None, 0, -1, 7, 2**31 - 1, 10**400, float("nan"), "x", [[]], {"a": 1}):
        for change in [{name: value} for name in names] + [{"rope_scaling": yarn | {k: value}} for k in yarn]:
            write_json(tmp_path / "config.json", config | change)
            try:
                assert np.isfinite(logits(tmp_path)).all(), change
            except BudwoodError as error:
                assert len(str(error)) < 700, change
                refusals += 1
    assert refusals > 60


def test_a_whole_number_may_have_a_point(tmp_path):
    expected = logits(make_model(tmp_path, "mistral"))
    edit_config(tmp_path, hidden_size=48.0, sliding_window=8.0)
    assert_array_equal(logits(tmp_path), expected)
    edit_config(tmp_path, sliding_window=8.5)
    with pytest.raises(FormatError, match="sliding_window must be a whole number"):
        load_model(tmp_path)


def test_yarn_lengthens_the_context(tmp_path):
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
    assert load_model(make_model(tmp_path, "qwen2", rope_scaling=scaling)).context_length == 4096


def test_options_are_checked(tmp_path):
    with pytest.raises(InvalidArgumentError, match="'auto', 'f32', 'int8' or 'int4', not 'q4'"):
        load_model(tmp_path, "q4")
    with pytest.raises(InvalidArgumentError, match="int8 weights cannot be trained"):
        load_model(tmp_path, "int8", trainable=True)


def test_generation_defaults(tmp_path):
    assert generation_defaults(make_model(tmp_path, top_k=5, top_p=None)) == {"top_k": 5, "eos_token_id": 2}
    write_json(tmp_path / "generation_config.json", {"do_sample": True, "temperature": 0.6, "top_p": None})
    assert generation_defaults(tmp_path) == {"do_sample": True, "temperature": 0.6}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("architecture", ["gpt2", "qwen2", "gemma3_text"])
def test_saving_returns_the_tensors_that_were_loaded(tmp_path, architecture, dtype):
    source = make_model(tmp_path / "in", architecture, dtype=dtype, generation={"eos_token_id": [5]})
    load_model(source).save_pretrained(tmp_path / "out")
    saved, original = (load_file(folder / "model.safetensors") for folder in (tmp_path / "out", source))
    assert {name: (x.dtype, x.shape, x.tobytes()) for name, x in saved.items()} == {
        name: (x.dtype, x.shape, x.tobytes()) for name, x in original.items()
    }
    assert load_tokenizer(tmp_path / "out").end_token_ids == {2, 5}


def test_saving_loses_no_change(tmp_path):
    model = load_model(make_model(tmp_path / "in", dtype="bfloat16", tie_word_embeddings=True))
    model.model.norm.weight.detach().mul_(1.001)  # no longer a bf16 value
    model.lm_head.weight = _core.PackedWeight(model.lm_head.weight.unpack() * 2, "bf16")
    model.save_pretrained(tmp_path / "out")
    assert_allclose(logits(tmp_path / "out"), cached_logits(model, TOKENS), atol=1e-5)
    assert load_model(tmp_path / "out").config["tie_word_embeddings"] is False


def test_saving_neither_overwrites_nor_drops_an_adapter(tmp_path):
    model = load_model(make_model(tmp_path / "in"))
    with pytest.raises(OverwriteError):
        model.save_pretrained(tmp_path / "in")
    model.lm_head.add_lora(2, 2)
    with pytest.raises(StateError, match="lm_head has a trainable adapter"):
        model.save_pretrained(tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_loading_imports_nothing_slow(tmp_path):
    code = (
        "import sys; from budwood.models import load_model_and_tokenizer as load;"
        "load(sys.argv[1])[1].encode('a'); print(*sys.modules)"
    )
    run = [sys.executable, "-c", code, make_model(tmp_path, dtype="bfloat16")]
    modules = set(subprocess.run(run, capture_output=True, text=True, check=True).stdout.split())
    assert "tokenizers" in modules
    assert not modules & {"jinja2", "huggingface_hub", "ml_dtypes", "rich", "torch", "transformers"}
    assert not modules & {"budwood.data", "budwood.lora.adapter"}
