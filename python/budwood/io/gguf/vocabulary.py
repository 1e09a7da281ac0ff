"""A tokenizer as GGUF's `tokenizer.ggml.` keys, and as tokenizer.json.

GGUF does not describe how text is split before merging. It names one of the rules that llama.cpp has built
in.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from budwood.errors import FormatError, UnsupportedError
from budwood.io.gguf.metadata import Fields, Metadata
from budwood.io.paths import excerpt

_SPACE = "▁"
_BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")
_MAX_TOKEN_CHARACTERS = 1024  # finding a token's merges is quadratic in its length


class TokenType(IntEnum):
    """The values of `token_type`."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class _Rule(NamedTuple):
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
_RULES = {
    _Rule((_GPT2,)): ("gpt-2", "phi-2", "mpt", "olmo"),
    _Rule((_DIGIT, _GPT2)): ("smollm", "starcoder", "refact"),
    _Rule((_GPT4,), ignore_merges=True): ("llama-bpe", "llama3", "llama-v3", "falcon3", "lfm2", "pixtral"),
    _Rule((_GPT4,)): ("dbrx", "smaug-bpe"),
    _Rule((_QWEN2,)): ("qwen2", "deepseek-r1-qwen", "stablelm2"),
    _Rule((_QWEN35,)): ("qwen35",),
    _Rule((_TEKKEN,), ignore_merges=True): ("tekken",),
    _Rule((_GPT4O,)): ("gpt-4o",),
}


def write_vocabulary(tokenizer: Mapping[str, Any], size: int) -> Fields:
    """The keys for the content of a tokenizer.json, padded to a model's `size` tokens."""
    model = tokenizer["model"]
    if model["type"] != "BPE":
        raise _inexpressible(f"a {model['type']} model")
    tokens = [f"[PAD{index}]" for index in range(size)]
    types = [TokenType.UNUSED] * size
    for token, index in model["vocab"].items():
        if index < size:
            is_byte = model["byte_fallback"] and _BYTE_TOKEN.fullmatch(token)
            tokens[index], types[index] = token, TokenType.BYTE if is_byte else TokenType.NORMAL
    for added in tokenizer["added_tokens"]:
        if (index := added["id"]) < size:
            tokens[index] = added["content"]
            types[index] = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
    fields: Fields = {"tokens": tokens, "token_type": types}
    steps = [
        *_steps(tokenizer["normalizer"], "normalizers"),
        *_steps(tokenizer["pre_tokenizer"], "pretokenizers"),
    ]
    if any(step["type"] == "ByteLevel" for step in steps):
        pre = _name_of_rule(steps, model["ignore_merges"])
        fields |= {"model": "gpt2", "pre": pre, "merges": [" ".join(pair) for pair in model["merges"]]}
    elif model["byte_fallback"]:
        # llama.cpp joins the pair whose token has the highest score, which is the earliest merge's.
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(model["merges"])))}
        scores = [-float(ranks.get(token, len(model["merges"]))) for token in tokens]
        fields |= {
            "model": "llama",
            "pre": "default",
            "scores": scores,
            "add_space_prefix": _adds_space(steps),
        }
    else:
        raise _inexpressible("a BPE model that has no tokens for bytes")
    if (unknown := model["vocab"].get(model["unk_token"], size)) < size:
        types[unknown], fields["unknown_token_id"] = TokenType.UNKNOWN, unknown
    return fields | {"token_type": list(map(int, types))}


def _inexpressible(what: str) -> UnsupportedError:
    return UnsupportedError(
        f"GGUF cannot express this tokenizer, which has {what}; byte-level BPE and SentencePiece are written"
    )


def _steps(step: Mapping[str, Any] | None, key: str) -> Iterator[Mapping[str, Any]]:
    if step and step["type"] == "Sequence":
        for part in step[key]:
            yield from _steps(part, key)
    elif step:
        yield step


def _name_of_rule(steps: Sequence[Mapping[str, Any]], ignore_merges: bool) -> str:
    patterns = []
    for step in steps:
        match step:
            case {"type": "NFC"}:  # llama.cpp takes text as it comes, which is nearly always NFC
                pass
            case {"type": "Digits", "individual_digits": True}:
                patterns.append(_DIGIT)
            case {"type": "ByteLevel", "add_prefix_space": False}:
                patterns += [_GPT2] if step["use_regex"] else []
            case {"type": "Split", "behavior": "Isolated", "invert": False, "pattern": {"Regex": pattern}} | {
                "type": "Split",
                "behavior": "Removed",
                "invert": True,
                "pattern": {"Regex": pattern},
            }:
                patterns.append(pattern.replace("\r", r"\r").replace("\n", r"\n"))
            case _:
                raise _inexpressible(f"the step {json.dumps(step)[:100]}")
    # A trained vocabulary's merges reach each of its tokens, so the other setting is the next best.
    for rule in (_Rule(tuple(patterns), ignore_merges), _Rule(tuple(patterns), not ignore_merges)):
        if rule in _RULES:
            return _RULES[rule][0]
    raise _inexpressible(
        f"a rule for splitting text that llama.cpp is not known to have, {excerpt(patterns)}"
    )


def _adds_space(steps: Sequence[Mapping[str, Any]]) -> bool:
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
                raise _inexpressible(f"the step {json.dumps(step)[:100]}")
    return adds


def read_vocabulary(metadata: Metadata) -> tuple[Fields, dict[str, str]]:
    """The content of a tokenizer.json, and the special tokens by role."""
    kind, tokens = metadata.get("model", str), metadata.items("tokens", str)
    types = metadata.items("token_type", int, [1] * len(tokens))
    if len(types) != len(tokens):
        raise FormatError(f"its tokenizer has {len(tokens)} tokens, but {len(types)} types")
    vocabulary: dict[str, int] = {}
    for index, token in enumerate(tokens):
        vocabulary[token if token and token not in vocabulary else f"[PAD{index}]"] = index
    roles = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
    implied = {"unknown": 0, "bos": 1, "eos": 2} if kind == "llama" else {}
    ids = {role: metadata.get(f"{key}_token_id", int, implied.get(key, -1)) for role, key in roles.items()}
    named = {role: tokens[index] for role, index in ids.items() if 0 <= index < len(tokens)}

    if kind == "gpt2":
        tokenizer = _byte_level(metadata)
    elif kind in ("llama", "gemma4"):
        tokenizer = _sentencepiece(metadata, kind, vocabulary, types)
    else:
        raise UnsupportedError(
            f"its tokenizer is of the kind {excerpt(kind)}; gpt2, llama and gemma4 are read"
        )
    tokenizer["model"] |= {"type": "BPE", "vocab": vocabulary}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    tokenizer["added_tokens"] = [
        {"id": index, "content": token, "special": types[index] != TokenType.USER_DEFINED, **flags}
        for token, index in vocabulary.items()
        if types[index] in (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
    ]
    starts = kind != "gpt2" or tokenizer["model"]["ignore_merges"]
    before, after = (
        [(named[role], ids[role])] if role in named and metadata.get(f"add_{role}", bool, default) else []
        for role, default in (("bos_token", starts), ("eos_token", False))
    )
    return tokenizer | {"version": "1.0", "post_processor": _surrounding(before, after)}, named


def _byte_level(metadata: Metadata) -> Fields:
    name = metadata.get("pre", str, "gpt-2")
    rule = next((rule for rule, names in _RULES.items() if name in names), None)
    if rule is None:
        known = ", ".join(name for names in _RULES.values() for name in names)
        raise UnsupportedError(f"its tokenizer splits text by the rule {excerpt(name)}; Budwood has {known}")
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in rule.patterns
    ]
    return {
        "model": {"merges": _listed_merges(metadata), "ignore_merges": rule.ignore_merges},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, level]},
        "decoder": level,
    }


def _listed_merges(metadata: Metadata) -> list[tuple[str, str]]:
    halves = ((merge[:1], merge[1:].partition(" ")) for merge in metadata.items("merges", str))
    return [(first + rest[0], rest[2]) for first, rest in halves]


def _sentencepiece(
    metadata: Metadata, kind: str, vocabulary: Mapping[str, int], types: Sequence[int]
) -> Fields:
    if kind == "gemma4":
        merges = _listed_merges(metadata)
    else:
        scores = metadata.items("scores", float, [0.0] * len(types))
        if len(scores) != len(types):
            raise FormatError(f"its tokenizer has {len(types)} tokens, but {len(scores)} scores")
        normal = [token for token, index in vocabulary.items() if types[index] == TokenType.NORMAL]
        merges = [
            (token[:cut], token[cut:])
            for token in sorted(normal, key=lambda token: -scores[vocabulary[token]])
            for cut in range(min(len(token), _MAX_TOKEN_CHARACTERS) - 1, 0, -1)
            if token[:cut] in vocabulary and token[cut:] in vocabulary
        ]
    normalizers: list[Fields] = [{"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}]
    decoders: list[Fields] = [
        {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if metadata.get("add_space_prefix", bool, kind == "llama"):
        normalizers.insert(0, {"type": "Prepend", "prepend": _SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "model": {"merges": merges, "byte_fallback": True},
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _surrounding(before: list[tuple[str, int]], after: list[tuple[str, int]]) -> Fields | None:
    """The post-processor that adds these tokens to a text."""

    def template(sequence: str) -> list[Fields]:
        start, end = (
            [{"SpecialToken": {"id": token, "type_id": 0}} for token, _ in side] for side in (before, after)
        )
        return [*start, {"Sequence": {"id": sequence, "type_id": 0}}, *end]

    if not before and not after:
        return None
    return {
        "type": "TemplateProcessing",
        "single": template("A"),
        "pair": template("A") + template("B"),
        "special_tokens": {
            token: {"id": token, "ids": [index], "tokens": [token]} for token, index in before + after
        },
    }
