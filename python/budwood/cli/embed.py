"""`budwood embed`."""

from pathlib import Path
from typing import Any

from click import option

from budwood.cli import options
from budwood.cli.declaring import Values, count, flag, path_option, subcommand
from budwood.terminal import printable


@subcommand("embed")
@options.model
@path_option("--input", required=True, help="A table with a column of texts, or a text on each line.")
@options.out("output", "The .npy file, which gets a vector for each row.")
@option("--text-column", help="The column of texts.  [default: text]")
@options.format
@options.adapter
@option("--prompt", help='Goes before each text, such as "passage: ".')
@option("--prompt-name", help="One of the model's own prompts, such as query.")
@count("--dimensions", help="Keep only so many values of each vector.")
@flag("--normalize", help="Scale each vector to length 1, even if the model does not.")
@option("--max-length", type=int, help="Most tokens of a text.  [default: the model's limit]")
@flag("--overwrite", help="Replace the output, or start an unfinished one again.")
@options.compute
def command(
    model: str,
    input: Path,
    output: Path,
    adapter: str | None,
    dimensions: int | None,
    max_length: int | None,
    compute: Values,
    **settings: Any,
) -> None:
    """Write a vector for each row of a file. Run it again to go on after an interruption.

    Example: budwood embed --model sentence-transformers/all-MiniLM-L6-v2 --input rows.csv --output rows.npy
    """
    from budwood.encoding import Encoder, embed_table

    adapters = {"adapter": adapter} if adapter else {}
    encoder = Encoder(model, adapters=adapters, dimensions=dimensions, max_length=max_length, **compute)
    summary = embed_table(encoder, input, output, adapter=next(iter(adapters), None), **settings)
    print(printable(str(summary)))
