"""Keeping a sample inside a JSON schema: llguidance says which tokens may come next."""

import functools
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from budwood.errors import InvalidArgumentError, UnsupportedError, import_extra
from budwood.generation.config import Logits
from budwood.models.tokenizer import Tokenizer

MAX_SCHEMA_CHARACTERS = 256 << 10
MAX_SCHEMA_PROPERTIES = 5000  # compiling takes time in their square: two seconds for this many
MAX_REFERENCE_DEPTH = 1000  # llguidance recurses through each $ref, and twice this overflows its stack

_CACHED_SCHEMAS = 32
# One fixed layout, json.dumps's: given free whitespace, a model may write it until it runs out of tokens.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Constraint:
    """One sample's place in a schema. Once the JSON is complete, only the end tokens are allowed."""

    def __init__(self, matcher: Any) -> None:
        self._matcher = matcher

    def mask(self, logits: Logits) -> None:
        """Set to -inf, in place, the logit of each token that cannot come next."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        _check(self._matcher)
        np.putmask(logits, np.unpackbits(~bits, count=len(logits), bitorder="little").view(bool), -np.inf)

    def accept(self, token: int) -> None:
        """Move past a token that the mask allowed."""
        self._matcher.consume_token(token)
        _check(self._matcher)

    def copy(self) -> "Constraint":
        """An independent constraint at the same place."""
        return Constraint(self._matcher.deep_copy())


class SchemaCompiler:
    """Compiles schemas for one vocabulary, and remembers the latest. It may be used from any thread."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_token_ids: Iterable[int]) -> None:
        self._llguidance = llguidance = import_extra("llguidance", "serve")
        try:
            self._vocabulary = llguidance.LLTokenizer(
                tokenizer.to_json(),
                n_vocab=max(vocab_size, tokenizer.vocab_size),
                eos_token=list(end_token_ids),
                slices=llguidance.LLTokenizer.json_slices(),
            )
        except ValueError as error:
            raise UnsupportedError(f"a JSON schema cannot be enforced with this tokenizer: {error}") from None
        self._start = functools.lru_cache(_CACHED_SCHEMAS)(self._compile)

    def compile(self, schema: Mapping[str, Any]) -> Constraint:
        """A constraint at the start of the schema. A keyword that cannot be enforced is refused by name."""
        if "x-guidance" in schema:
            raise UnsupportedError("x-guidance would loosen the JSON schema's guarantee; remove it")
        try:
            text = json.dumps(schema, allow_nan=False, separators=(",", ":"))
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidArgumentError(f"the JSON schema is not plain JSON: {error}") from None
        if len(text) > MAX_SCHEMA_CHARACTERS:
            raise InvalidArgumentError(
                f"the JSON schema has {len(text):,} characters, and the limit is {MAX_SCHEMA_CHARACTERS:,}; "
                "leave out its descriptions, or share repeated parts through $defs"
            )
        return self._start(text).copy()

    def _compile(self, text: str) -> Constraint:
        _check_size(json.loads(text))
        llguidance = self._llguidance
        try:
            grammar = llguidance.LLMatcher.grammar_from_json_schema(text, overrides=_LAYOUT)
        except ValueError as error:
            raise InvalidArgumentError(f"the JSON schema cannot be read: {error}") from None
        limits = llguidance.LLParserLimits(verbose_errors=False)
        matcher = llguidance.LLMatcher(self._vocabulary, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # a schema that nothing can begin shows only now
        _check(matcher)
        return Constraint(matcher)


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


def _check(matcher: Any) -> None:
    """llguidance never raises: it enters an error state, in which it allows only the end tokens."""
    if not matcher.is_error():
        return
    problem = " ".join(re.split("<non-verbose|<backtrace", matcher.get_error())[0].split())[:400]
    if problem.startswith("oneOf"):
        problem = "the branches of a oneOf may overlap (anyOf allows that)"
    elif problem.startswith("NoExtension"):
        problem = "no JSON fits it"
    raise UnsupportedError(f"the JSON schema cannot be enforced: {problem}; change or remove that part")
