"""`inspect`: one pass over an adapter, holding a single module's tensors at a time."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from budwood.errors import FormatError, UnsupportedError
from budwood.io.paths import StrPath
from budwood.lora.adapter import Adapter, Problem
from budwood.lora.algebra.changes import Array, frobenius
from budwood.lora.algebra.lazy import LazyTensor
from budwood.lora.algebra.measures import Spectrum, Statistics
from budwood.lora.formats.config import contradictions
from budwood.lora.formats.reading import load
from budwood.lora.report import text
from budwood.lora.report.advice import recommend
from budwood.lora.report.findings import Findings, Measured
from budwood.lora.report.hashes import file_hashes
from budwood.lora.report.training_record import read_record, trigger_words
from budwood.lora.targets.base import Base, Match, open_base
from budwood.lora.targets.family import identify
from budwood.progress import ProgressCallback, tracked
from budwood.wording import counted

_LARGEST_F32 = float(np.finfo(np.float32).max)


class Report(Findings):
    """All that is known of an adapter: `str()` for a terminal, `to_dict()` for JSON, or `to_html()`."""

    def __repr__(self) -> str:
        return f"<Report of {str(self.adapter.path)!r}: {self.family.name}, {len(self.modules)} modules>"

    def __str__(self) -> str:
        return self.to_text()

    def to_text(self, *, full: bool = False) -> str:
        """For a terminal. `full` lists every module, tensor and metadata field."""
        return text.render(self, full=full)

    def to_html(self) -> str:
        """One page that needs no other file and runs no script."""
        from budwood.lora.report import html  # jinja2 is slow to import

        return html.render(self)


class Examination(NamedTuple):
    """The figures of every module and tensor, and all that is wrong."""

    modules: list[Measured]
    tensors: dict[str, Statistics]
    problems: list[Problem]


def analyze(
    adapter: Adapter | StrPath, *, base: StrPath | None = None, progress: ProgressCallback | None = None
) -> Report:
    """Measure an adapter. `base` adds DoRA's true change, and each change's size relative to its weight."""
    source = load(adapter, base=base)
    model = None if base is None else open_base(base)
    modules, tensors, problems = examine(source, model, progress)
    hashes = file_hashes(source.path, safetensors=source.container == "safetensors", progress=progress)
    report = Report(
        source,
        source.path.stat().st_size,
        hashes,
        identify(source),
        read_record(source),
        trigger_words(source.metadata),
        modules,
        tensors,
        problems + hash_problems(source, hashes["data_sha256"]),
    )
    return replace(report, recommendations=list(recommend(report)))


def examine(adapter: Adapter, base: Base | None, progress: ProgressCallback | None) -> Examination:
    """Read every tensor once, measuring it and the module that it belongs to."""
    figures: dict[int, Statistics] = {}  # by the identity of the file's tensor
    modules, inert = [], []
    matches = [base.match(module) if base else Match(module) for module in adapter.modules.values()]
    with np.errstate(all="ignore"):  # overflow shows in the figures, and is reported from there
        for match in tracked(matches, "Measuring", progress):
            measured, is_inert = _measure(match, figures)
            modules.append(measured)
            inert += [match.module.name] if is_inert else []
        rest = [tensor for tensor in adapter.tensors.values() if id(tensor) not in figures]
        for tensor in tracked(rest, "Reading", progress):
            figures[id(tensor)] = _read(tensor)[1]
    tensors = {key: figures[id(adapter.tensors[key])] for key in sorted(adapter.tensors)}

    problems = [*adapter.problems, *_value_problems(adapter, tensors, inert)]
    if all(statistics.is_finite and statistics.nonzero_ratio is not None for statistics in tensors.values()):
        problems += _size_problems(modules)
    if adapter.convention == "peft" and adapter.config:
        try:
            problems += contradictions(adapter.config, list(adapter.modules.values()))
        except FormatError as error:
            problems.append(Problem("error", "config", str(error)))
    if base:
        problems += base.problems(matches)
    return Examination(modules, tensors, sorted(problems, key=lambda problem: problem.severity))


def hash_problems(adapter: Adapter, data_sha256: str | None) -> list[Problem]:
    """Whether the data still has the hash that kohya recorded. LyCORIS's, with `0x`, is of other bytes."""
    recorded = adapter.metadata.get("sshs_model_hash", "")
    if not data_sha256 or len(recorded) != len(data_sha256) or recorded.lower() == data_sha256:
        return []
    message = (
        "the tensors do not have the hash in sshs_model_hash: the file was edited or damaged since training"
    )
    return [Problem("warning", "hash", message)]


def _read(tensor: LazyTensor) -> tuple[Array | None, Statistics]:
    try:
        values = tensor.read()
    except UnsupportedError:  # a dtype with no f32 value
        return None, Statistics()
    return values, Statistics.of(values)


def _measure(match: Match, figures: dict[int, Statistics]) -> tuple[Measured, bool]:
    """A module's figures, and whether it does nothing at all."""
    module, held, is_readable = match.module, {}, True
    for role, tensor in module.tensors.items():
        values, statistics = _read(tensor)
        figures[id(tensor)] = statistics
        if values is None or not statistics.is_finite:
            is_readable = False
        else:
            held[role] = LazyTensor.of(values)
    if not module.is_computed or not is_readable:
        return Measured(module), False

    loaded = replace(module, tensors=held)
    bias_is_inert = "set_bias" not in held and not np.any(loaded.bias_delta())
    if module.shape is None:
        return Measured(module), bias_is_inert
    own = None if module.algorithm == "replacement" else _spectrum(loaded.stored_change().singular_values)
    spectrum, base_norm = None if module.needs_base else own, None
    if match.fits and not any(place.layer.is_quantised for place in match.placements):
        weight = match.weight()
        base_norm = frobenius(weight)
        if not np.isfinite(base_norm):
            base_norm = None
        elif module.needs_base:
            spectrum = _spectrum(loaded.change(weight).singular_values)
    is_inert = own is not None and own.norm == 0 and bias_is_inert
    return Measured(module, spectrum, own if module.is_dora else None, base_norm), is_inert


def _spectrum(singular_values: Callable[[], Array]) -> Spectrum | None:
    try:
        values = singular_values()
    except (np.linalg.LinAlgError, UnsupportedError):  # the product overflows, or is too large to form
        return None
    return Spectrum(values) if np.isfinite(values).all() else None


def _value_problems(
    adapter: Adapter, tensors: Mapping[str, Statistics], inert: list[str]
) -> Iterator[Problem]:
    for what, field in (("NaN", "nans"), ("infinite value", "infinities")):
        if keys := [key for key, statistics in tensors.items() if getattr(statistics, field)]:
            count = counted(sum(getattr(tensors[key], field) for key in keys), what)
            message = f"non-finite values, as after diverged training or an f16 overflow: {count} in"
            yield Problem("error", "non-finite", f"{message} {counted(len(keys), 'tensor')}", tuple(keys))
    unread = [
        key for key, stats in tensors.items() if stats.nonzero_ratio is None and adapter.tensors[key].size
    ]
    if unread:
        yield Problem("error", "dtype", "some tensors have a dtype that cannot be read", tuple(unread))
    if inert and len(inert) == len(adapter.modules):
        message = (
            "all-zero: every module's factors multiply out to zero, as they do before training; were the "
            "gradients reaching the adapter, and was it saved after the first step?"
        )
        yield Problem("error", "all-zero", message)
    elif inert:
        message = f"the change is zero in {len(inert)} of {len(adapter.modules)} modules, which never trained"
        yield Problem("warning", "zero-modules", message, tuple(inert))


def _size_problems(modules: list[Measured]) -> Iterator[Problem]:
    """What can go wrong in multiplying out factors that are each sound."""
    if huge := [m.module.name for m in modules if m.best_spectrum and m.best_spectrum.norm > _LARGEST_F32]:
        yield Problem("error", "non-finite", "the factors' product overflows f32", tuple(huge))
    if unmeasured := [m.module.name for m in modules if m.module.is_factored and not m.best_spectrum]:
        message = "the factors' product is too large, in size or in value, to be measured"
        yield Problem("error", "unmeasured", message, tuple(unmeasured))
