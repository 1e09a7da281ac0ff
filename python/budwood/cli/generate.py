"""`budwood generate`."""

import sys

from click import argument

from budwood.cli import answering, options
from budwood.cli.declaring import flag, subcommand
from budwood.errors import InvalidArgumentError


@subcommand("generate")
@argument("prompt", help="What to answer or continue; - reads standard input.")
@options.model
@options.adapter
@flag("--raw", help="Continue the text, with no chat template.")
@answering.seed
@options.generation
def command(
    prompt: str, model: str, adapter: str | None, raw: bool, seed: int | None, generation: options.Generation
) -> None:
    """Answer a prompt, through the model's chat template if it has one.

    Example: budwood generate "What is grafting?" --model HuggingFaceTB/SmolLM2-135M-Instruct --max-tokens 64
    """
    from budwood.io.text import read_text

    given = [name for name, value in generation.prompting.items() if value is not None]
    if raw and given:
        flag = "--" + given[0].replace("_", "-")
        raise InvalidArgumentError(f"{flag} needs the chat template, which --raw turns off; drop one of them")
    config = generation.config(seed)
    text = read_text("/dev/stdin").removesuffix("\n") if prompt == "-" else prompt
    llm = answering.load(model, adapter, generation)
    tokenizer = llm.tokenizer_for(adapter)
    format = tokenizer.templates.format
    as_chat = not raw and (tokenizer.has_chat_template or format.system or format.template)
    updates = llm.stream([{"role": "user", "content": text}] if as_chat else text, config, adapter=adapter)
    print(answering.speed_report(answering.print_answer(updates, [])), file=sys.stderr)
