"""Weight changes against PEFT's merge, LyCORIS's forward pass, transformers and llama.cpp."""

import copy
import json
import subprocess
import sys

import numpy as np
import pytest
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import Whitespace

from budwood import lora
from budwood.generation import LLM
from support.adapters import assert_close, named, write

pytestmark = [pytest.mark.compare, pytest.mark.filterwarnings("ignore::UserWarning")]

torch = pytest.importorskip("torch")
peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")

IDS = [3, 14, 15, 9, 26, 5, 35, 8]


def randomise(parameters, seed=0, spread=0.2):
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in parameters:
            parameter.add_(spread * torch.randn(parameter.shape, generator=generator))


def tiny(kind="llama", **settings):
    torch.manual_seed(0)
    if kind == "gpt2":
        config = transformers.GPT2Config(
            vocab_size=64, n_embd=32, n_layer=2, n_head=4, bos_token_id=1, eos_token_id=2
        )
    else:
        sizes = {
            "hidden_size": 32,
            "intermediate_size": 64,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
        }
        config = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=2, **sizes, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    randomise(model.parameters(), spread=0.1)
    return model


def adapted(model, folder, config, seed=1):
    wrapped = peft.get_peft_model(copy.deepcopy(model), config).eval()
    randomise((parameter for parameter in wrapped.parameters() if parameter.requires_grad), seed)
    wrapped.save_pretrained(folder)
    return wrapped


def logits(model):
    with torch.no_grad():
        return model(torch.tensor([IDS])).logits[0].numpy()


class Layers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(16, 24)
        self.conv = torch.nn.Conv2d(16, 24, 3)
        self.table = torch.nn.Embedding(20, 12)


EVERY = {"target_modules": ["linear", "conv", "table"], "r": 4, "lora_alpha": 6}
LYCORIS_IN_PEFT = {"target_modules": ["linear", "conv"], "r": 2, "alpha": 3}


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(**EVERY),
        peft.LoraConfig(**EVERY, use_rslora=True, rank_pattern={"conv": 2}, alpha_pattern={"^lin.*": 9}),
        peft.LoraConfig(**EVERY, use_dora=True),
        peft.LoHaConfig(**LYCORIS_IN_PEFT),
        peft.LoHaConfig(**LYCORIS_IN_PEFT, use_effective_conv2d=True),
        peft.LoKrConfig(**LYCORIS_IN_PEFT),
        peft.LoKrConfig(**LYCORIS_IN_PEFT | {"r": 16}),
    ],
    ids=["lora", "rslora-patterns", "dora", "loha", "loha-tucker", "lokr", "lokr-whole"],
)
def test_changes_match_pefts_merge(tmp_path, config):
    model = Layers()
    merged = adapted(model, tmp_path / "a", config).merge_and_unload()
    assert lora.check(tmp_path / "a").problems == []
    lora.convert(tmp_path / "a", tmp_path / "kohya", to="kohya")
    for path in ("a", "kohya"):
        modules = lora.load(tmp_path / path).modules.values()
        assert {module.target.path for module in modules} == set(config.target_modules)
        for module in modules:
            before, after = (getattr(m, module.target.path).weight.detach().numpy() for m in (model, merged))
            assert_close(module.delta(before), after - before)


@pytest.mark.parametrize("layer", ["linear", "conv"])
@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        *(
            (name, options)
            for name in ("LoCon", "Loha", "Lokr")
            for options in (
                {},
                {"use_tucker": True},
                {"rs_lora": True},
                {"weight_decompose": True, "wd_on_out": True},
                {"weight_decompose": True, "wd_on_out": False},
            )
        ),
        ("Lokr", {"decompose_both": True, "lora_dim": 1}),
        ("Lokr", {"full_matrix": True}),
        ("Full", {}),
    ],
    ids=str,
)
def test_changes_match_lycoris_forward_pass(tmp_path, layer, algorithm, options):
    lycoris = pytest.importorskip("lycoris.modules")
    torch.manual_seed(0)
    original = getattr(Layers(), layer)
    weight, bias = original.weight.detach().numpy().copy(), original.bias.detach().numpy().copy()
    theirs = getattr(lycoris, f"{algorithm}Module")(
        "x", original, 1.0, **{"lora_dim": 2, "alpha": 3, **options}
    )
    theirs.apply_to()
    randomise(theirs.parameters())
    tensors = {key: value.detach().numpy() for key, value in theirs.state_dict().items()}
    ours = lora.load(write(tmp_path / "a", named("lycoris_x", tensors))).modules["lycoris_x"]

    x = torch.randn(3, 16, 5, 5) if layer == "conv" else torch.randn(20, 16)
    operation = torch.nn.functional.conv2d if layer == "conv" else torch.nn.functional.linear
    with torch.no_grad():
        expected = theirs.eval()(x) - operation(x, torch.tensor(weight), torch.tensor(bias))
    bias_delta = torch.tensor(ours.bias_delta()) if ours.changes_bias else None
    assert_close(operation(x, torch.tensor(ours.delta(weight)), bias_delta).numpy(), expected.numpy())


@pytest.mark.parametrize("legacy", [False, True])
def test_pytorch_files_are_read_by_content(tmp_path, legacy):
    up, down = torch.randn(2, 6).T.bfloat16(), torch.randn(2, 4).half()
    state = {"x.lora_up.weight": up, "x.lora_down.weight": down, "x.alpha": torch.tensor(1)}
    torch.save({"state_dict": state}, tmp_path / "a.ckpt", _use_new_zipfile_serialization=not legacy)
    torch.save(
        [torch.nn.Parameter(up), down], tmp_path / "list.pt", _use_new_zipfile_serialization=not legacy
    )
    lora.strip(tmp_path / "a.ckpt", tmp_path / "stripped")
    for name, module, scale in (("a.ckpt", "x", 0.5), ("stripped", "x", 0.5), ("list.pt", "unet:0", 1)):
        assert_close(
            lora.load(tmp_path / name).modules[module].delta(), scale * (up.float() @ down.float()).numpy()
        )


@pytest.mark.parametrize(
    ("kind", "settings", "options"),
    [
        ("llama", {}, {"target_modules": "all-linear", "use_dora": True}),
        ("llama", {"tie_word_embeddings": True}, {"target_modules": ["q_proj", "lm_head"]}),
        ("llama", {"tie_word_embeddings": True}, {"target_modules": ["embed_tokens"]}),
        ("llama", {"attention_bias": True}, {"target_modules": ["v_proj"], "lora_bias": True}),
        (
            "llama",
            {"attention_bias": True},
            {"target_modules": ["v_proj"], "bias": "all", "modules_to_save": ["lm_head"]},
        ),
        ("gpt2", {}, {"target_modules": ["c_attn", "c_proj"], "use_dora": True, "fan_in_fan_out": True}),
        ("gpt2", {}, {"target_modules": ["c_attn"], "modules_to_save": ["c_proj"], "fan_in_fan_out": True}),
    ],
    ids=["dora", "tied-head", "tied-embedding", "lora-bias", "saved-modules", "gpt2", "gpt2-saved"],
)
def test_baked_and_converted_models_give_pefts_logits(tmp_path, kind, settings, options):
    model = tiny(kind, **settings)
    model.save_pretrained(tmp_path / "base", max_shard_size="40kB")
    expected = logits(adapted(model, tmp_path / "a", peft.LoraConfig(r=4, lora_alpha=6, **options)))
    assert lora.check(tmp_path / "a", base=tmp_path / "base").problems == []
    lora.bake(tmp_path / "a", tmp_path / "base", tmp_path / "baked")
    baked, loading = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "baked", output_loading_info=True
    )
    assert not loading["missing_keys"] and not loading["unexpected_keys"]
    assert_close(logits(baked), expected)
    lora.convert(tmp_path / "a", tmp_path / "again", to="peft")
    assert_close(logits(peft.PeftModel.from_pretrained(model, tmp_path / "again")), expected)


def test_peft_loads_a_merge_of_adapters_with_patterns(tmp_path):
    model = tiny()
    configs = [
        peft.LoraConfig(
            r=4, target_modules=["q_proj", "v_proj"], rank_pattern={"layers.0.self_attn.q_proj": 2}
        ),
        peft.LoraConfig(
            r=2, target_modules=["q_proj", "up_proj"], rank_pattern={"up_proj": 6}, use_rslora=True
        ),
    ]
    before = model.state_dict()
    total = {key: value.clone() for key, value in before.items()}
    for seed, (config, weight) in enumerate(zip(configs, (0.7, -0.4), strict=True)):
        for key, value in (
            adapted(model, tmp_path / str(seed), config, seed).merge_and_unload().state_dict().items()
        ):
            total[key] += weight * (value - before[key])
    lora.merge([tmp_path / "0", tmp_path / "1"], tmp_path / "sum", weights=[0.7, -0.4])
    for key, value in (
        peft.PeftModel.from_pretrained(model, tmp_path / "sum").merge_and_unload().state_dict().items()
    ):
        assert_close(value.numpy(), total[key].numpy())


def write_base_gguf(model, path):
    """A Llama for llama.cpp, with no vocabulary: it is given token ids."""
    gguf, config = pytest.importorskip("gguf"), model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(64)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.state_dict().items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            weight = (
                weight.view(-1, 2, config.head_dim // 2, config.hidden_size).transpose(1, 2).flatten(0, 2)
            )
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama_cpp_logits(base, adapter):
    llama_cpp = pytest.importorskip("llama_cpp")
    options = {
        "logits_all": True,
        "n_ctx": 64,
        "n_threads": 1,
        "n_threads_batch": 1,
        "type_k": 0,
        "type_v": 0,
    }
    model = llama_cpp.Llama(str(base), lora_path=adapter and str(adapter), verbose=False, **options)
    model.eval(IDS)
    return model.scores[: len(IDS)].copy()


def test_llama_cpp_changes_its_logits_as_peft_does(tmp_path):
    model = tiny()
    model.save_pretrained(tmp_path / "base")
    write_base_gguf(model, tmp_path / "base.gguf")
    targets = [
        "q_proj",
        "k_proj",
        "v_proj",
        "o_proj",
        "gate_proj",
        "up_proj",
        "down_proj",
        "embed_tokens",
        "lm_head",
    ]
    config = peft.LoraConfig(
        r=4, target_modules=targets, use_rslora=True, rank_pattern={"k_proj": 2}, lora_alpha=1
    )
    expected = logits(adapted(model, tmp_path / "a", config)) - logits(model)
    lora.convert(tmp_path / "a", tmp_path / "a.gguf", base=tmp_path / "base")
    found = llama_cpp_logits(tmp_path / "base.gguf", tmp_path / "a.gguf") - llama_cpp_logits(
        tmp_path / "base.gguf", None
    )
    assert_close(found, expected, 1e-4)


def test_an_adapter_trained_here_changes_llama_cpps_logits_as_it_changes_ours(tmp_path):
    model, base = tiny(), tmp_path / "base"
    model.save_pretrained(base)
    words = Tokenizer(WordLevel({f"w{index}": index for index in range(64)}, unk_token="w0"))
    words.pre_tokenizer = Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w2").save_pretrained(base)
    write_base_gguf(model, tmp_path / "base.gguf")
    row = json.dumps({"text": " ".join(f"w{index}" for index in IDS)})
    (tmp_path / "rows.jsonl").write_text(f"{row}\n" * 8)
    line = "finetune --model base --data rows.jsonl --out a --steps 8 --lr 0.01 --threads 1"
    subprocess.run([sys.executable, "-m", "budwood", *line.split()], cwd=tmp_path, check=True)

    llm = LLM(base, kv="f32", adapters={"a": tmp_path / "a"}, threads=1)
    expected = llm.logits(IDS, adapter="a") - llm.logits(IDS)
    assert np.abs(expected).max() > 0.1
    lora.convert(tmp_path / "a", tmp_path / "a.gguf", base=base)
    changed, plain = (llama_cpp_logits(tmp_path / "base.gguf", path) for path in (tmp_path / "a.gguf", None))
    assert_close(changed - plain, expected, 1e-4)
