"""`budwood lora`: the adapter toolkit. Each command is one function of `budwood.lora`."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from click import argument, group, option

from budwood import lora
from budwood.cli import options
from budwood.cli.declaring import Group, choice, flag, path_option, repeated
from budwood.errors import InvalidArgumentError
from budwood.progress import show_progress

_QUIET_SECONDS = 1.0
_BASE = "The base model: a checkpoint file, a folder or a hub name."

_adapter = argument("adapter", help="An adapter's file or folder.")
_out = options.out("output", "The file or folder to write.")
_base = option("--base", help=_BASE)
_to = choice(
    "--to",
    ["peft", "kohya", "diffusers", "gguf"],
    help="The convention to write.  [default: by the output's name and the input]",
)
_dtype = choice("--dtype", ["f32", "f16", "bf16"], help="The type to store.  [default: no rounding added]")
_rank = option("--rank", type=int, help="The highest rank to keep.")
_energy = option("--energy", type=float, help="The share of each module's energy to keep, such as 0.99.")
_prefix = option("--prefix", metavar="OLD=NEW", help="Change the start of the modules' names.")
_drop = flag("--drop-unrecognised", help="Leave out keys that no module takes.")
_overwrite = flag("--overwrite", help="Replace the output if it exists.")


@group("lora", cls=Group, epilog="Example: budwood lora inspect my-adapter.safetensors")
def command() -> None:
    """Inspect, check, compare, convert and edit adapters, for language and image models."""


@command.command()
@argument("path", help="An adapter's file or folder, or a folder of adapters.")
@_base
@flag("--full", help="List every module, tensor and metadata field.")
@path_option("--html", help="Also write a page with a heat map and spectra.")
@options.as_json
def inspect(path: str, base: str | None, full: bool, html: Path | None, as_json: bool) -> None:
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
@argument("paths", nargs=-1, required=True, metavar="ADAPTER...", help="Adapters, or folders of them.")
@_base
@_prefix
@options.as_json
def check(paths: tuple[str, ...], base: str | None, prefix: str | None, as_json: bool) -> None:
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
        print(_json(results[0] if adapters == [paths[0]] else several))
    sys.exit(0 if ok else 1)


@command.command()
@argument("a", help="An adapter.")
@argument("b", help="Another, in any convention.")
@_base
@options.as_json
def diff(**arguments: Any) -> None:
    """Compare two adapters' weight changes, module by module.

    Example: budwood lora diff epoch-4.safetensors epoch-8.safetensors
    """
    _run(lora.diff, **arguments)


@command.command()
@_adapter
@_out
@_to
@_base
@flag("--expand", help="Write LoHa, LoKr and full differences as exact plain factors.")
@_prefix
@_dtype
@_drop
@_overwrite
@options.as_json
def convert(**arguments: Any) -> None:
    """Rewrite an adapter for PEFT, kohya, diffusers or llama.cpp, keeping its weight change.

    Example: budwood lora convert my-adapter --to gguf --out my-adapter.gguf
    """
    _run(lora.convert, **arguments)


@command.command()
@_adapter
@_out
@_rank
@_energy
@_to
@_base
@_dtype
@_drop
@_overwrite
@options.as_json
def resize(**arguments: Any) -> None:
    """Cut an adapter to a rank, or to a share of its energy, and print the error.

    Example: budwood lora resize style.safetensors --energy 0.99 --out small.safetensors
    """
    _run(lora.resize, **arguments)


@command.command()
@argument("adapters", nargs=-1, required=True, metavar="ADAPTER...", help="Adapters of any kinds.")
@_out
@repeated("--weights", "--weight", "-w", metavar="W,W...", help="One for each adapter.  [default: 1]")
@_rank
@_energy
@_to
@_base
@_dtype
@_drop
@_overwrite
@options.as_json
def merge(adapters: tuple[str, ...], weights: tuple[str, ...], **arguments: Any) -> None:
    """Add up adapters' weight changes, exactly. DoRA needs --base.

    Example: budwood lora merge a.safetensors b.safetensors --weights 1,-0.5 --out sum.safetensors
    """
    _run(lora.merge, adapters=list(adapters), weights=_numbers(weights), **arguments)


@command.command()
@_adapter
@option("--base", required=True, help=_BASE)
@_out
@option("--strength", default=1.0, help="How much of the change to add.")
@_prefix
@choice(
    "--dtype",
    ["f32", "f16", "bf16", "smallest"],
    help="The type to store; smallest finds one that keeps the change.  [default: the base's]",
)
@_overwrite
@options.as_json
def bake(**arguments: Any) -> None:
    """Write a copy of the base model with the adapter added in, and say what rounding lost.

    Example: budwood lora bake my-adapter --base HuggingFaceTB/SmolLM2-135M-Instruct --out my-model
    """
    _run(lora.bake, **arguments)


@command.command()
@argument("original", help=_BASE)
@argument("tuned", help="The same model after fine-tuning.")
@_out
@_rank
@_energy
@_to
@_dtype
@_overwrite
@options.as_json
def extract(**arguments: Any) -> None:
    """Make an adapter from the difference between two checkpoints, and print the error.

    Example: budwood lora extract base-model tuned-model --rank 16 --out my-adapter
    """
    _run(lora.extract, **arguments)


@command.command()
@_adapter
@_out
@repeated("--keep", help="A field to keep, or a wildcard; may be repeated.")
@_overwrite
@options.as_json
def strip(adapter: str, output: Path, keep: tuple[str, ...], overwrite: bool, as_json: bool) -> None:
    """Copy an adapter without its private metadata, leaving the tensors' bytes as they are.

    Example: budwood lora strip style.safetensors --keep modelspec.trigger_phrase --out public.safetensors
    """
    _show(lora.strip(adapter, output, keep=keep, overwrite=overwrite), as_json)


def _numbers(given: tuple[str, ...]) -> list[float] | None:
    try:
        return [float(weight) for weight in ",".join(given).split(",")] if given else None
    except ValueError:
        raise InvalidArgumentError(
            "--weights takes numbers with commas between them, such as 1,-0.5"
        ) from None


def _run(tool: Callable[..., Any], as_json: bool, **arguments: Any) -> None:
    """Call a tool with its command's arguments, which have the same names."""
    with show_progress(delay=_QUIET_SECONDS) as progress:
        result = tool(**arguments, progress=progress)
    _show(result, as_json)


def _show(result: Any, as_json: bool) -> None:
    print(_json(result.to_dict()) if as_json else result, flush=True)


def _json(value: Any) -> str:
    return json.dumps(value, indent=2, allow_nan=False)
