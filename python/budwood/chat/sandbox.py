"""Jinja from a model's folder, run in a sandbox with the settings of transformers."""

import functools
import json
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from budwood.chat.bounds import MAX_CHARACTERS, LimitError, bounded, bounded_items, check_call, check_operator
from budwood.errors import FormatError, InvalidArgumentError

MAX_SECONDS = 10  # of this thread's CPU time, so a busy machine refuses nothing more
MAX_SOURCE_CHARACTERS = 1 << 18  # the longest published templates have 20,000

_OUTPUT = "rendered output"  # not an identifier, so no template can name it


class _RefusalError(Exception):
    """A template called `raise_exception`."""


@dataclass
class _Output:
    started: float = field(default_factory=time.thread_time)
    length: int = 0
    spans: list[tuple[int, int]] = field(default_factory=list)


class _GenerationTag(Extension):
    """`{% generation %}...{% endgeneration %}` renders its body, and notes where in the output it lies."""

    tags = {"generation"}  # noqa: RUF012 - the base class declares it so

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_mark"), [], [], body).set_lineno(line)

    @jinja2.pass_context
    def _mark(self, context: Context, caller: Callable[[], str]) -> str:
        output, text = context[_OUTPUT], caller()
        output.spans.append((output.length, output.length + len(text)))
        return text


def _raise_exception(message: object) -> NoReturn:
    raise _RefusalError(message)


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    # Jinja's own filter sorts keys and escapes for HTML, which no model saw in training.
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _check_time(context: Context) -> None:
    if time.thread_time() - context[_OUTPUT].started > MAX_SECONDS:
        raise LimitError(f"ran for more than {MAX_SECONDS} seconds")


class _WithChecks(NodeTransformer):
    """Begins every body that can repeat with a look at the clock, and measures what expressions build."""

    def generic_visit(self, node: nodes.Node, *_: Any, **__: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For | nodes.Macro | nodes.CallBlock | nodes.Block):
            check = _filtered(nodes.ContextReference(), "_check_time")
            node.body.insert(0, nodes.ExprStmt(check).set_lineno(node.lineno))
        elif isinstance(node, nodes.Concat):
            return _filtered(_filtered(nodes.List(node.nodes), "_bounded"), "join").set_lineno(node.lineno)
        elif isinstance(node, nodes.List | nodes.Dict | nodes.Tuple) and getattr(node, "ctx", "") != "store":
            return _filtered(node, "_bounded").set_lineno(node.lineno)
        return node


def _filtered(node: nodes.Node, name: str) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None)


def _checked_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    first = int(hasattr(function, "jinja_pass_arg"))  # some take the context before their subject

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        check_call(name, arguments[first], (*arguments[first + 1 :], *keywords.values()))
        result = function(*arguments, **keywords)
        if isinstance(result, Iterator):
            return bounded_items(result)
        return bounded(result) if isinstance(result, str) else result

    return call


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**", "%"})

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        check_operator(operator, left, right)
        return super().call_binop(context, operator, left, right)

    def call(self, context: Context, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        method = getattr(function, "__wrapped__", function)  # the sandbox wraps `str.format`
        name, subject = getattr(method, "__name__", ""), getattr(method, "__self__", None)
        given = [value for key, value in keywords.items() if not key.startswith("_")]
        if name == "join" and arguments:  # the method's subject is the filter's argument
            arguments = (list(arguments[0]),)
            check_call(name, arguments[0], [subject])
        else:
            check_call(name, subject, (*arguments, *given))
        return super().call(context, function, *arguments, **keywords)


@functools.lru_cache(maxsize=32)
def _compile(source: str) -> jinja2.Template:
    if len(source) > MAX_SOURCE_CHARACTERS:
        raise FormatError(f"the chat template is longer than {MAX_SOURCE_CHARACTERS:,} characters")
    environment = _Environment(
        trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=[_GenerationTag, loopcontrols]
    )
    filters = environment.filters | {"tojson": _tojson}
    environment.filters = {name: _checked_filter(name, function) for name, function in filters.items()}
    environment.filters["_bounded"] = bounded
    del environment.globals["lipsum"]
    environment.filters["_check_time"] = _check_time
    environment.globals["raise_exception"] = _raise_exception
    try:
        return environment.from_string(_WithChecks().visit(environment.parse(source)))
    except jinja2.TemplateSyntaxError as error:
        problem = f"line {error.lineno}: {error.message}"
        raise FormatError(f"the chat template is not valid Jinja: {problem}") from error
    except (RecursionError, SyntaxError) as error:
        raise FormatError(f"the chat template cannot be compiled: {error}") from error


def render(source: str, variables: Mapping[str, Any]) -> tuple[str, list[tuple[int, int]]]:
    """The template's text, and the character spans that its generation tags enclose."""
    template, output, pieces = _compile(source), _Output(), []
    try:
        for piece in template.generate({**variables, _OUTPUT: output}):
            pieces.append(piece)
            output.length += len(piece)
            if output.length > MAX_CHARACTERS:
                raise LimitError(f"wrote more than {MAX_CHARACTERS:,} characters")
    except LimitError as error:
        raise InvalidArgumentError(
            f"the chat template {error}; shorten the conversation, or mend the template"
        ) from None
    except _RefusalError as error:
        raise InvalidArgumentError(f"the chat template refuses these messages: {error}") from None
    except SecurityError as error:
        raise FormatError(f"the chat template tried to leave its sandbox: {error}") from error
    except Exception as error:  # a template is someone else's program, and can raise anything
        raise InvalidArgumentError(
            f"the chat template failed on these messages ({type(error).__name__}: {error}); "
            "check that each has the fields it expects, usually a role and a string as content"
        ) from error
    return "".join(pieces), output.spans
