"""Keeping a sample inside a schema, choices, a regex or a grammar. llguidance masks the tokens."""

import functools
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from budwood.chat.replies.grammar import JSON_LAYOUT
from budwood.checks import refusal
from budwood.errors import InvalidArgumentError, UnsupportedError, import_extra
from budwood.generation.config import Logits
from budwood.models.tokenizer import Tokenizer

MAX_CHARACTERS = 256 << 10  # of any constraint
MAX_SCHEMA_PROPERTIES = 5000  # compiling takes time in their square: two seconds for this many
MAX_OPTIONAL_PROPERTIES = 2000  # in one object; each is an alternative at every step
MAX_REFERENCE_DEPTH = 1000  # llguidance recurses through each $ref, and twice this overflows its stack

_CACHED_GRAMMARS = 32
_NOUNS = {
    "json_schema": "JSON schema",
    "choices": "list of choices",
    "regex": "regex",
    "grammar": "grammar",
    "tools": "grammar of the tools",
}


class TokenConstraint(Protocol):
    """What a sample needs of a constraint."""

    def mask(self, logits: Logits) -> None:
        """Set to -inf, in place, the logit of each token that cannot come next."""

    def accept(self, token: int) -> None:
        """Move past a token that the mask allowed."""

    def copy(self) -> "TokenConstraint":
        """One for another sample."""


class Constraint:
    """One sample's place in a grammar. Once its text is complete, only the end tokens are allowed."""

    def __init__(self, matcher: Any, noun: str, end_tokens: Sequence[int]) -> None:
        self._matcher = matcher
        self._noun = noun
        self._end_tokens = end_tokens

    @property
    def is_complete(self) -> bool:
        """Whether the text may end here."""
        return bool(self._matcher.is_accepting())

    def allowed(self, may_end: bool = True) -> NDArray[np.uint8]:
        """A bit for each token, set if it may come next."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        _check(self._matcher, self._noun)
        if not may_end:
            bits = bits.copy()
            for token in self._end_tokens:
                bits[token // 8] &= 0xFF ^ 1 << token % 8
        return bits

    def allows(self, token: int) -> bool:
        """Whether this token, which is no end token, may come next."""
        return bool(self._matcher.validate_tokens([token]))

    def mask(self, logits: Logits) -> None:
        """Set to -inf, in place, the logit of each token that cannot come next."""
        forbid_others(logits, self.allowed())

    def accept(self, token: int) -> None:
        """Move past a token that the mask allowed."""
        self._matcher.consume_token(token)
        _check(self._matcher, self._noun)

    def copy(self) -> "Constraint":
        """An independent constraint at the same place."""
        return Constraint(self._matcher.deep_copy(), self._noun, self._end_tokens)


def forbid_others(logits: Logits, allowed: NDArray[np.uint8]) -> None:
    """Set to -inf the logit of each token whose bit is clear."""
    np.putmask(logits, np.unpackbits(~allowed, count=len(logits), bitorder="little").view(bool), -np.inf)


class GrammarCompiler:
    """Compiles constraints for one vocabulary, and remembers the latest. It may be used from any thread."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_token_ids: Iterable[int]) -> None:
        self._llguidance = llguidance = import_extra("llguidance", "serve")
        self.tokenizer = tokenizer
        self._end_tokens = sorted(end_token_ids)
        try:
            self._vocabulary = llguidance.LLTokenizer(
                tokenizer.to_json(),
                n_vocab=max(vocab_size, tokenizer.vocab_size),
                eos_token=self._end_tokens,
                slices=llguidance.LLTokenizer.json_slices(),
            )
        except ValueError as error:
            raise UnsupportedError(f"no constraint can be enforced with this tokenizer: {error}") from None
        self._start = functools.lru_cache(_CACHED_GRAMMARS)(self._compile)

    def special_tokens(self, tokens: Iterable[int]) -> dict[str, int]:
        """Those of these tokens that a grammar must name by id, by their text."""
        special = filter(self._vocabulary.is_special_token, sorted(tokens))
        return {self.tokenizer.token_bytes(token).decode(): token for token in special}

    def compile(self, kind: str, value: Any) -> Constraint:
        """A constraint at its start. `kind` is "tools", or the field of `GenerateConfig` for `value`."""
        text = (
            schema_text(value) if kind == "json_schema" else _choices(value) if kind == "choices" else value
        )
        if not isinstance(text, str):
            raise refusal(kind, "a string", value)
        _check_length(kind, text)
        return self._start(kind, text).copy()

    def _compile(self, kind: str, text: str) -> Constraint:
        llguidance, noun = self._llguidance, _NOUNS[kind]
        try:
            if kind == "json_schema":
                grammar = llguidance.LLMatcher.grammar_from_json_schema(text, overrides=JSON_LAYOUT)
            else:
                grammar = llguidance.grammar_from("lark" if kind in ("choices", "tools") else kind, text)
        except ValueError as error:
            raise InvalidArgumentError(f"the {noun} cannot be read: {error}") from None
        limits = llguidance.LLParserLimits(
            verbose_errors=False, max_items_in_row=5 * MAX_SCHEMA_PROPERTIES, step_max_items=1_000_000
        )
        matcher = llguidance.LLMatcher(self._vocabulary, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # a grammar that nothing can begin shows only now
        _check(matcher, noun)
        return Constraint(matcher, noun, self._end_tokens)


def schema_text(schema: Any) -> str:
    """A JSON schema that is within the limits, as text."""
    if not isinstance(schema, Mapping):
        raise refusal("json_schema", "a JSON schema as a dict", schema)
    if "x-guidance" in schema:
        raise UnsupportedError("x-guidance would loosen the JSON schema's guarantee; remove it")
    try:
        text = json.dumps(dict(schema), allow_nan=False, separators=(",", ":"))
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"the JSON schema is not plain JSON: {error}") from None
    _check_length("json_schema", text)
    _check_size(json.loads(text))
    return text


def _check_length(kind: str, text: str) -> None:
    if len(text) > MAX_CHARACTERS:
        message = f"the {_NOUNS[kind]} has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}"
        if kind in ("json_schema", "tools"):
            message += "; leave out its descriptions, or share repeated parts through $defs"
        raise InvalidArgumentError(message)


def _choices(choices: Any) -> str:
    listed = isinstance(choices, Sequence) and not isinstance(choices, str) and choices
    if not listed or not all(isinstance(choice, str) and choice for choice in choices):
        raise refusal("choices", "a list of one or more strings, none of them empty", choices)
    alternatives = json.dumps(list(choices), ensure_ascii=False, separators=(" | ", ""))[1:-1]
    return f"start: CHOICE\nCHOICE: {alternatives}"


def _check_size(schema: dict[str, Any]) -> None:
    """Count the properties, and bound the longest path through references, which takes each only once."""
    properties = 0
    references: list[tuple[str, int]] = []  # each with the number of objects around it
    rebased = False  # under a nested $id, equal references can lead to different places
    pending: list[tuple[Any, int]] = [(schema, 1)]
    while pending:
        node, depth = pending.pop()
        if isinstance(node, dict):
            listed = (node.get("properties"), node.get("required"))
            properties += max((len(names) for names in listed if isinstance(names, dict | list)), default=0)
            named, required = (names if isinstance(names, dict | list) else () for names in listed)
            if (optional := len(named) - len(required)) > MAX_OPTIONAL_PROPERTIES:
                raise InvalidArgumentError(
                    f"an object in the JSON schema has {optional:,} optional properties, "
                    f"and the limit is {MAX_OPTIONAL_PROPERTIES:,}"
                )
            rebased |= depth > 1 and any(isinstance(node.get(key), str) for key in ("$id", "id"))
            if isinstance(node.get("$ref"), str):
                references.append((node["$ref"], depth))
            pending += ((child, depth + 1) for child in node.values())
        elif isinstance(node, list):
            pending += ((child, depth) for child in node)
    if properties > MAX_SCHEMA_PROPERTIES:
        raise InvalidArgumentError(
            f"the JSON schema has {properties:,} properties, and the limit is {MAX_SCHEMA_PROPERTIES:,}"
        )
    total = sum(depth for _, depth in (references if rebased else dict(sorted(references)).items()))
    if total > MAX_REFERENCE_DEPTH:
        raise InvalidArgumentError(
            f"the JSON schema has too many different $refs: their depths in it add up to {total:,}, "
            f"and the limit is {MAX_REFERENCE_DEPTH:,}; write some definitions in place"
        )


def _check(matcher: Any, noun: str) -> None:
    """llguidance never raises: it enters an error state, in which it allows only the end tokens."""
    if not matcher.is_error():
        return
    problem = " ".join(re.split("<non-verbose|<backtrace", matcher.get_error())[0].split())[:400]
    if problem.startswith("oneOf"):
        problem = "the branches of a oneOf may overlap (anyOf allows that)"
    elif problem.startswith("NoExtension"):
        problem = "no JSON fits it" if "JSON" in noun else "no text fits it"
    raise UnsupportedError(f"the {noun} cannot be enforced: {problem}; change or remove that part")
