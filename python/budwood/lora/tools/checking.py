"""`check`: whether an adapter can work, and if not, why."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from budwood.errors import DownloadError, FormatError, NotFoundError, UnsupportedError
from budwood.io.paths import StrPath
from budwood.lora.adapter import Adapter, Problem
from budwood.lora.algebra.measures import significant
from budwood.lora.formats.reading import load
from budwood.lora.report.analysis import examine, hash_problems
from budwood.lora.report.findings import Measured
from budwood.lora.report.hashes import file_hashes
from budwood.lora.targets.base import Match, open_base
from budwood.lora.targets.prefixes import Prefix, with_prefix
from budwood.lora.text import number, percent, table, wrapped
from budwood.progress import ProgressCallback
from budwood.wording import counted


@dataclass(frozen=True)
class Verdict:
    """An adapter's problems and, if a base was given, where each module lands in it."""

    path: str
    problems: Sequence[Problem]
    modules: Sequence[Measured] = ()
    matches: Sequence[Match] | None = None
    prefix: Prefix | None = None

    @property
    def ok(self) -> bool:
        """Whether there is no error. There may be warnings."""
        return all(problem.severity != "error" for problem in self.problems)

    def __str__(self) -> str:
        lines, summary = [], counted(len(self.modules), "module")
        if self.matches:
            rows = [
                (m.module.name, number(m.norm), percent(m.relative_norm), _outcome(match))
                for m, match in zip(self.modules, self.matches, strict=True)
            ]
            lines += [*table(("Module", "Norm", "Of its weight", "In the base"), rows, left=(0, 3)), ""]
            summary = f"{sum(match.fits for match in self.matches)} of {len(self.matches)} matched"
        lines += wrapped(
            f"{self.path}: {'ok' if self.ok else 'FAILED'}" + f" ({summary})" * bool(self.modules)
        )
        return "\n".join(
            lines + [line for p in self.problems for line in wrapped(str(p), f"  {p.severity}: ")]
        )

    def to_dict(self) -> dict[str, Any]:
        """As plain JSON values. `base` is None unless one was given."""
        problems = [problem.to_dict() for problem in self.problems]
        return {"path": self.path, "ok": self.ok, "problems": problems, "base": self._fit()}

    def _fit(self) -> dict[str, Any] | None:
        if self.matches is None:
            return None
        return {
            "matched": [
                {
                    "name": measured.module.name,
                    "weights": [place.layer.key for place in match.placements],
                    "norm": significant(measured.norm),
                    "relative_norm": significant(measured.relative_norm),
                }
                for measured, match in zip(self.modules, self.matches, strict=True)
                if match.fits
            ],
            "unmatched": [match.module.name for match in self.matches if not match.placements],
            "misshapen": [{"name": m.module.name, "reason": m.misfit} for m in self.matches if m.misfit],
            "prefix": self.prefix and self.prefix._asdict(),
        }


def check(
    adapter: Adapter | StrPath,
    *,
    base: StrPath | None = None,
    prefix: str | None = None,
    progress: ProgressCallback | None = None,
) -> Verdict:
    """Look for whatever would keep an adapter from working. A file that cannot be read is a verdict too.

    With `base`, every module must fit one of its weights; `prefix` first renames them, as `OLD=NEW`.
    """
    model = None if base is None else open_base(base)
    name = str(adapter.path if isinstance(adapter, Adapter) else adapter)
    try:
        source = load(adapter, base=base)
    except (FormatError, UnsupportedError, NotFoundError, DownloadError, PermissionError) as error:
        return Verdict(name, [unreadable(error, name)])
    source = with_prefix(source, prefix)
    source = model.accommodate(source) if model else source
    modules, _, problems = examine(source, model, progress)
    if source.container == "safetensors" and "sshs_model_hash" in source.metadata:
        problems += hash_problems(
            source, file_hashes(source.path, safetensors=True, progress=progress)["data_sha256"]
        )
    if model is None:
        return Verdict(name, problems, modules)
    matches = [model.match(measured.module) for measured in modules]
    return Verdict(name, problems, modules, matches, model.fitting_prefix(matches))


def unreadable(error: Exception, path: str) -> Problem:
    """The problem of a file that could not be opened, without repeating its path."""
    code = "missing" if isinstance(error, FileNotFoundError | DownloadError) else "damaged"
    return Problem("error", code, str(error).removeprefix(f"{path}: "))


def _outcome(match: Match) -> str:
    return "matched" if match.fits else f"misshapen: {match.misfit}" if match.misfit else "unmatched"
