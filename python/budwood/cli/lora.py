"""`budwood lora`: the adapter toolkit. Each command is one function of `budwood.lora`."""

import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from budwood import lora
from budwood.cli.options import Json
from budwood.errors import InvalidArgumentError

if TYPE_CHECKING:
    from budwood.lora.progress import Progress

command = typer.Typer(
    help="Inspect, check, compare, convert and edit adapters, for language and image models.",
    epilog="Example: budwood lora inspect my-adapter.safetensors",
    no_args_is_help=True,
    rich_markup_mode=None,
)

_QUIET_SECONDS = 1.0
_LOG_INTERVAL_SECONDS = 5.0

Source = Annotated[str, typer.Argument(metavar="ADAPTER", help="An adapter's file or folder.")]
Out = Annotated[Path, typer.Option("--out", "--output", "-o", help="The file or folder to write.")]
Base = Annotated[str | None, typer.Option(help="The base model: a checkpoint file, a folder or a hub name.")]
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
    if is_collection(path):
        if base or full:
            raise InvalidArgumentError("--base and --full are for one adapter; `check --base` takes a folder")
        with _progress() as progress:
            listing = lora.list_adapters(path, progress=progress)
        result, text, inputs = listing, listing.__str__, [listing.folder / e.name for e in listing.entries]
    else:
        with _progress() as progress:
            report = lora.analyze(path, base=base, progress=progress)
        inputs = [
            report.adapter.path,
            report.adapter.path.with_name(CONFIG_FILE),
            *([Path(base)] if base else []),
        ]
        result, text = report, lambda: report.to_text(full=full)
    if html:
        protect_inputs(html, inputs)
        write_text(html, result.to_html())
    _print(_json(result.to_dict()) if as_json else text())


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
        with _progress() as progress:
            verdict = lora.check(adapter, base=base, prefix=prefix, progress=progress)
        ok &= verdict.ok
        results.append(verdict.to_dict())
        if not as_json:
            _print(str(verdict))
    if as_json:
        problems = [{"path": r["path"], **problem} for r in results for problem in r["problems"]]
        several = {"ok": ok, "problems": problems, "adapters": results}
        _print(_json(results[0] if adapters == paths[:1] else several))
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
    _run(partial(lora.diff, a, b, base=base), as_json)


@command.command()
def convert(
    adapter: Source,
    out: Out,
    to: To = None,
    base: Base = None,
    expand: Annotated[
        bool, typer.Option("--expand", help="Write LoHa, LoKr and full differences as exact plain factors.")
    ] = False,
    prefix: Prefix = None,
    dtype: DType = None,
    drop: Drop = False,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Rewrite an adapter for PEFT, kohya, diffusers or llama.cpp, keeping its weight change.

    Example: budwood lora convert my-adapter --to gguf --out my-adapter.gguf
    """
    options: dict[str, Any] = {"to": to, "base": base, "dtype": dtype, "drop_unrecognised": drop}
    work = partial(lora.convert, adapter, out, expand=expand, prefix=prefix, overwrite=overwrite, **options)
    _run(work, as_json)


@command.command()
def resize(
    adapter: Source,
    out: Out,
    rank: Rank = None,
    energy: Energy = None,
    to: To = None,
    base: Base = None,
    dtype: DType = None,
    drop: Drop = False,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Cut an adapter to a rank, or to a share of its energy, and print the error.

    Example: budwood lora resize style.safetensors --energy 0.99 --out small.safetensors
    """
    options: dict[str, Any] = {"to": to, "base": base, "dtype": dtype, "drop_unrecognised": drop}
    work = partial(lora.resize, adapter, out, rank=rank, energy=energy, overwrite=overwrite, **options)
    _run(work, as_json)


@command.command()
def merge(
    adapters: Annotated[list[str], typer.Argument(metavar="ADAPTER...", help="Adapters of any kinds.")],
    out: Out,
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
    drop: Drop = False,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Add up adapters' weight changes, exactly. DoRA needs --base.

    Example: budwood lora merge a.safetensors b.safetensors --weights 1,-0.5 --out sum.safetensors
    """
    try:
        numbers = [float(weight) for weight in ",".join(weights).split(",")] if weights else None
    except ValueError:
        raise InvalidArgumentError(
            "--weights takes numbers with commas between them, such as 1,-0.5"
        ) from None
    options: dict[str, Any] = {"to": to, "base": base, "dtype": dtype, "drop_unrecognised": drop}
    work = partial(
        lora.merge, adapters, out, weights=numbers, rank=rank, energy=energy, overwrite=overwrite, **options
    )
    _run(work, as_json)


@command.command()
def bake(
    adapter: Source,
    base: Annotated[str, typer.Option(help="The base model: a checkpoint file, a folder or a hub name.")],
    out: Out,
    strength: Annotated[float, typer.Option(help="How much of the change to add.")] = 1.0,
    prefix: Prefix = None,
    dtype: Annotated[
        Literal["f32", "f16", "bf16"] | None, typer.Option(help="The type to store.  [default: the base's]")
    ] = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Write a copy of the base model with the adapter added in, and say what rounding lost.

    Example: budwood lora bake my-adapter --base HuggingFaceTB/SmolLM2-135M-Instruct --out my-model
    """
    work = partial(
        lora.bake, adapter, base, out, strength=strength, dtype=dtype, prefix=prefix, overwrite=overwrite
    )
    _run(work, as_json)


@command.command()
def extract(
    original: Annotated[
        str, typer.Argument(help="The base model: a checkpoint file, a folder or a hub name.")
    ],
    tuned: Annotated[str, typer.Argument(help="The same model after fine-tuning.")],
    out: Out,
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
    work = partial(
        lora.extract, original, tuned, out, rank=rank, energy=energy, to=to, dtype=dtype, overwrite=overwrite
    )
    _run(work, as_json)


@command.command()
def strip(
    adapter: Source,
    out: Out,
    keep: Annotated[
        list[str] | None, typer.Option(help="A field to keep, or a wildcard; may be repeated.")
    ] = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Copy an adapter without its private metadata, leaving the tensors' bytes as they are.

    Example: budwood lora strip style.safetensors --keep modelspec.trigger_phrase --out public.safetensors
    """
    _show(lora.strip(adapter, out, keep=keep or (), overwrite=overwrite), as_json)


def _run(work: Callable[..., Any], as_json: bool) -> None:
    with _progress() as progress:
        result = work(progress=progress)
    _show(result, as_json)


def _show(result: Any, as_json: bool) -> None:
    _print(_json(result.to_dict()) if as_json else str(result))


def _json(value: Any) -> str:
    return json.dumps(value, indent=2, allow_nan=False)


def _print(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


@contextmanager
def _progress() -> Iterator["Progress"]:
    """Once work has gone on for a while: one line that is redrawn on a terminal, or now and then in a log."""
    on_terminal = sys.stderr.isatty()
    due, drawn = time.monotonic() + _QUIET_SECONDS, False

    def report(stage: str, done: int, total: int) -> None:
        nonlocal due, drawn
        if time.monotonic() < due or not total:
            return
        due, drawn = time.monotonic() + (0.1 if on_terminal else _LOG_INTERVAL_SECONDS), on_terminal
        line = f"{stage}: {done:,} of {total:,} ({done / total:.0%})"
        sys.stderr.write(f"\r\x1b[K[{'#' * (24 * done // total):24}] {line}" if on_terminal else f"{line}\n")
        sys.stderr.flush()

    try:
        yield report
    finally:
        if drawn:
            sys.stderr.write("\r\x1b[K")
