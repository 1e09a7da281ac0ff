import pytest

from budwood.errors import InvalidArgumentError, OverwriteError
from budwood.models import CausalLM
from budwood.training import evaluate, finetune, preview_data
from support.tiny_models import VOCAB_SIZE, make_adapter, make_model
from support.training_runs import QUIET, make_rows

ROWS = make_rows(8)
ON_DATA = {"objective": "distill", "on_policy": False, "progress": False}


@pytest.mark.parametrize(
    "settings", [{"max_tokens": 8}, {"on_policy": False, "beta": 0}, {"on_policy": False, "beta": 0.5}]
)
def test_the_student_nears_the_teacher(model, teacher, tmp_path, settings):
    settings = settings | {"objective": "distill", "teacher": teacher}
    result = finetune(model, ROWS, tmp_path, valid=ROWS, steps=30, lr=0.01, **settings, **QUIET)
    assert result.valid_loss < 0.85 * evaluate(model, ROWS, progress=False, **settings).loss


def test_a_teacher_may_be_an_adapter_or_quantised(model, tmp_path):
    adapter = make_adapter(tmp_path / "adapter", model, targets=["q_proj", "lm_head"])
    assert evaluate(adapter, ROWS, teacher=adapter, **ON_DATA).loss == 0
    apart = evaluate(model, ROWS, teacher=adapter, **ON_DATA).loss
    assert 0 < evaluate(model, ROWS, teacher=model, teacher_weights="int8", **ON_DATA).loss < apart / 10


def test_a_padded_vocabulary_is_cut(model, tmp_path):
    wide = make_model(tmp_path / "wide", vocab_size=VOCAB_SIZE + 24)
    for number, (student, teacher) in enumerate([(model, wide), (wide, model)]):
        result = finetune(student, ROWS, tmp_path / str(number), teacher=teacher, steps=1, **ON_DATA | QUIET)
        assert result.metrics[0]["grad_norm"] > 0


def test_another_tokenizer_is_refused(model, tmp_path):
    other = make_model(tmp_path / "other", tokenizer="sentencepiece")
    with pytest.raises(InvalidArgumentError, match="another tokenizer"):
        preview_data(model, ROWS, objective="distill", teacher=other)


def test_the_teacher_is_not_written_over(model, teacher):
    with pytest.raises(OverwriteError, match="would change the input"):
        finetune(model, ROWS, teacher, teacher=teacher, overwrite=True, **ON_DATA)


def test_only_a_chunk_of_logits_is_made_at_a_time(model, teacher, tmp_path, monkeypatch):
    logits, heights = CausalLM.logits, []
    monkeypatch.setattr(
        CausalLM, "logits", lambda self, x, batch: heights.append(len(x)) or logits(self, x, batch)
    )
    monkeypatch.setattr("budwood.training.objectives.policy.LOGIT_CHUNK_BYTES", 5 * 4 * VOCAB_SIZE)
    finetune(model, ROWS, tmp_path, teacher=teacher, steps=1, **ON_DATA | QUIET)
    assert max(heights) == 5
