"""`budwood embed`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from budwood.cli import options
from budwood.terminal import printable


def command(
    model: options.Model,
    input: Annotated[Path, Option(help="A table with a column of texts, or a text on each line.")],
    output: Annotated[Path, options.out("The .npy file, which gets a vector for each row.")],
    text_column: Annotated[str | None, Option(help="The column of texts.  [default: text]")] = None,
    format: options.Format = "auto",
    adapter: options.Adapter = None,
    prompt: Annotated[str | None, Option(help='Goes before each text, such as "passage: ".')] = None,
    prompt_name: Annotated[str | None, Option(help="One of the model's own prompts, such as query.")] = None,
    dimensions: Annotated[int | None, Option(min=1, help="Keep only so many values of each vector.")] = None,
    normalize: Annotated[
        bool, Option("--normalize", help="Scale each vector to length 1, even if the model does not.")
    ] = False,
    max_length: Annotated[
        int | None, Option(help="Most tokens of a text.  [default: the model's limit]")
    ] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace the output, or start an unfinished one again.")
    ] = False,
    *,
    compute: options.Compute,
) -> None:
    """Write a vector for each row of a file. Run it again to go on after an interruption.

    Example: budwood embed --model sentence-transformers/all-MiniLM-L6-v2 --input rows.csv --output rows.npy
    """
    from budwood.encoding import Encoder, embed_table

    adapters = {"adapter": adapter} if adapter else {}
    encoder = Encoder(model, adapters=adapters, dimensions=dimensions, max_length=max_length, **vars(compute))
    summary = embed_table(
        encoder,
        input,
        output,
        text_column=text_column,
        format=format,
        prompt=prompt,
        prompt_name=prompt_name,
        normalize=normalize,
        adapter=next(iter(adapters), None),
        overwrite=overwrite,
    )
    print(printable(str(summary)))
