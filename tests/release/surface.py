"""Describing the public surface as JSON, and telling an addition to it from a break."""

import dataclasses
import importlib
import inspect
import json
import urllib.request

import click
from click.testing import CliRunner

import budwood
from budwood.cli.app import app

# Outside every `__all__`, but imported by the manual or the examples.
DOCUMENTED = [
    "budwood.cli:main",
    "budwood.models.config:Config",
    "budwood.models.decoder:DecoderLM",
    "budwood.models.decoder:DecoderSpec",
    "budwood.terminal:printable",
]
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
REQUIRED = "<required>"
HELLO = [{"role": "user", "content": "Hello"}]
ROUTES = {
    "/v1/chat/completions": {"model": "base", "messages": HELLO, "max_tokens": 2, "logprobs": True},
    "/v1/completions": {"model": "base", "prompt": "Hello", "max_tokens": 2, "logprobs": 0},
    "/v1/models": None,
    "/v1/models/base": None,
    "/tokenize": {"prompt": "Hello"},
    "/detokenize": {"tokens": [5, 6]},
    "/tokenizer_info": None,
    "/health": None,
    "/metrics": None,
}
JSON_COMMANDS = [
    "info",
    "bench --model model --prompt-tokens 4 --new-tokens 4 --requests 2 --runs 1",
    "eval --model model --adapter adapter --data rows.jsonl --exact-match",
    "lora inspect adapter --base model",
    "lora inspect .",
    "lora check adapter --base model",
    "lora diff adapter run/best",
    "lora convert adapter --to kohya -o converted.safetensors",
    "lora resize adapter --rank 1 -o resized",
    "lora merge adapter run/best -o merged",
    "lora bake adapter --base model -o baked",
    "lora extract model baked --rank 2 -o extracted",
    "lora strip adapter -o stripped",
]


def public_paths(module=budwood):
    """`module:name` for everything in `__all__`, through every package."""
    for name in module.__all__:
        yield f"{module.__name__}:{name}"
        if inspect.ismodule(value := getattr(module, name)):
            yield from public_paths(value)


def resolve(path):
    module, _, names = path.partition(":")
    value = importlib.import_module(module)
    for name in names.split("."):
        value = getattr(value, name)
    return value


def parameters(function):
    """[name, kind, default] for each parameter; None for what has no signature."""
    try:
        found = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None

    def default(value):
        if value is inspect.Parameter.empty:
            return REQUIRED
        return repr(value) if isinstance(value, None | int | float | str | tuple) else "<object>"

    return [[p.name, p.kind.name, default(p.default)] for p in found]


def members(cls):
    fields = [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    return sorted(name for name in {*dir(cls), *fields} if not name.startswith("_"))


def describe(path):
    value = resolve(path)
    if not inspect.isclass(value):
        return {"parameters": parameters(value)}
    return {
        "parameters": parameters(value),
        "members": members(value),
        "bases": [base.__name__ for base in value.__mro__] if issubclass(value, Exception) else [],
    }


def describe_names():
    """Each public object once, and each method on the first class that has it."""
    names, seen = {}, {}
    for path in [*public_paths(), *DOCUMENTED]:
        value = resolve(path)
        names[path] = {} if id(value) in seen else describe(path)
        seen[id(value)] = value
        for name in members(value) if inspect.isclass(value) else ():
            method = getattr(value, name, None)
            if (inspect.isfunction(method) or inspect.ismethod(method)) and id(method) not in seen:
                seen[id(method)] = method
                names[f"{path}.{name}"] = describe(f"{path}.{name}")
    return names


def breaks(old, new):
    """How calls that fit the old parameters could fail, or mean something else, under the new."""
    current = {name: (place, kind, default) for place, (name, kind, default) in enumerate(new)}
    kinds = {kind for _, kind, _ in new}
    for place, (name, kind, default) in enumerate(old):
        if kind.startswith("VAR_"):
            if kind not in kinds:
                yield f"no longer takes *{name}"
        elif name not in current:
            yield f"lost {name}"
        else:
            new_place, new_kind, new_default = current[name]
            if new_kind not in (kind, "POSITIONAL_OR_KEYWORD") or (kind in POSITIONAL and new_place != place):
                yield f"moved {name}"
            if not keeps_default(default, new_default):
                yield f"changed the default of {name}"
    known = {name for name, _, _ in old}
    for name, kind, default in new:
        if name not in known and default == REQUIRED and not kind.startswith("VAR_"):
            yield f"requires {name}"


def keeps_default(old, new):
    """A default may become None, which leaves the choice to a file that says the same when it is silent."""
    return old in (REQUIRED, new) or new == "None"


def subcommands(command):
    """A group's commands by name, loaded; none for a plain command."""
    context = click.Context(command)
    names = command.list_commands(context) if isinstance(command, click.Group) else ()
    return {name: command.get_command(context, name) for name in names}


def option_default(parameter):
    """None where there is none."""
    return parameter.to_info_dict()["default"]


def describe_commands(command=app, path="budwood"):
    """For each command, its arguments by position and its options by flag."""
    arguments = [p for p in command.params if p.param_type_name == "argument"]
    options = {
        flag: {
            "values": 0 if getattr(p, "is_flag", False) else p.nargs,
            "repeats": p.multiple,
            "spellings": p.opts,
            "default": REQUIRED if p.required else repr(option_default(p)),
            "choices": list(getattr(p.type, "choices", ())),
        }
        for p in command.params
        for flag in ([f"#{arguments.index(p)}"] if p in arguments else [*p.opts, *p.secondary_opts])
    }
    commands = {path: options}
    for name, child in subcommands(command).items():
        commands |= describe_commands(child, f"{path} {name}")
    return commands


def field_paths(value, prefix=""):
    """The dotted paths of a JSON value's fields. Keys that are data, such as tokens, are left out."""
    if isinstance(value, list):
        return {path for item in value for path in field_paths(item, prefix)}
    if not isinstance(value, dict) or prefix.endswith("top_logprobs."):
        return set()
    return {prefix + key for key in value}.union(
        *(field_paths(x, f"{prefix}{key}.") for key, x in value.items())
    )


def json_output(*words):
    result = CliRunner().invoke(app, [*words, "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def describe_json():
    """The fields that each command prints. The working folder is a copy of a release's files."""
    return {line: sorted(field_paths(json_output(*line.split()))) for line in JSON_COMMANDS}


def describe_routes(url):
    """The fields of each route's answer, or the names of the metrics."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    routes = {}
    for route, body in ROUTES.items():
        with opener.open(url + route, body and json.dumps(body).encode()) as response:
            text = response.read().decode()
        if route == "/metrics":
            routes[route] = sorted(line.split()[2] for line in text.splitlines() if line.startswith("# TYPE"))
        else:
            routes[route] = sorted(field_paths(json.loads(text or "null")))
    return routes
