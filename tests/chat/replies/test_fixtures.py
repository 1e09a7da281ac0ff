"""canitoolcall's replies of real models, each with its right parse."""

import json
from importlib.util import find_spec
from pathlib import Path

import pytest

import budwood as bw
from support.replies import streamed

pytestmark = pytest.mark.compare

FAMILIES = {
    "qwen3-hermes": "hermes",
    "qwen3-xml": "qwen3_xml",
    "llama": "llama3",
    "mistral": "mistral",
    "gemma4": "gemma4",
}
# Two other fixtures keep the space between text and a call in this format.
DIFFERS_IN_SPACE = ["gemma4/vllm-text-before-call"]


def fixtures(family):
    folder = Path(find_spec("canitoolcall").origin).parent / "_data" / "fixtures" / family
    return [
        json.loads(line) for path in sorted(folder.glob("*.jsonl")) for line in path.open(encoding="utf-8")
    ]


@pytest.mark.parametrize(("family", "format"), FAMILIES.items())
def test_every_fixture_whole_and_streamed(family, format):
    assert len(fixtures(family)) > 30
    for fixture in fixtures(family):
        name, text = fixture["id"], fixture["raw_output"]
        options = {
            "format": format,
            "tools": fixture["tools"],
            "prompt": fixture.get("generation_prompt") or "",
        }
        reply = bw.parse_reply(text, **options)
        assert streamed(text, range(len(text)), **options) == reply, name
        if not (expected := fixture.get("expected")):
            assert "no_tool_calls" in fixture["expected_error"]["accept"]
            assert reply.tool_calls == [], name
            continue
        content = reply.content.strip() if name in DIFFERS_IN_SPACE else reply.content
        assert (content, reply.reasoning) == (expected["content"], expected["reasoning_content"]), name
        calls = [vars(call) for call in reply.tool_calls]
        assert json.dumps(calls, sort_keys=True) == json.dumps(expected["tool_calls"], sort_keys=True), name
