import json
import math

import numpy as np
import pytest

from budwood.errors import RewardError
from budwood.models import CausalLM
from budwood.training import finetune
from budwood.training.artifacts.checkpoint import Checkpoint
from support.families import TEXT_MODELS, make_family
from support.rewards import even_share
from support.tiny_models import CONFIGS, make_model
from support.training_runs import QUIET, adapter_bytes, adapter_tensors, make_rows

GRPO = QUIET | {"objective": "grpo", "reward": even_share, "max_tokens": 6, "lr": 0.01}
GAP = "sampling/sampling_logp_difference/max"
ROWS = make_rows(8)


def test_it_learns_what_is_rewarded(model, tmp_path):
    result = finetune(model, ROWS, tmp_path, steps=40, **GRPO | {"lr": 0.02})
    rewards = [record["reward"] for record in result.metrics]
    assert np.mean(rewards[:3]) < 0.65
    assert np.mean(rewards[-5:]) > 0.85
    samples = list(map(json.loads, (tmp_path / "samples.jsonl").read_text().splitlines()))
    assert [sample["step"] for sample in samples] == [step for step in range(1, 41) for _ in range(8)]
    assert samples[0].keys() >= {"row", "prompt", "completion", "reward", "advantage"}


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("llama", {}),
        ("llama", {"weights": "int4", "temperature": 0.7}),
        ("llama", {"dora": True, "target_modules": "all-linear,lm_head,embed_tokens"}),
        ("llama", {"full": True, "lr": 1e-3}),
        ("gpt2", {}),
        ("qwen3", {"checkpointing": True}),
    ],
)
def test_the_sampler_and_the_trainer_agree_to_the_bit(tmp_path, architecture, settings):
    model = make_model(tmp_path / "model", architecture, generation={"do_sample": True, "top_k": 1})
    result = finetune(model, ROWS, tmp_path / "out", steps=3, **GRPO | settings | {"max_tokens": 20})
    assert [record[GAP] for record in result.metrics] == [0, 0, 0]


@pytest.mark.parametrize("family", [name for name in TEXT_MODELS if name not in CONFIGS])
def test_they_agree_in_every_family(tmp_path, family):
    make_family(tmp_path / "model", family)
    result = finetune(tmp_path / "model", ROWS, tmp_path / "out", steps=2, batch_size=1, **GRPO)
    assert [record[GAP] for record in result.metrics] == [0, 0]


def test_they_agree_across_partitions_of_keys_and_under_a_window(tmp_path):
    model = make_model(tmp_path / "model", "mistral", max_position_embeddings=1024, sliding_window=300)
    rows = [{"prompt": "1234567890" * count} for count in (23, 58)]
    result = finetune(model, rows, tmp_path / "out", steps=2, **GRPO | {"max_tokens": 30})
    assert [record[GAP] for record in result.metrics] == [0, 0]


def test_the_gap_shows_a_rounded_cache(model, tmp_path):
    assert 0 < finetune(model, ROWS, tmp_path, steps=1, kv="f16", **GRPO).metrics[0][GAP] < 0.05


def test_a_group_without_variance_costs_no_backward_pass(model, tmp_path, monkeypatch):
    hidden = CausalLM.hidden

    def only_sampling(self, batch, cache=None):
        assert cache is not None
        return hidden(self, batch, cache)

    monkeypatch.setattr(CausalLM, "hidden", only_sampling)
    constant = {"reward": lambda completions: [0.1] * len(completions)}
    result = finetune(model, ROWS, tmp_path, steps=2, **GRPO | constant)
    assert [(r["loss"], r["grad_norm"], r["frac_reward_zero_std"]) for r in result.metrics] == [(0, 0, 1)] * 2
    assert not any(x.any() for name, x in adapter_tensors(tmp_path).items() if "lora_B" in name)


def test_steps_without_a_gradient_resume_alike(model, tmp_path):
    def fitful(completion_ids, trainer_state):
        return even_share(completion_ids) if trainer_state.global_step != 1 else [0] * len(completion_ids)

    settings = GRPO | {"reward": fitful, "steps": 4}
    finetune(model, ROWS, tmp_path / "a", **settings)
    finetune(model, ROWS, tmp_path / "b", stop_after=2, **settings)
    finetune(model, ROWS, tmp_path / "b", resume=True, **settings)
    assert adapter_bytes(tmp_path / "a") == adapter_bytes(tmp_path / "b")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda: 1 / 0, "raised ZeroDivisionError"),
        (lambda: [math.nan] * 8, "gave nan, which is not a finite number"),
        (lambda: [-math.inf] * 8, "gave -inf"),
        (lambda: ["1"] * 8, "gave '1'"),
        (lambda: [1.0], "a list of 8 numbers"),
        (lambda: None, "a list of 8 numbers"),
    ],
)
def test_a_faulty_reward_names_its_row_and_leaves_the_checkpoint(model, tmp_path, fault, message):
    rows = [row | {"number": number} for number, row in enumerate(ROWS)]
    broken = {5}

    def reward(completion_ids, number):
        return fault() if number[0] in broken else even_share(completion_ids)

    settings = GRPO | {"reward": reward, "steps": 4, "batch_size": 2, "shuffle": False}
    with pytest.raises(RewardError, match=f"index 5: the reward reward .*{message}.*step 2 is intact"):
        finetune(model, rows, tmp_path / "a", **settings)
    assert Checkpoint(tmp_path / "a" / "checkpoint.safetensors").state.step == 2
    broken.clear()
    finetune(model, rows, tmp_path / "a", resume=True, **settings)
    assert adapter_bytes(tmp_path / "a") == adapter_bytes(
        finetune(model, rows, tmp_path / "b", **settings).path
    )


@pytest.mark.parametrize("prompt", ["Shout", [{"role": "user", "content": "Shout"}]])
def test_rewards_are_called_as_trl_calls_them(model, tmp_path, prompt):
    calls = []

    def first(prompts, completions, log_metric, log_extra, **columns):
        calls.append((prompts, completions, columns))
        log_metric("mine", 3)
        log_extra("note", ["x", "y"])
        return np.array([1, 0][: len(prompts)])

    async def second(prompts):
        return [None, 2.0][: len(prompts)]

    settings = GRPO | {"reward": [first, second], "reward_weights": [1, 2], "num_generations": 2}
    (record,) = finetune(model, [{"prompt": prompt, "truth": 4}], tmp_path, steps=1, **settings).metrics
    prompts, completions, columns = calls[0]
    assert (prompts, columns["truth"], len(columns["completion_ids"])) == ([prompt] * 2, [4, 4], 2)
    samples = list(map(json.loads, (tmp_path / "samples.jsonl").read_text().splitlines()))
    texts = [sample["completion"] for sample in samples]
    assert completions == (
        texts if prompt == "Shout" else [[{"role": "assistant", "content": t}] for t in texts]
    )
    assert [(sample["reward"], sample["note"]) for sample in samples] == [(1, "x"), (4, "y")]
    assert (record["reward"], record["rewards/second/mean"], record["mine"]) == (2.5, 2, 3)
