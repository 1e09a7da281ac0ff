import math

import pytest

from budwood.errors import FormatError
from budwood.models import CausalLM
from budwood.training import evaluate, finetune, preview_data
from support.objective_runs import make_pairs
from support.tiny_models import make_adapter
from support.training_runs import QUIET

DPO = QUIET | {"objective": "dpo"}
ASK = {"role": "user", "content": "Shout fig"}
YES, NO = ({"role": "assistant", "content": text} for text in ("FIG", "fig"))


def pieces(model, row, **settings):
    return preview_data(model, [row], objective="dpo", **settings).pieces


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [ASK], "chosen": [YES], "rejected": [NO]},
        {"prompt": [ASK], "chosen": "FIG", "rejected": "fig"},
        {"chosen": [ASK, YES], "rejected": [ASK, NO]},
        {"prompt": "Shout fig", "chosen": [ASK, YES], "rejected": [ASK, NO]},
    ],
)
def test_every_way_to_write_a_pair_gives_the_same_tokens(model, row):
    expected = pieces(
        model,
        {"q": "Shout fig", "a": "FIG", "b": "fig"},
        prompt_column="q",
        chosen_column="a",
        rejected_column="b",
    )
    assert pieces(model, row) == expected
    assert [text[:3] for text, has_loss in expected if has_loss] == ["FIG", "fig"]


def test_plain_texts_share_their_prompt(model):
    found = pieces(model, {"chosen": "Q: 1+1? A:2", "rejected": "Q: 1+1? A:3"})
    assert [text for text, _ in found[1::3]] == ["Q: 1+1? A:"] * 2
    assert [text[0] for text, has_loss in found if has_loss] == ["2", "3"]


@pytest.mark.parametrize(
    "row",
    [
        {"chosen": [YES], "rejected": [NO]},
        {"chosen": [ASK, YES], "rejected": [ASK | {"content": "Other"}, NO]},
        {"chosen": [ASK], "rejected": [ASK]},
        {"prompt": "a", "chosen": "b"},
        {"prompt": "a", "chosen": "b", "rejected": None},
    ],
)
def test_a_row_that_is_no_pair_is_named(model, row):
    with pytest.raises(FormatError, match=r"index 0: .*rejected"):
        pieces(model, row)


def test_equal_replies_are_skipped_and_counted(model):
    rows = [
        *make_pairs(3),
        {"prompt": "a", "chosen": "b", "rejected": "b"},
        {"prompt": "a", "chosen": "b", "rejected": ""},
    ]
    assert "1 skipped (1 with equal replies)" in str(preview_data(model, rows, objective="dpo"))
    result = evaluate(model, rows, objective="dpo", progress=False)
    assert (result.rows, result.skipped) == (4, 1)


@pytest.mark.parametrize("start", [False, True])
def test_it_starts_at_its_reference_and_learns(model, tmp_path, start):
    adapter = make_adapter(tmp_path / "start", model) if start else None
    rows = make_pairs(8)
    result = finetune(model, rows, tmp_path / "out", valid=rows, adapter=adapter, steps=12, lr=0.01, **DPO)
    assert result.metrics[0]["loss"] == pytest.approx(math.log(2), abs=1e-7)
    assert result.metrics[0]["rewards/margins"] == 0
    assert result.metrics[-1]["valid_reward_accuracy"] == 1
    again = evaluate(result.path, rows, objective="dpo", reference=adapter, progress=False)
    assert again.loss == pytest.approx(result.valid_loss, abs=1e-4)


@pytest.mark.parametrize("full", [False, True])
def test_the_reference_and_each_prompt_are_computed_once(model, tmp_path, monkeypatch, full):
    hidden, passes = CausalLM.hidden, []
    monkeypatch.setattr(
        CausalLM, "hidden", lambda self, batch: passes.append(len(batch)) or hidden(self, batch)
    )
    monkeypatch.setattr("budwood.training.objectives.policy.load_model", None)
    rows = [{"prompt": "1234567890" * 5, "chosen": "a", "rejected": "b"}]
    result = finetune(model, rows, tmp_path, steps=5, full=full, **DPO)
    assert len(passes) == 1 + 5 + 1  # the reference, the steps, and the check of the last update
    assert max(passes) <= result.metrics[0]["tokens"] / 2 + 2
