"""The options that `serve` and `batch` share."""

from collections.abc import Callable, Sequence
from pathlib import PurePath

from click import Choice, option

from budwood.cli.declaring import count
from budwood.errors import InvalidArgumentError

max_running = count("--max-running", default=64, help="Most sequences in one batch.")
reply_format = option(
    "--reply-format",
    "--tool-call-parser",
    type=Choice(["hermes", "qwen3_xml", "llama3", "mistral", "gemma4", "lfm2", "smollm2"]),
    help="How the model writes tool calls.  [default: as its files tell]",
)


def named_adapters(given: Sequence[str]) -> dict[str, str]:
    """The paths in each NAME=PATH, by name. A bare path is named after its last part."""
    return named("adapter", given, lambda path: PurePath(path).name)


def named(option: str, given: Sequence[str], default_name: Callable[[str], str] = str) -> dict[str, str]:
    """The paths in each [NAME=]PATH of a repeated option, by name."""
    paths: dict[str, str] = {}
    for text in given:
        name, path = text.split("=", 1) if "=" in text else (default_name(text), text)
        if not name or not path:
            raise InvalidArgumentError(f"--{option} takes PATH or NAME=PATH, not {text!r}")
        if name in paths:
            raise InvalidArgumentError(f"two {option}s are called {name!r}; give each its own NAME=PATH")
        paths[name] = path
    return paths
