"""The Responses API: its `request`, the `items` of a conversation, and the `writer` of a response."""

from budwood.server.openai.responses.request import ResponsesRequest, delete_response, get_response

__all__ = ["ResponsesRequest", "delete_response", "get_response"]
