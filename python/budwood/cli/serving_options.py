"""The options that `serve` and `batch` share."""

from collections.abc import Callable
from pathlib import PurePath
from typing import Annotated, Literal

from typer import Option

from budwood.errors import InvalidArgumentError

MaxRunning = Annotated[int, Option(min=1, help="Most sequences in one batch.")]
ReplyFormat = Annotated[
    Literal["hermes", "qwen3_xml", "llama3", "mistral", "gemma4", "lfm2", "smollm2"] | None,
    Option(
        "--reply-format",
        "--tool-call-parser",
        help="How the model writes tool calls.  [default: as its files tell]",
    ),
]


def named_adapters(given: list[str] | None) -> dict[str, str]:
    """The paths in each NAME=PATH, by name. A bare path is named after its last part."""
    return named("adapter", given, lambda path: PurePath(path).name)


def named(option: str, given: list[str] | None, default_name: Callable[[str], str] = str) -> dict[str, str]:
    """The paths in each [NAME=]PATH of a repeated option, by name."""
    paths: dict[str, str] = {}
    for text in given or ():
        name, path = text.split("=", 1) if "=" in text else (default_name(text), text)
        if not name or not path:
            raise InvalidArgumentError(f"--{option} takes PATH or NAME=PATH, not {text!r}")
        if name in paths:
            raise InvalidArgumentError(f"two {option}s are called {name!r}; give each its own NAME=PATH")
        paths[name] = path
    return paths
