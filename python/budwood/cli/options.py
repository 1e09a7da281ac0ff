"""Options that several commands share. A group's fields are named as the Python keywords that they set."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

if TYPE_CHECKING:
    from budwood.generation import GenerateConfig

Model = Annotated[str, Option("--model", "-m", help="A Hugging Face model's name, or its folder.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Kv = Annotated[Literal["f16", "f32"], Option(help="The KV cache's precision.")]


@dataclass(frozen=True)
class Compute:
    """How any command runs its model."""

    weights: Annotated[
        Literal["auto", "f32", "int8", "int4"],
        Option(help="How to hold the weights; auto keeps them as stored."),
    ] = "auto"
    threads: Annotated[
        int | None, Option(min=1, help="Most threads to use.  [default: every usable CPU]")
    ] = None


@dataclass(frozen=True)
class Engine(Compute):
    """How a command that generates runs its model."""

    kv: Kv = "f16"
    draft: Annotated[
        str | None,
        Option(help="Speculate with `lookup`, or with a smaller model. The answer stays the same."),
    ] = None


@dataclass(frozen=True)
class Sampling:
    """How tokens are chosen."""

    max_tokens: Annotated[
        int | None, Option(min=1, help="Most new tokens.  [default: the remaining context]")
    ] = None
    temperature: Annotated[float | None, Option(min=0, help="0 is greedy.  [default: the model's]")] = None
    top_k: Annotated[int | None, Option(min=0, help="Sample among so many of the likeliest tokens.")] = None
    top_p: Annotated[float | None, Option(min=0, max=1, help="Sample within this much probability.")] = None
    min_p: Annotated[
        float | None, Option(min=0, max=1, help="Drop tokens below this share of the likeliest.")
    ] = None
    repetition_penalty: Annotated[float | None, Option(help="Above 1, discourages tokens already seen.")] = (
        None
    )

    def config(self, **settings: Any) -> "GenerateConfig":
        """These options, with further settings."""
        from budwood.generation import GenerateConfig

        return GenerateConfig(**vars(self), **settings)


@dataclass(frozen=True)
class Output:
    """What form an answer takes, and where it ends."""

    stop: Annotated[list[str] | None, Option(help="End before this string; may be repeated.")] = None
    json_schema: Annotated[Path | None, Option(help="Answer in JSON that fits this schema file.")] = None

    def settings(self) -> dict[str, Any]:
        """The keywords of `GenerateConfig`, with the files read."""
        from budwood.io.text import read_json_object

        return vars(self) | {"json_schema": self.json_schema and read_json_object(self.json_schema)}
