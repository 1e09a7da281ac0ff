"""Tools for tests, and a reply read in pieces."""

import itertools

from budwood.chat.replies.formats import find_format
from budwood.chat.replies.parser import ReplyParser
from budwood.chat.replies.reply import Reply
from budwood.chat.thoughts import open_thought
from budwood.chat.tools import normalize_tools


def tool(name, required=None, **properties):
    required = list(properties) if required is None else required
    parameters = {"type": "object", "properties": properties, "required": required}
    return {"type": "function", "function": {"name": name, "description": f"Runs {name}.", "parameters": parameters}}


# Bounded, so that even a random model ends its calls.
WEATHER = tool("weather", ["city"], city={"type": "string", "maxLength": 6}, unit={"enum": ["c", "f"]})
CLOCK = tool("clock")


def streamed(text, cuts, format, tools=None, prompt=""):
    parser, reply = ReplyParser(find_format(format), normalize_tools(tools), open_thought(prompt)), Reply()
    for start, end in itertools.pairwise([0, *sorted(cuts), len(text)]):
        reply.add(parser.feed(text[start:end]))
    reply.add(parser.feed("", last=True))
    return reply
