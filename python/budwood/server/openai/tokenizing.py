"""The tokenizer's routes, with the fields that vLLM gave them and that evaluation tools rely on."""

from typing import Any

from budwood.server.openai.fields import Fields
from budwood.server.openai.protocol import ServedModel
from budwood.server.openai.settings import token_ids


def tokenize(model: ServedModel, body: Any) -> dict[str, Any]:
    """POST /tokenize: the ids of a prompt or a conversation, which may be longer than the context."""
    fields = Fields(body)
    model.adapter(fields.optional("model", str))
    is_chat = body.get("messages") is not None
    if is_chat:
        opens_answer = fields.optional("add_generation_prompt", bool) is not False
        text = model.render_chat(fields, add_generation_prompt=opens_answer)
    else:
        text = fields.required("prompt", str)
    special = fields.optional("add_special_tokens", bool)
    fields.finish()
    tokens = model.tokenizer.encode(text, special=not is_chat if special is None else special)
    return {"count": len(tokens), "max_model_len": model.max_length, "tokens": tokens}


def detokenize(model: ServedModel, body: Any) -> dict[str, Any]:
    """POST /detokenize: the text of ids, special tokens included."""
    fields = Fields(body)
    model.adapter(fields.optional("model", str))
    tokens = token_ids("tokens", fields.take("tokens", required=True), model.vocab_size)
    fields.finish()
    return {"prompt": model.tokenizer.decode(tokens, skip_special=False)}


def describe_tokenizer(model: ServedModel) -> dict[str, Any]:
    """GET /tokenizer_info."""
    tokenizer = model.tokenizer
    ids = {"bos_token": tokenizer.bos_token_id, "eos_token": tokenizer.eos_token_id}
    named = {role: None if id_ is None else tokenizer.decode([id_], False) for role, id_ in ids.items()}
    return named | {
        "chat_template": tokenizer.chat_templates.get("default"),
        "model_max_length": model.max_length,
        "vocab_size": tokenizer.vocab_size,
    }
