"""The file in which a tuned model keeps how it was prompted."""

import json
from pathlib import Path

import pytest

from budwood.chat.prompt_format import PromptFormat
from budwood.errors import FormatError, UnsupportedError

GOLDEN = Path(__file__).parent / "golden" / "budwood_prompt.json"


def test_version_1_opens_whole_and_is_written_alike(tmp_path):
    format = PromptFormat.load(GOLDEN.parent)
    assert format.apply([{"role": "user", "content": "Hi"}]) == [
        {"role": "system", "content": "You route tickets."},
        {"role": "user", "content": "Route this: Hi"},
    ]
    format.save(tmp_path)
    assert json.loads((tmp_path / GOLDEN.name).read_text()) == json.loads(GOLDEN.read_text())


@pytest.mark.parametrize("change", [{"version": 2}, {"chat_template": "no"}, {"system": 1}, {"columns": []}])
def test_another_version_or_a_wrong_value_is_refused(tmp_path, change):
    (tmp_path / GOLDEN.name).write_text(json.dumps(json.loads(GOLDEN.read_text()) | change))
    with pytest.raises((FormatError, UnsupportedError), match=next(iter(change))):
        PromptFormat.load(tmp_path)
