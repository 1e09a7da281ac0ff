"""The options with which `finetune` and `eval` read rows."""

from dataclasses import dataclass
from typing import Annotated, Literal

from typer import Option

from budwood.cli.options import Format


@dataclass(frozen=True)
class Rows:
    """How a file's rows become sequences."""

    format: Format = "auto"
    sample_by: Annotated[Literal["line", "paragraph"], Option(help="What makes one row of plain text.")] = (
        "line"
    )
    text_column: Annotated[str | None, Option(help="The column of plain text.")] = None
    prompt_column: Annotated[str | None, Option(help="The column of prompts.")] = None
    completion_column: Annotated[str | None, Option(help="The column of completions.")] = None
    messages_column: Annotated[str | None, Option(help="The column of conversations.")] = None
    system_column: Annotated[str | None, Option(help="The column of system prompts.")] = None
    max_length: Annotated[
        int | None, Option(help="Most tokens of a row.  [default: 2048, or the model's context if less]")
    ] = None
    chat_template: Annotated[bool, Option(help="Use the model's chat template, if it has one.")] = True


@dataclass(frozen=True)
class Objective:
    """What is optimised, or measured."""

    objective: Annotated[
        Literal["sft", "dpo", "grpo", "distill", "classify", "embed"],
        Option(help="Learn from replies, preferences, rewards, a teacher, labels or pairs of texts."),
    ] = "sft"
