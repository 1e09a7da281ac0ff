"""What one reply may hold, and so how it is constrained and read."""

from collections.abc import Mapping
from dataclasses import dataclass

from budwood.chat.replies.formats import CallFormat
from budwood.chat.replies.grammar import Grammar
from budwood.chat.replies.parser import ReplyParser
from budwood.chat.thoughts import THOUGHT_MARKS
from budwood.chat.tools import ToolUse


@dataclass(frozen=True)
class ReplyPlan:
    """The rules for the reply to one prompt.

    Attributes:
        format: That of its calls; None if it can make none.
        thought: The marks of the thought with which it may begin.
        thought_is_open: Whether the prompt has opened that thought.
        thought_budget: The most tokens in it.
    """

    format: CallFormat | None
    use: ToolUse
    thought: tuple[str, str] | None = None
    thought_is_open: bool = False
    thought_budget: int | None = None

    @property
    def marks(self) -> tuple[str, ...]:
        """Those that the parser must see, even if they are special tokens."""
        return (*(self.thought or ()), *(self.format.marks if self.format else ()))

    def parser(self) -> ReplyParser:
        """A parser at the start of the reply."""
        marks = THOUGHT_MARKS | dict([self.thought] if self.thought else [])
        end = self.thought[1] if self.thought and self.thought_is_open else None
        return ReplyParser(self.format, self.use.tools, end, marks)

    def answer_grammar(self, special: Mapping[str, int]) -> str:
        """All that follows the thought. `special` has the ids of the marks that are special tokens."""
        assert self.format
        grammar = Grammar(special)
        return grammar.text(self.format.reply(grammar, self.use))

    def thought_grammar(self, special: Mapping[str, int]) -> str:
        """The thought, with the line feeds that models put after it."""
        assert self.thought
        grammar, (start, end) = Grammar(special), self.thought
        opening = "" if self.thought_is_open else grammar.literal(start)
        return grammar.text(rf"{opening} {grammar.up_to(grammar.free_text([end]), end)} /\n\n?/?")
