"""Recommendations on rank, data set size and learning rate, each citing the figure behind it."""

import statistics
from collections.abc import Iterator

from budwood.lora.algebra.kinds import matrix_shape
from budwood.lora.report.findings import Findings, Recommendation
from budwood.lora.text import number, percent

_WORTH_RESIZING = 0.25  # of the parameters
_FLAT_SPECTRUM = 0.75  # of the rank, needed for 90% of the energy
_FEW_IMAGES, _MANY_VIEWS, _FEW_STEPS = 15, 200, 200
_FEW_EXAMPLES, _MANY_PASSES = 100, 10
_USUAL_RATES = (1e-5, 1e-3)  # for Adam and its relatives
_SMALL_SCALE = 1 / 16
_SELF_TUNING = ("prodigy", "dadapt")
_FAINT, _OVERPOWERING = 1e-4, 0.5  # a change's norm over its weight's


def recommend(report: Findings) -> Iterator[Recommendation]:
    """Whatever advice the report's figures support."""
    yield from _rank(report)
    for topic, rules in (("data", (_images, _examples)), ("learning rate", (_learning_rate, _strength))):
        yield from (
            Recommendation(topic, text, rule_of_thumb=True) for rule in rules for text in rule(report)
        )


def _rank(report: Findings) -> Iterator[Recommendation]:
    measured = [
        (m.module, spectrum)
        for m in report.modules
        if m.module.rank and (spectrum := m.factor_spectrum or m.spectrum) and spectrum.norm
    ]
    if not measured:
        return
    rank = statistics.median_high(module.rank or 0 for module, _ in measured)
    needed = [spectrum.rank_holding(0.99) for _, spectrum in measured]
    before = sum(t.size for module, _ in measured for t in module.tensors.values() if len(t.shape) > 1)
    after = sum(
        k * sum(matrix_shape(module.shape or ())) for k, (module, _) in zip(needed, measured, strict=True)
    )
    saving = (before - after) / report.parameters
    spread = (
        "" if min(needed) == max(needed) else f" (the median module; {min(needed)} to {max(needed)} overall)"
    )
    finding = f"rank {rank} holds 99% of its energy in {statistics.median_high(needed)}{spread}"
    if saving >= _WORTH_RESIZING:
        yield Recommendation("rank", f"{finding}; `budwood lora resize --energy 0.99` saves {saving:.0%}")
        return
    gain = f"saves only {saving:.0%}" if saving >= 0.005 else "saves nothing"
    yield Recommendation("rank", f"{finding}; a resize that keeps 99% {gain}")
    most = statistics.median_high(spectrum.rank_holding(0.9) for _, spectrum in measured)
    if rank > 1 and most >= _FLAT_SPECTRUM * rank and all(module.is_product for module, _ in measured):
        message = f"90% of the energy takes {most} of {rank} directions; if it underfits, try rank {2 * rank}"
        yield Recommendation("rank", message, rule_of_thumb=True)


def _images(report: Findings) -> Iterator[str]:
    record = report.training
    images = record.images or record.images_with_repeats
    if not images:
        return
    described = f"{number(images)} images{'' if record.images else ' (repeats included)'}"
    if images < _FEW_IMAGES:
        yield (
            f"{described} is few; below about {_FEW_IMAGES}, an adapter tends to copy poses and backgrounds"
        )
    else:
        yield (
            f"{described} is enough for one subject ({_FEW_IMAGES} or more); a style usually takes 50 or more"
        )
    if record.images and record.steps:
        views = record.steps * (record.batch_size or 1) / record.images
        if views > _MANY_VIEWS:
            yield (
                f"each image was seen about {views:,.0f} times ({number(record.steps)} steps, {described}); "
                f"above about {_MANY_VIEWS}, add images or try an earlier checkpoint"
            )
    if record.steps and record.steps < _FEW_STEPS:
        yield f"{number(record.steps)} steps is short; a subject usually takes several hundred or more"


def _examples(report: Findings) -> Iterator[str]:
    record = report.training
    if not record.examples:
        return
    seen = round(record.examples * min(record.epochs or 1, 1))
    verdict = "few" if seen < _FEW_EXAMPLES else "enough"
    if seen < record.examples:
        yield (
            f"training saw only about {number(seen)} of {number(record.examples)} examples "
            f"({record.epochs:.2g} epochs); train longer before you judge whether the data is enough"
        )
    else:
        yield f"{number(seen)} examples is {verdict}; one task usually takes {_FEW_EXAMPLES} or more"
    if record.epochs and record.epochs > _MANY_PASSES:
        finding = f"each example was seen about {record.epochs:,.0f} times"
        yield f"{finding}; above {_MANY_PASSES}, text tends to be memorised"


def _learning_rate(report: Findings) -> Iterator[str]:
    record = report.training
    rate = record.unet_learning_rate or record.learning_rate
    if not rate:
        return
    low, high = _USUAL_RATES
    usual = f"the usual {low:g} to {high:g}"
    if any(name in (record.optimizer or "").lower() for name in _SELF_TUNING):
        yield f"this optimizer tunes itself, so its learning rate is usually 1; here it is {rate:g}"
    elif rate > high:
        yield f"the learning rate {rate:g} is above {usual}; lower it if the effect is overdone"
    elif rate < low:
        yield f"the learning rate {rate:g} is below {usual}; raise it if the effect is weak"
    else:
        yield f"the learning rate {rate:g} is within {usual}"
    if (encoder := record.text_encoder_learning_rate) and encoder > rate:
        yield f"the text encoder's rate {encoder:g} is above the UNet's {rate:g}; half is usual"
    if record.alpha and record.dim and record.dim > 0:
        scale = record.alpha / record.dim ** (0.5 if report.adapter.config.get("use_rslora") else 1)
        if scale <= _SMALL_SCALE:
            finding = f"alpha {record.alpha:g} at rank {record.dim:g} is a scale of only {scale:.3g}"
            yield f"{finding}; if the effect is weak, raise alpha or the learning rate"


def _strength(report: Findings) -> Iterator[str]:
    """Given the base, the size of the change speaks of the learning rate even where none is recorded."""
    if not (ratios := [measured.relative_norm for measured in report.modules if measured.relative_norm]):
        return
    ratio = statistics.median(ratios)
    finding = f"the median module changes its weight by {percent(ratio)}"
    if ratio < _FAINT:
        yield (
            f"{finding}; under {percent(_FAINT)} there is little effect, so train longer or at a higher rate"
        )
    elif ratio > _OVERPOWERING:
        yield f"{finding}; over {percent(_OVERPOWERING)} suggests too high a rate, or a wrong scale"
