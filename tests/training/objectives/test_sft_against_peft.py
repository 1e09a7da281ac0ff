"""Losses, gradients and saved folders, against transformers and PEFT."""

import pytest

from budwood.generation import LLM
from budwood.training import finetune
from support.tiny_models import make_adapter, make_model
from support.training_runs import (
    QUIET,
    adapter_tensors,
    assert_tensors_close,
    first_gradients,
    losses,
    make_rows,
)

pytestmark = pytest.mark.compare
torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

ROWS = make_rows(8)


def load(folder, adapter=None, **options):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return (peft.PeftModel.from_pretrained(model, adapter, **options) if adapter else model).eval()


def padded(folder, rows):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokens, labels = [], []
    for row in rows:
        messages = [{"role": "user", "content": row["prompt"]}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        reply = [*tokenizer.encode(row["completion"], add_special_tokens=False), tokenizer.eos_token_id]
        tokens.append(torch.tensor(prompt + reply))
        labels.append(torch.tensor([-100] * len(prompt) + reply))
    pad = torch.nn.utils.rnn.pad_sequence
    return {"input_ids": pad(tokens, True), "labels": pad(labels, True, -100)}


def train(model, folder, steps, schedule, warmup, weight_decay):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [parameter for parameter in trained if parameter.ndim > 1], "weight_decay": weight_decay},
        {"params": [parameter for parameter in trained if parameter.ndim == 1], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=3e-3)
    scheduler = transformers.get_scheduler(schedule, optimizer, warmup, steps)
    batches = [padded(folder, ROWS[:4]), padded(folder, ROWS[4:])]
    for step in range(steps):
        loss = model(**batches[step % 2]).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        yield loss.item()


def assert_same_logits(theirs, llm, adapter=None):
    tokens = list(range(3, 40))
    expected = theirs(torch.tensor([tokens])).logits[0].detach().numpy()
    assert llm.logits(tokens, adapter=adapter) == pytest.approx(expected, abs=2e-4)


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("llama", {}),
        ("gpt2", {}),
        ("gemma3_text", {"use_rslora": True}),  # its window is shorter than the prefix that the rows share
        ("qwen2", {"use_dora": True}),
        ("llama", {"targets": ["embed_tokens", "lm_head", "v_proj"]}),
    ],
)
def test_loss_and_every_gradient_on_unequal_rows(tmp_path, architecture, options):
    model = make_model(tmp_path / "model", architecture)
    adapter = make_adapter(tmp_path / "adapter", model, **options)
    finetune(model, ROWS[:4], tmp_path / "out", adapter=adapter, steps=1, clip=0, **QUIET)
    theirs = load(model, adapter, is_trainable=True)
    loss = theirs(**padded(model, ROWS[:4])).loss
    loss.backward()
    expected = {}
    for name, parameter in theirs.base_model.model.named_parameters():
        if parameter.requires_grad:
            path, _, factor = name.partition(".default")[0].rpartition(".")
            factor = factor.replace("_embedding", "").replace("lora_magnitude_vector", "magnitude")
            expected[f"{path}.lora.{factor}"] = parameter.grad.numpy()
    assert losses(tmp_path / "out") == pytest.approx([loss.item()], rel=1e-5)
    assert_tensors_close(first_gradients(tmp_path / "out"), expected, 1e-3)


@pytest.mark.parametrize(
    ("options", "settings"),
    [
        ({}, {"schedule": "linear", "warmup": 0, "weight_decay": 0}),
        ({"use_dora": True}, {"schedule": "cosine", "warmup": 3, "weight_decay": 0.5}),
    ],
)
def test_twenty_steps_follow_peft(model, tmp_path, options, settings):
    adapter = make_adapter(tmp_path / "adapter", model, **options)
    finetune(
        model, ROWS, tmp_path / "out", adapter=adapter, steps=20, lr=3e-3, shuffle=False, **settings, **QUIET
    )
    theirs = load(model, adapter, is_trainable=True)
    assert losses(tmp_path / "out") == pytest.approx(list(train(theirs, model, 20, **settings)), rel=1e-4)
    expected = {name: value.numpy() for name, value in peft.get_peft_model_state_dict(theirs).items()}
    assert_tensors_close(adapter_tensors(tmp_path / "out"), expected, 1e-3)


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("llama", {"layers": [1], "rslora": True}),
        ("gpt2", {"target_modules": "attn.c_proj,c_fc", "dora": True}),
        ("llama", {"target_modules": "embed_tokens,lm_head,q_proj", "dropout": 0.1}),
    ],
)
def test_peft_loads_the_adapter(tmp_path, architecture, settings):
    model, out = make_model(tmp_path / "model", architecture), tmp_path / "out"
    finetune(model, ROWS, out, steps=3, lr=0.01, **settings, **QUIET)
    assert_same_logits(load(model, out), LLM(model, kv="f32", adapters={"a": out}), "a")


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_full_fine_tuning_follows_pytorch_and_transformers_loads_it(tmp_path, architecture):
    model, out = make_model(tmp_path / "model", architecture), tmp_path / "out"
    settings = {"schedule": "linear", "warmup": 0, "weight_decay": 0.1}
    finetune(model, ROWS, out, full=True, steps=5, lr=3e-3, shuffle=False, **settings, **QUIET)
    assert losses(out) == pytest.approx(list(train(load(model), model, 5, **settings)), rel=1e-4)
    assert_same_logits(load(out), LLM(out, kv="f32"))
    assert padded(out, ROWS)["input_ids"].equal(padded(model, ROWS)["input_ids"])
