"""A model's tokenizer: text to ids and back, its special tokens and its chat templates."""

import copy
import dataclasses
import filecmp
import hashlib
import json
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache, cached_property
from itertools import chain
from pathlib import Path
from typing import Any, Self

from budwood.chat.messages import Messages as Messages
from budwood.chat.prompt_format import PromptFormat
from budwood.chat.templates import ChatTemplates, Span
from budwood.errors import BudwoodError, DTypeError, InvalidArgumentError, OutOfRangeError
from budwood.io.hub import find_model
from budwood.models.config import read_end_tokens
from budwood.models.tokenizer_files import (
    library_errors,
    read_backend,
    read_chat_templates,
    read_named_tokens,
    read_settings,
)

_CANNOT_ENCODE = "the model's tokenizer cannot encode this text"
_MARK = "\ue000"  # no vocabulary merges it with a neighbour
_CONTEXT_CHARACTERS = 256  # of a text, that can decide how the next is split
_UNSETTLED_TOKENS = 32  # at the end of a text's prefix, which may differ from the whole text's
_MAX_TOKEN_CHARACTERS = 256  # on average; what lies beyond that is not looked at
_BATCH_CHARACTERS = 1 << 19  # an encoding takes hundreds of bytes for each
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")


@cache
def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE spells a visible Latin-1 byte as itself, and the others from U+0100 up."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != 0x20]
    others = sorted(set(range(256)) - set(visible))
    return {chr(byte): byte for byte in visible} | {chr(256 + i): byte for i, byte in enumerate(others)}


def _checked(text: str) -> str:
    if not isinstance(text, str):
        raise DTypeError(f"only a string can be tokenized, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidArgumentError(
            f"the text is not valid Unicode: character {error.start} is a lone surrogate; "
            "check the encoding that it was read with"
        ) from None
    return text


class Tokenizer:
    """The tokenizer in a model's folder. Several threads may use it at once.

    Attributes:
        bos_token_id: The start token, if the tokenizer names one.
        eos_token_id: The token that ends a text, if any file names one.
        end_token_ids: Every token that config.json, generation_config.json or the tokenizer says ends a text.
        chat_templates: Jinja sources by name; a lone template is called "default".
    """

    chat_templates: dict[str, str]
    templates: ChatTemplates

    def __init__(self, folder: Path, base: "Tokenizer | None" = None) -> None:
        """An adapter's folder takes from its `base` whatever it does not have itself."""
        settings = read_settings(folder)
        self.folder = folder
        self.chat_templates = read_chat_templates(folder, settings) or (base.chat_templates if base else {})
        named = {**(base.templates.named_tokens if base else {}), **read_named_tokens(folder, settings)}
        described = settings.get("response_template")
        base_replies = base.templates.response_template if base else None
        self.templates = ChatTemplates(
            self.chat_templates,
            named,
            PromptFormat.load(folder, base.templates.format if base else None),
            response_template=json.dumps(described) if described else base_replies,
        )
        shares_backend = base and _has_vocabulary_of(folder, base.folder)
        self._backend: Any = (
            base._backend if base and shares_backend else read_backend(folder, settings, named.values())
        )
        ids = {role: self.token_id(token) for role, token in named.items()}
        inherited = (base.eos_token_id, *base.end_token_ids) if base else ()
        ends = [
            id_ for id_ in (ids.get("eos_token"), *read_end_tokens(folder), *inherited) if id_ is not None
        ]
        self.bos_token_id: int | None = ids.get("bos_token")
        self.eos_token_id: int | None = ends[0] if ends else None
        self.end_token_ids: frozenset[int] = frozenset(ends)

    def with_templates(self, **changes: Any) -> Self:
        """The same tokens, with other values for fields of `templates`."""
        changed = copy.copy(self)
        changed.templates = dataclasses.replace(self.templates, **changes)
        vars(changed).pop("stop_token_ids", None)
        return changed

    def encode(self, text: str, special: bool = True, *, limit: int | None = None) -> list[int]:
        """The ids of `text`. `special` adds the tokenizer's own tokens, but never a second start token.

        Of a text that is far beyond `limit` tokens, only the first `limit + 1` are worked out.
        """
        if limit is not None and isinstance(text, str):
            length = 4 * (limit + _UNSETTLED_TOKENS) + 4096
            while length < len(text):
                ids = self.encode_batch([text[:length]], special)[0]
                if len(ids) > limit + _UNSETTLED_TOKENS or length > _MAX_TOKEN_CHARACTERS * limit + (1 << 16):
                    return ids[: limit + 1]
                length *= 2
        return self.encode_batch([text], special)[0]

    def encode_prompt(self, rendered: str, *, limit: int | None = None) -> list[int]:
        """The ids of `render_chat`'s text. A template places the special tokens itself."""
        return self.encode(rendered, not self.templates.format.chat_template, limit=limit)

    def encode_after(self, before: str, text: str, *, limit: int | None = None) -> list[int]:
        """The ids with which a model would write `text` after the ids of `before`.

        They are those of the joined text, unless a token would straddle the join.
        """
        for lead in (before[-_CONTEXT_CHARACTERS:], "", _MARK):
            start = self.encode(lead, False)
            ids = self.encode(lead + text, False, limit=limit and limit + len(start))
            # SentencePiece puts a space before a text that stands alone.
            first = self.token_bytes(ids[0]) if ids and before and not lead else b""
            if ids[: len(start)] == start and text[:64].encode()[: len(first)] == first[:64]:
                return ids[len(start) :]
        return self.encode(text, False, limit=limit)

    def encode_batch(self, texts: Iterable[str], special: bool = True) -> list[list[int]]:
        """`encode` for many texts, without the GIL."""
        if isinstance(texts, str):
            raise DTypeError("encode_batch takes a list of strings; use encode for one")
        checked = list(map(_checked, texts))
        with library_errors(_CANNOT_ENCODE):
            encodings = self._backend.encode_batch_fast(checked, add_special_tokens=special)
        return [encoding.ids[self._extra_starts(encoding) :] for encoding in encodings]

    def encode_within(
        self, texts: Sequence[str | tuple[str, str]], limit: int, keep_end: bool = False
    ) -> list[tuple[list[int], list[int] | None, bool]]:
        """Texts or pairs with the tokenizer's own tokens, cut as transformers' `truncation=True` cuts them.

        Each gives its ids, a pair's token types, and whether it was cut.
        """
        inputs = [
            self._enough_of(text, limit, keep_end)
            if isinstance(text, str)
            else tuple(self._enough_of(each, limit, keep_end) for each in text)
            for text in texts
        ]
        longest = max((len(text if isinstance(text, str) else "".join(text)) for text in inputs), default=0)
        step = 1 + _BATCH_CHARACTERS // (1 + longest)
        batches = (self._backend.encode_batch_fast(inputs[i : i + step]) for i in range(0, len(inputs), step))
        results = []
        with library_errors(_CANNOT_ENCODE):
            for text, encoding in zip(inputs, chain.from_iterable(batches), strict=True):
                if cut := len(encoding) > limit:
                    encoding = self._truncated([text] if isinstance(text, str) else text, limit, keep_end)
                results.append((encoding.ids, None if isinstance(text, str) else encoding.type_ids, cut))
        return results

    def _enough_of(self, text: str, limit: int, keep_end: bool) -> str:
        """Of a text that is far beyond `limit` tokens, one end, which is still beyond it."""
        length = 8 * (limit + _UNSETTLED_TOKENS) + 4096
        while length < len(text):
            part = text[-length:] if keep_end else text[:length]
            if len(self.encode_batch([part])[0]) > limit + _UNSETTLED_TOKENS:
                return part
            length *= 4
        return _checked(text)

    def _truncated(self, texts: Sequence[str], limit: int, keep_end: bool) -> Any:
        """The shorter text of a pair keeps up to half of the room, and the longer one gets the rest."""
        parts = self._backend.encode_batch_fast(list(texts), add_special_tokens=False)
        room = max(0, limit - self._backend.num_special_tokens_to_add(len(parts) == 2))
        for part, sharers in zip(sorted(parts, key=len), range(len(parts), 0, -1), strict=True):
            part.truncate(room // sharers, direction="left" if keep_end else "right")
            room -= len(part)
        return self._backend.post_process(*parts)

    def encode_with_offsets(self, text: str, special: bool = True) -> tuple[list[int], list[Span]]:
        """The ids, and each one's span of characters in `text`; (0, 0) for a token that `special` added."""
        checked = _checked(text)
        with library_errors(_CANNOT_ENCODE):
            encoding = self._backend.encode(checked, add_special_tokens=special)
        skip = self._extra_starts(encoding)
        return encoding.ids[skip:], encoding.offsets[skip:]

    def _extra_starts(self, encoding: Any) -> int:
        """1 if the tokenizer put a start token before a text that began with one."""
        return int(encoding.ids[:2] == [self.bos_token_id] * 2 and encoding.sequence_ids[0] is None)

    def decode(self, ids: Iterable[int], skip_special: bool = True) -> str:
        """The text of `ids`. Those with which a model pads its vocabulary have none."""
        try:
            return str(self._backend.decode(list(ids), skip_special_tokens=skip_special))
        except OverflowError:
            raise OutOfRangeError(f"token ids run from 0 to {self.vocab_size - 1}") from None
        except TypeError:
            raise DTypeError("token ids must be a flat sequence of integers") from None

    @property
    def has_chat_template(self) -> bool:
        """Whether the model knows how to lay out a conversation."""
        return bool(self.chat_templates)

    def render_chat(self, messages: Messages, add_generation_prompt: bool = True, **options: Any) -> str:
        """The conversation as the model's template writes it.

        Options are those of transformers' `apply_chat_template`: `tools`, `documents`, `chat_template` (a
        name, or Jinja source), `continue_final_message`, and the template's own variables.
        """
        return self.render_chat_with_spans(messages, add_generation_prompt, **options)[0]

    def render_chat_with_spans(
        self, messages: Messages, add_generation_prompt: bool = False, **options: Any
    ) -> tuple[str, list[Span]]:
        """`render_chat`, and the spans inside `{% generation %}` tags (none, for most templates)."""
        return self.templates.render(messages, add_generation_prompt, **options)

    def encode_chat(
        self, messages: Messages, add_generation_prompt: bool = True, **options: Any
    ) -> list[int]:
        """The ids of `render_chat`'s text. The template alone places special tokens."""
        return self.encode_prompt(self.render_chat(messages, add_generation_prompt, **options))

    @cached_property
    def stop_token_ids(self) -> frozenset[int]:
        """The end tokens, and the one with which the chat template closes a reply, if no file names that."""
        exchange = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _MARK}]
        if self.chat_templates:
            with suppress(BudwoodError):  # whoever uses the template will hear of its fault
                tail = self.encode(self.render_chat(exchange, False).partition(_MARK)[2], False)
                closers = self.special_token_ids | self.end_token_ids
                return self.end_token_ids.union([token for token in tail if token in closers][:1])
        return self.end_token_ids

    @cached_property
    def vocab_size(self) -> int:
        """The number of tokens. A model's own vocabulary may be padded beyond it."""
        return int(self._backend.get_vocab_size())

    @cached_property
    def special_token_ids(self) -> frozenset[int]:
        """The tokens that `decode` skips."""
        added = self._backend.get_added_tokens_decoder()
        return frozenset(index for index, token in added.items() if token.special)

    def token_id(self, token: str) -> int | None:
        """The id of a token, spelled as in the vocabulary."""
        index: int | None = self._backend.token_to_id(token)
        return index

    def token_bytes(self, token_id: int) -> bytes:
        """What a token adds in the middle of a text, which may be part of a character."""
        if not 0 <= token_id < 2**32:
            raise OutOfRangeError(f"token ids run from 0 to {self.vocab_size - 1}; got {token_id}")
        piece: str = self._backend.id_to_token(token_id) or ""
        if "ByteLevel" in self._decoder_steps:
            alphabet = _byte_level_alphabet()
            # A token that was added by hand can hold characters outside the alphabet.
            return (
                bytes(map(alphabet.__getitem__, piece)) if set(piece) <= alphabet.keys() else piece.encode()
            )
        if "ByteFallback" in self._decoder_steps and (match := _FALLBACK_BYTE.fullmatch(piece)):
            return bytes.fromhex(match[1])
        return piece.replace("▁", " ").encode()

    @cached_property
    def _decoder_steps(self) -> set[str]:
        decoder = self._backend.decoder
        description = {} if decoder is None else json.loads(decoder.__getstate__())
        return {step.get("type") for step in description.get("decoders", [description])}

    def to_json(self) -> str:
        """The tokenizer in the format of tokenizer.json."""
        return str(self._backend.to_str())

    @cached_property
    def fingerprint(self) -> str:
        """Equal for two tokenizers exactly when every id stands for the same token in both."""
        vocabulary = json.dumps(self._backend.get_vocab(), sort_keys=True)
        return hashlib.sha256(vocabulary.encode()).hexdigest()


def _has_vocabulary_of(folder: Path, base: Path) -> bool:
    own, theirs = folder / "tokenizer.json", base / "tokenizer.json"
    return not own.is_file() or (theirs.is_file() and filecmp.cmp(own, theirs, shallow=False))


def load_tokenizer(name_or_folder: str | os.PathLike[str]) -> Tokenizer:
    """Load the tokenizer of a model on the Hugging Face hub or in a folder."""
    return Tokenizer(find_model(name_or_folder))
