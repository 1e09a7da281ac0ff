"""Options that several commands share. A group's fields are named as the Python keywords that they set."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

from budwood.errors import InvalidArgumentError

if TYPE_CHECKING:
    from budwood.generation import GenerateConfig

Model = Annotated[
    str,
    Option("--model", "-m", help="A Hugging Face model's name, a model's folder, or an adapter's folder."),
]
Adapter = Annotated[str | None, Option(help="A PEFT adapter's folder, to apply to the model.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Kv = Annotated[Literal["f16", "f32", "int8"], Option(help="The KV cache's precision.")]
Format = Annotated[
    Literal["auto", "jsonl", "json", "csv", "tsv", "text"], Option(help="The data file's format.")
]


def out(help: str) -> Any:
    """The option that names what a command writes."""
    return Option("--out", "--output", "-o", help=help)


@dataclass(frozen=True)
class Compute:
    """How the model runs."""

    weights: Annotated[
        Literal["auto", "f32", "int8", "int4"],
        Option(help="How to hold the weights; auto keeps them as stored."),
    ] = "auto"
    compute: Annotated[
        Literal["precise", "fast"],
        Option(help="fast multiplies int8 and int4 weights by 8-bit activations, a little less exactly."),
    ] = "precise"
    threads: Annotated[
        int | None, Option(min=1, help="Most threads to use.  [default: every usable CPU]")
    ] = None


@dataclass(frozen=True)
class Engine(Compute):
    """How the model runs. These are for the commands that generate."""

    kv: Kv = "f16"
    draft: Annotated[
        str | None,
        Option(help="Speculate with `lookup`, or with a smaller model. The answer stays the same."),
    ] = None
    prefix_cache: Annotated[bool, Option(help="Reuse the work on prompts that begin alike.")] = True


@dataclass(frozen=True)
class Limits:
    """Limits."""

    max_length: Annotated[
        int | None,
        Option(min=2, help="Most tokens of a prompt and its answer.  [default: the model's context]"),
    ] = None
    max_step_tokens: Annotated[
        int, Option(min=1, help="Most tokens in one step. A long prompt takes fewer.")
    ] = 512
    kv_memory: Annotated[
        int | None,
        Option(
            min=1,
            metavar="MIB",
            help="Memory for the KV cache, taken as it is used.  [default: 1024, or one context if more]",
        ),
    ] = None


@dataclass(frozen=True)
class Prompting:
    """What is added to each conversation. An adapter remembers what it was tuned with."""

    system: Annotated[str | None, Option(help="The system prompt, where a conversation has none.")] = None
    prompt_template: Annotated[
        str | None, Option(help='The user\'s message, with columns in braces, such as "Route this: {text}".')
    ] = None
    chat_template_kwargs: Annotated[
        list[str] | None,
        Option(
            "--chat-template-kwargs",
            "--template-var",
            metavar="NAME=VALUE",
            help="A variable of the chat template, such as enable_thinking=false, or a JSON object of them.",
        ),
    ] = None

    def settings(self) -> dict[str, Any]:
        """The keywords of `LLM`, `run_batch` and `DataConfig`."""
        from budwood.io.text import parse_json

        variables: dict[str, Any] = {}
        for text in self.chat_template_kwargs or ():
            name, equals, value = text.partition("=")
            if text.lstrip().startswith("{"):
                variables |= parse_json(text, "--chat-template-kwargs")
            elif not equals:
                raise InvalidArgumentError(f"--chat-template-kwargs takes NAME=VALUE, not {text!r}")
            else:
                variables[name] = value
                with suppress(ValueError):
                    variables[name] = json.loads(value.lower() if value in ("True", "False") else value)
        return vars(self) | {"chat_template_kwargs": variables or None}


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


@dataclass(frozen=True)
class Output:
    """What form an answer takes, and where it ends."""

    stop: Annotated[list[str] | None, Option(help="End before this string; may be repeated.")] = None
    json_schema: Annotated[Path | None, Option(help="Answer in JSON that fits this schema file.")] = None
    choices: Annotated[
        list[str] | None, Option("--choice", "--choices", help="An answer that is allowed; may be repeated.")
    ] = None
    choices_file: Annotated[Path | None, Option(help="A file with an allowed answer on each line.")] = None
    regex: Annotated[str | None, Option(help="Answer with a text that this regular expression matches.")] = (
        None
    )
    grammar: Annotated[Path | None, Option(help="Answer by the Lark or GBNF grammar in this file.")] = None

    @property
    def files(self) -> list[Path]:
        """Those that the options name."""
        return [path for path in (self.json_schema, self.choices_file, self.grammar) if path]

    def settings(self) -> dict[str, Any]:
        """The keywords of `GenerateConfig`, with the files read."""
        from budwood.io.text import read_json_object, read_text

        choices = self.choices or None
        if self.choices_file:
            lines = map(str.strip, read_text(self.choices_file).splitlines())
            choices = [*(choices or ()), *filter(None, lines)]
        return {
            "stop": self.stop or None,
            "json_schema": self.json_schema and read_json_object(self.json_schema),
            "choices": choices,
            "regex": self.regex,
            "grammar": self.grammar and read_text(self.grammar),
        }


@dataclass(frozen=True)
class Generation:
    """The groups that every command which generates takes."""

    sampling: Sampling
    output: Output
    prompting: Prompting
    engine: Engine
    limits: Limits

    def config(self, seed: int | None = None) -> "GenerateConfig":
        """The settings of each request."""
        from budwood.generation import GenerateConfig

        return GenerateConfig(**vars(self.sampling), **self.output.settings(), seed=seed)

    def settings(self, **further_limits: int) -> dict[str, Any]:
        """The keywords of `LLM` and `run_batch`."""
        from budwood.generation import SchedulerLimits

        limits = SchedulerLimits(
            max_sequence_length=self.limits.max_length,
            max_step_tokens=self.limits.max_step_tokens,
            kv_bytes=self.limits.kv_memory and self.limits.kv_memory << 20,
            **further_limits,
        )
        return vars(self.engine) | self.prompting.settings() | {"limits": limits}
