"""The routes that run no model: its names, and its tokenizer with the fields that vLLM gave it."""

from typing import Any

from budwood.server.encoders import ServedEncoders
from budwood.server.errors import ApiError, shown
from budwood.server.model import ServedModel
from budwood.server.openai.fields import ConversationFields
from budwood.server.schema import Schema
from budwood.server.writer import Json


class _TokenizePromptRequest(Schema):
    model: str | None = None
    prompt: str
    add_special_tokens: bool = True


class _TokenizeChatRequest(ConversationFields):
    model: str | None = None
    add_special_tokens: bool = False


class _DetokenizeRequest(Schema):
    model: str | None = None
    tokens: list[Any]


def tokenize(model: ServedModel, body: Any) -> Json:
    """POST /tokenize: the ids of a prompt or a conversation, which may be longer than the context."""
    request: _TokenizeChatRequest | _TokenizePromptRequest
    if isinstance(body, dict) and body.get("messages") is not None:
        request = _TokenizeChatRequest.parse(body)
        text, _ = request.render(model.target(request.model))
    else:
        request = _TokenizePromptRequest.parse(body)
        text = request.prompt
    tokens = model.target(request.model).tokenize(text, special=request.add_special_tokens)
    return {"count": len(tokens), "max_model_len": model.max_length, "tokens": tokens}


def detokenize(model: ServedModel, body: Any) -> Json:
    """POST /detokenize: the text of ids, special tokens included."""
    request = _DetokenizeRequest.parse(body)
    target = model.target(request.model)
    return {"prompt": target.tokenizer.decode(target.token_ids("tokens", request.tokens), skip_special=False)}


def describe_tokenizer(model: ServedModel) -> Json:
    """GET /tokenizer_info."""
    tokenizer = model.target(None).tokenizer
    ids = {"bos_token": tokenizer.bos_token_id, "eos_token": tokenizer.eos_token_id}
    named = {role: None if id_ is None else tokenizer.decode([id_], False) for role, id_ in ids.items()}
    return named | {
        "chat_template": tokenizer.chat_templates.get("default"),
        "model_max_length": model.max_length,
        "vocab_size": tokenizer.vocab_size,
    }


def list_models(model: ServedModel | None, encoders: ServedEncoders) -> Json:
    """GET /v1/models."""
    cards = [language_card(model, name) for name in model.names] if model else []
    return {
        "object": "list",
        "data": cards + [describe_model(None, encoders, name) for name in encoders.targets],
    }


def describe_model(model: ServedModel | None, encoders: ServedEncoders, name: str) -> Json:
    """GET /v1/models/NAME."""
    if target := encoders.targets.get(name):
        return _card(name, encoders.created, target.parent, target.pipeline.tokenizer.max_length)
    if model:
        return language_card(model, model.target(name).name)
    message = f"the model {shown(name)} does not exist; choose from {', '.join(encoders.targets)}"
    raise ApiError(message, "model", "model_not_found", status=404)


def language_card(model: ServedModel, name: str) -> Json:
    """The description of the language model, or of one of its adapters."""
    return _card(name, model.created, None if name == model.name else model.name, model.max_length)


def _card(name: str, created: int, parent: str | None, length: int) -> Json:
    card = {"id": name, "object": "model", "created": created, "owned_by": "budwood"}
    return card | {"parent": parent, "max_model_len": length}
