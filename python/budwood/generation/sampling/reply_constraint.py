"""Keeping a chat reply to its plan: a thought within its budget, then valid calls or the answer."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Self

import numpy as np

from budwood.chat.messages import MessageError
from budwood.chat.replies.plan import ReplyPlan
from budwood.chat.tools import Tool, ToolUse
from budwood.errors import BudwoodError, UnsupportedError
from budwood.generation.config import Logits
from budwood.generation.sampling.constraint import Constraint, GrammarCompiler, forbid_others, schema_text
from budwood.models.tokenizer import Tokenizer


@functools.lru_cache(16)
def mark_tokens(tokenizer: Tokenizer, marks: tuple[str, ...]) -> frozenset[int]:
    """The tokens with which a model writes these marks."""
    return frozenset(token for mark in marks for token in tokenizer.encode(mark, False))


@dataclasses.dataclass
class _Thought:
    """A sample's place in its thought."""

    grammar: Constraint
    opener: bytes  # what is still to come of the opening mark
    closing: list[int]  # the tokens that are forced once the budget is spent
    budget: float


class ReplyConstraint:
    """One sample's place in a reply.

    Several grammars run side by side: a token is allowed if any of them allows it, and those that do not then
    drop out. The answer's grammars wait while a thought is open.
    """

    def __init__(self, tokenizer: Tokenizer, thought: _Thought | None, answers: Sequence[Constraint]) -> None:
        self._tokenizer = tokenizer
        self._thought = thought
        self._fresh = answers  # never advanced; with none, the answer is free
        self._answers = [answer.copy() for answer in answers] if not thought or thought.opener else []

    @classmethod
    def of(cls, plan: ReplyPlan, answer: Constraint | None, compiler: GrammarCompiler) -> Self:
        """With `answer`, the reply's content must fit it. So a reply is then either calls or content."""
        tokenizer, thought = compiler.tokenizer, None
        special = compiler.special_tokens(mark_tokens(tokenizer, plan.marks))
        answers = [answer] if answer and not plan.use.required else []
        if plan.format:
            use = dataclasses.replace(plan.use, required=plan.use.required or bool(answer))
            answers.append(_compile_calls(dataclasses.replace(plan, use=use), special, compiler))
        if plan.thought:
            thought = _Thought(
                compiler.compile("grammar", plan.thought_grammar(special)),
                b"" if plan.thought_is_open else plan.thought[0].encode(),
                tokenizer.encode_after("\n", plan.thought[1]),
                np.inf if plan.thought_budget is None else plan.thought_budget,
            )
        return cls(tokenizer, thought, answers)

    def copy(self) -> "ReplyConstraint":
        """An independent constraint. Only one at its start may be copied."""
        thought = self._thought and dataclasses.replace(self._thought, grammar=self._thought.grammar.copy())
        return ReplyConstraint(self._tokenizer, thought, self._fresh)

    def mask(self, logits: Logits) -> None:
        """Set to -inf, in place, the logit of each token that cannot come next."""
        thought = self._thought
        if thought and self._is_forced(thought):
            logits[:] = -np.inf
            logits[thought.closing[0]] = 0
        elif self._fresh or (thought and not thought.opener and not thought.grammar.is_complete):
            allowed = [answer.allowed() for answer in self._answers]
            if thought:
                allowed.append(thought.grammar.allowed(may_end=False))
            forbid_others(logits, functools.reduce(np.bitwise_or, allowed))

    def accept(self, token: int) -> None:
        """Move past a token that the mask allowed."""
        thought = self._thought
        if not thought or not thought.grammar.allows(token):
            self._thought = None
            self._advance_answers(token)
            return
        if thought.opener:
            thought.opener = thought.opener[len(self._tokenizer.token_bytes(token)) :]
            self._advance_answers(token)
            self._answers = self._answers if thought.opener else []
        elif self._is_forced(thought):
            thought.closing = thought.closing[1:]
        else:
            thought.budget -= 1
        thought.grammar.accept(token)
        if thought.grammar.is_complete and not self._answers:
            self._answers = [answer.copy() for answer in self._fresh]

    def _advance_answers(self, token: int) -> None:
        self._answers = [answer for answer in self._answers if answer.allows(token)]
        for answer in self._answers:
            answer.accept(token)

    @staticmethod
    def _is_forced(thought: _Thought) -> bool:
        """The budget is spent, and the thought can end here, which it cannot inside a character."""
        is_due = thought.budget <= 0 and not thought.opener and not thought.grammar.is_complete
        return is_due and thought.grammar.allows(thought.closing[0])


def _compile_calls(plan: ReplyPlan, special: dict[str, int], compiler: GrammarCompiler) -> Constraint:
    """A tool whose schema cannot be enforced takes any arguments, unless it is strict."""

    def compile_for(tools: Sequence[Tool]) -> Constraint:
        use = ToolUse(tuple(tools), plan.use.required, plan.use.parallel)
        try:
            text = dataclasses.replace(plan, use=use).answer_grammar(special)
        except (AttributeError, TypeError, RecursionError, OverflowError, ValueError) as error:
            raise UnsupportedError(
                str(error) if isinstance(error, BudwoodError) else "it is malformed"
            ) from None
        return compiler.compile("tools", text)

    def enforceable(tool: Tool) -> Tool:
        try:
            compile_for([tool])
        except BudwoodError as error:
            if tool.strict:
                raise MessageError("tools", f"has a strict schema for {tool.name}: {error}", True) from None
            return dataclasses.replace(tool, parameters={})
        return tool

    for tool in plan.use.tools:
        schema_text(tool.parameters)
    try:
        return compile_for(plan.use.tools)
    except BudwoodError:
        return compile_for([enforceable(tool) for tool in plan.use.tools])
