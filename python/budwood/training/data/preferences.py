"""Rows that hold a preferred and a rejected reply to one prompt."""

from collections.abc import Hashable
from typing import NamedTuple

from budwood.chat.loss_masks import Encoding, Renderer, TokenRow, common_prefix_length
from budwood.chat.messages import Example, Message
from budwood.errors import FormatError
from budwood.training.data.columns import Cells, Layout, RowParser
from budwood.training.data.layouts import CONTEXT, in_context, is_conversation, turns

SIDES = ("chosen", "rejected")


class Preference(NamedTuple):
    """Two conversations that differ in their replies, or two plain texts that begin alike."""

    chosen: Example
    rejected: Example

    def encode(self, renderer: Renderer) -> Encoding:
        """The chosen side's sequences, then the rejected side's; none if the model would read the same."""
        encodings = [renderer(side) for side in self]
        chosen, rejected = (encoding.sequences for encoding in encodings)
        cut = any(encoding.cut for encoding in encodings)
        if not self.chosen.replies and chosen and rejected:  # the prompt is what the texts share
            start = max(1, common_prefix_length(chosen[0].tokens, rejected[0].tokens))
            chosen, rejected = (_from(start, side[0]) for side in (chosen, rejected))
        if not chosen or not rejected or chosen == rejected:
            return Encoding([], cut and self.chosen != self.rejected)
        return Encoding([*chosen, *rejected], cut, encodings[0].omitted | encodings[1].omitted)


class PreferenceParser(RowParser[Preference]):
    """Reads pairs, as text or as messages. Without a prompt, it is what both sides begin with."""

    layouts = (Layout(("prompt", *SIDES), CONTEXT), Layout(SIDES, CONTEXT))

    def build(self, cells: Cells) -> Preference:
        """The pair in a row."""
        if "prompt" not in cells.columns and not any(is_conversation(cells, side) for side in SIDES):
            texts = [cells.text(side) for side in SIDES]
            if not all(text.strip() for text in texts):
                raise FormatError("with no `prompt`, `chosen` and `rejected` must each be a whole text")
            return Preference(*map(Example, texts))
        sides = [turns(cells, side, "assistant") for side in SIDES]
        # Some data sets have a prompt column, and the prompt again at the start of each side.
        if "prompt" in cells.columns and any(side[0]["role"] == "assistant" for side in sides):
            prompt = turns(cells, "prompt", "user")
        else:
            shared = common_prefix_length(sides[0][:-1], sides[1][:-1])
            prompt, sides = sides[0][:shared], [side[shared:] for side in sides]
        if not prompt or any(side[0]["role"] != "assistant" for side in sides):
            raise FormatError(
                "`chosen` and `rejected` must be replies to one prompt: give it as `prompt`, or begin both "
                "with the same messages"
            )
        return Preference(*(_answered(cells, prompt, side) for side in sides))

    def shape(self, example: Preference) -> Hashable:
        """The order of the roles."""
        return tuple(tuple(message["role"] for message in side.messages) for side in example)


def _answered(cells: Cells, prompt: list[Message], reply: list[Message]) -> Example:
    """Unlike in supervised tuning, an empty reply counts: it may well be the rejected one."""
    example = in_context(cells, prompt + reply)
    start = len(example.messages) - len(reply)
    replies = tuple(index for index, turn in enumerate(reply, start) if turn["role"] == "assistant")
    return example._replace(messages=example.messages[: replies[-1] + 1], replies=replies)


def _from(start: int, text: TokenRow) -> list[TokenRow]:
    return [TokenRow(text.tokens, list(range(start, len(text.tokens))))] * (start < len(text.tokens))
