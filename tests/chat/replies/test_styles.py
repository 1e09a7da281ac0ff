"""Real templates: each one's format is recognised, and the calls that it prints are read and allowed."""

import json
from importlib.util import find_spec
from pathlib import Path

import pytest

import budwood as bw
from budwood.chat.replies.style import reply_style
from support.replies import Script, make_chat_model, tool

USER = [{"role": "user", "content": "Hi"}]
TOOLS = [
    tool(
        "plan",
        city={"type": "string"},
        days={"type": "integer"},
        extras={"type": "object", "properties": {"fast": {"type": "boolean"}}},
        stops={"type": "array", "items": {"type": "string"}},
        wet={"type": "boolean"},
    )
]
CALL = bw.ToolCall(
    "plan", {"city": "75 é", "days": 3, "extras": {"fast": True}, "stops": ["a", "b"], "wet": False}
)
REAL = {
    "hermes": ["qwen2_5", "qwen3", "qwen3_instruct_2507", "qwen3_thinking_2507"],
    "qwen3_xml": ["qwen3_coder", "qwen3_5_think", "qwen3_5_nothink", "qwen3_8", "nemotron_3_nano"],
    "llama3": ["llama3_1", "llama3_2"],
    "mistral": ["mistral_large_4", "mistral_medium_3_5"],
    "gemma4": ["gemma4", "gemma4_v9"],
    "lfm2": ["lfm2", "lfm2_2_5", "lfm2_2_5_v3"],
    "smollm2": ["smollm2", "gemma3", "phi4"],
}


def template(name):
    return (Path(find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja").read_text()


@pytest.mark.compare
@pytest.mark.parametrize(("format", "name"), [(format, name) for format in REAL for name in REAL[format]])
def test_the_call_that_a_template_prints_passes_the_grammar_and_the_parser(tmp_path, format, name):
    style = reply_style(template(name), None, None)
    assert style.format.name == format
    llm = bw.LLM(make_chat_model(tmp_path, style.format.marks[:2] * (format != "qwen3_xml"), template(name)))
    turn = bw.Reply(tool_calls=[CALL]).to_message()
    whole = llm.tokenizer.render_chat([*USER, turn], False, tools=TOOLS, tool_turns=True)
    printed = whole[whole.rindex('{"name": "plan"' if format == "llama3" else style.format.openers[0]) :]
    out = llm.chat(
        USER,
        tools=TOOLS,
        parallel_tool_calls=False,
        reasoning_effort="none",
        logits_processors=[Script(llm.tokenizer, printed)],
        max_tokens=400,
    )
    assert (out.content, out.tool_calls, out.finish_reason) == (None, [CALL], "stop")
    assert printed.startswith(out.text.split("</think>")[-1].lstrip())
    result = {"role": "tool", "content": "SUNNY", "tool_call_id": "call_1"}
    assert "SUNNY" in llm.tokenizer.decode(llm.encode_chat([*USER, turn, result], tools=TOOLS))


@pytest.mark.compare
def test_an_unknown_format_is_refused_until_it_is_named(tmp_path):
    folder = make_chat_model(tmp_path, template=template("glm4moe"))
    with pytest.raises(bw.errors.InvalidArgumentError, match="reply format"):
        bw.LLM(folder).chat(USER, tools=TOOLS)
    assert bw.LLM(folder, reply_format="hermes").encode_chat(USER, tools=TOOLS)


@pytest.mark.compare
@pytest.mark.parametrize(
    ("name", "format"),
    [
        ("qwen3", "hermes"),
        ("qwen3_5", "qwen3_xml"),
        ("llama3", "llama3"),
        ("lfm2_2_5", "lfm2"),
        ("gemma4", "gemma4"),
    ],
)
def test_a_response_template_goes_before_the_chat_template(name, format):
    described = getattr(pytest.importorskip("trl.chat_template_utils"), f"{name}_template")
    assert reply_style("[TOOL_CALLS]", json.dumps(described), None).format.name == format


def test_a_response_template_may_bring_its_own_marks(tmp_path):
    settings = make_chat_model(tmp_path) / "tokenizer_config.json"
    fields = {
        "thinking": {"open": "<hm>", "close": "</hm>"},
        "tool_calls": {"open": "<run>", "close": "</run>", "content": "json", "repeats": True},
    }
    settings.write_text(
        json.dumps(json.loads(settings.read_text()) | {"response_template": {"fields": fields}})
    )
    llm = bw.LLM(tmp_path)
    script = Script(llm.tokenizer, f"<hm>Well.</hm><run>{json.dumps(vars(CALL), ensure_ascii=False)}</run>")
    out = llm.chat(USER, tools=TOOLS, logits_processors=[script])
    assert (out.reasoning, out.content, out.tool_calls) == ("Well.", None, [CALL])
