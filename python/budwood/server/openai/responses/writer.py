"""A response, whole or as events. Its output is any reasoning, then any message, then the function calls."""

import itertools
from typing import Any

from budwood.generation import Completion, Update
from budwood.server.errors import ApiError
from budwood.server.model import GenerationRequest
from budwood.server.writer import Completions, Json, ResponseWriter, arguments_text, named_event

_PART_TYPES = {"reasoning": "reasoning_text", "message": "output_text"}  # by the type of their item


def response_of_item(item_id: str) -> str:
    """The id of the response whose output has this item."""
    return "resp_" + item_id.partition("_")[2].partition("_")[0]


class ResponsesWriter(ResponseWriter):
    """Writes a response, and stores it before the client can know that it has ended.

    Args:
        echo: The request's fields that the response repeats.
        history: The items before it; None if it is not to be stored.
    """

    def __init__(self, request: GenerationRequest, echo: Json, history: list[Json] | None) -> None:
        super().__init__(request)
        self._echo = echo
        self._history = history
        self._numbers = itertools.count()
        self._streamed: list[str] = []  # the types of the items that have begun; the last is open
        self._pieces: list[str] = []  # of the open item's text

    def whole(self, completions: Completions) -> Json:
        """The body of a response that is not streamed."""
        done = completions[0]
        is_cut = done.finish_reason == "length"
        response: Json = self._response("incomplete" if is_cut else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": self._output(done),
            "usage": self._usage(done),
        }
        if self._history is not None:
            self.request.target.model.responses.add(
                response["id"], {"input": self._history, "response": response}
            )
        return response

    def opening_events(self) -> str:
        """The response exists, and has no output yet."""
        response = self._response("in_progress")
        return self._event("created", response=response) + self._event("in_progress", response=response)

    def events(self, choice: int, update: Update) -> str:
        """New text. Calls wait for the end, as more of the message may follow them."""
        pieces = (("reasoning", update.reasoning), ("message", update.content))
        return "".join(self._delta(kind, text) for kind, text in pieces if text)

    def closing_events(self, completions: Completions) -> str:
        """The end of the open item, the items that have not begun, and the whole response."""
        response, events = self.whole(completions), []
        begun = len(self._streamed)
        for index, item in enumerate(response["output"]):
            if item["type"] == "function_call":
                events.append(self._call_events(index, item))
            elif index >= begun - 1:
                events += [self._begin(item["type"]) if index >= begun else "", self._end(index, item)]
        return "".join(events) + self._event(response["status"], response=response)

    def error_event(self, error: ApiError) -> str:
        """The end of a stream that failed."""
        failure = {"code": "server_error", "message": str(error)}
        return self._event("failed", response=self._response("failed") | {"error": failure})

    def _response(self, status: str) -> Json:
        config = self.request.config
        return {
            "id": f"resp_{self.key}",
            "object": "response",
            "created_at": self.created,
            "model": self.request.target.name,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            "temperature": config.temperature,
            "top_p": 1.0 if config.top_p is None else config.top_p,
        } | self._echo

    def _output(self, done: Completion) -> list[Json]:
        output = [self._item("reasoning", done.reasoning, "completed")] if done.reasoning else []
        if done.content or not (done.reasoning or done.tool_calls):
            status = "incomplete" if done.finish_reason == "length" else "completed"
            output.append(self._item("message", done.content or "", status))
        for index, call in enumerate(done.tool_calls):
            head = {"id": f"fc_{self.key}_{index}", "type": "function_call", "status": "completed"}
            function = {"name": call.name, "arguments": arguments_text(call)}
            output.append({**head, "call_id": self.call_id(0, index), **function})
        return output

    def _item(self, kind: str, text: str | None, status: str) -> Json:
        own: Json = {"summary": []} if kind == "reasoning" else {"role": "assistant"}
        content = [] if text is None else [_part(kind, text)]
        return {"id": self._item_id(kind), "type": kind, "status": status, "content": content} | own

    def _item_id(self, kind: str) -> str:
        return f"{'rs' if kind == 'reasoning' else 'msg'}_{self.key}"

    def _usage(self, done: Completion) -> Json:
        read, written = len(done.prompt_token_ids), len(done.token_ids)
        cached = done.cached_tokens if self.reports_cache else 0
        return {
            "input_tokens": read,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": written,
            "output_tokens_details": {"reasoning_tokens": done.reasoning_tokens},
            "total_tokens": read + written,
        }

    def _event(self, name: str, /, **fields: Any) -> str:
        return named_event(f"response.{name}", sequence_number=next(self._numbers), **fields)

    def _part_event(self, name: str, index: int, **fields: Any) -> str:
        if name.startswith("output_text"):
            fields["logprobs"] = []
        item_id = self._item_id(self._streamed[index])
        return self._event(name, item_id=item_id, output_index=index, content_index=0, **fields)

    def _delta(self, kind: str, text: str) -> str:
        events = ""
        if kind not in self._streamed:
            if self._streamed:
                events += self._end(0, self._item("reasoning", "".join(self._pieces), "completed"))
            events += self._begin(kind)
        self._pieces.append(text)
        return events + self._part_event(f"{_PART_TYPES[kind]}.delta", len(self._streamed) - 1, delta=text)

    def _begin(self, kind: str) -> str:
        index, self._pieces = len(self._streamed), []
        self._streamed.append(kind)
        added = self._event(
            "output_item.added", output_index=index, item=self._item(kind, None, "in_progress")
        )
        return added + self._part_event("content_part.added", index, part=_part(kind, ""))

    def _end(self, index: int, item: Json) -> str:
        (part,) = item["content"]
        return (
            self._part_event(f"{part['type']}.done", index, text=part["text"])
            + self._part_event("content_part.done", index, part=part)
            + self._event("output_item.done", output_index=index, item=item)
        )

    def _call_events(self, index: int, item: Json) -> str:
        place, arguments = {"item_id": item["id"], "output_index": index}, item["arguments"]
        begun = item | {"arguments": "", "status": "in_progress"}
        return (
            self._event("output_item.added", output_index=index, item=begun)
            + self._event("function_call_arguments.delta", **place, delta=arguments)
            + self._event("function_call_arguments.done", **place, name=item["name"], arguments=arguments)
            + self._event("output_item.done", output_index=index, item=item)
        )


def _part(kind: str, text: str) -> Json:
    extras: Json = {"annotations": [], "logprobs": []} if kind == "message" else {}
    return {"type": _PART_TYPES[kind], "text": text} | extras
