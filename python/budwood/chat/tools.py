"""The tools that a conversation offers, and what its reply may do with them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from budwood.chat.messages import MessageError, wrong_value

MAX_TOOLS = 512
NAME_CHARACTERS = re.compile(r"[\w./-]*")

_MAX_NAME_CHARACTERS = 128


@dataclass(frozen=True)
class Tool:
    """A function that a model may call.

    Attributes:
        parameters: The JSON schema of its arguments.
        strict: Whether a schema that cannot be enforced in full is an error.
    """

    name: str
    description: str | None
    parameters: Mapping[str, Any]
    strict: bool = False

    def to_dict(self) -> dict[str, Any]:
        """OpenAI's form, which chat templates expect."""
        function = {"name": self.name, "description": self.description or "", "parameters": self.parameters}
        return {"type": "function", "function": function}


@dataclass(frozen=True)
class ToolUse:
    """The calls that a reply may make.

    Attributes:
        tools: Those that may be called.
        required: Whether the reply must consist of calls.
        parallel: Whether it may make several.
    """

    tools: tuple[Tool, ...] = ()
    required: bool = False
    parallel: bool = True

    @classmethod
    def of(cls, tools: Sequence[Tool], choice: Any = None, parallel: bool = True) -> Self:
        """`choice` is "auto", "none", "required", a tool's name, or one of OpenAI's objects."""
        if not isinstance(parallel, bool):
            raise wrong_value("parallel_tool_calls", "true or false", parallel)
        if choice is None or choice in ("auto", "none"):
            return cls(() if choice == "none" else tuple(tools), False, parallel)
        if not tools:
            raise MessageError("tool_choice", "asks for a call, but there are no tools")
        if choice == "required":
            return cls(tuple(tools), True, parallel)
        if isinstance(choice, Mapping) and choice.get("type") == "allowed_tools":
            allowed = choice.get("allowed_tools", choice)
            if not isinstance(allowed, Mapping) or not isinstance(allowed.get("tools"), list):
                raise wrong_value("tool_choice.allowed_tools", "an object with `mode` and `tools`", allowed)
            chosen = {tool.name: tool for tool in (_named(tools, each) for each in allowed["tools"])}
            return cls.of([*chosen.values()], allowed.get("mode"), parallel)
        return cls((_named(tools, choice),), True, False)


def normalize_tools(tools: Any) -> tuple[Tool, ...]:
    """Tools in OpenAI's form, with or without its `function` wrapper."""
    if tools is None:
        return ()
    if not isinstance(tools, list | tuple):
        raise wrong_value("tools", 'a list of {"type": "function", "function": {"name": ...}}', tools)
    if len(tools) > MAX_TOOLS:
        raise MessageError("tools", f"has {len(tools):,} items, and the limit is {MAX_TOOLS}")
    found: dict[str, Tool] = {}
    for index, given in enumerate(tools):
        tool = given if isinstance(given, Tool) else _tool(given, f"tools[{index}]")
        if found.setdefault(tool.name, tool) is not tool:
            raise MessageError(f"tools[{index}]", f"is a second tool called {tool.name!r}")
    return tuple(found.values())


def as_served(tools: list[Any] | None) -> list[Any] | None:
    """A training row's tools as a request's would reach the template. Those of another form stay."""
    try:
        return [tool.to_dict() for tool in normalize_tools(tools)] or None
    except MessageError:
        return tools


def _tool(given: Any, path: str) -> Tool:
    if not isinstance(given, Mapping):
        raise wrong_value(path, 'an object such as {"type": "function", "function": {"name": ...}}', given)
    if given.get("type") not in (None, "function"):
        problem = f"is {given['type']!r:.40}, but the only tools are functions that the client runs"
        raise MessageError(f"{path}.type", problem, unsupported=True)
    if "function" in given:
        return _tool(given["function"], f"{path}.function")
    name, description, parameters, strict = map(given.get, ("name", "description", "parameters", "strict"))
    if not (
        isinstance(name, str) and 0 < len(name) <= _MAX_NAME_CHARACTERS and NAME_CHARACTERS.fullmatch(name)
    ):
        raise wrong_value(
            f"{path}.name", f"up to {_MAX_NAME_CHARACTERS} letters, digits or any of _-./", name
        )
    if not isinstance(description, str | None):
        raise wrong_value(f"{path}.description", "text", description)
    if not isinstance(strict, bool | None):
        raise wrong_value(f"{path}.strict", "true or false", strict)
    if parameters is None or parameters == {}:
        parameters = {"type": "object", "properties": {}}
    # Many data sets write Python's name for the type.
    if not isinstance(parameters, Mapping) or parameters.get("type", "object") not in ("object", "dict"):
        raise wrong_value(f"{path}.parameters", "the JSON schema of an object", parameters)
    return Tool(name, description, parameters, bool(strict))


def _named(tools: Sequence[Tool], choice: Any) -> Tool:
    function = choice.get("function", choice) if isinstance(choice, Mapping) else choice
    name = function.get("name") if isinstance(function, Mapping) else function
    for tool in tools:
        if tool.name == name:
            return tool
    raise wrong_value(
        "tool_choice", '"auto", "none", "required" or the name of one of the tools', name or choice
    )
