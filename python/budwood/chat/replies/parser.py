"""Taking a reply apart, whole or as it is written."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from budwood.chat.replies.formats import CallFormat, find_format
from budwood.chat.replies.reply import Reply, ToolCall
from budwood.chat.replies.scanner import CutOffError, MalformedError, Reading, Scanner
from budwood.chat.thoughts import THOUGHT_MARKS, open_thought
from budwood.chat.tools import Tool, normalize_tools
from budwood.checks import refusal


def parse_reply(text: str, format: str = "hermes", tools: Any = None, prompt: str = "") -> Reply:
    """A model's reply as its reasoning, its content and its tool calls.

    A call with a slip that leaves no doubt is recovered. One that is cut off is dropped, and one that is
    malformed or ambiguous stays in the content.

    Args:
        text: The reply with its marks, even those that are special tokens, and without its end token.
        format: "hermes", "qwen3_xml", "llama3", "mistral", "gemma4", "lfm2" or "smollm2".
        tools: The tools that were offered, whose schemas give types to arguments that have no quotes.
        prompt: The text before the reply. Its end may open a thought.
    """
    for name, value in (("text", text), ("prompt", prompt)):
        if not isinstance(value, str):
            raise refusal(name, "a string", value)
    parser = ReplyParser(find_format(format), normalize_tools(tools), open_thought(prompt))
    return parser.feed(text, last=True)


class ReplyParser:
    """Reads one reply. However its text is cut, the pieces that come out join to the same `Reply`.

    Args:
        format: That of the calls; None if the reply can make none.
        tools: Those on offer, if they are known.
        thought_end: The mark that closes the thought which the prompt has opened, if it has.
        thought_marks: The marks that may open a thought at the start, each with the one that closes it.

    Attributes:
        thinking: Whether the text so far ends inside the thought.
    """

    def __init__(
        self,
        format: CallFormat | None,
        tools: Sequence[Tool] = (),
        thought_end: str | None = None,
        thought_marks: Mapping[str, str] = THOUGHT_MARKS,
    ) -> None:
        self.thinking = thought_end is not None
        self._format = format
        self._tools = {tool.name: tool for tool in tools}
        self._scanner = Scanner()
        self._new: list[Reply] = []  # what the latest piece has settled
        self._content, self._reasoning = _Spacing(), _Spacing(skips_leading=True)
        self._reading = self._read(thought_end, thought_marks)

    def feed(self, text: str, last: bool = False) -> Reply:
        """What this piece of the text settles. A call comes whole, once it is complete."""
        self._scanner.extend(text, last)
        next(self._reading, None)
        new, self._new = self._new, []
        return Reply.join(new)

    def _read(self, thought_end: str | None, marks: Mapping[str, str]) -> Reading[None]:
        scanner = self._scanner
        yield from scanner.space()
        if opener := (yield from scanner.accept(*marks)):
            thought_end = marks[opener]
        if thought_end:
            yield from self._read_thought(thought_end)
        else:
            scanner.at = 0
        if self._format:
            yield from self._read_calls_and_content(self._format)
        else:
            yield from scanner.until((), lambda text: self._new.append(Reply(text)))

    def _read_thought(self, end: str) -> Reading[None]:
        def take(text: str) -> None:
            self._new.append(Reply(reasoning=self._reasoning.release(text)))

        scanner, self.thinking = self._scanner, True
        openers = self._format.openers[:1] if self._format and self._format.calls_end_thoughts else ()
        mark = yield from scanner.until((end, *openers), take)
        if mark in openers:  # it is a call only if the thought is never closed
            start = scanner.at - len(mark)
            is_closed = yield from scanner.until((end,), len)
            scanner.at = start
            if is_closed:
                yield from scanner.until((end,), take)
        self.thinking = False
        yield from scanner.space()

    def _read_calls_and_content(self, format: CallFormat) -> Reading[None]:
        def take(text: str) -> None:
            self._new.append(Reply(self._content.release(text)))

        scanner, start = self._scanner, self._scanner.at
        calls: list[ToolCall] = []
        yield from scanner.space()
        with suppress(CutOffError, MalformedError):
            calls = yield from format.read_unmarked(scanner, self._tools)
        if calls:
            self._add_calls(format, calls)
        else:
            scanner.at = start

        while opener := (yield from scanner.until(format.openers, take)):
            start, calls = scanner.at - len(opener), []
            try:
                yield from format.read(scanner, opener, self._tools, calls)
            except CutOffError:
                scanner.at = scanner.length
            except MalformedError:
                take(scanner.since(start))
                continue
            self._add_calls(format, calls)
        self._new.append(Reply(self._content.finish()))

    def _add_calls(self, format: CallFormat, calls: list[ToolCall]) -> None:
        self._new.append(Reply(self._content.interrupt(format.trims), tool_calls=calls))


class _Spacing:
    """Holds white space back until more text shows that it lies inside the text, and not around it."""

    def __init__(self, skips_leading: bool = False) -> None:
        self._held: list[str] = []
        self._skips_leading = skips_leading
        self._begun = self._interrupted = False

    def release(self, text: str) -> str:
        if not (kept := text.rstrip()):
            self._held.append(text)
            return ""
        released, self._held = "".join(self._held) + kept, [text[len(kept) :]]
        is_first, self._begun = not self._begun, True
        return released.lstrip() if is_first and self._skips_leading else released

    def interrupt(self, trims: bool) -> str:
        """A block of calls comes here."""
        kept = self.finish() if self._begun and not trims else ""
        self._skips_leading = self._interrupted = True
        return kept

    def finish(self) -> str:
        """The space at the end belongs to a text that no call has interrupted."""
        if self._interrupted:
            return ""
        held, self._held = self._held, []
        return "".join(held)
