"""What a dry run shows, counts and refuses."""

import pytest

from budwood.errors import BudwoodError, FormatError, InvalidArgumentError
from budwood.training import preview_data
from budwood.training.data import corpus
from support.tiny_models import CHAT_TEMPLATE, make_model

END = "<|im_end|>"
LONG, SHORT = {"prompt": "x" * 100, "completion": "y"}, {"prompt": "x", "completion": "y"}


def test_rows_are_counted_and_one_is_shown(model):
    rows = [LONG, SHORT, SHORT | {"completion": "\x1b[31m" + "y" * 50}, SHORT | {"completion": " "}]
    preview = preview_data(model, rows, max_length=32, epochs=3, batch_size=1)
    survey = preview.train
    assert (survey.rows, survey.cut, survey.too_long, survey.empty, preview.steps) == (4, 1, 1, 1, 6)
    assert preview.pieces == [
        (f"<|im_start|>user\nx{END}\n<|im_start|>assistant\n", False),
        (f"y{END}", True),
    ]
    assert f"⟦y{END}⟧" in str(preview)
    assert "1 cut to 32 tokens, 2 skipped" in str(preview)
    assert "\x1b" not in str(preview_data(model, rows[2:]))


def test_no_row_left_is_an_error_even_beyond_the_sample(model, monkeypatch):
    monkeypatch.setattr(corpus, "SURVEY_ROWS", 3)
    with pytest.raises(FormatError, match=r"no row .* 20 skipped .* raise --max-length"):
        preview_data(model, [LONG] * 20, max_length=32)
    assert preview_data(model, [LONG] * 19 + [SHORT], max_length=32).place.endswith("index 19")


def test_a_limit_beyond_the_context_is_refused(model):
    with pytest.raises(InvalidArgumentError, match="at most 1,024"):
        preview_data(model, [SHORT], max_length=2000)


def test_a_row_that_the_template_refuses_is_found_beyond_the_sample(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "SURVEY_ROWS", 1)
    strict = "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}"
    model = make_model(tmp_path, chat_template=strict + CHAT_TEMPLATE)
    with pytest.raises(BudwoodError, match=r"index 9: .*No system role"):
        preview_data(model, [SHORT] * 9 + [SHORT | {"system": "S"}])
