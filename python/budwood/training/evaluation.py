"""Measuring a model on rows: its objective's loss and metrics, and how its answers compare with theirs."""

import dataclasses
import functools
import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from budwood.checks import one_of, whole_number
from budwood.errors import InvalidArgumentError, StateError
from budwood.generation import GenerateConfig
from budwood.generation.config import CONSTRAINTS
from budwood.io.atomic import protect_inputs
from budwood.io.companions import COMPANIONS
from budwood.io.paths import StrPath, as_path
from budwood.io.tables import Split
from budwood.io.tables.writing import write_rows
from budwood.models.pretrained import pooled_task
from budwood.mpi import join_ranks
from budwood.progress import ProgressDisplay, show_progress
from budwood.tensors.threads import thread_limit
from budwood.terminal import printable
from budwood.training.answers import Confusion, Judgement, Prediction
from budwood.training.config import FinetuneConfig
from budwood.training.data.config import flag
from budwood.training.data.corpus import Corpus, warn_of
from budwood.training.data.sources import Data
from budwood.training.data.steps import map_rows
from budwood.training.loop.totals import measure
from budwood.training.objectives import OBJECTIVES
from budwood.training.objectives.base import Objective

_GENERATION_SETTINGS = (*CONSTRAINTS, "max_tokens", "stop")
_MODEL_FILES = ("*config.json", "*.safetensors*", "*.bin", *COMPANIONS)


@dataclass(frozen=True)
class Evaluation:
    """What `evaluate` measured.

    Attributes:
        loss: The objective's loss; by default, the mean cross-entropy in nats of the replies' tokens.
        tokens: How many tokens, or for other objectives rows, it is the mean of.
        exact_match: The share of rows whose last reply was generated exactly; None unless asked for.
        rows: The rows that were used; `skipped` more had no such token.
        is_first_rank: False on the other ranks of an MPI job, which get the same result.
        metrics: The objective's own figures, and `accuracy` and `macro_f1` where the answers are labels.
        confusions: The commonest mistakes among labels.
        base: The same figures without the adapter, if they were asked for.
        by_token: Whether the loss is a cross-entropy by token, which has a perplexity.
    """

    loss: float
    tokens: int
    exact_match: float | None
    rows: int
    skipped: int
    is_first_rank: bool = field(default=True, repr=False, compare=False)
    metrics: Mapping[str, float] = field(default_factory=dict, hash=False)
    confusions: Sequence[Confusion] = ()
    base: "Evaluation | None" = None
    by_token: bool = field(default=True, repr=False)

    @property
    def perplexity(self) -> float:
        """e to the power of the loss."""
        return math.exp(min(self.loss, math.log(sys.float_info.max)))

    def to_dict(self) -> dict[str, Any]:
        """The object that `budwood eval --json` prints."""
        names = ("loss", "perplexity", "tokens", "exact_match", "rows", "skipped")
        fields = {name: getattr(self, name) for name in names} | dict(self.metrics)
        if "macro_f1" in self.metrics:
            fields["confusions"] = [confusion._asdict() for confusion in self.confusions]
        return fields | ({"base": self.base.to_dict()} if self.base else {})

    def __str__(self) -> str:
        own, base = self._figures(), self.base._figures() if self.base else {}
        width = max(13, *(len(name) + 2 for name in own))
        lines = [f"{'':{width}}{'adapter':12}base"] * bool(base)
        lines += [f"{name:{width}}{text:12}{base.get(name, '')}".rstrip() for name, text in own.items()]
        counts = f"{self.tokens:,} in {self.rows:,} rows ({self.skipped:,} skipped)"
        if self.by_token:
            lines.insert(len(lines) if base else 2, f"{'tokens':{width}}{counts}")
        else:
            lines.append(f"{'rows':{width}}{self.rows:,} ({self.skipped:,} skipped)")
        if self.confusions:
            cells = [
                (str(c.rows), printable(c.expected), printable(c.predicted[:100])) for c in self.confusions
            ]
            cells.insert(0, ("rows", "expected", "predicted"))
            width = max(len(expected) for _, expected, _ in cells)
            lines += [
                "",
                *(f"{rows:>4}  {expected:{width}}  {predicted}" for rows, expected, predicted in cells),
            ]
        return "\n".join(lines)

    def _figures(self) -> dict[str, str]:
        figures = {"loss": f"{self.loss:.4f}"}
        if self.by_token:
            figures["perplexity"] = f"{self.perplexity:.3f}"
        if self.exact_match is not None and "accuracy" not in self.metrics:
            figures["exact match"] = f"{self.exact_match:.1%}"
        for name, value in self.metrics.items():
            text = f"{value:.1%}" if name.endswith("accuracy") else f"{value:.4f}"
            figures[name.replace("_", " ").replace("f1", "F1")] = text
        return figures


def evaluate(
    model: StrPath,
    data: Data,
    *,
    adapter: StrPath | None = None,
    split: Split | None = None,
    exact_match: bool = False,
    predictions: StrPath | None = None,
    compare_base: bool = False,
    max_rows: int | None = None,
    weights: Literal["auto", "f32", "int8", "int4"] = "auto",
    compute: Literal["precise", "fast"] = "precise",
    threads: int | None = None,
    progress: bool = True,
    **settings: Any,
) -> Evaluation:
    """Measure a model on rows, which are read and masked as `finetune` does. MPI ranks share them.

    Args:
        model: A Hugging Face model's name, its folder, or an adapter's folder.
        data: A file, a list of rows, or a folder with a file for `split` (by default test, or else valid).
        adapter: A PEFT adapter to apply.
        exact_match: Also generate each row's last reply greedily, and compare it but for outer white space.
        predictions: A file for each row with its answer, as CSV, TSV or JSON Lines. It implies `exact_match`.
        compare_base: Also measure the model without its adapter, prompted alike.
        max_rows: Use only so many rows, spread evenly over the data.
        settings: `objective`, the fields of `DataConfig`, and for the answers `max_tokens`, `stop` or one of
            `GenerateConfig`'s constraints. A classifier or an embedding model is measured as one.
    """
    generation = {
        name: value for name in _GENERATION_SETTINGS if (value := settings.pop(name, None)) is not None
    }
    if settings.get("objective", "sft") == "sft":
        settings["objective"] = pooled_task(model, adapter) or "sft"
    config = FinetuneConfig.from_keywords(
        None, settings | {"adapter": adapter, "weights": weights, "compute": compute}
    )
    if config.samples and "max_tokens" in generation:  # it bounds the samples, and asks for no answers
        config = dataclasses.replace(config, max_tokens=generation.pop("max_tokens"))
    if split is not None:
        one_of("split", split, get_args(Split))
    with (
        join_ranks() as ranks,
        thread_limit(ranks.threads(threads)),
        show_progress(progress and ranks.is_first) as report,
    ):
        objective = OBJECTIVES[config.objective](model, config, None, ranks)
        if config.is_pooled and generation:
            raise InvalidArgumentError(
                f"{config.objective} writes no text; leave out {flag(next(iter(generation)))}"
            )
        if compare_base and config.objective == "classify":
            raise InvalidArgumentError("a classifier's head is part of its adapter; leave out --compare-base")
        if compare_base and not objective.start:
            raise InvalidArgumentError("--compare-base needs an adapter, as --adapter or as --model")
        most = None if max_rows is None else whole_number("max_rows", max_rows, least=1)
        corpus = objective.open(data, *((split,) if split else ("test", "valid")), max_rows=most)
        asked = exact_match or predictions or generation or config.is_pooled
        answers = GenerateConfig(**generation) if asked else None
        if answers and config.objective == "sft" and not corpus.source.shapes:
            raise InvalidArgumentError("exact match needs rows with a reply to compare; these are plain text")
        if predictions:
            folders = filter(None, (objective.folder, objective.start.folder if objective.start else None))
            kept = (file for folder in folders for kind in _MODEL_FILES for file in folder.glob(kind))
            protect_inputs(predictions, [*corpus.source.paths, *kept])
            if as_path(predictions).is_dir():
                raise InvalidArgumentError(f"{predictions} is a folder; --predictions must name a file")
        if corpus.survey.cut or corpus.survey.skipped:
            report.say(f"{corpus.source.name}: {corpus.survey}")
        if ranks.is_first:
            warn_of(corpus)
        objective.load(weights)
        columns, base = {}, None
        if compare_base:
            base, columns["base_prediction"] = _evaluate(objective, corpus, answers, report)
        objective.apply_start()
        result, columns["prediction"] = _evaluate(objective, corpus, answers, report)
        if predictions and ranks.is_first:
            write_rows(as_path(predictions), _answered_rows(corpus, columns))
        return dataclasses.replace(result, base=base)


def _evaluate(
    objective: Objective[Any], corpus: Corpus[Any], config: GenerateConfig | None, progress: ProgressDisplay
) -> tuple[Evaluation, Sequence[Prediction]]:
    """The figures, and with a `config` the answers."""
    totals = measure(objective, corpus, progress)
    if not math.isfinite(totals.loss):
        raise StateError("the loss is not finite: the weights of the model or the adapter are damaged")
    further = objective.further_metrics(corpus, config.max_tokens if config else None, progress)
    judged = Judgement([], {})
    if config:
        predict = functools.partial(objective.predict, config=config)
        found = map_rows(predict, corpus, objective.ranks, "answer", progress)
        judged = objective.judge(sorted(found, key=lambda each: each.row), config)
    rows = len(corpus) - totals.skipped
    result = Evaluation(
        totals.loss / max(totals.count, 1),  # no two texts of a batch may have had one label
        totals.count,
        judged.exact_match,
        rows,
        len(corpus.source) - rows,
        objective.ranks.is_first,
        totals.means() | further | judged.metrics,
        judged.confusions,
        by_token=objective.config.objective == "sft",
    )
    return result, judged.answers


def _answered_rows(corpus: Corpus[Any], columns: Mapping[str, Sequence[Prediction]]) -> list[dict[str, Any]]:
    """Every row of the source, in order. One that was not asked has no answer."""
    rows = [dict(corpus.source.row(index)) for index in range(len(corpus.source))]
    for name, found in reversed(list(columns.items())):
        answers = {each.row: each for each in found}
        for index, row in enumerate(rows):
            answer = answers.get(index)
            row[name] = answer and answer.predicted
            if not isinstance(row[name], float):  # a cosine is neither right nor wrong
                row[name.replace("prediction", "correct")] = answer and answer.predicted == answer.expected
    return rows
