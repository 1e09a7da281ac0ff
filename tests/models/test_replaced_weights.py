"""Whatever PEFT saves beside its low-rank factors checks, runs and bakes with PEFT's logits."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import budwood as bw
from support.tiny_models import VOCAB_SIZE, make_model

pytestmark = [pytest.mark.compare, pytest.mark.filterwarnings("ignore::UserWarning")]
torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

TIED = {"ensure_weight_tying": True}
CASES = {
    "a new token": ("llama", 1, {}),
    "a new token in an adapted embedding": ("smollm3", 1, {"target_modules": ["embed_tokens", "q_proj"]}),
    "a new token in saved tables": ("smollm3", 1, {"modules_to_save": ["embed_tokens", "lm_head"]}),
    "fewer tokens": ("smollm3", -2, {}),
    "token rows": ("llama", 0, {"trainable_token_indices": [3, 5]}),
    "tied token rows": ("smollm3", 0, {"trainable_token_indices": {"embed_tokens": [3, 5]}} | TIED),
    "a new token's row": ("smollm3", 1, {"trainable_token_indices": [VOCAB_SIZE]}),
    "a tied embedding alone": ("smollm3", 0, {"modules_to_save": ["embed_tokens"]}),
    "a tied embedding": ("smollm3", 0, {"modules_to_save": ["embed_tokens"]} | TIED),
    "a tied LoRA": ("smollm3", 0, {"target_modules": ["embed_tokens"]} | TIED),
    "norms and blocks": ("gemma3_text", 0, {"modules_to_save": ["input_layernorm", "mlp"], "use_dora": True}),
    "Conv1D": ("gpt2", 0, {"target_modules": ["c_attn"], "modules_to_save": ["c_fc", "attn.c_proj"]}),
    "a tied head": ("gpt2", 0, {"target_modules": ["c_attn"], "modules_to_save": ["lm_head"]}),
    "all biases": ("gpt2", 0, {"target_modules": ["c_attn"], "bias": "all"}),
    "LoRA's bias": ("qwen2", 0, {"lora_bias": True}),
}


@pytest.mark.parametrize(("architecture", "more_tokens", "options"), CASES.values(), ids=CASES)
def test_peft_logits(tmp_path, architecture, more_tokens, options):
    base, adapter = make_model(tmp_path / "base", architecture), tmp_path / "adapter"
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    if more_tokens:
        model.resize_token_embeddings(VOCAB_SIZE + more_tokens)
    model = peft.get_peft_model(
        model, peft.LoraConfig(task_type="CAUSAL_LM", **{"target_modules": ["q_proj"]} | options)
    )
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.eval().save_pretrained(adapter)
    tokens = [3, 5, 7, VOCAB_SIZE + more_tokens - 1, 9]
    expected = model(torch.tensor([tokens])).logits[0].detach().numpy()
    if more_tokens > 0:
        tokenizer.add_tokens(["<new>"])
        tokenizer.save_pretrained(adapter)

    verdict = bw.lora.check(adapter, base=base)
    assert verdict.ok, verdict
    bw.lora.bake(adapter, base, tmp_path / "baked")
    llm = bw.LLM(base, adapters={"a": adapter}, kv="f32")
    for run in (bw.LLM(tmp_path / "baked", kv="f32"), bw.LLM(adapter, kv="f32")):
        assert_allclose(run.logits(tokens), expected, atol=2e-4)
        assert more_tokens <= 0 or run.tokenizer.encode("<new>") == [VOCAB_SIZE]
    baked = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "baked")
    assert_allclose(baked(torch.tensor([tokens])).logits[0].detach().numpy(), expected, atol=2e-4)

    # In one batch with the base's requests, each side gets what it gets alone.
    plain, adapted = llm.generate([tokens[:3], tokens], adapter=[None, "a"], max_tokens=3, prompt_logits=True)
    assert_allclose(adapted.prompt_scores.logits, expected, atol=2e-4)
    assert np.array_equal(plain.prompt_scores.logits, bw.LLM(base, kv="f32").logits(tokens[:3]))


def test_loras_own_bias_runs_on_layers_that_have_none(tmp_path):
    base, tokens = make_model(tmp_path / "base"), [3, 5, 7]
    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], lora_bias=True, init_lora_weights=False)
    with pytest.warns(match="bias"):
        model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), config)
    model.eval().save_pretrained(tmp_path / "adapter")
    expected = model(torch.tensor([tokens])).logits[0].detach().numpy()
    assert_allclose(bw.LLM(tmp_path / "adapter", kv="f32").logits(tokens), expected, atol=2e-4)
