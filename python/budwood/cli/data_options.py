"""The options with which `finetune` and `eval` read rows."""

from typing import Annotated, Literal

from typer import Option

Format = Annotated[
    Literal["auto", "jsonl", "json", "csv", "tsv", "text"], Option(help="The data file's format.")
]
SampleBy = Annotated[Literal["line", "paragraph"], Option(help="What makes one row of plain text.")]
TextColumn = Annotated[str | None, Option(help="The column of plain text.")]
PromptColumn = Annotated[str | None, Option(help="The column of prompts.")]
CompletionColumn = Annotated[str | None, Option(help="The column of completions.")]
MessagesColumn = Annotated[str | None, Option(help="The column of conversations.")]
SystemColumn = Annotated[str | None, Option(help="The column of system prompts.")]
MaxLength = Annotated[
    int | None, Option(help="Most tokens of a row.  [default: 2048, or the model's context if less]")
]
ChatTemplate = Annotated[bool, Option(help="Use the model's chat template, if it has one.")]
