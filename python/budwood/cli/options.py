"""Options that several commands share. A group's values are named as the Python keywords that they set."""

import json
import math
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from click import Context, FloatRange, IntRange, Parameter, option

from budwood.cli.declaring import (
    Decorator,
    OptionGroup,
    Values,
    choice,
    count,
    flag,
    path_option,
    repeated,
    switch,
)
from budwood.errors import InvalidArgumentError

if TYPE_CHECKING:
    from budwood.generation import GenerateConfig


class _FloatRange(FloatRange):
    """Click's own lets NaN through."""

    def convert(self, value: Any, param: Parameter | None, ctx: Context | None) -> Any:
        if math.isnan(number := super().convert(value, param, ctx)):
            self.fail(f"{value!r} is not a number.", param, ctx)
        return number


WEIGHTS = ["auto", "f32", "int8", "int4"]

model = option(
    "--model",
    "-m",
    required=True,
    help="A Hugging Face model's name, a model's folder, or an adapter's folder.",
)
adapter = option("--adapter", help="A PEFT adapter's folder, to apply to the model.")
as_json = flag("--json", "as_json", help="Print JSON.")
kv = choice("--kv", ["f16", "f32", "int8"], default="f16", help="The KV cache's precision.")
format = choice(
    "--format",
    ["auto", "jsonl", "json", "csv", "tsv", "text"],
    default="auto",
    help="The data file's format.",
)


def out(name: str, help: str, required: bool = True) -> Decorator:
    """The option that names what a command writes, which its parameter `name` gets."""
    return path_option("--out", "--output", "-o", name, required=required, help=help)


compute = OptionGroup(
    "compute",
    "How the model runs",
    choice("--weights", WEIGHTS, default="auto", help="How to hold the weights; auto keeps them as stored."),
    choice(
        "--compute",
        ["precise", "fast"],
        default="precise",
        help="fast multiplies int8 and int4 weights by 8-bit activations, a little less exactly.",
    ),
    count("--threads", help="Most threads to use.  [default: every usable CPU]"),
)

_engine = OptionGroup(
    "engine",
    "How the model runs",
    kv,
    option("--draft", help="Speculate with `lookup`, or with a smaller model. The answer stays the same."),
    switch("--prefix-cache", help="Reuse the work on prompts that begin alike."),
)

_limits = OptionGroup(
    "limits",
    "Limits",
    option(
        "--max-length",
        type=IntRange(min=2),
        help="Most tokens of a prompt and its answer.  [default: the model's context]",
    ),
    count("--max-step-tokens", default=512, help="Most tokens in one step. A long prompt takes fewer."),
    count(
        "--kv-memory",
        metavar="MIB",
        help="Memory for the KV cache, taken as it is used.  [default: 1024, or one context if more]",
    ),
)

_sampling = OptionGroup(
    "sampling",
    "How tokens are chosen",
    count("--max-tokens", help="Most new tokens.  [default: the remaining context]"),
    option("--temperature", type=_FloatRange(min=0), help="0 is greedy.  [default: the model's]"),
    option("--top-k", type=IntRange(min=0), help="Sample among so many of the likeliest tokens."),
    option("--top-p", type=_FloatRange(0, 1), help="Sample within this much probability."),
    option("--min-p", type=_FloatRange(0, 1), help="Drop tokens below this share of the likeliest."),
    option("--repetition-penalty", type=float, help="Above 1, discourages tokens already seen."),
)


def _prompt_settings(chat_template_kwargs: list[str] | None, **others: str | None) -> Values:
    """The keywords of `LLM`, `run_batch` and `DataConfig`."""
    from budwood.io.text import parse_json

    variables: Values = {}
    for text in chat_template_kwargs or ():
        name, equals, value = text.partition("=")
        if text.lstrip().startswith("{"):
            variables |= parse_json(text, "--chat-template-kwargs")
        elif not equals:
            raise InvalidArgumentError(f"--chat-template-kwargs takes NAME=VALUE, not {text!r}")
        else:
            variables[name] = value
            with suppress(ValueError):
                variables[name] = json.loads(value.lower() if value in ("True", "False") else value)
    return others | {"chat_template_kwargs": variables or None}


prompting = OptionGroup(
    "prompting",
    "What is added to each conversation",
    option("--system", help="The system prompt, where a conversation has none."),
    option(
        "--prompt-template", help='The user\'s message, with columns in braces, such as "Route this: {text}".'
    ),
    repeated(
        "--chat-template-kwargs",
        "--template-var",
        metavar="NAME=VALUE",
        help="A variable of the chat template, such as enable_thinking=false, or a JSON object of them.",
    ),
    make=_prompt_settings,
)


def _form_settings(choices: list[str] | None, choices_file: Path | None, **values: Any) -> Values:
    """The keywords of `GenerateConfig`, with the files read."""
    from budwood.io.text import read_json_object, read_text

    if choices_file:
        lines = map(str.strip, read_text(choices_file).splitlines())
        choices = [*(choices or ()), *filter(None, lines)]
    for name, read in (("json_schema", read_json_object), ("grammar", read_text)):
        values[name] = values[name] and read(values[name])
    return values | {"choices": choices}


form = OptionGroup(
    "form",
    "What form an answer takes, and where it ends",
    repeated("--stop", help="End before this string; may be repeated."),
    path_option("--json-schema", help="Answer in JSON that fits this schema file."),
    repeated("--choice", "--choices", "choices", help="An answer that is allowed; may be repeated."),
    path_option("--choices-file", help="A file with an allowed answer on each line."),
    option("--regex", help="Answer with a text that this regular expression matches."),
    path_option("--grammar", help="Answer by the Lark or GBNF grammar in this file."),
    make=_form_settings,
)


@dataclass(frozen=True)
class Generation:
    """The groups that every command which generates takes."""

    sampling: Values
    form: Values
    prompting: Values
    compute: Values
    engine: Values
    limits: Values

    def config(self, seed: int | None = None) -> "GenerateConfig":
        """The settings of each request."""
        from budwood.generation import GenerateConfig

        return GenerateConfig(**self.sampling, **self.form, seed=seed)

    def settings(self, **further_limits: int) -> Values:
        """The keywords of `LLM` and `run_batch`."""
        from budwood.generation import SchedulerLimits

        limits = SchedulerLimits(
            max_sequence_length=self.limits["max_length"],
            max_step_tokens=self.limits["max_step_tokens"],
            kv_bytes=self.limits["kv_memory"] and self.limits["kv_memory"] << 20,
            **further_limits,
        )
        return self.compute | self.engine | self.prompting | {"limits": limits}


generation = OptionGroup(
    "generation", "", _sampling, form, prompting, compute, _engine, _limits, make=Generation
)
