"""`budwood batch`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from budwood.cli import answering, options, serving_options
from budwood.errors import InvalidArgumentError


def command(
    model: options.Model,
    input: Annotated[Path, Option(help="JSON Lines: each row has `prompt` or `messages`, and any settings.")],
    output: Annotated[Path, Option(help="Gets a line for each row. An unfinished file is continued.")],
    adapter: Annotated[
        list[str] | None,
        Option(
            metavar="[NAME=]PATH",
            help="A PEFT adapter for rows to choose; may be repeated. One with no name is their default.",
        ),
    ] = None,
    keep: Annotated[list[str] | None, Option(help="A field to copy to the output; may be repeated.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Discard what the output holds.")] = False,
    max_tokens: answering.MaxTokens = None,
    temperature: answering.Temperature = None,
    top_k: answering.TopK = None,
    top_p: answering.TopP = None,
    min_p: answering.MinP = None,
    repetition_penalty: answering.RepetitionPenalty = None,
    seed: Annotated[int, Option(help="Gives a seed to each row that has none.")] = 0,
    stop: answering.Stop = None,
    json_schema: answering.JsonSchema = None,
    max_running: serving_options.MaxRunning = 64,
    max_length: serving_options.MaxLength = None,
    kv_memory: serving_options.KvMemory = None,
    draft: answering.Draft = None,
    weights: options.Weights = "auto",
    kv: options.Kv = "f16",
    threads: options.Threads = None,
) -> None:
    """Answer every row of a file, in order. Run it again to resume, or under mpiexec to share the rows.

    A row's own settings win over the options.

    Example: budwood batch --model HuggingFaceTB/SmolLM2-135M-Instruct --input rows.jsonl --output out.jsonl
    """
    from budwood.generation import GenerateConfig
    from budwood.io.atomic import protect_inputs
    from budwood.io.text import read_json_object
    from budwood.server import run_batch

    adapters = serving_options.named_adapters(adapter)
    unnamed = [name for name, text in zip(adapters, adapter or (), strict=True) if "=" not in text]
    if len(unnamed) > 1:
        raise InvalidArgumentError("only one adapter can be the default; give the others as NAME=PATH")
    protect_inputs(output, [json_schema] if json_schema else [])
    config = GenerateConfig(
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        seed=seed or None,
        stop=stop,
        json_schema=None if json_schema is None else read_json_object(json_schema),
    )
    try:
        run_batch(
            model,
            input,
            output,
            config,
            adapters=adapters,
            adapter=unnamed[0] if unnamed else None,
            keep=keep or (),
            overwrite=overwrite,
            weights=weights,
            kv=kv,
            draft=draft,
            threads=threads,
            limits=serving_options.scheduler_limits(max_length, kv_memory, max_running=max_running),
            progress=True,
        )
    except KeyboardInterrupt:
        print("stopped; run the same command again, without --overwrite, to go on", file=sys.stderr)
        raise Exit(130) from None
