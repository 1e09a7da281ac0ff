"""POST /v1/messages and /v1/messages/count_tokens."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field

from budwood.chat.messages import Message
from budwood.server import limits
from budwood.server.anthropic.writer import MessagesWriter
from budwood.server.errors import invalid
from budwood.server.model import ServedModel
from budwood.server.openai.chat import ChatCompletionRequest
from budwood.server.openai.translation import SharedFields, objects, string, under_names, unreadable
from budwood.server.schema import Array, Range, Schema, missing, unsupported
from budwood.server.writer import Json

_NAMES = {"stop": "stop_sequences", "reasoning_effort": "output_config.effort"}


class _ToolChoice(Schema):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class _Thinking(Schema):
    type: Literal["enabled", "adaptive", "disabled"] = "disabled"
    budget_tokens: Annotated[int, Range(0)] | None = None
    display: str | None = None


class _Format(Schema):
    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class _OutputConfig(Schema):
    effort: str = "high"
    format: _Format | None = None


class MessagesRequest(SharedFields):
    """The body. As in Anthropic's API, the model thinks only if it is asked to."""

    messages: list[Any] = Field(max_length=limits.MAX_MESSAGES)
    system: Any = None
    max_tokens: Annotated[int, Range(1)] | None = None
    stop_sequences: Any = None
    tools: Array[dict[str, Any]] = Field(default_factory=list)
    tool_choice: _ToolChoice = Field(default_factory=_ToolChoice)
    thinking: _Thinking = Field(default_factory=_Thinking)
    output_config: _OutputConfig = Field(default_factory=_OutputConfig)
    container: Annotated[Any, unsupported("containers")] = None
    mcp_servers: Annotated[Any, unsupported("tools that the server runs", [])] = None

    def prepare(self, model: ServedModel) -> MessagesWriter:
        """Render and tokenize the conversation, and return the writer that holds the request."""
        with under_names(_NAMES):
            return MessagesWriter(self.to_chat().to_request(model))

    def to_chat(self) -> ChatCompletionRequest:
        """The same request in OpenAI's words."""
        messages = [{"role": "system", "content": _text(self.system, "system")}] if self.system else []
        messages += (
            turn for path, given in objects(self.messages, "messages") for turn in _turns(given, path)
        )
        choice, format, thinks = self.tool_choice, self.output_config.format, self.thinking.type != "disabled"
        if choice.type == "tool" and choice.name is None:
            raise missing("tool_choice.name")
        last: Message = messages[-1] if messages else {}
        body = {
            "messages": messages,
            "continue_final_message": last.get("role") == "assistant" and not last["tool_calls"],
            "max_tokens": self.max_tokens,
            "stop": self.stop_sequences,
            "tools": list(map(_tool, self.tools)),
            "tool_choice": {"any": "required", "tool": {"name": choice.name}}.get(choice.type, choice.type),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "reasoning_effort": self.output_config.effort if thinks else "none",
            "thinking_token_budget": self.thinking.budget_tokens if thinks else None,
            "response_format": format and {"type": format.type, "json_schema": {"schema": format.schema_}},
            "service_tier": None,
        }
        return ChatCompletionRequest.parse(self.shared() | body)


def count_tokens(model: ServedModel, body: Any) -> Json:
    """POST /v1/messages/count_tokens."""
    with under_names(_NAMES):
        request = MessagesRequest.parse(body).to_chat()
        target = model.target(request.model)
        is_plain = (
            not target.tokenizer.templates.format.chat_template
        )  # or the template places special tokens
        return {"input_tokens": len(target.tokenize(request.render(target)[0], special=is_plain))}


def _tool(tool: Json) -> Json:
    kind = tool.get("type")
    return tool | {"type": None if kind == "custom" else kind, "parameters": tool.get("input_schema")}


def _blocks(content: Any, path: str) -> Iterator[tuple[str, Json]]:
    return objects([{"type": "text", "text": content}] if isinstance(content, str) else content, path)


def _text(content: Any, path: str) -> str:
    texts = []
    for place, block in _blocks(content, path):
        if block.get("type") != "text":
            raise unreadable(place, block.get("type"))
        texts.append(string(block, place, "text"))
    return "\n".join(texts)


def _turns(given: Json, path: str) -> list[Message]:
    """A message's tool results, each a turn of its own, and then the rest of it."""
    if (role := given.get("role")) not in ("user", "assistant", "system"):
        raise invalid(f"{path}.role", '"user" or "assistant"', role)
    texts, thoughts, calls, results = [], [], [], []
    for place, block in _blocks(given.get("content"), f"{path}.content"):
        match block.get("type"), role:
            case "text", _:
                texts.append(string(block, place, "text"))
            case "thinking", "assistant":
                thoughts.append(string(block, place, "thinking"))
            case "redacted_thinking", "assistant":
                pass
            case "tool_use", "assistant":
                function = {"name": string(block, place, "name"), "arguments": block.get("input")}
                calls.append({"id": string(block, place, "id"), "function": function})
            case "tool_result", "user":
                text = _text(block.get("content") or "", f"{place}.content")
                result = {"role": "tool", "content": f"Error: {text}" if block.get("is_error") else text}
                results.append(result | {"tool_call_id": string(block, place, "tool_use_id")})
            case kind, _:
                raise unreadable(place, kind)
    turn = {"role": role, "content": "\n".join(texts), "tool_calls": calls}
    turn["reasoning_content"] = "".join(thoughts) if thoughts else None
    return results if results and not texts else [*results, turn]
