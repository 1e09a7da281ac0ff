"""Under each template that TRL ships, a reply is trained after the prompt that transformers builds."""

import importlib.util
import json
import random
import re
from datetime import datetime
from pathlib import Path

import pytest
from tokenizers import AddedToken, Tokenizer as Backend

from budwood.chat.loss_masks import Renderer
from budwood.chat.tool_turns import with_tool_turns
from budwood.errors import InvalidArgumentError
from budwood.models import Tokenizer
from budwood.training.data.layouts import ExampleParser
from support.loss_masks import replies, spell
from support.tiny_models import make_tokenizer

pytestmark = pytest.mark.compare
transformers = pytest.importorskip("transformers")

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
TEMPLATES = [path for path in sorted(FOLDER.glob("*.jinja")) if "_training" not in path.name]
# These read only lists of parts, which their processors make of a message's text.
FOR_IMAGES = ("idefics", "llava", "smolvlm")
TURN_ENDS = re.compile(r"<[|｜][^<>\s]*(?i:end|eo[tms]|return|call\|)[^<>\s]*>|<end_of_turn>|<turn\|>")
WORDS = ["the", "pear", "    def f():", "\n", "果", "é", '"quoted"', "7", "an", " on"]
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "look_up",
            "description": "Find",
            "parameters": {
                "type": "object",
                "properties": {"word": {"type": "string", "description": "A word"}},
                "required": ["word"],
            },
        },
    }
]


def tokenizers(folder, template):
    """Ours and transformers', over a vocabulary in which line feeds merge with spaces."""
    source = template.read_text()
    make_tokenizer(folder, "bytes", source)
    described = json.loads((folder / "tokenizer.json").read_text())
    for left, right in (("Ċ", "Ġ"), ("Ċ", "Ċ"), ("ĊĠ", "Ġ")):
        described["model"]["vocab"][left + right] = len(described["model"]["vocab"])
        described["model"]["merges"].append([left, right])
    backend = Backend.from_str(json.dumps(described))
    ends = {
        token for token in TURN_ENDS.findall(source) if not re.search("header|tool|think|text|content", token)
    }
    backend.add_special_tokens([AddedToken(token, special=True) for token in sorted(ends)])
    backend.save(str(folder / "tokenizer.json"))
    return Tokenizer(folder).with_templates(now=datetime.now()), transformers.AutoTokenizer.from_pretrained(
        folder
    )


def conversation(rng):
    def text(mark):
        return "".join(rng.choices(WORDS, k=rng.randint(0, 2))) + f"{mark}x{rng.randrange(10**6)}"

    messages = [{"role": "system", "content": text("S")}] * rng.randrange(2)
    uses_tools = rng.random() < 0.4
    for turn in range(rng.randint(1, 3)):
        messages.append({"role": "user", "content": text("U")})
        if uses_tools and not turn:
            call = {
                "id": "abcdefghi",
                "type": "function",
                "function": {"name": "look_up", "arguments": {"word": "fig"}},
            }
            messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
            messages.append(
                {"role": "tool", "content": text("RESULT"), "tool_call_id": "abcdefghi", "name": "look_up"}
            )
        messages.append({"role": "assistant", "content": text("A")})
    return {"messages": messages, "tools": TOOLS if uses_tools else None}


@pytest.mark.parametrize(
    "template", [t for t in TEMPLATES if not t.name.startswith(FOR_IMAGES)], ids=lambda path: path.stem
)
def test_each_reply_follows_its_generation_prompt(tmp_path, template):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    ours, theirs = tokenizers(tmp_path, template)
    rng, checked = random.Random(template.name), 0
    for _ in range(8):
        row = conversation(rng)
        variables = rng.choice([{}, {"enable_thinking": False}])
        turns = [index for index, message in enumerate(row["messages"]) if message["role"] == "assistant"]
        style = ours.templates.style()
        try:
            whole = with_tool_turns(row["messages"], row["tools"], style)
            theirs.apply_chat_template(whole, tools=row["tools"], tokenize=False, **variables)
        except Exception:  # this template has no place for a system prompt or tools
            with pytest.raises(InvalidArgumentError):
                Renderer(ours, 10_000)(ExampleParser()(row | {"chat_template_kwargs": variables}))
            continue
        encoding = Renderer(ours, 10_000)(ExampleParser()(row | {"chat_template_kwargs": variables}))
        trained = [reply for sequence in encoding.sequences for reply in replies(sequence)]
        for index, (before, reply) in zip(turns, trained, strict=True):
            prompt = theirs.apply_chat_template(
                with_tool_turns(row["messages"][:index], row["tools"], style),
                tools=row["tools"],
                add_generation_prompt=True,
                return_dict=False,
                **variables,
            )
            assert before == prompt
            message, text = row["messages"][index], spell(ours, reply[:-1])
            assert reply[-1] in ours.stop_token_ids
            assert not re.search(r"(RESULT|U|S)x\d", text)
            if message["content"]:
                # Before the reply there may be only the marks that the template puts between the two.
                assert text.strip().endswith(message["content"].strip())
                assert len(text) - len(message["content"]) < 40
                assert "<think>" not in text
            else:
                assert "look_up" in text or "a tool call" in encoding.omitted
            checked += 1
    assert checked
