"""Anthropic's Messages API, as a translation to and from a chat request."""

from budwood.server.anthropic.request import MessagesRequest, count_tokens
from budwood.server.anthropic.writer import error_body

__all__ = ["PATH", "MessagesRequest", "count_tokens", "error_body"]

PATH = "/v1/messages"
