"""`budwood export`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from budwood.cli import options


def command(
    model: options.Model,
    out: Annotated[Path, options.out("The GGUF file to write.")],
    adapter: Annotated[str | None, Option(help="An adapter to bake in.")] = None,
    type: Annotated[
        Literal["f16", "bf16", "q8_0", "q4_0"], Option(case_sensitive=False, help="The matrices' type.")
    ] = "q8_0",
) -> None:
    """Write a model as a GGUF file, for llama.cpp, Ollama and LM Studio.

    Example: budwood export --model my-adapter --out garden.gguf
    """
    import shlex

    from budwood.conversion.exporting import export
    from budwood.terminal import printable
    from budwood.wording import file_size

    result = export(model, out, adapter, type)
    print(printable(f"wrote {result.path} ({type}, {file_size(result.size)})"))
    print(printable(f"for Ollama: ollama create NAME -f {shlex.quote(str(result.modelfile))}"))
