"""The report's facts in words, and its modules by block and layer, for both the terminal and the page."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from budwood.lora.names import natural_order
from budwood.lora.report.findings import Findings, Measured
from budwood.lora.text import dimensions, number, percent
from budwood.wording import counted, file_size

Pairs = list[tuple[str, str]]
Row = tuple[str, ...]

MODULE_COLUMNS = (
    "Module",
    "Kind",
    "Shape",
    "Rank",
    "Scale",
    "Norm",
    "Stable rank",
    "90%",
    "99%",
    "Of its weight",
    "Scale from",
)
TENSOR_COLUMNS = ("Tensor", "Shape", "Dtype", "Mean", "Deviation", "Minimum", "Maximum", "Non-zero")
FACTORS_ONLY = (
    "DoRA's true change depends on the base (pass --base); these figures are of its factors' product."
)

# The order in which data flows through the blocks, where the alphabet has it otherwise.
_STAGES = ("down", "input", "double", "transformer", "mid", "single", "up", "output")


def file_facts(report: Findings) -> Pairs:
    """The container and its hashes."""
    adapter, hashes = report.adapter, report.hashes
    dtypes = Counter(tensor.dtype for tensor in adapter.tensors.values())
    labels = {"sha256": "SHA-256", "autov1": "AutoV1", "autov2": "AutoV2", "autov3": "AutoV3"}
    return [
        (
            "Format",
            f"{adapter.container}, {adapter.convention} keys" if adapter.modules else adapter.container,
        ),
        ("Size", f"{file_size(report.size)} ({report.size:,} bytes)"),
        ("Tensors", _tally(dtypes) or "none"),
        *((label, value) for name, label in labels.items() if (value := hashes[name])),
    ]


def family_name(report: Findings) -> str:
    """The family, or the candidates."""
    return " or ".join(report.family.candidates) or report.family.name


def adapter_facts(report: Findings) -> Pairs:
    """Kinds, ranks, scales and the size of the change."""
    modules = [measured.module for measured in report.modules]
    pairs = [("Modules", _tally(report.kinds) or "none"), ("Parameters", f"{report.parameters:,}")]
    if ranks := report.rank_distribution:
        pairs.append(
            ("Rank", ", ".join(f"{rank} ({counted(count, 'module')})" for rank, count in ranks.items()))
        )
    scales = defaultdict(list)
    for module in modules:
        if module.scale is not None and module.is_factored:
            scales[module.scale_source].append(module.scale)
    pairs += [("Scale", f"{_span(values)} ({source})") for source, values in scales.items()]
    if modules:
        measured = sum(m.spectrum is not None for m in report.modules)
        part = f" (over {measured} of {len(modules)} modules)" if measured < len(modules) else ""
        lacking = "needs --base" if any(module.needs_base for module in modules) else "unknown"
        pairs.append(("Norm", lacking if report.norm is None else number(report.norm, 6) + part))
    if ratios := [m.relative_norm for m in report.modules if m.relative_norm is not None]:
        pairs.append(
            ("Of the weights", f"{percent(statistics.median(ratios))} (median), up to {percent(max(ratios))}")
        )
    return pairs


def training_facts(report: Findings) -> Pairs:
    """What is recorded of the training, and the trigger words."""
    record = report.training
    images = None
    if record.images and record.images_with_repeats not in (None, record.images):
        images = f"{number(record.images)} images, with repeats {number(record.images_with_repeats)}"
    elif record.images or record.images_with_repeats:
        images = f"{number(record.images or record.images_with_repeats)} images" + ", repeats included" * (
            not record.images
        )
    values = {
        "Base model": record.base_model,
        "Dim": record.dim,
        "Alpha": record.alpha,
        "Learning rate": record.learning_rate,
        "UNet rate": record.unet_learning_rate,
        "Text encoder rate": record.text_encoder_learning_rate,
        "Optimizer": record.optimizer,
        "Scheduler": record.scheduler,
        "Epochs": record.epochs,
        "Steps": record.steps,
        "Data": images,
        "Examples": record.examples,
        "Batch size": record.batch_size,
        "Resolution": record.resolution,
        "Comment": record.comment,
    }
    pairs = [(label, v if isinstance(v, str) else number(v)) for label, v in values.items() if v is not None]
    return pairs + [
        ("Trigger word", f"{t.word} ({'a guess, from ' if t.guess else ''}{t.source})")
        for t in report.trigger_words
    ]


def module_row(measured: Measured) -> Row:
    """A module under `MODULE_COLUMNS`."""
    module, spectrum = measured.module, measured.spectrum
    figures = (
        (spectrum.norm, spectrum.stable_rank, *map(spectrum.rank_holding, (0.9, 0.99)))
        if spectrum
        else [None] * 4
    )
    return (
        *(module.name, module.kind, dimensions(module.shape)),
        *map(number, (module.rank, module.scale, *figures)),
        *(percent(measured.relative_norm), module.scale_source),
    )


def tensor_rows(report: Findings) -> list[Row]:
    """Every tensor under `TENSOR_COLUMNS`."""
    rows = []
    for key in sorted(report.tensors, key=natural_order):
        tensor, figures = report.adapter.tensors[key], report.tensors[key]
        values = map(number, (figures.mean, figures.std, figures.min, figures.max))
        rows.append((key, dimensions(tensor.shape), tensor.dtype, *values, percent(figures.nonzero_ratio)))
    return rows


def by_block(modules: Iterable[Measured]) -> dict[str, list[Measured]]:
    """The modules that have a spectrum, by block, from the model's input to its output."""
    blocks = defaultdict(list)
    for measured in sorted((m for m in modules if m.best_spectrum), key=_flow_order):
        blocks[block_and_layer(measured)[0]].append(measured)
    return blocks


def by_layer(modules: Iterable[Measured]) -> dict[str, list[Measured]]:
    """The modules that have a spectrum, by the layer that they change within their blocks."""
    layers = defaultdict(list)
    for measured in modules:
        if measured.best_spectrum:
            layers[block_and_layer(measured)[1]].append(measured)
    return dict(sorted(layers.items(), key=lambda item: natural_order(item[0])))


def block_and_layer(measured: Measured) -> tuple[str, str]:
    """A module's block, with its component, and its layer within that."""
    target = measured.module.target
    block, layer = target.block_and_layer
    return target._replace(path=block or "(outside the blocks)").name, layer or "(the block itself)"


def group_norm(modules: Iterable[Measured]) -> float:
    """The norm of several modules' changes together."""
    return math.hypot(*(m.best_spectrum.norm for m in modules if m.best_spectrum))


def group_ranks(modules: Sequence[Measured]) -> Row:
    """The median stable rank, and the median ranks that hold 90% and 99%."""
    spectra = [m.best_spectrum for m in modules if m.best_spectrum and m.best_spectrum.norm]
    if not spectra:
        return ("-",) * 3
    stable = statistics.median(spectrum.stable_rank or 0 for spectrum in spectra)
    holding = (statistics.median_high(s.rank_holding(energy) for s in spectra) for energy in (0.9, 0.99))
    return (f"{stable:.1f}", *map(str, holding))


def _flow_order(measured: Measured) -> tuple[object, ...]:
    target = measured.module.target
    stage = next((i for i, name in enumerate(_STAGES) if target.path.startswith(name)), 0)
    return target.component, not target.block_and_layer[0], stage, natural_order(target.path)


def _tally(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.items())


def _span(values: list[float]) -> str:
    return " to ".join(dict.fromkeys((number(min(values)), number(max(values)))))
