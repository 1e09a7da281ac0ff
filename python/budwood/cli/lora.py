"""`budwood lora`: the adapter toolkit. Each command is one function of `budwood.lora`."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from budwood import lora
from budwood.cli.options import Json
from budwood.errors import InvalidArgumentError
from budwood.progress import show_progress

command = typer.Typer(
    help="Inspect, check, compare, convert and edit adapters, for language and image models.",
    epilog="Example: budwood lora inspect my-adapter.safetensors",
    no_args_is_help=True,
    rich_markup_mode=None,
)

_QUIET_SECONDS = 1.0
_BASE = "The base model: a checkpoint file, a folder or a hub name."

Source = Annotated[str, typer.Argument(metavar="ADAPTER", help="An adapter's file or folder.")]
Out = Annotated[Path, typer.Option("--out", "--output", "-o", help="The file or folder to write.")]
Base = Annotated[str | None, typer.Option(help=_BASE)]
To = Annotated[
    Literal["peft", "kohya", "diffusers", "gguf"] | None,
    typer.Option(help="The convention to write.  [default: by the output's name and the input]"),
]
DType = Annotated[
    Literal["f32", "f16", "bf16"] | None,
    typer.Option(help="The type to store.  [default: no rounding added]"),
]
Rank = Annotated[int | None, typer.Option(help="The highest rank to keep.")]
Energy = Annotated[
    float | None, typer.Option(help="The share of each module's energy to keep, such as 0.99.")
]
Prefix = Annotated[
    str | None, typer.Option(metavar="OLD=NEW", help="Change the start of the modules' names.")
]
Drop = Annotated[bool, typer.Option("--drop-unrecognised", help="Leave out keys that no module takes.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the output if it exists.")]


@command.command()
def inspect(
    path: Annotated[str, typer.Argument(help="An adapter's file or folder, or a folder of adapters.")],
    base: Base = None,
    full: Annotated[
        bool, typer.Option("--full", help="List every module, tensor and metadata field.")
    ] = False,
    html: Annotated[Path | None, typer.Option(help="Also write a page with a heat map and spectra.")] = None,
    as_json: Json = False,
) -> None:
    """Report what an adapter is, how it was trained and what it changes; or list a folder of them.

    Example: budwood lora inspect style.safetensors --html style.html
    """
    from budwood.io.atomic import protect_inputs, write_text
    from budwood.lora.formats.containers import CONFIG_FILE
    from budwood.lora.tools.listing import Listing, is_collection

    result: Listing | lora.Report
    with show_progress(delay=_QUIET_SECONDS) as progress:
        if not is_collection(path):
            result = lora.analyze(path, base=base, progress=progress)
            inputs: list[Any] = [
                result.adapter.path,
                result.adapter.path.with_name(CONFIG_FILE),
                base or path,
            ]
        elif base or full:
            raise InvalidArgumentError("--base and --full are for one adapter; `check --base` takes a folder")
        else:
            result = lora.list_adapters(path, progress=progress)
            inputs = [result.folder / entry.name for entry in result.entries]
    if html:
        protect_inputs(html, inputs)
        write_text(html, result.to_html())
    _show(
        result.to_text(full=True) if isinstance(result, lora.Report) and full and not as_json else result,
        as_json,
    )


@command.command()
def check(
    paths: Annotated[list[str], typer.Argument(metavar="ADAPTER...", help="Adapters, or folders of them.")],
    base: Base = None,
    prefix: Prefix = None,
    as_json: Json = False,
) -> None:
    """Say why an adapter does not work, and exit with status 1 if it cannot.

    Example: budwood lora check my-adapter --base HuggingFaceTB/SmolLM2-135M-Instruct
    """
    from budwood.errors import NotFoundError
    from budwood.io.paths import as_path
    from budwood.lora.tools.listing import find_adapters, is_collection

    adapters: list[str] = []
    for path in paths:
        try:
            adapters += map(str, find_adapters(as_path(path))) if is_collection(path) else [path]
        except NotFoundError:  # its verdict will say so
            adapters.append(path)
    results, ok = [], True
    for adapter in adapters:
        with show_progress(delay=_QUIET_SECONDS) as progress:
            verdict = lora.check(adapter, base=base, prefix=prefix, progress=progress)
        ok &= verdict.ok
        results.append(verdict.to_dict())
        if not as_json:
            print(verdict, flush=True)
    if as_json:
        problems = [{"path": r["path"], **problem} for r in results for problem in r["problems"]]
        several = {"ok": ok, "problems": problems, "adapters": results}
        print(_json(results[0] if adapters == paths[:1] else several))
    raise typer.Exit(0 if ok else 1)


@command.command()
def diff(
    a: Annotated[str, typer.Argument(help="An adapter.")],
    b: Annotated[str, typer.Argument(help="Another, in any convention.")],
    base: Base = None,
    as_json: Json = False,
) -> None:
    """Compare two adapters' weight changes, module by module.

    Example: budwood lora diff epoch-4.safetensors epoch-8.safetensors
    """
    _run(lora.diff, **locals())


@command.command()
def convert(
    adapter: Source,
    output: Out,
    to: To = None,
    base: Base = None,
    expand: Annotated[
        bool, typer.Option("--expand", help="Write LoHa, LoKr and full differences as exact plain factors.")
    ] = False,
    prefix: Prefix = None,
    dtype: DType = None,
    drop_unrecognised: Drop = False,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Rewrite an adapter for PEFT, kohya, diffusers or llama.cpp, keeping its weight change.

    Example: budwood lora convert my-adapter --to gguf --out my-adapter.gguf
    """
    _run(lora.convert, **locals())


@command.command()
def resize(
    adapter: Source,
    output: Out,
    rank: Rank = None,
    energy: Energy = None,
    to: To = None,
    base: Base = None,
    dtype: DType = None,
    drop_unrecognised: Drop = False,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Cut an adapter to a rank, or to a share of its energy, and print the error.

    Example: budwood lora resize style.safetensors --energy 0.99 --out small.safetensors
    """
    _run(lora.resize, **locals())


@command.command()
def merge(
    adapters: Annotated[list[str], typer.Argument(metavar="ADAPTER...", help="Adapters of any kinds.")],
    output: Out,
    weights: Annotated[
        list[str] | None,
        typer.Option(
            "--weights", "--weight", "-w", metavar="W,W...", help="One for each adapter.  [default: 1]"
        ),
    ] = None,
    rank: Rank = None,
    energy: Energy = None,
    to: To = None,
    base: Base = None,
    dtype: DType = None,
    drop_unrecognised: Drop = False,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Add up adapters' weight changes, exactly. DoRA needs --base.

    Example: budwood lora merge a.safetensors b.safetensors --weights 1,-0.5 --out sum.safetensors
    """
    _run(lora.merge, **locals() | {"weights": _numbers(weights)})


@command.command()
def bake(
    adapter: Source,
    base: Annotated[str, typer.Option(help=_BASE)],
    output: Out,
    strength: Annotated[float, typer.Option(help="How much of the change to add.")] = 1.0,
    prefix: Prefix = None,
    dtype: Annotated[
        Literal["f32", "f16", "bf16", "smallest"] | None,
        typer.Option(
            help="The type to store; smallest finds one that keeps the change.  [default: the base's]"
        ),
    ] = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Write a copy of the base model with the adapter added in, and say what rounding lost.

    Example: budwood lora bake my-adapter --base HuggingFaceTB/SmolLM2-135M-Instruct --out my-model
    """
    _run(lora.bake, **locals())


@command.command()
def extract(
    original: Annotated[str, typer.Argument(help=_BASE)],
    tuned: Annotated[str, typer.Argument(help="The same model after fine-tuning.")],
    output: Out,
    rank: Rank = None,
    energy: Energy = None,
    to: To = None,
    dtype: DType = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Make an adapter from the difference between two checkpoints, and print the error.

    Example: budwood lora extract base-model tuned-model --rank 16 --out my-adapter
    """
    _run(lora.extract, **locals())


@command.command()
def strip(
    adapter: Source,
    output: Out,
    keep: Annotated[
        list[str] | None, typer.Option(help="A field to keep, or a wildcard; may be repeated.")
    ] = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Copy an adapter without its private metadata, leaving the tensors' bytes as they are.

    Example: budwood lora strip style.safetensors --keep modelspec.trigger_phrase --out public.safetensors
    """
    _show(lora.strip(adapter, output, keep=keep or (), overwrite=overwrite), as_json)


def _numbers(given: list[str] | None) -> list[float] | None:
    try:
        return [float(weight) for weight in ",".join(given).split(",")] if given else None
    except ValueError:
        raise InvalidArgumentError(
            "--weights takes numbers with commas between them, such as 1,-0.5"
        ) from None


def _run(tool: Callable[..., Any], **arguments: Any) -> None:
    """Call a tool with its command's arguments, which have the same names."""
    as_json = arguments.pop("as_json")
    with show_progress(delay=_QUIET_SECONDS) as progress:
        result = tool(**arguments, progress=progress)
    _show(result, as_json)


def _show(result: Any, as_json: bool) -> None:
    print(_json(result.to_dict()) if as_json else result, flush=True)


def _json(value: Any) -> str:
    return json.dumps(value, indent=2, allow_nan=False)
