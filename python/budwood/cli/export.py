"""`budwood export`."""

from pathlib import Path
from typing import Any

from click import Choice, option

from budwood.cli import options
from budwood.cli.declaring import subcommand


@subcommand("export")
@options.model
@options.out("out", "The GGUF file to write.")
@option("--adapter", help="An adapter to bake in.")
@option(
    "--type",
    type=Choice(["f16", "bf16", "q8_0", "q4_0"], case_sensitive=False),
    default="q8_0",
    help="The matrices' type.",
)
def command(model: str, out: Path, **settings: Any) -> None:
    """Write a model as a GGUF file, for llama.cpp, Ollama and LM Studio.

    Example: budwood export --model my-adapter --out garden.gguf
    """
    import shlex

    from budwood.conversion.exporting import export
    from budwood.terminal import printable
    from budwood.wording import file_size

    result = export(model, out, **settings)
    print(printable(f"wrote {result.path} ({settings['type']}, {file_size(result.size)})"))
    print(printable(f"for Ollama: ollama create NAME -f {shlex.quote(str(result.modelfile))}"))
