"""A job with the options that version 0.2.0 added is resumed by every later one."""

import json
from pathlib import Path

from budwood.generation import GenerateConfig
from budwood.server import run_batch

GOLDEN = Path(__file__).parent / "golden"
MODEL = Path(__file__).parents[2] / "release" / "0.1.0" / "model"


def run(output):
    options = {"system": "Sort.", "prompt_template": "Is {text} ripe?", "chat_template_kwargs": {"a": 1}}
    config = GenerateConfig(choices=["yes", "no"], min_tokens=1)
    return run_batch(MODEL, GOLDEN / "rows.csv", output, config, keep=["label"], compute="fast", **options)


def test_a_job_on_a_table_resumes(tmp_path):
    stored, output = (GOLDEN / "answers.jsonl").read_text(), tmp_path / "answers.jsonl"
    output.write_text(stored[: len(stored) // 2])
    assert run(output).resumed == 1
    for new, old in zip(output.read_text().splitlines(), stored.splitlines(), strict=True):
        assert json.loads(new).items() >= json.loads(old).items()
