"""GGUF files as models."""

import gguf
import numpy as np
import pytest

import budwood as bw
from budwood.errors import FormatError, InvalidArgumentError, NotFoundError, UnsupportedError
from budwood.models import load_model, load_tokenizer
from support.conversions import blocky_model, logits, relative_error, rewrite
from support.serving import serving
from support.tiny_models import END_ID, SPECIAL_TOKENS, make_adapter
from support.training_runs import losses, make_rows


@pytest.fixture
def base(tmp_path):
    return blocky_model(tmp_path / "base")


@pytest.fixture
def file(tmp_path, base):
    return bw.export(base, tmp_path / "model.gguf").path


def test_a_split_model_opens_by_any_part_or_by_its_folder(tmp_path, file):
    (folder := tmp_path / "split").mkdir()
    rewrite(file, folder / "m.gguf", split_max_tensors=8)
    first, second, third = sorted(folder.iterdir())
    for name in (first, second, folder):
        assert np.array_equal(logits(name), logits(file))
    with pytest.raises(FormatError, match="one of 3 parts"):
        logits(first.rename(tmp_path / "renamed.gguf"))
    with pytest.raises(NotFoundError, match=first.name):
        logits(third)


def test_a_file_that_is_replaced_is_read_anew(tmp_path, file):
    assert bw.LLM(file).model.model_type == "llama"
    bw.export(blocky_model(tmp_path / "other", "qwen3"), file)
    assert bw.LLM(file).model.model_type == "qwen3"


def test_a_reply_ends_where_llama_cpp_would_end_it(tmp_path, file):
    assert load_tokenizer(file).end_token_ids == {END_ID}
    foreign = rewrite(file, tmp_path / "foreign.gguf", {"tokenizer.ggml.eos_token_ids": None})
    assert load_tokenizer(foreign).end_token_ids == {END_ID, SPECIAL_TOKENS.index("<|endoftext|>")}


@pytest.mark.parametrize("kind", ["q8_0", "q4_0"])
def test_plain_types_keep_their_exact_values(tmp_path, base, kind):
    path = bw.export(base, tmp_path / "m.gguf", type=kind).path
    stored = next(t for t in gguf.GGUFReader(path).tensors if t.name == "blk.1.ffn_down.weight")
    weight = load_model(path).get_submodule("model.layers.1.mlp.down_proj").weight
    assert np.array_equal(weight.unpack().numpy(), gguf.dequantize(stored.data, stored.tensor_type))


def test_one_server_answers_with_and_without_an_adapter(tmp_path, base, file):
    llm = bw.LLM(file, adapters={"tuned": make_adapter(tmp_path / "adapter", base)})
    settings = {"max_tokens": 8, "temperature": 0}
    expected = [llm.generate("Q", adapter=name, **settings)[0].text for name in (None, "tuned")]
    with serving(llm) as server:
        names = [model.id for model in server.client.models.list()]
        answers = [server.client.completions.create(model=name, prompt="Q", **settings) for name in names]
    assert [answer.choices[0].text for answer in answers] == expected
    assert expected[0] != expected[1]


def test_it_opens_without_a_cache_to_write_to(tmp_path, base, file, monkeypatch):
    monkeypatch.setenv("HF_ASSETS_CACHE", str(file / "not a folder"))
    assert relative_error(logits(file), logits(base)) < 0.03


def test_it_is_tuned_and_served_with_adapters(tmp_path, base, file):
    bw.finetune(file, make_rows(16), tmp_path / "tuned", steps=12, lr=1e-2)
    assert losses(tmp_path / "tuned")[-1] < 0.8 * losses(tmp_path / "tuned")[0]
    assert (
        bw.LLM(tmp_path / "tuned").generate("Q", max_tokens=8)[0].text
        != bw.LLM(file).generate("Q", max_tokens=8)[0].text
    )
    adapter = make_adapter(tmp_path / "adapter", base, use_dora=True)
    assert relative_error(logits(file, adapter), logits(file, adapter, weights="f32")) < 1e-5
    change = relative_error(logits(base), logits(base, adapter))
    assert relative_error(logits(file, adapter), logits(base, adapter)) < 0.1 * change
    converted = bw.lora.convert(make_adapter(tmp_path / "plain", base), tmp_path / "a.gguf", base=file).path
    assert relative_error(logits(file, converted), logits(base, tmp_path / "plain")) < 0.03
    with pytest.raises(UnsupportedError, match="adapter, not a model"):
        bw.LLM(converted)
    with pytest.raises(UnsupportedError, match="budwood export"):
        bw.lora.bake(adapter, file, tmp_path / "baked")


def test_a_file_cut_anywhere_is_named_as_damaged(file):
    data, header = file.read_bytes(), gguf.GGUFReader(file).data_offset
    for length in (*range(4, header, 211), header, len(data) // 2, len(data) - 40):
        (cut := file.with_name(f"{length}.gguf")).write_bytes(data[:length])
        with pytest.raises(FormatError, match="cut short"):
            bw.LLM(cut)


@pytest.mark.parametrize(
    ("fields", "tensors", "message"),
    [
        ({"general.architecture": "mamba"}, {}, "mamba"),
        ({"llama.block_count": 2**30}, {}, "block_count"),
        ({"llama.block_count": 3}, {}, "missing"),
        ({"llama.embedding_length": "wide"}, {}, "embedding_length must be a whole number"),
        ({"llama.feed_forward_length": 2**30}, {}, "misshapen"),
        ({"llama.attention.head_count": 5}, {}, "heads"),
        ({"llama.context_length": None}, {}, "lacks llama.context_length"),
        ({"llama.expert_count": 8}, {}, "experts"),
        ({"tokenizer.ggml.pre": "viking"}, {}, "viking"),
        ({"tokenizer.ggml.token_type": [1]}, {}, "267 tokens, but 1 types"),
        ({"tokenizer.ggml.merges": ["no such"]}, {}, "not a tokenizer"),
        ({}, {"token_embd.weight": None}, "token_embd"),
        ({}, {"blk.0.ssm_a": np.ones(4, np.float32)}, "ssm_a"),
        ({}, {"rope_freqs.weight": np.arange(8, 0, -1, dtype=np.float32)}, "rope_freqs"),
    ],
)
def test_a_file_that_lies_or_is_foreign_is_refused(tmp_path, file, fields, tensors, message):
    with pytest.raises((FormatError, UnsupportedError), match=message):
        bw.LLM(rewrite(file, tmp_path / "odd.gguf", fields, tensors))


def test_a_name_must_settle_on_one_file(tmp_path, base, file):
    bw.export(base, tmp_path / "second.gguf")
    with pytest.raises(InvalidArgumentError, match="2 GGUF models"):
        bw.LLM(tmp_path)
    with pytest.raises(NotFoundError, match="does not exist"):
        bw.LLM("absent.gguf")
