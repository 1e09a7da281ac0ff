"""The files that describe a tokenizer, in their present and older layouts."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tokenizers

from budwood.errors import FormatError, NotFoundError
from budwood.io.companions import TEMPLATE_FOLDER
from budwood.io.text import parse_json, read_json_object, read_text
from budwood.models.config import Config, read_config
from budwood.terminal import printable

_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# Tokens that transformers' tokenizer classes name, so that their files need not.
_BERT_TOKENS = {f"{name}_token": f"[{name.upper()}]" for name in ("unk", "sep", "pad", "cls", "mask")}
_IMPLIED_TOKENS = {
    "bert": _BERT_TOKENS,
    "distilbert": _BERT_TOKENS,
    "gpt2": dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>"),
    "llama": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
}


def read_settings(folder: Path) -> Config:
    """tokenizer_config.json, with what older checkpoints keep in two files of their own."""
    settings = read_config(folder / "tokenizer_config.json", optional=True)
    if "added_tokens_decoder" in settings:
        return settings
    added = read_config(folder / "added_tokens.json", optional=True)
    by_id = {str(added.count(text, least=0)): {"content": text} for text in added}
    named = read_config(folder / "special_tokens_map.json", optional=True)
    return settings | named | {"added_tokens_decoder": by_id}


def _family(folder: Path, settings: Config) -> str:
    config = folder / "config.json"
    name = settings.get("tokenizer_class") or read_config(config, optional=True).get("model_type")
    return re.sub("tokenizer(fast)?$", "", str(name).lower())


def read_named_tokens(folder: Path, settings: Config) -> dict[str, str]:
    """Special tokens by role ("bos_token", ...), which are also variables of a chat template."""
    extra = settings.get("extra_special_tokens")
    given = {role: settings[role] for role in _ROLES if role in settings}
    named = {}
    for role, token in (given | (extra if isinstance(extra, dict) else {})).items():
        text = token.get("content") if isinstance(token, dict) else token
        if not isinstance(text, str | None):
            settings.reject(role, "a token's text")
        named[role] = text
    implied = _IMPLIED_TOKENS.get(_family(folder, settings), {})
    return {role: text for role, text in (implied | named).items() if text}


def read_chat_templates(folder: Path, settings: Config) -> dict[str, str]:
    """Jinja sources by name. Template files take the place of any in tokenizer_config.json."""
    files = {path.stem: path for path in sorted(folder.glob(f"{TEMPLATE_FOLDER}/*.jinja"))}
    if (default := folder / "chat_template.jinja").exists():
        files["default"] = default
    if files:
        return {name: read_text(path) for name, path in files.items()}
    templates = settings.get("chat_template") or {}
    if isinstance(templates, str):
        return {"default": templates}
    if isinstance(templates, list) and all(isinstance(entry, dict) for entry in templates):
        templates = {str(entry.get("name")): entry.get("template") for entry in templates}
    if not isinstance(templates, dict) or not all(isinstance(source, str) for source in templates.values()):
        settings.reject("chat_template", "a template, or a list of named ones")
    return templates


def read_backend(folder: Path, settings: Config, named_tokens: Iterable[str]) -> Any:
    """The `tokenizers.Tokenizer`, which knows every added token and neither pads nor truncates."""
    if (folder / "tokenizer.json").exists():
        backend = _from_json(folder / "tokenizer.json")
    elif _family(folder, settings) == "gpt2" and (folder / "vocab.json").exists():
        backend = _from_gpt2_files(folder, settings)
    elif _family(folder, settings) in ("bert", "distilbert") and (folder / "vocab.txt").exists():
        backend = _from_bert_file(folder / "vocab.txt", settings)
    else:
        raise NotFoundError(
            f"{folder} has no tokenizer.json; copy the base model's there, or write one with transformers: "
            "AutoTokenizer.from_pretrained(folder).save_pretrained(folder)"
        )
    backend.no_padding()
    backend.no_truncation()
    _add_tokens(backend, settings, named_tokens)
    return backend


@contextmanager
def library_errors(context: str) -> Iterator[None]:
    """Report what `tokenizers` raises: mostly a bare Exception, and for a Rust panic a BaseException."""
    try:
        yield
    except BaseException as error:
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise FormatError(f"{context}: {printable(str(error))[:200]}") from None


def _from_json(path: Path) -> Any:
    text = read_text(path)
    try:
        with library_errors(f"{path} is not a tokenizer"):
            return tokenizers.Tokenizer.from_str(text)
    except FormatError:
        parse_json(text, str(path))  # explains a cut file, a web page or a Git LFS pointer better
        raise


def _from_gpt2_files(folder: Path, settings: Config) -> Any:
    vocabulary, lines = read_json_object(folder / "vocab.json"), read_text(folder / "merges.txt").split("\n")
    merges = [tuple(line.split()) for line in lines if line.strip() and not line.startswith("#version")]
    with library_errors(f"vocab.json and merges.txt in {folder} are not a tokenizer"):
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(
        add_prefix_space=settings.flag("add_prefix_space")
    )
    backend.decoder = tokenizers.decoders.ByteLevel()
    return backend


def _from_bert_file(path: Path, settings: Config) -> Any:
    words = read_text(path).removesuffix("\n").split("\n")
    vocabulary = {word: index for index, word in enumerate(words)}
    named = read_named_tokens(path.parent, settings)
    with library_errors(f"{path} is not BERT's vocabulary"):
        backend = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary, unk_token=named["unk_token"]))
        ends = ((named[role], vocabulary[named[role]]) for role in ("sep_token", "cls_token"))
        backend.post_processor = tokenizers.processors.BertProcessing(*ends)
    backend.normalizer = tokenizers.normalizers.BertNormalizer(
        handle_chinese_chars=settings.flag("tokenize_chinese_chars", True),
        strip_accents=settings.flag("strip_accents") if settings.has("strip_accents") else None,
        lowercase=settings.flag("do_lower_case", True),
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    backend.decoder = tokenizers.decoders.WordPiece()
    return backend


def _add_tokens(backend: Any, settings: Config, named_tokens: Iterable[str]) -> None:
    """Add the tokens that only tokenizer_config.json declares, as transformers does."""
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    declared = settings.section("added_tokens_decoder")
    for index in sorted(declared, key=lambda key: key.zfill(10)):
        token = declared.section(index)
        if not isinstance(token.get("content"), str):
            token.reject("content", "a token's text")
        if token["content"] not in known:
            flags = {name: token.flag(name) for name in _TOKEN_FLAGS if token.has(name)}
            backend.add_tokens([tokenizers.AddedToken(token["content"], **flags)])
    # A named token outside the vocabulary would get an id for which the model has no embedding.
    unmarked = [text for text in named_tokens if text not in known and backend.token_to_id(text) is not None]
    if unmarked:
        backend.add_special_tokens(unmarked)
