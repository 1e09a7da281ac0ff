"""A tokenizer as GGUF's `tokenizer.ggml.` keys, and as tokenizer.json."""

import re
from collections.abc import Container, Mapping, Sequence
from enum import IntEnum
from typing import Any

from budwood.errors import FormatError, UnsupportedError
from budwood.io.gguf.metadata import Fields, Metadata
from budwood.io.gguf.pretokenizers import adds_space, inexpressible, name_of_rule, rule_named, steps_of
from budwood.io.paths import excerpt

_SPACE = "▁"
_BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")
_MAX_TOKEN_CHARACTERS = 1024  # finding a token's merges is quadratic in its length
# llama.cpp prints no control token, and its parser of Gemma 4's replies must see these.
_GEMMA4_MARKS = ("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<tool_response|>", '<|"|>')
# In a model with this in its name, llama.cpp lets all special tokens but a few swallow the spaces after them.
_PHI3 = re.compile("(phi)-?(3)", re.IGNORECASE)
_PHI3_UNSTRIPPED = {"<unk>", "<s>", "<|endoftext|>"}
# llama.cpp ends a reply at these, whatever the metadata says.
_ENDS = (
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|end|>", "<|eot_id|>", "<|eom_id|>"),
    *("<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>"),
)


class TokenType(IntEnum):
    """The values of `token_type`."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


def write_vocabulary(tokenizer: Mapping[str, Any], size: int, architecture: str) -> Fields:
    """The keys for the content of a tokenizer.json, padded to a model's `size` tokens."""
    model, steps = tokenizer["model"], steps_of(tokenizer)
    if model["type"] != "BPE":
        raise inexpressible(f"a {model['type']} model")
    # A token's rank is that of the earliest merge that makes it.
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(model["merges"])))}
    merges = [" ".join(pair) for pair in model["merges"]]
    tokens, types = _tokens(tokenizer, size, ranks)
    fields: Fields
    if any(step["type"] == "ByteLevel" for step in steps):
        fields = {"model": "gpt2", "pre": name_of_rule(steps, model["ignore_merges"]), "merges": merges}
    elif not model["byte_fallback"]:
        raise inexpressible("a BPE model that has no tokens for bytes")
    elif architecture == "gemma4" and not adds_space(steps) and not any(map(_spans_lines, ranks)):
        fields = {"model": "gemma4", "merges": merges, "add_space_prefix": False}
        types = [
            TokenType.USER_DEFINED if t in _GEMMA4_MARKS else kind
            for t, kind in zip(tokens, types, strict=True)
        ]
    else:  # llama.cpp joins the pair whose token has the highest score
        scores = [-float(ranks.get(token, len(merges))) for token in tokens]
        fields = {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": adds_space(steps)}
    if (unknown := model["vocab"].get(model["unk_token"], size)) < size:
        types[unknown], fields["unknown_token_id"] = TokenType.UNKNOWN, unknown
    return fields | {"tokens": tokens, "token_type": list(map(int, types))}


def _tokens(
    tokenizer: Mapping[str, Any], size: int, merged: Container[str]
) -> tuple[list[str], list[TokenType]]:
    model = tokenizer["model"]
    tokens, types = [f"[PAD{index}]" for index in range(size)], [TokenType.UNUSED] * size
    for token, index in model["vocab"].items():
        if index < size:
            is_byte = model["byte_fallback"] and _BYTE_TOKEN.fullmatch(token)
            tokens[index], types[index] = token, TokenType.BYTE if is_byte else TokenType.NORMAL
    for added in tokenizer["added_tokens"]:
        index, token = added["id"], added["content"]
        # Gemma lists its runs of spaces here too. llama.cpp would print a user's token with the marks.
        if index < size and (added["special"] or _SPACE not in token or token not in merged):
            tokens[index] = token
            types[index] = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
    return tokens, types


def _spans_lines(token: str) -> bool:
    """Whether llama.cpp's gemma4, which sets runs of line feeds apart, could never make this token."""
    return "\n" in token and bool(token.strip("\n"))


def general_name(name: str, tokenizer: Mapping[str, Any]) -> str:
    """A model's name, spelt so that llama.cpp takes it for Phi-3 only if it has that tokenizer."""
    strips = {added["content"]: added["rstrip"] for added in tokenizer["added_tokens"]}
    kept = {token for token, rstrip in strips.items() if not rstrip}
    if "</s>" in strips and kept == _PHI3_UNSTRIPPED:
        return name if _PHI3.search(name) else f"{name} (phi3)"
    return _PHI3.sub(r"\1 \2", name)


def end_tokens(metadata: Metadata) -> list[int]:
    """The tokens that end a reply: those of Ollama's list, or without one those at which llama.cpp stops."""
    named = [metadata.get(f"{role}_token_id", int, -1) for role in ("eos", "eot", "eom")]
    spelt = [index for index, token in enumerate(metadata.items("tokens", str, [])) if token in _ENDS]
    return list(dict.fromkeys(named + metadata.items("eos_token_ids", int, spelt)))


def read_vocabulary(metadata: Metadata, model_name: str) -> tuple[Fields, dict[str, str]]:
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
    is_phi3 = bool(_PHI3.search(model_name))
    tokenizer["added_tokens"] = [
        {
            "id": index,
            "content": token,
            "special": types[index] != TokenType.USER_DEFINED,
            "rstrip": is_phi3 and token not in _PHI3_UNSTRIPPED,
            **dict.fromkeys(("single_word", "lstrip", "normalized"), False),
        }
        for token, index in vocabulary.items()
        if types[index] in (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
    ]
    # llama.cpp starts each of Gemma 4's texts with that token, even where the file says not to.
    by_default = kind != "gpt2" or tokenizer["model"]["ignore_merges"]
    starts = kind == "gemma4" or metadata.get("add_bos_token", bool, by_default)
    before, after = (
        [(named[role], ids[role])] if added and role in named else []
        for role, added in (("bos_token", starts), ("eos_token", metadata.get("add_eos_token", bool, False)))
    )
    return tokenizer | {"version": "1.0", "post_processor": _surrounding(before, after)}, named


def _byte_level(metadata: Metadata) -> Fields:
    rule = rule_named(metadata.get("pre", str, "gpt-2"))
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
