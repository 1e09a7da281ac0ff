"""Writing an adapter in a chosen convention, or saying by name what that convention cannot express."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self, TypedDict, get_args

from budwood.errors import DTypeError, InvalidArgumentError, UnsupportedError
from budwood.io.companions import GENERATION_FILE, SENTENCE_FILES, copy_companions
from budwood.io.paths import StrPath
from budwood.io.safetensors.writer import stream_tensors
from budwood.lora.adapter import Adapter
from budwood.lora.algebra.module import Module
from budwood.lora.algebra.reshaping import can_factor, factored
from budwood.lora.formats.containers import CONFIG_FILE, WEIGHT_FILES
from budwood.lora.formats.conventions import spell_cloneofsimo, spell_diffusers, spell_kohya
from budwood.lora.formats.gguf import write_gguf
from budwood.lora.formats.keys import EMBEDDED_CONFIG_KEY, PATHS_KEY
from budwood.lora.formats.output import DType, check_output, output_folder, rounded, stored_dtype
from budwood.lora.formats.peft import Spelling, spell_peft, write_config
from budwood.lora.formats.reading import load
from budwood.lora.names import FILE_SUFFIXES
from budwood.lora.targets.base import open_base
from budwood.lora.targets.family import Family, identify
from budwood.lora.targets.renaming import with_diffusers_names
from budwood.lora.text import with_notes, wrapped
from budwood.progress import ProgressCallback, tracked
from budwood.wording import counted, file_size, some

Format = Literal["peft", "kohya", "diffusers", "gguf"]

_SPELLERS = {
    "peft": spell_peft,
    "kohya": spell_kohya,
    "diffusers": spell_diffusers,
    "cloneofsimo": spell_cloneofsimo,
}
_CONVENTIONS_BY_SUFFIX = {
    ".safetensors": ("kohya", "diffusers"),
    ".sft": ("kohya", "diffusers"),
    ".gguf": ("gguf",),
}
_TITLES = {"peft": "PEFT", "gguf": "GGUF"}
# These describe the tensors of the file that was read, and would be false of the one written.
_STALE_METADATA = (
    EMBEDDED_CONFIG_KEY,
    PATHS_KEY,
    "sshs_model_hash",
    "sshs_legacy_hash",
    "modelspec.hash_sha256",
)
_ORIGINAL_ONLY = ("joint_blocks.", "double_blocks.", "single_blocks.", "input_blocks.", "output_blocks.")


class Options(TypedDict, total=False):
    """How every command that writes an adapter does so.

    Attributes:
        to: The convention. By default a `.gguf` name means GGUF, a `.safetensors` name the input's
            convention or the nearest, and any other name a PEFT folder.
        dtype: The type to store. By default tensors that are only copied keep theirs, and others are f32.
        base: The base model, which has the dots and kernel sizes that some conventions lose.
        drop_unrecognised: Leave out keys that no module takes, instead of refusing.
        overwrite: Replace an output that exists.
        progress: Called with the stage, the steps done and the steps in all.
    """

    to: Format | None
    dtype: DType | None
    base: StrPath | None
    drop_unrecognised: bool
    overwrite: bool
    progress: ProgressCallback | None


@dataclass(frozen=True)
class Written:
    """An adapter that has been written."""

    path: Path
    convention: str
    modules: int
    parameters: int
    bytes: int
    notes: Sequence[str] = ()

    def with_notes(self, notes: Iterable[str]) -> Self:
        """The same, with more to say."""
        return replace(self, notes=[*self.notes, *notes])

    def __str__(self) -> str:
        size = f"{counted(self.modules, 'module')}, {self.parameters:,} parameters, {file_size(self.bytes)}"
        title = _TITLES.get(self.convention, self.convention)
        return with_notes(wrapped(f"Wrote {self.path} ({title}): {size}"), self.notes)

    def to_dict(self) -> dict[str, Any]:
        """As plain JSON values."""
        return {
            "output": str(self.path),
            "convention": self.convention,
            "module_count": self.modules,
            "parameters": self.parameters,
            "bytes": self.bytes,
            "notes": list(self.notes),
        }


def open_inputs(
    adapters: Sequence[Adapter | StrPath], output: StrPath, action: str, options: Options
) -> tuple[list[Adapter], Path]:
    """The adapters that a command works on, and its output, all checked before any work."""
    base = options.get("base")
    sources = [load(adapter, base=base) for adapter in adapters]
    path = check_output(output, [*(source.path for source in sources), base], options.get("overwrite", False))
    for source in sources:
        source.require_usable(action)
    return sources, path


def choose_convention(adapter: Adapter, output: Path, to: str | None) -> str:
    """The convention that was asked for, or else the one that the output's name and the input suggest."""
    if to is not None and to not in get_args(Format):
        raise InvalidArgumentError(f"cannot write {to!r}; choose from {', '.join(get_args(Format))}")
    suffix = output.suffix.lower()
    if suffix not in FILE_SUFFIXES:
        return to or "peft"
    # Other programs choose their reader by the suffix, so it must not promise another container.
    if suffix not in _CONVENTIONS_BY_SUFFIX:
        raise InvalidArgumentError(f"pickles are read but not written; name {output.stem}.safetensors")
    if to and to not in _CONVENTIONS_BY_SUFFIX[suffix]:
        fitting = output.stem + {"peft": ", a folder", "gguf": ".gguf"}.get(to, ".safetensors")
        raise InvalidArgumentError(f"--to {to} does not write a {suffix} file; name {fitting}")
    if to or suffix == ".gguf":
        return to or "gguf"
    if adapter.convention in ("kohya", "cloneofsimo"):
        return adapter.convention
    plain = all(module.algorithm in ("lora", "locon") for module in adapter.modules.values())
    return "diffusers" if plain and adapter.convention.startswith("diffusers") else "kohya"


def write_adapter(adapter: Adapter, path: Path, options: Options, *, expand: bool) -> Written:
    """Write an adapter. `expand` lets kinds that the convention lacks become exact, larger plain factors."""
    if unknown := sorted(options.keys() - Options.__annotations__.keys()):
        raise DTypeError(
            f"there is no option {unknown[0]!r}; choose from {', '.join(Options.__annotations__)}"
        )
    convention = choose_convention(adapter, path, options.get("to"))
    base, dtype = options.get("base"), stored_dtype(options.get("dtype"))
    modules, notes = list(adapter.modules.values()), []
    if base is not None and any(
        not m.target.dotted or m.algorithm in ("loha", "lokr") or expand for m in modules
    ):
        modules = open_base(base).locate(modules)
    family = identify(adapter.with_modules(modules))
    if convention != "kohya":
        modules = with_diffusers_names(modules)
        if grown := [m for m in modules if expand and can_factor(m) and not m.is_product]:
            kinds = ", ".join(sorted({module.kind for module in grown}))
            notes.append(
                f"{counted(len(grown), 'module')} of kind {kinds} became plain factors of a higher rank"
            )
        modules = [factored(m) if expand or m.is_product else m for m in modules]
    if convention in ("kohya", "gguf") and (copies := [m.name for m in modules if "base" in m.tensors]):
        notes.append(f"left out PEFT's copy of the base weight of {some(copies)}")
        modules = [module.without("base") for module in modules]
    if folded := [m.name for m in modules if m.algorithm == "lora" and _is_convolution(m)]:
        notes.append(f"the kernels of {some(folded)} are folded into two axes; pass --base to restore them")

    refusals = defaultdict(list)
    any_dora = any(module.is_dora for module in modules)
    for module in modules:
        for reason in _inexpressible(module, convention, adapter, any_dora):
            refusals[reason].append(module.name)
    carried = adapter.convention == convention and convention in ("kohya", "cloneofsimo")
    if adapter.unrecognised and not carried:
        if not options.get("drop_unrecognised"):
            refusals["keys that no module takes; pass --drop-unrecognised to leave them out"] = [
                *adapter.unrecognised
            ]
        notes.append(
            f"left out {counted(len(adapter.unrecognised), 'key')}: {some(adapter.unrecognised, 20)}"
        )
    if refusals:
        lines = [f"  {some(names)}: {reason}" for reason, names in refusals.items()]
        raise UnsupportedError("\n".join([f"{_TITLES.get(convention, convention)} cannot express:", *lines]))

    if convention == "gguf":
        write_gguf(path, modules, base or adapter.base_model, dtype or "F32", options.get("progress"))
        return Written(
            path, convention, len(modules), sum(m.parameters for m in modules), path.stat().st_size, notes
        )
    return _write_safetensors(adapter, modules, family, convention, path, options, notes, carried)


def _write_safetensors(
    adapter: Adapter,
    modules: list[Module],
    family: Family,
    convention: str,
    path: Path,
    options: Options,
    notes: list[str],
    carried: bool,
) -> Written:
    if twins := [name for name, count in Counter(m.target.flat for m in modules).items() if count > 1]:
        raise UnsupportedError(f"two modules would both be named {twins[0][1]}")
    spelling = _SPELLERS[convention](modules, adapter, family)
    if carried:
        spelling.tensors |= {key: adapter.tensors[key] for key in adapter.unrecognised}
    kept = {} if adapter.container == "gguf" else adapter.metadata
    metadata = {key: value for key, value in kept.items() if key not in _STALE_METADATA}
    metadata |= {**spelling.metadata, "format": "pt"}
    if spelling.config is None:
        size = _stream(path, spelling, metadata, options)
    else:
        with output_folder(path, CONFIG_FILE, options.get("overwrite", False)) as folder:
            size = _stream(folder / WEIGHT_FILES[0], spelling, metadata, options)
            write_config(folder, spelling.config)
            if adapter.folder:
                copy_companions(adapter.folder, folder, *SENTENCE_FILES, GENERATION_FILE)
    counts = [
        t.size for key, t in spelling.tensors.items() if not key.endswith((".alpha", ".base_layer.weight"))
    ]
    return Written(path, convention, len(modules), sum(counts), size, notes)


def _stream(path: Path, spelling: Spelling, metadata: dict[str, str], options: Options) -> int:
    wanted = stored_dtype(options.get("dtype"))
    entries = {}
    for key, tensor in spelling.tensors.items():
        own = tensor.dtype if tensor.dtype in ("F16", "BF16") else "F32"
        entries[key] = (own if key.endswith(".alpha") else wanted or own, tensor.shape)
    with stream_tensors(path, entries, metadata) as writer:
        for key in tracked(entries, "Writing", options.get("progress")):
            writer.write(key, rounded(spelling.tensors[key].read(), entries[key][0], key))
    return path.stat().st_size


def _is_convolution(module: Module) -> bool:
    return module.target.flat[1].endswith(("conv", "conv1", "conv2", "in_layers_2", "out_layers_3", "_op"))


def _inexpressible(module: Module, convention: str, source: Adapter, any_dora: bool) -> Iterator[str]:
    """The reasons why a convention has no way to store a module."""
    if source.convention == "cloneofsimo" and convention != "cloneofsimo":
        yield "cloneofsimo numbers its layers and does not name them"
    if convention == "kohya":
        if "set_bias" in module.tensors:
            yield "a replaced bias; `budwood lora merge --base` turns it into a difference"
        return
    if not module.target.dotted:
        yield "a name whose dots are lost; pass --base to look it up"
    elif module.target.path.startswith(_ORIGINAL_ONLY):
        yield "a layer whose name in diffusers is not known"
    if not module.is_product and can_factor(module):
        yield f"the kind {module.kind}; pass --expand to write exact plain factors of a higher rank"
    elif module.algorithm == "full":
        yield "a full difference to a norm or a bias alone; write kohya instead"
    if convention in ("peft", "diffusers"):
        if module.is_dora and module.magnitude_axis != module.embedding:
            yield "DoRA on the input axis; `budwood lora merge --base` makes it a difference"
        elif any_dora and module.is_product and not module.is_dora:
            yield "plain LoRA beside DoRA, as `use_dora` is all or nothing"
        elif module.is_dora and module.adds_bias:
            yield "DoRA with a change of bias"
        return
    if module.is_dora:
        yield "DoRA; `budwood lora merge --base` makes it a difference, or bake it in"
    if module.algorithm == "locon" and convention == "gguf":
        yield "a convolution"
    if module.changes_bias:
        yield "a change of bias"
    if "set_weight" in module.tensors:
        yield "a replaced weight (`modules_to_save`); `budwood lora merge --base` makes it a difference"
