"""Measuring a model on rows: the loss on their targets, and how often it writes their last reply."""

import dataclasses
import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from budwood.chat.loss_masks import Renderer
from budwood.chat.messages import Example
from budwood.errors import InvalidArgumentError, StateError
from budwood.generation import LLM
from budwood.io.paths import StrPath
from budwood.io.tables import Split
from budwood.models import load_model
from budwood.models.adapters import build_adapter, load_for_model
from budwood.mpi import Ranks, join_ranks
from budwood.progress import ProgressDisplay, show_progress
from budwood.tensors.threads import thread_limit
from budwood.training.config import DataConfig, FinetuneConfig
from budwood.training.data.corpus import Corpus
from budwood.training.data.sources import Data
from budwood.training.loop.totals import measure
from budwood.training.objectives.sft import SupervisedTuning

_ROWS_PER_CALL = 32  # between reports of progress
_SPARE_TOKENS = 16  # a model may spell the right reply in more tokens than the tokenizer does


@dataclass(frozen=True)
class Evaluation:
    """What `evaluate` measured.

    Attributes:
        loss: The mean cross-entropy, in nats, of the tokens that would carry loss in training.
        tokens: How many those are.
        exact_match: The share of rows whose last reply was generated exactly; None unless asked for.
        rows: The rows that were used; `skipped` more had no such token.
        is_first_rank: False on the other ranks of an MPI job, which get the same result.
    """

    loss: float
    tokens: int
    exact_match: float | None
    rows: int
    skipped: int
    is_first_rank: bool = field(default=True, repr=False, compare=False)

    @property
    def perplexity(self) -> float:
        """e to the power of the loss."""
        return math.exp(min(self.loss, math.log(sys.float_info.max)))

    def to_dict(self) -> dict[str, Any]:
        """The object that `budwood eval --json` prints."""
        names = ("loss", "perplexity", "tokens", "exact_match", "rows", "skipped")
        return {name: getattr(self, name) for name in names}

    def __str__(self) -> str:
        lines = [f"loss         {self.loss:.4f}", f"perplexity   {self.perplexity:.3f}"]
        lines.append(f"tokens       {self.tokens:,} in {self.rows:,} rows ({self.skipped:,} skipped)")
        if self.exact_match is not None:
            lines.append(f"exact match  {self.exact_match:.1%}")
        return "\n".join(lines)


def evaluate(
    model: StrPath,
    data: Data,
    *,
    adapter: StrPath | None = None,
    split: Split | None = None,
    exact_match: bool = False,
    weights: Literal["auto", "f32", "int8", "int4"] = "auto",
    threads: int | None = None,
    progress: bool = True,
    **settings: Any,
) -> Evaluation:
    """Measure a model on rows, which are read and masked as `finetune` does. MPI ranks share them.

    Args:
        model: A Hugging Face model's name, or its folder.
        data: A file, a list of rows, or a folder with a file for `split` (by default test, or else valid).
        adapter: A PEFT adapter to apply.
        exact_match: Also generate each row's last reply greedily, and compare it but for outer white space.
        settings: Fields of `DataConfig`.
    """
    config = DataConfig.from_keywords(None, settings)
    if split is not None and split not in get_args(Split):
        raise InvalidArgumentError(f"split must be train, valid or test; got {split!r}")
    with (
        join_ranks() as ranks,
        thread_limit(ranks.threads(threads)),
        show_progress(progress and ranks.is_first) as report,
    ):
        splits: tuple[Split, ...] = (split,) if split else ("test", "valid")
        objective = SupervisedTuning(model, FinetuneConfig(**vars(config)))
        folder = objective.folder
        corpus = objective.open(data, *splits)
        if exact_match and not corpus.source.shapes:
            raise InvalidArgumentError("exact match needs rows with a reply to compare; these are plain text")
        if corpus.survey.cut or corpus.survey.skipped:
            report.say(f"{corpus.source.name}: {corpus.survey}")
        changes = None if adapter is None else load_for_model(adapter, folder)
        llm = LLM(folder, weights=weights, threads=ranks.threads(threads)) if exact_match else None
        objective.model = llm.model if llm else load_model(folder, weights)
        objective.adapter = None if changes is None else build_adapter(objective.model, changes)
        totals = measure(objective, corpus, ranks, report)
        if not math.isfinite(totals.loss):
            raise StateError("the loss is not finite: the weights of the model or the adapter are damaged")
        rows = len(corpus) - totals.skipped
        result = Evaluation(
            totals.loss / totals.count,
            totals.count,
            None,
            rows,
            len(corpus.source) - rows,
            ranks.is_first,
        )
        if llm is None:
            return result
        if changes is not None:
            llm.load_adapter("adapter", changes.path)
        return dataclasses.replace(
            result, exact_match=_exact_match(llm, corpus, objective.renderer, ranks, report)
        )


def _exact_match(
    llm: LLM, corpus: Corpus[Example], renderer: Renderer, ranks: Ranks, progress: ProgressDisplay
) -> float:
    mine = range(ranks.rank, len(corpus), ranks.size)
    matched = asked = 0
    for start in range(0, len(mine), _ROWS_PER_CALL):
        indices = mine[start : start + _ROWS_PER_CALL]
        questions = list(_questions(corpus, renderer, indices))
        longest = max((len(llm.tokenizer.encode(reply)) for _, reply in questions), default=0)
        results = llm.generate(
            [prompt for prompt, _ in questions],
            adapter=next(iter(llm.adapters), None),
            max_tokens=longest + _SPARE_TOKENS,
            temperature=0,
        )
        matched += sum(out.text.strip() == reply for out, (_, reply) in zip(results, questions, strict=True))
        asked += len(questions)
        progress("reply", start + len(indices), len(mine), tokens=sum(len(out.token_ids) for out in results))
    matches, counts = zip(*ranks.all_gather((matched, asked)), strict=True)
    return float(sum(matches) / max(sum(counts), 1))


def _questions(
    corpus: Corpus[Example], renderer: Renderer, indices: range
) -> Iterator[tuple[list[int], str]]:
    """The prompt and the right reply of each row whose last reply begins within the length limit."""
    for index in indices:
        example = corpus[index].example
        if example.replies and 0 < len(prompt := renderer.prompt(example)) < renderer.max_length:
            yield prompt, example.messages[-1]["content"].strip()
