"""Tools for tests, a reply read in pieces, and tiny models that say what a test wants."""

import itertools

from tokenizers import Tokenizer

from budwood.chat.replies.formats import find_format
from budwood.chat.replies.parser import ReplyParser
from budwood.chat.replies.reply import Reply
from budwood.chat.thoughts import open_thought
from budwood.chat.tools import normalize_tools
from support.tiny_models import CHAT_TEMPLATE, END_ID, VOCAB_SIZE, make_model


def tool(name, required=None, **properties):
    required = list(properties) if required is None else required
    parameters = {"type": "object", "properties": properties, "required": required}
    return {
        "type": "function",
        "function": {"name": name, "description": f"Runs {name}.", "parameters": parameters},
    }


# Bounded, so that even a random model ends its calls.
WEATHER = tool("weather", ["city"], city={"type": "string", "maxLength": 6}, unit={"enum": ["c", "f"]})
CLOCK = tool("clock")


# Thinks if it likes, unless it is told to or not to.
THINKING_TEMPLATE = CHAT_TEMPLATE + (
    "{% if add_generation_prompt and enable_thinking is defined %}"
    "{{ '<think>\\n' if enable_thinking else '<think>\\n\\n</think>\\n\\n' }}{% endif %}"
)


def make_chat_model(folder, special=(), template=CHAT_TEMPLATE):
    """A random model with room for long prompts, whose vocabulary has these special tokens too."""
    size = VOCAB_SIZE + len(special)
    make_model(folder, chat_template=template, vocab_size=size, max_position_embeddings=8192)
    backend = Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_special_tokens(list(special))
    backend.save(str(folder / "tokenizer.json"))
    return folder


class Script:
    """A logits processor that favours `reply`, a text or a function of the prompt. Grammars overrule it."""

    def __init__(self, tokenizer, reply=""):
        self.tokenizer, self.reply, self.prompt = tokenizer, reply, ""
        self._expected = None

    def __call__(self, tokens, logits):
        if self._expected is None or tokens[:-1] != self._expected:
            self.prompt = self.tokenizer.decode(tokens, skip_special=False)
            text = self.reply(self.prompt) if callable(self.reply) else self.reply
            self._rest = self.tokenizer.encode(text, False)
        elif self._rest[:1] == tokens[-1:]:
            self._rest = self._rest[1:]
        self._expected = tokens
        logits[self._rest[0] if self._rest else END_ID] += 1000


def streamed(text, cuts, format, tools=None, prompt=""):
    parser = ReplyParser(find_format(format), normalize_tools(tools), open_thought(prompt))
    pieces = [
        parser.feed(text[start:end]) for start, end in itertools.pairwise([0, *sorted(cuts), len(text)])
    ]
    return Reply.join([*pieces, parser.feed("", last=True)])


OSLO = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
FULL_REPLY = (
    f'<think>Cold?</think>Let me see.\n{OSLO}\n<tool_call>{{"name": "clock", "arguments": {{}}}}</tool_call>'
)
