"""The options that `serve` and `batch` share."""

from dataclasses import dataclass
from pathlib import PurePath
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

from budwood.cli.options import KvMemory
from budwood.errors import InvalidArgumentError

if TYPE_CHECKING:
    from budwood.generation import SchedulerLimits

ReplyFormat = Annotated[
    Literal["hermes", "qwen3_xml", "llama3", "mistral", "gemma4", "lfm2", "smollm2"] | None,
    Option(
        "--reply-format",
        "--tool-call-parser",
        help="How the model writes tool calls.  [default: as its files tell]",
    ),
]


@dataclass(frozen=True)
class Capacity:
    """How much the scheduler takes on."""

    max_running: Annotated[int, Option(min=1, help="Most sequences in one batch.")] = 64
    max_length: Annotated[
        int | None,
        Option(min=2, help="Most tokens of a prompt and its answer.  [default: the model's context]"),
    ] = None
    kv_memory: KvMemory = None

    def limits(self, **others: int) -> "SchedulerLimits":
        """These options, with further limits."""
        from budwood.generation import SchedulerLimits

        kv_bytes = self.kv_memory and self.kv_memory << 20
        return SchedulerLimits(
            max_running=self.max_running, max_sequence_length=self.max_length, kv_bytes=kv_bytes, **others
        )


def named_adapters(given: list[str] | None) -> dict[str, str]:
    """The paths in each NAME=PATH, by name. A bare path is named after its last part."""
    adapters: dict[str, str] = {}
    for text in given or ():
        name, equals, path = text.partition("=")
        if not equals:
            name, path = PurePath(text).name, text
        if not name or not path:
            raise InvalidArgumentError(f"--adapter takes NAME=PATH, such as sql=adapters/sql, not {text!r}")
        if name in adapters:
            raise InvalidArgumentError(f"two adapters are called {name!r}; give each its own NAME=PATH")
        adapters[name] = path
    return adapters


def named_encoders(given: list[str] | None) -> dict[str, str]:
    """The model in each NAME=MODEL, by name. A bare model is its own name."""
    encoders: dict[str, str] = {}
    for text in given or ():
        name, equals, model = text.partition("=")
        if not name or (equals and not model) or name in encoders:
            raise InvalidArgumentError(f"--encoder takes MODEL or NAME=MODEL, each name once; got {text!r}")
        encoders[name] = model or name
    return encoders
