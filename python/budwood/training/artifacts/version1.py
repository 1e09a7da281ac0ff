"""Recognising the rows behind a version 1 checkpoint, whose identity hashed them as they were read then."""

import hashlib
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from budwood.chat.loss_masks import Renderer
from budwood.chat.messages import Example
from budwood.errors import BudwoodError
from budwood.io.tables import Table
from budwood.training.data.columns import Cells
from budwood.training.data.config import DataConfig
from budwood.training.data.corpus import Corpus
from budwood.training.data.layouts import ExampleParser
from budwood.training.objectives.sft import SupervisedTuning

_ROLES = {
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function"), "tool"),
    "human": "user",
}
_COMPARED_ROWS = 2000


def upgrade_identity(
    stored: dict[str, Any],
    current: Mapping[str, Any],
    objective: SupervisedTuning,
    train: Corpus[Example],
    valid: Corpus[Example] | None,
) -> None:
    """Put a stored identity in the current one's terms, where it stands for the same rows."""
    changed = False
    for name, corpus in (("data", train), ("valid", valid)):
        old = stored.get(name)
        if corpus and old != current[name] and old == _old_fingerprint(corpus, objective.config):
            stored[name], changed = current[name], True
    stored["tokens"] = current["tokens"]
    if changed or _has_other_tokens(train, objective.renderer):
        warnings.warn(
            "version 0.1.0 began this run, and some rows now come out differently; it goes on with "
            "them as they are now",
            stacklevel=4,
        )


def _old_fingerprint(corpus: Corpus[Example], config: DataConfig) -> str | None:
    """The hash that version 1 stored for these rows, if it could read them."""
    parser, digest = _OldParser(config.columns), hashlib.sha256()
    try:
        for row in _old_rows(corpus, config, parser):
            digest.update(parser.serialize(parser(row)).encode() + b"\xff")
    except (BudwoodError, LookupError, TypeError):
        return None
    return digest.hexdigest()


def _has_other_tokens(corpus: Corpus[Example], renderer: Renderer) -> bool:
    """Whether some row is no longer what version 1 made of it: the whole conversation, encoded at once."""
    for index in range(0, len(corpus), -(-len(corpus) // _COMPARED_ROWS)):
        row = corpus[index]
        if row.example.replies and row.sequences and renderer.tokenizer.templates.format.chat_template:
            text = renderer.render(row.example, row.example.messages)
            whole = renderer.tokenizer.encode_prompt(text, limit=renderer.max_length)
            tokens = row.sequences[0].tokens
            if len(row.sequences) > 1 or whole[: len(tokens)] != tokens:
                return True
    return False


def _old_rows(corpus: Corpus[Example], config: DataConfig, parser: ExampleParser) -> Iterator[Any]:
    source, named = corpus.source, bool(parser.named)
    if not source.paths:
        return map(source.row, range(len(source)))
    return Table(
        source.paths, config.format, config.sample_by, parser.match, named=named, trusts_quotes=True
    ).values()


class _OldParser(ExampleParser):
    """Leaves messages as they were written, and never looks for them in a text."""

    def build(self, cells: Cells) -> Example:
        part = next(iter(cells.columns))
        if part in ("text", "instruction"):
            return super().build(cells)._replace(chat_template_kwargs=None)
        context = _turns(cells, part, "user") if part == "prompt" else []
        rest = _turns(cells, "completion", "assistant") if context else list(map(_message, cells.items(part)))
        system = cells.text("system", optional=True)
        if system and all(message["role"] != "system" for message in context + rest):
            context.insert(0, {"role": "system", "content": system})
        whole = context + rest
        replies = tuple(
            index
            for index, message in enumerate(whole)
            if message.pop("weight", 1)
            and index >= len(context)
            and message["role"] == "assistant"
            and (message["content"].strip() or message.get("tool_calls"))
        )
        tools = cells.items("tools") if cells.get("tools") else None
        return Example("", tuple(whole[: replies[-1] + 1] if replies else whole), replies, tools)


def _turns(cells: Cells, part: str, role: str) -> list[dict[str, Any]]:
    value = cells.get(part)
    return list(map(_message, value)) if isinstance(value, list) else [{"role": role, "content": value}]


def _message(item: Mapping[str, Any]) -> dict[str, Any]:
    fields = {str(key).lower(): value for key, value in item.items() if value is not None}
    role = str(fields.pop("role", fields.pop("from", None))).strip().lower()
    content = fields.pop("content", fields.pop("value", ""))
    if isinstance(content, list):
        content = "".join(part["text"] for part in content)
    return {"role": _ROLES.get(role, role), "content": content, **dict(sorted(fields.items()))}
