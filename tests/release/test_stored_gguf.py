"""A GGUF file that a release exported opens whole."""

from pathlib import Path

import pytest

import budwood as bw
from release import surface
from support.conversions import logits, relative_error


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parent.glob("*/tuned.gguf")), ids=lambda p: p.parent.name
)
def test_it_has_the_weights_and_prompts_of_its_source(path, tmp_path, monkeypatch):
    """It is 0.1.0's model and adapter in f16, with a system prompt and a prompt template."""
    monkeypatch.setenv("HF_ASSETS_CACHE", str(tmp_path))
    source = path.parents[1] / "0.1.0"
    assert relative_error(logits(path), logits(source / "model", source / "adapter")) < 2e-3
    original = bw.LLM(source / "model", system="Be a gardener.", prompt_template="Briefly: {text}")
    assert bw.LLM(path).tokenizer.encode_chat(surface.HELLO) == original.tokenizer.encode_chat(surface.HELLO)
    assert bw.LLM(path, system="", prompt_template="").tokenizer.render_chat(surface.HELLO) == bw.LLM(
        source / "model"
    ).tokenizer.render_chat(surface.HELLO)
