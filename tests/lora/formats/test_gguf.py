"""GGUF adapters, against files that the gguf package writes and reads."""

import gguf
import numpy as np
import pytest

from budwood import lora
from budwood.errors import FormatError, InvalidArgumentError, UnsupportedError
from support.adapters import Q, V, assert_close, model_folder, normal, peft_folder

K = "model.layers.0.self_attn.k_proj"
UP, DOWN = normal(0, 16, 2), normal(1, 2, 32)


@pytest.fixture
def base(tmp_path):
    return model_folder(
        tmp_path / "base", {f"{Q}.weight": UP @ DOWN}, num_attention_heads=4, num_key_value_heads=2
    )


def interleave(matrix, heads):
    return matrix.reshape(heads, 2, -1, matrix.shape[1]).swapaxes(1, 2).reshape(matrix.shape)


@pytest.fixture
def foreign(tmp_path):
    """As llama.cpp's converter writes one: quantised, and with no head counts."""
    writer = gguf.GGUFWriter(tmp_path / "foreign", "llama")
    writer.add_float32("adapter.lora.alpha", 6)
    quantised = gguf.quantize(DOWN, gguf.GGMLQuantizationType.Q8_0)
    writer.add_tensor("blk.0.attn_q.weight.lora_a", quantised, raw_dtype=gguf.GGMLQuantizationType.Q8_0)
    writer.add_tensor("blk.0.attn_q.weight.lora_b", interleave(UP, 4))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return tmp_path / "foreign", 3 * UP @ gguf.dequantize(quantised, gguf.GGMLQuantizationType.Q8_0)


@pytest.mark.parametrize(("dtype", "tolerance"), [("f32", 1e-5), ("f16", 2e-3), ("bf16", 2e-2)])
def test_a_round_trip_folds_every_scale_and_reorders_the_rows(tmp_path, base, dtype, tolerance):
    factors = {Q: (UP, DOWN), K: (normal(2, 8, 3), normal(3, 3, 32)), V: (UP, DOWN)}
    embedding = {
        "model.embed_tokens.lora_embedding_A": normal(4, 2, 50),
        "model.embed_tokens.lora_embedding_B": DOWN.T,
    }
    config = {
        "rank_pattern": {"k_proj": 3},
        "alpha_pattern": {"v_proj": 7},
        "use_rslora": True,
        "target_modules": None,
    }
    source = lora.load(
        peft_folder(tmp_path / "a", factors, embedding, base_model_name_or_path=str(base), **config)
    )
    path = lora.convert(source, tmp_path / "a.gguf", dtype=dtype).path
    again = lora.load(path)
    assert again.modules.keys() == source.modules.keys()
    for name, module in source.modules.items():
        assert_close(again.modules[name].delta(), module.delta(), tolerance)

    reader = gguf.GGUFReader(path)
    stored = {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in reader.tensors}
    keys = stored["blk.0.attn_k.weight.lora_b"] @ stored["blk.0.attn_k.weight.lora_a"]
    scale = reader.fields["adapter.lora.alpha"].contents() / 3
    assert_close(scale * keys, interleave(source.modules[K].delta(), 2), tolerance)


def test_rows_in_llama_cpps_order_need_the_base(tmp_path, base, foreign):
    path, delta = foreign
    assert lora.analyze(path).norm == pytest.approx(np.linalg.norm(delta))
    with pytest.raises(UnsupportedError, match="--base"):
        lora.convert(path, tmp_path / "peft")
    lora.convert(path, tmp_path / "peft", base=base)
    assert_close(lora.load(tmp_path / "peft").modules[Q].delta(), delta)


def test_a_file_cut_anywhere_is_named_as_damaged(foreign):
    path, _ = foreign
    data = path.read_bytes()
    for length in range(4, len(data) - 32, 7):
        path.write_bytes(data[:length])
        with pytest.raises(FormatError, match="cut short"):
            lora.load(path)


def test_gguf_refuses_what_llama_cpp_has_no_place_for(tmp_path):
    with pytest.raises(InvalidArgumentError, match="--base"):
        lora.convert(peft_folder(tmp_path / "a", {Q: (UP, DOWN)}), tmp_path / "a.gguf")
    tied = model_folder(tmp_path / "tied", {}, tie_word_embeddings=True)
    for name in ("score", "lm_head", "model.embed_tokens"):
        with pytest.raises(UnsupportedError, match=name):
            lora.convert(peft_folder(tmp_path / name, {name: (UP, DOWN)}), tmp_path / "a.gguf", base=tied)


@pytest.mark.parametrize("tokens", [2, 200])
def test_an_activated_lora_is_refused(tmp_path, tokens):
    writer = gguf.GGUFWriter(tmp_path / "a.gguf", "qwen2")
    writer.add_array("adapter.alora.invocation_tokens", list(range(tokens)))
    writer.add_tensor("blk.0.attn_q.weight.lora_a", DOWN)
    writer.add_tensor("blk.0.attn_q.weight.lora_b", UP)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    with pytest.raises(UnsupportedError, match="activated LoRA"):
        lora.load(tmp_path / "a.gguf").require_usable("run")
