"""Options that several commands share."""

from typing import Annotated, Literal

import typer

Model = Annotated[str, typer.Option("--model", "-m", help="A Hugging Face model's name, or its folder.")]
Weights = Annotated[
    Literal["auto", "f32", "int8", "int4"],
    typer.Option(help="How to hold the weights; auto keeps them as stored."),
]
Kv = Annotated[Literal["f16", "f32"], typer.Option(help="The KV cache's precision.")]
Threads = Annotated[int | None, typer.Option(min=1, help="Most threads to use.  [default: every usable CPU]")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
