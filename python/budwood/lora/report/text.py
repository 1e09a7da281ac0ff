"""The report for a terminal."""

from collections.abc import Sequence

from budwood.lora.report import summary
from budwood.lora.report.findings import Findings, Measured
from budwood.lora.text import fields, number, percent, table, wrapped
from budwood.wording import counted, shorten

_BAR_WIDTH = 20
_MOST_GROUPS = 32
_STRONGEST = 5
_LONGEST_VALUE = 300


def render(report: Findings, *, full: bool) -> str:
    """The summary, with the advice last, where a terminal leaves it in view; `full` lists everything too."""
    evidence = [("Evidence" if i == 0 else "", line) for i, line in enumerate(report.family.evidence)]
    training = [
        (label, value if full else shorten(value, _LONGEST_VALUE))
        for label, value in summary.training_facts(report)
    ]
    sections = {
        "File": fields(summary.file_facts(report)),
        "Base model": fields([("Family", summary.family_name(report)), *evidence]),
        "Adapter": fields(summary.adapter_facts(report)),
        "Training": fields(training) or ["  Nothing is recorded."],
        "Weight change": _change(report, full),
        **(_listings(report) if full else {}),
        "Recommendations": [
            line for advice in report.recommendations for line in wrapped(str(advice), "  - ")
        ],
        "Problems": [line for p in report.problems for line in wrapped(str(p), f"  {p.severity}: ")]
        or ["  None found."],
    }
    blocks = ["\n".join(wrapped(str(report.adapter.path)))]
    blocks += ["\n".join((title, *lines)) for title, lines in sections.items() if lines]
    if not full and report.tensors:
        counts = (
            (len(report.modules), "module"),
            (len(report.tensors), "tensor"),
            (len(report.adapter.metadata), "metadata field"),
        )
        listed = [counted(*count) for count in counts]
        blocks.append(f"--full lists its {listed[0]}, {listed[1]} and {listed[2]}; so do --json and --html.")
    return "\n\n".join(blocks)


def _change(report: Findings, full: bool) -> list[str]:
    blocks = summary.by_block(report.modules)
    if not (total := summary.group_norm(report.modules)):
        return []
    lines = (
        wrapped(summary.FACTORS_ONLY, "  ")
        if any(m.best_spectrum and not m.spectrum for m in report.modules)
        else []
    )
    for title, groups in (("Block", blocks), ("Layer", summary.by_layer(report.modules))):
        if len(groups) > 1 or title == "Layer":
            lines += [*_groups(title, groups, total, full), ""]
    lines += wrapped("Stable rank and the ranks that hold 90% and 99% of the energy are medians.", "  ")
    strongest = sorted(report.modules, key=lambda measured: -summary.group_norm([measured]))[:_STRONGEST]
    rows = [
        (m.module.name, number(spectrum.norm), " ".join(number(value, 3) for value in spectrum.values[:4]))
        for m in strongest
        if (spectrum := m.best_spectrum)
    ]
    return [*lines, "", *table(("Strongest modules", "Norm", "First singular values"), rows, left=(0, 2))]


def _groups(title: str, groups: dict[str, list[Measured]], total: float, full: bool) -> list[str]:
    norms = {name: summary.group_norm(members) for name, members in groups.items()}
    peak = max(norms.values())
    shown = norms if full else set(sorted(norms, key=lambda name: -norms[name])[:_MOST_GROUPS])
    rows = [
        (
            *(name, str(len(members)), *summary.group_ranks(members), number(norms[name])),
            percent((norms[name] / total) ** 2),
            "#" * round(_BAR_WIDTH * (norms[name] / peak) ** 2),
        )
        for name, members in groups.items()
        if name in shown
    ]
    lines = table((title, "Modules", "Stable", "90%", "99%", "Norm", "Energy", ""), rows, left=(0, 7))
    return lines + [f"  ... and {len(groups) - len(shown)} weaker"] * (len(shown) < len(groups))


def _listings(report: Findings) -> dict[str, Sequence[str]]:
    modules = table(summary.MODULE_COLUMNS, map(summary.module_row, report.modules), left=(0, 1, 2, 10))
    tensors = table(summary.TENSOR_COLUMNS, summary.tensor_rows(report), left=(0, 1, 2))
    return {
        "Modules": modules if report.modules else [],
        "Tensors": tensors if report.tensors else [],
        "Metadata": fields(sorted(report.adapter.metadata.items())),
    }
