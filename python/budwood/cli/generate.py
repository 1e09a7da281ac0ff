"""`budwood generate`."""

import sys
from typing import Annotated

import typer

from budwood.cli import answering, options
from budwood.errors import InvalidArgumentError


def command(
    prompt: Annotated[str, typer.Argument(help="What to answer or continue; - reads standard input.")],
    model: options.Model,
    adapter: answering.Adapter = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, with no chat template.")] = False,
    seed: answering.Seed = None,
    *,
    prompting: options.Prompting,
    sampling: options.Sampling,
    output: options.Output,
    engine: options.Engine,
    kv_memory: options.KvMemory = None,
) -> None:
    """Answer a prompt, through the model's chat template if it has one.

    Example: budwood generate "What is grafting?" --model HuggingFaceTB/SmolLM2-135M-Instruct --max-tokens 64
    """
    from budwood.io.text import read_text

    if raw and prompting.system is not None:
        raise InvalidArgumentError(
            "--system needs the chat template, which --raw turns off; drop one of them"
        )
    config = sampling.config(seed=seed, **output.settings())
    text = read_text("/dev/stdin").removesuffix("\n") if prompt == "-" else prompt
    llm = answering.load(model, adapter, engine, prompting, kv_memory)
    tokenizer = llm.tokenizer_for(adapter)
    format = tokenizer.templates.format
    as_chat = not raw and (tokenizer.has_chat_template or format.system or format.template)
    updates = llm.stream([{"role": "user", "content": text}] if as_chat else text, config, adapter=adapter)
    print(answering.speed_report(answering.print_answer(updates, [])), file=sys.stderr)
