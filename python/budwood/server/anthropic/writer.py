"""A message, whole or as events. Its blocks are any thinking, then any text, then the uses of tools."""

from budwood.generation import Completion, Update
from budwood.server.errors import ApiError
from budwood.server.model import GenerationRequest
from budwood.server.writer import Completions, Json, ResponseWriter, arguments_text, named_event

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def error_body(error: ApiError) -> Json:
    """An error as Anthropic's clients expect it."""
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": str(error)}}


class MessagesWriter(ResponseWriter):
    """Writes the assistant's message."""

    def __init__(self, request: GenerationRequest) -> None:
        super().__init__(request)
        self._begun: list[str] = []  # the types of the blocks so far; the last is open

    def whole(self, completions: Completions) -> Json:
        """The body of a response that is not streamed."""
        done = completions[0]
        blocks = [_text_block(kind, text) for kind, text in _texts(done)]
        blocks += [
            self._tool_use(index, call.name, call.arguments) for index, call in enumerate(done.tool_calls)
        ]
        return self._message(blocks or [_text_block("text", "")], len(done.token_ids)) | _ending(done)

    def opening_events(self) -> str:
        """The message, with no content yet."""
        return named_event("message_start", message=self._message([], 0))

    def events(self, choice: int, update: Update) -> str:
        """New text. Uses of tools wait for the end, as more text may follow them."""
        events = ""
        for kind, text in _texts(update):
            events += "" if kind in self._begun else self._begin(_text_block(kind, ""))
            events += self._delta({"type": f"{kind}_delta", kind: text})
        return events

    def closing_events(self, completions: Completions) -> str:
        """The uses of tools, and why the message ended."""
        done, events = completions[0], ""
        for index, call in enumerate(done.tool_calls):
            events += self._begin(self._tool_use(index, call.name, {}))
            events += self._delta({"type": "input_json_delta", "partial_json": arguments_text(call)})
        if not self._begun:
            events += self._begin(_text_block("text", ""))
        ending = named_event("message_delta", delta=_ending(done), usage=self._usage(len(done.token_ids)))
        return events + self._end() + ending + named_event("message_stop")

    def error_event(self, error: ApiError) -> str:
        """The end of a stream that failed."""
        return named_event("error", error=error_body(error)["error"])

    def _message(self, blocks: list[Json], written: int) -> Json:
        return {
            "id": f"msg_{self.key}",
            "type": "message",
            "role": "assistant",
            "model": self.request.target.name,
            "content": blocks,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(written),
        }

    def _usage(self, written: int) -> Json:
        return {"input_tokens": len(self.request.prompts[0].tokens), "output_tokens": written}

    def _tool_use(self, index: int, name: str, arguments: Json) -> Json:
        return {"type": "tool_use", "id": self.call_id(0, index, "toolu"), "name": name, "input": arguments}

    def _begin(self, block: Json) -> str:
        ending = self._end() if self._begun else ""
        self._begun.append(block["type"])
        return ending + named_event("content_block_start", index=len(self._begun) - 1, content_block=block)

    def _delta(self, delta: Json) -> str:
        return named_event("content_block_delta", index=len(self._begun) - 1, delta=delta)

    def _end(self) -> str:
        return named_event("content_block_stop", index=len(self._begun) - 1)


def _texts(new: Completion | Update) -> list[tuple[str, str]]:
    return [(kind, text) for kind, text in (("thinking", new.reasoning), ("text", new.content)) if text]


def _text_block(kind: str, text: str) -> Json:
    return {"type": kind, kind: text} | ({"signature": ""} if kind == "thinking" else {})


def _ending(done: Completion) -> Json:
    if done.finish_reason == "length":
        reason = "max_tokens"
    else:
        reason = "tool_use" if done.tool_calls else "stop_sequence" if done.stop_string else "end_turn"
    return {"stop_reason": reason, "stop_sequence": done.stop_string if reason == "stop_sequence" else None}
