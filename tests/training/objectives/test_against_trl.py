"""Each objective's loss, gradients and metrics on a fixed batch, against TRL's trainers."""

import pytest

from budwood.models.replacing import share_weights
from budwood.training import finetune
from budwood.training.objectives import Objective
from budwood.training.objectives.rollouts import OnPolicy
from support.objective_runs import make_pairs
from support.rewards import even_share
from support.tiny_models import make_adapter
from support.training_runs import QUIET, assert_tensors_close, first_gradients, make_rows

pytestmark = pytest.mark.compare
torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")

ONE_STEP = QUIET | {"steps": 1, "clip": 0, "shuffle": False, "chat_template": False}


@pytest.fixture(scope="module")
def adapter(model, tmp_path_factory):
    return make_adapter(tmp_path_factory.mktemp("adapter"), model)


@pytest.fixture
def samples(monkeypatch):
    """What Budwood sampled in its first step, for TRL to be given too."""
    sample, groups = OnPolicy.sample, []
    monkeypatch.setattr(OnPolicy, "sample", lambda *given: groups.append(sample(*given)) or groups[-1])
    return lambda: [each for group in groups[0] for each in group]


def load(model):
    return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)


def make_trainer(kind, model, adapter, rows, tmp_path, settings, **arguments):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.pad_token = tokenizer.eos_token
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
    trainer = getattr(trl, f"{kind}Trainer")(
        model=peft.PeftModel.from_pretrained(load(model), adapter, is_trainable=True),
        args=getattr(trl, f"{kind}Config")(output_dir=str(tmp_path / "trl"), **plain, **settings),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer,
        **arguments,
    )
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    if "ref" in trainer.model.peft_config:  # the base is the reference, so that it is not the policy
        trainer.model.delete_adapter("ref")
        trainer.model.set_adapter("default")
    return trainer


def assert_same(result, trainer, inputs, metrics):
    loss = trainer.compute_loss(trainer.model, inputs)
    loss.backward()
    record = result.metrics[0]
    assert record["loss"] == pytest.approx(loss.item(), rel=1e-5, abs=1e-5)
    expected = {
        name.removeprefix("base_model.model.")
        .replace(".lora_", ".lora.lora_")
        .removesuffix(".default.weight"): x.grad.numpy()
        for name, x in trainer.model.named_parameters()
        if x.grad is not None
    }
    assert_tensors_close(first_gradients(result.path), expected, 1e-4)
    for name in metrics:
        assert record[name] == pytest.approx(trainer._metrics["train"][name][-1], abs=1e-4), name


def padded(lists, side):
    rows = [torch.tensor(row) for row in lists]
    pad = torch.nn.utils.rnn.pad_sequence
    return pad(rows, True, padding_side=side), pad(
        [torch.ones_like(row) for row in rows], True, padding_side=side
    )


@pytest.mark.parametrize(
    ("loss_type", "sft_weight", "beta"), [("sigmoid", 0, None), ("ipo", 0, 0.3), ("sigmoid", 0.5, 0.2)]
)
def test_dpo(model, adapter, tmp_path, loss_type, sft_weight, beta):
    rows = [row | {"prompt": row["prompt"] + ":"} for row in make_pairs(4)]
    own = {"loss_type": loss_type, "sft_weight": sft_weight, "beta": beta, "reference": model}
    result = finetune(model, rows, tmp_path / "out", objective="dpo", adapter=adapter, **own, **ONE_STEP)
    settings = {"loss_type": [loss_type, "sft"], "loss_weights": [1, sft_weight]} | (
        {"beta": beta} if beta else {}
    )
    trainer = make_trainer("DPO", model, adapter, rows, tmp_path, settings)
    sides = [f"{kind}/{side}" for kind in ("rewards", "logps", "logits") for side in ("chosen", "rejected")]
    metrics = [*sides, "rewards/accuracies", "rewards/margins", "entropy", "mean_token_accuracy"]
    assert_same(result, trainer, trainer.data_collator(list(trainer.train_dataset)), metrics)


@pytest.mark.parametrize("settings", [{}, {"temperature": 0.05}, {"beta": 0.1, "temperature": 0.8}])
def test_grpo(model, adapter, tmp_path, samples, monkeypatch, settings):
    monkeypatch.setattr(Objective, "starting_model", lambda self: share_weights(self.model))
    rows = [{"prompt": row["prompt"]} for row in make_rows(4)]
    own = {"objective": "grpo", "reward": even_share, "max_tokens": 7, "adapter": adapter}
    result = finetune(model, rows, tmp_path / "out", **own, **settings, **ONE_STEP)
    settings = settings | {"per_device_train_batch_size": 32, "max_completion_length": 7}
    trainer = make_trainer("GRPO", model, adapter, rows, tmp_path, settings, reward_funcs=even_share)
    trainer._generate_single_turn = lambda *_, **__: ([each.token_ids for each in samples()], None, None)
    inputs = trainer._generate_and_score_completions([row for row in rows for _ in range(8)])
    metrics = [
        "reward",
        "reward_std",
        "frac_reward_zero_std",
        "rewards/even_share/mean",
        "rewards/even_share/std",
    ]
    metrics += ["completions/mean_length", "completions/max_length", "completions/clipped_ratio"]
    metrics += ["entropy"] * (result.metrics[0]["frac_reward_zero_std"] == 0) + ["kl"] * ("beta" in settings)
    assert_same(result, trainer, inputs, metrics)


@pytest.mark.parametrize("settings", [{}, {"beta": 0.0}, {"beta": 0.3, "temperature": 2.0}])
def test_distill(model, teacher, adapter, tmp_path, samples, settings):
    rows = [{"prompt": row["prompt"]} for row in make_rows(4)]
    own = {"objective": "distill", "teacher": teacher, "max_tokens": 7, "adapter": adapter}
    result = finetune(model, rows, tmp_path / "out", **own, **settings, **ONE_STEP)
    trainer = make_trainer(
        "Distillation", model, adapter, rows, tmp_path, settings, teacher_model=load(teacher)
    )
    inputs = {}
    inputs["prompt_ids"], inputs["prompt_mask"] = padded(
        [each.prompt_token_ids for each in samples()], "left"
    )
    inputs["completion_ids"], inputs["completion_mask"] = padded(
        [each.token_ids for each in samples()], "right"
    )
    assert_same(result, trainer, inputs, ["entropy"])
