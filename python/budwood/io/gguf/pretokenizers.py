"""How a text is split before merging. GGUF does not describe it, but names a rule that llama.cpp has."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from budwood.errors import UnsupportedError
from budwood.io.paths import excerpt


class Rule(NamedTuple):
    """How byte-level BPE splits a text."""

    patterns: tuple[str, ...]
    ignore_merges: bool = False  # a piece that is a token already is left whole


_DIGIT = r"\p{N}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_ENDING = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_GPT4 = rf"{_ENDING}|{_LEAD}\p{{L}}+|{_DIGIT}{{1,3}}|{_SIGNS}[\r\n]*|{_BLANKS}"
_QWEN2 = _GPT4.replace("{1,3}", "")
_QWEN35 = rf"{_ENDING}|{_LEAD}[\p{{L}}\p{{M}}]+|{_DIGIT}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_BLANKS}"
_TEKKEN = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|{_DIGIT}|{_SIGNS}[\r\n/]*|{_BLANKS}"
_GPT4O = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+{_ENDING}?|{_LEAD}{_UPPER}+{_LOWER}*{_ENDING}?"
    rf"|{_DIGIT}{{1,3}}|{_SIGNS}[\r\n/]*|{_BLANKS}"
)
# Each rule's values of `pre`. The first is the one that is written.
RULES = {
    Rule((_GPT2,)): ("gpt-2", "phi-2", "mpt", "olmo", "exaone4", "gigachat", "mellum"),
    Rule((_DIGIT, _GPT2)): ("smollm", "starcoder", "refact", "codeshell", "exaone", "minerva-7b"),
    Rule((_GPT4,), ignore_merges=True): ("llama-bpe", "llama3", "llama-v3", "falcon3", "lfm2"),
    Rule((_GPT4,)): ("dbrx", "smaug-bpe"),
    Rule((_QWEN2,)): ("qwen2", "deepseek-r1-qwen", "stablelm2", "megrez"),
    Rule((_QWEN35,)): ("qwen35",),
    Rule((_TEKKEN,), ignore_merges=True): ("tekken", "pixtral"),
    Rule((_GPT4O,)): ("gpt-4o", "llama4"),
}


def rule_named(name: str) -> Rule:
    """The rule for a value of `pre`."""
    for rule, names in RULES.items():
        if name in names:
            return rule
    known = ", ".join(name for names in RULES.values() for name in names)
    raise UnsupportedError(f"its tokenizer splits text by the rule {excerpt(name)}; Budwood has {known}")


def steps_of(tokenizer: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """All that a tokenizer.json does to a text before merging."""
    return [
        *_steps(tokenizer["normalizer"], "normalizers"),
        *_steps(tokenizer["pre_tokenizer"], "pretokenizers"),
    ]


def inexpressible(what: str) -> UnsupportedError:
    """The error for a tokenizer that llama.cpp could not follow."""
    return UnsupportedError(
        f"GGUF cannot express this tokenizer, which has {what}; byte-level BPE and SentencePiece are written"
    )


def _steps(step: Mapping[str, Any] | None, key: str) -> Iterator[Mapping[str, Any]]:
    if step and step["type"] == "Sequence":
        for part in step[key]:
            yield from _steps(part, key)
    elif step:
        yield step


def name_of_rule(steps: Sequence[Mapping[str, Any]], ignore_merges: bool) -> str:
    """The value of `pre` for the steps of byte-level BPE."""
    patterns = []
    for step in steps:
        match step:
            case {"type": "NFC"}:  # llama.cpp takes text as it comes, which is nearly always NFC
                pass
            case {"type": "Digits", "individual_digits": True}:
                patterns.append(_DIGIT)
            case {"type": "ByteLevel", "add_prefix_space": False}:
                patterns += [_GPT2] if step["use_regex"] else []
            case {"type": "Split", "pattern": {"Regex": pattern}} if _keeps_matches(step):
                patterns.append(pattern.replace("\r", r"\r").replace("\n", r"\n"))
            case _:
                raise inexpressible(f"the step {json.dumps(step)[:100]}")
    # A trained vocabulary's merges reach each of its tokens, so the other setting is the next best.
    for rule in (Rule(tuple(patterns), ignore_merges), Rule(tuple(patterns), not ignore_merges)):
        if rule in RULES:
            return RULES[rule][0]
    raise inexpressible(f"a rule for splitting text that llama.cpp is not known to have, {excerpt(patterns)}")


def _keeps_matches(split: Mapping[str, Any]) -> bool:
    return (split["behavior"], split["invert"]) in (("Isolated", False), ("Removed", True))


def adds_space(steps: Sequence[Mapping[str, Any]]) -> bool:
    """Whether SentencePiece's steps put a space before a text."""
    adds = False
    for step in steps:
        match step:
            case {"type": "Prepend", "prepend": "▁"}:
                adds = True
            case {"type": "Metaspace", "replacement": "▁"}:
                adds |= step["prepend_scheme"] != "never"
            case {"type": "Replace" | "Split", "pattern": {"String": " "}}:
                pass
            case _:
                raise inexpressible(f"the step {json.dumps(step)[:100]}")
    return adds
