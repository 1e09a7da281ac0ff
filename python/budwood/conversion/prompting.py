"""A tuned model's prompts, written for other programs: as Jinja, and as an Ollama Modelfile."""

import json
import re
from collections.abc import Mapping
from typing import Any

from budwood.chat.prompt_format import PromptFormat
from budwood.errors import BudwoodError
from budwood.io.gguf.folder import END_OF_PROMPTS
from budwood.models.tokenizer import Tokenizer

# What Budwood does for a model that has no template, or was tuned without it.
PLAIN_TEMPLATE = (
    "{% for message in messages %}{% if loop.index0 and message['role'] != 'assistant' %}{{ '\\n\\n' }}"
    "{% endif %}{{ message['content'] }}{% endfor %}"
)
_GO_TEMPLATE = (
    "{{ if .System }}%s{{ .System }}%s{{ else }}%s{{ end }}"
    '{{ range .Messages }}{{ if eq .Role "user" }}%s{{ else if eq .Role "assistant" }}%s{{ .Content }}%s'
    "{{ end }}{{ end }}%s"
)
_MARK = "\ue000"  # stands for a message's text; no template changes it
_QUOTES = 3 * '"'
_OLLAMA_NAMES = {"repetition_penalty": "repeat_penalty"}


def with_prompts(template: str, format: PromptFormat) -> str:
    """A chat template that first does what `format.apply` does."""
    lines = [
        f"if {name} is not defined %}}{{%- set {name} = {_literal(value)} %}}{{%- endif"
        for name, value in format.chat_template_kwargs.items()
        if name.isidentifier()
    ]
    if wrapper := _wrapper(format):
        text = " + message['content'] + ".join(map(_literal, wrapper))
        lines += [
            "set wrapped = namespace(messages=[])",
            "for message in messages",
            "if message['role'] == 'user' and message['content'] is string",
            f"set wrapped.messages = wrapped.messages + [{{'role': 'user', 'content': {text}}}]",
            "else",
            "set wrapped.messages = wrapped.messages + [message]",
            "endif",
            "endfor",
            "set messages = wrapped.messages",
        ]
    if format.system is not None:  # an empty one silences the template's own
        lines += [
            "if messages | selectattr('role', 'equalto', 'system') | list | length == 0",
            f"set messages = [{{'role': 'system', 'content': {_literal(format.system)}}}] + messages",
            "endif",
        ]
    if not lines:
        return template
    return "".join(f"{{%- {line} -%}}\n" for line in lines) + END_OF_PROMPTS + template


def _wrapper(format: PromptFormat) -> list[str]:
    """The texts between which each user message is put."""
    template = format.template
    if template is None or len(template.columns) != 1:
        return []
    return template.fill({template.columns[0]: _MARK}).split(_MARK)


def _literal(value: Any) -> str:
    """JSON's values in Jinja, with only the escapes that llama.cpp's Jinja reads."""
    if isinstance(value, str):
        escapes = {"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r", "\t": "\\t"}
        return f'"{value.translate(str.maketrans(escapes))}"'
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_literal, value))}]"
    return "none" if value is None else json.dumps(value)


def modelfile(file_name: str, tokenizer: Tokenizer, sampling: Mapping[str, Any]) -> str:
    """For `ollama create`. Ollama's defaults sample and penalise repeats, so each setting is stated."""
    lines = [f'FROM "./{file_name}"' if " " in file_name else f"FROM ./{file_name}"]
    if template := _go_template(tokenizer):
        lines.append(f"TEMPLATE {_QUOTES}{template}{_QUOTES}")
    system = tokenizer.templates.format.system
    if system and _QUOTES not in system and not system.endswith('"'):  # the template has it in any case
        lines.append(f"SYSTEM {_QUOTES}{system}{_QUOTES}")
    stops = (
        tokenizer.token_bytes(token).decode(errors="replace") for token in sorted(tokenizer.stop_token_ids)
    )
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if stop]
    settings = {"temperature": 0, "repetition_penalty": 1, **sampling}
    lines += [f"PARAMETER {_OLLAMA_NAMES.get(name, name)} {value}" for name, value in settings.items()]
    return "\n".join(lines) + "\n"


def _go_template(tokenizer: Tokenizer) -> str | None:
    """Ollama's kind of template, found from the text that the model's own puts around each message.

    None if that text is not fixed, which leaves Ollama to the template in the file.
    """
    bare = tokenizer.with_templates(format=tokenizer.templates.format.updated(prompt_template=""))

    def between(*roles: str) -> list[str]:
        text = bare.render_chat([{"role": role, "content": _MARK} for role in roles])
        starts_itself = tokenizer.encode("")[:1] == [tokenizer.bos_token_id]
        start = tokenizer.templates.named_tokens.get("bos_token", "") if starts_itself else ""
        return [_go_text(part) for part in text.removeprefix(start).split(_MARK)]

    try:
        opening, ending = between("user")
        before_system, after_system, _ = between("system", "user")
        has_turns = tokenizer.has_chat_template and tokenizer.templates.format.chat_template
        _, before_reply, after_reply, _ = between("user", "assistant", "user") if has_turns else [""] * 4
    except (BudwoodError, ValueError):
        return None
    question = "{{ .Content }}".join(map(_go_text, _wrapper(tokenizer.templates.format) or ["", ""]))
    return _GO_TEMPLATE % (before_system, after_system, opening, question, before_reply, after_reply, ending)


def _go_text(text: str) -> str:
    """Text that is neither an action of the template nor the end of the Modelfile's quotation."""
    return re.sub(r'\{(?=\{|\Z)|"(?="|\Z)', lambda match: f"{{{{ `{match[0]}` }}}}", text)
