"""`export`, judged by the gguf package and by reading the file back."""

import json
import re

import gguf
import numpy as np
import pytest
from click.testing import CliRunner
from safetensors.numpy import load_file

import budwood as bw
from budwood.chat.prompt_format import PromptFormat
from budwood.chat.sandbox import render
from budwood.cli.app import app
from budwood.errors import InvalidArgumentError, OverwriteError, UnsupportedError
from budwood.models import load_tokenizer
from support.conversions import blocky_model, logits, relative_error
from support.families import FAMILIES
from support.tiny_models import make_adapter, make_model, write_weights

CHAT = [{"role": role, "content": f"{role} {i}"} for i, role in enumerate(["user", "assistant", "user"])]
FORMAT = PromptFormat(system='Say "no".\n\\ {{ x }} é', prompt_template='Route {{{text}}}: ""')


@pytest.fixture
def base(tmp_path):
    return blocky_model(tmp_path / "base")


@pytest.fixture
def tuned(tmp_path, base):
    FORMAT.save(adapter := make_adapter(tmp_path / "adapter", base))
    return adapter


@pytest.mark.parametrize("architecture", FAMILIES)
def test_each_architecture_reads_back(tmp_path, architecture):
    folder = blocky_model(tmp_path / "base", architecture, dtype="float16")
    result = bw.export(folder, tmp_path / "model.gguf", type="f16")
    assert relative_error(logits(result.path), logits(folder)) < 1e-5
    rounded = bw.export(folder, tmp_path / "rounded.gguf", type="q8_0").path
    assert relative_error(logits(rounded), logits(rounded, weights="f32")) < 1e-4


def test_the_adapter_is_added_before_rounding(tmp_path, base, tuned):
    name = "model.layers.1.mlp.up_proj"
    factors = load_file(tuned / "adapter_model.safetensors")
    a, b = (factors[f"base_model.model.{name}.lora_{side}.weight"] for side in "AB")
    weight = load_file(base / "model.safetensors")[f"{name}.weight"] + 2 * b @ a
    tensors = {
        t.name: t for t in gguf.GGUFReader(bw.export(tuned, tmp_path / "m.gguf", type="q4_0").path).tensors
    }
    assert np.array_equal(
        tensors["blk.1.ffn_up.weight"].data, gguf.quantize(weight, gguf.GGMLQuantizationType.Q4_0)
    )
    assert [tensors[f"{n}.weight"].tensor_type.name for n in ("output", "output_norm")] == ["Q8_0", "F32"]


@pytest.mark.parametrize("architecture", ["smollm3", "gpt2"])
@pytest.mark.parametrize("use_dora", [False, True])
def test_an_adapted_embedding_unties_the_head(tmp_path, architecture, use_dora):
    base = blocky_model(tmp_path / "base", architecture)
    targets = ["c_attn", "wte"] if architecture == "gpt2" else ["q_proj", "embed_tokens"]
    adapter = make_adapter(tmp_path / "adapter", base, targets=targets, use_dora=use_dora)
    result = bw.export(base, tmp_path / "m.gguf", adapter, "f16")
    assert relative_error(logits(result.path), logits(base, adapter)) < 3e-3


def test_the_prompts_are_in_the_template_and_can_still_be_overridden(tmp_path, tuned):
    path = bw.export(tuned, tmp_path / "m.gguf").path
    template = gguf.GGUFReader(path).fields["tokenizer.chat_template"].contents()
    for messages in (CHAT, [{"role": "system", "content": "Mine."}, *CHAT]):
        expected = bw.LLM(tuned).tokenizer.render_chat(messages)
        assert render(template, {"messages": messages, "add_generation_prompt": True})[0] == expected
        assert load_tokenizer(path).render_chat(messages) == expected
    assert "Say" not in bw.LLM(path, system="").tokenizer.render_chat(CHAT)


def test_an_empty_system_prompt_is_in_the_template_too(tmp_path, tuned):
    PromptFormat(system="").save(tuned)
    template = gguf.GGUFReader(bw.export(tuned, tmp_path / "m.gguf").path).fields["tokenizer.chat_template"]
    text, _ = render(template.contents(), {"messages": CHAT, "add_generation_prompt": True})
    assert text == bw.LLM(tuned).tokenizer.render_chat(CHAT)
    assert text.startswith("<|im_start|>system\n<|im_end|>")


def run_go_template(source, system, messages):
    """As far as the Modelfile uses the language."""
    shape = (
        r"{{ if .System }}(.*){{ else }}(.*){{ end }}{{ range .Messages }}"
        r'{{ if eq .Role "user" }}(.*){{ else if eq .Role "assistant" }}(.*){{ end }}{{ end }}(.*)'
    )
    given, opening, user, assistant, ending = re.fullmatch(shape, source, re.DOTALL).groups()

    def fill(part, value=""):
        return re.sub(r"{{ (?:`(.)`|\.\w+) }}", lambda match: match[1] or value, part)

    turns = [fill(user if m["role"] == "user" else assistant, m["content"]) for m in messages]
    return "".join([fill(given, system) if system else fill(opening), *turns, fill(ending)])


def test_the_modelfile_builds_the_same_prompt(tmp_path, tuned):
    text = bw.export(tuned, tmp_path / "m.gguf").modelfile.read_text()
    template, system = re.findall(r'(?:TEMPLATE|SYSTEM) """(.*?)"""\n', text, re.DOTALL)
    expected = bw.LLM(tuned).tokenizer.render_chat(CHAT)
    assert run_go_template(template, system, CHAT) == run_go_template(template, "", CHAT) == expected
    assert "FROM ./m.gguf\n" in text
    assert 'PARAMETER stop "<|im_end|>"\n' in text


def test_another_modelfile_is_left_alone(tmp_path, base):
    names = [bw.export(base, tmp_path / name).modelfile.name for name in ("a.gguf", "b.gguf", "a.gguf")]
    assert names == ["Modelfile", "b.gguf.Modelfile", "Modelfile"]


def test_end_tokens_and_sampling_settings_travel(tmp_path):
    generation = {"eos_token_id": [2, 0, 7, 9], "do_sample": True, "temperature": 0.6, "top_k": 20}
    llm = bw.LLM(bw.export(blocky_model(tmp_path / "m", generation=generation), tmp_path / "m.gguf").path)
    assert llm.tokenizer.stop_token_ids == {0, 2, 7, 9}
    assert bw.models.generation_defaults(llm.model.folder) == generation


def test_a_window_that_llama_cpp_lacks_cuts_the_context(tmp_path):
    with pytest.warns(UserWarning, match="cut to 8 tokens"):
        result = bw.export(make_model(tmp_path / "m", "mistral"), tmp_path / "m.gguf")
    assert bw.LLM(result.path).model.context_length == 8


@pytest.mark.parametrize(
    ("architecture", "settings", "name"),
    [
        ("llama", {"hidden_act": "relu"}, "activation"),
        ("gemma3_text", {"query_pre_attn_scalar": 24}, "attention_scale"),
        ("smollm3", {"no_rope_layer_interval": 2}, "rotaries"),
        ("lfm2", {"conv_bias": True}, "conv_bias"),
        ("qwen3_moe", {"norm_topk_prob": False}, "experts"),
        ("gpt2", {"activation_function": "relu"}, "relu"),
    ],
)
def test_what_llama_cpp_would_run_differently_is_refused(tmp_path, architecture, settings, name):
    with pytest.raises(UnsupportedError, match=name):
        bw.export(blocky_model(tmp_path / "m", architecture, **settings), tmp_path / "m.gguf")
    assert not (tmp_path / "m.gguf").exists()


def test_bad_requests_lose_nothing(tmp_path, base):
    path = bw.export(base, tmp_path / "m.gguf").path
    before = path.read_bytes()
    with pytest.raises(InvalidArgumentError, match="q8_0"):
        bw.export(base, path, type="q4_k_m")
    for model, out in ((path, path), (base, base / "model.safetensors")):
        with pytest.raises(OverwriteError):
            bw.export(model, out)
    weights = load_file(base / "model.safetensors")
    weights["model.layers.1.mlp.up_proj.weight"][0, 0] = 1e6
    write_weights(base, weights)
    with pytest.raises(InvalidArgumentError, match="too large for F16"):
        bw.export(base, path, type="f16")
    tokenizer = json.loads((base / "tokenizer.json").read_text())
    (base / "tokenizer.json").write_text(json.dumps(tokenizer | {"normalizer": {"type": "Lowercase"}}))
    with pytest.raises(UnsupportedError, match="Lowercase"):
        bw.export(base, path)
    assert path.read_bytes() == before


def test_the_command(tmp_path, base, tuned):
    arguments = [
        "export",
        "--model",
        base,
        "--adapter",
        tuned,
        "--out",
        tmp_path / "m.gguf",
        "--type",
        "BF16",
    ]
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert "ollama create" in result.stdout
    assert relative_error(logits(tmp_path / "m.gguf"), logits(base, tuned)) < 0.02
