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
    system: answering.System = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, with no chat template.")] = False,
    max_tokens: answering.MaxTokens = None,
    temperature: answering.Temperature = None,
    top_k: answering.TopK = None,
    top_p: answering.TopP = None,
    min_p: answering.MinP = None,
    repetition_penalty: answering.RepetitionPenalty = None,
    seed: answering.Seed = None,
    stop: answering.Stop = None,
    json_schema: answering.JsonSchema = None,
    draft: answering.Draft = None,
    weights: options.Weights = "auto",
    kv: options.Kv = "f16",
    threads: options.Threads = None,
) -> None:
    """Answer a prompt, through the model's chat template if it has one.

    Example: budwood generate "What is grafting?" --model HuggingFaceTB/SmolLM2-135M-Instruct --max-tokens 64
    """
    from budwood.io.text import read_json_object, read_text

    if raw and system is not None:
        raise InvalidArgumentError(
            "--system needs the chat template, which --raw turns off; drop one of them"
        )
    schema = None if json_schema is None else read_json_object(json_schema)
    text = read_text("/dev/stdin").removesuffix("\n") if prompt == "-" else prompt
    llm = answering.load(model, adapter, draft, weights, kv, threads)

    messages = [] if system is None else [{"role": "system", "content": system}]
    as_chat = bool(messages) or (llm.tokenizer.has_chat_template and not raw)
    updates = llm.stream(
        [*messages, {"role": "user", "content": text}] if as_chat else text,
        adapter=adapter,
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        seed=seed,
        stop=stop,
        json_schema=schema,
    )
    print(answering.speed_report(answering.print_answer(updates, [])), file=sys.stderr)
