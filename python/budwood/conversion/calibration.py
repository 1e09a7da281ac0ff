"""The text that a model is calibrated and judged on: the user's rows, and then its own samples."""

import random
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from budwood.errors import BudwoodError
from budwood.generation import LLM, GenerateConfig
from budwood.io.paths import StrPath
from budwood.models.tokenizer import Tokenizer
from budwood.progress import ProgressCallback
from budwood.training.config import FinetuneConfig
from budwood.training.data.sources import Data
from budwood.training.objectives.sft import SupervisedTuning

Rows = list[list[int]]

HELD_OUT_SHARE = 8  # calibration tokens to each that is held out
_LONGEST_ROW = 1024
_SAMPLE_TOKENS = 256
_MARK = "\ue000"  # stands for the user's message


class Text(NamedTuple):
    """Sequences of tokens. `sampled` counts those of the calibration's tokens that the model wrote."""

    calibration: Rows
    held_out: Rows
    sampled: int


def count_tokens(rows: Rows) -> int:
    """The tokens of all rows."""
    return sum(map(len, rows))


def read_rows(model: StrPath, adapter: StrPath | None, data: Data, tokens: int, seed: int) -> Rows:
    """A random choice of rows, rendered as training would, with up to so many tokens."""
    corpus = SupervisedTuning(model, FinetuneConfig(adapter=adapter)).open(data, "train")
    order = random.Random(seed).sample(range(len(corpus)), len(corpus))
    return _take((list(row.tokens[:_LONGEST_ROW]) for i in order for row in corpus[i].sequences), tokens)


def gather_text(
    model: StrPath,
    adapter: StrPath | None,
    own: Rows,
    tokens: int,
    held: int,
    seed: int,
    progress: ProgressCallback | None,
) -> Text:
    """`tokens` to calibrate on and up to `held` to judge by. Samples make up what `own` lacks."""
    share = min(held, count_tokens(own) * held // (tokens + held))
    held_out = _take(own[:-1] if tokens else own, share, whole=True)
    calibration = _take(own[len(held_out) :], tokens)
    lacking, held = tokens - count_tokens(calibration), 0 if held_out else held
    samples = _sample(model, adapter, lacking, held, seed, progress) if lacking or held else ([], [])
    return Text(calibration + samples[0], held_out or samples[1], count_tokens(samples[0]))


def _take(rows: Iterable[list[int]], tokens: int, *, whole: bool = False) -> Rows:
    """The first rows, up to so many tokens. Unless they must be `whole`, the last is cut to fit."""
    taken = []
    for row in rows:
        if tokens <= 0:
            break
        taken.append(row if whole else row[:tokens])
        tokens -= len(row)
    return taken


def _sample(
    model: StrPath,
    adapter: StrPath | None,
    tokens: int,
    held: int,
    seed: int,
    progress: ProgressCallback | None,
) -> tuple[Rows, Rows]:
    """Text from the model's own distribution, at temperature 1. In int8, it is written twice as fast."""
    llm = LLM(
        model, weights="int8", compute="fast", kv="int8", adapters={"baked": adapter} if adapter else None
    )
    length = min(_SAMPLE_TOKENS, llm.model.context_length)
    count, held_count = -(-tokens // length), -(-held // length)
    scheduler, rng = llm.scheduler(), random.Random(seed)
    prompts = _prompts(llm.tokenizer, min(llm.tokenizer.vocab_size, llm.model.vocab_size), length, rng)
    rows: Rows = []
    total = count + held_count
    while len(rows) < total:
        for _ in range(min(total - len(rows), scheduler.limits.max_queued)):
            prompt = next(prompts)
            config = GenerateConfig(
                max_tokens=length - len(prompt),
                temperature=1,
                top_k=0,
                top_p=1,
                ignore_eos=True,
                seed=rng.getrandbits(32),
            )
            scheduler.submit(prompt, config, adapter="baked" if adapter else None, stream=False)
        while not scheduler.idle:
            scheduler.step()
            if progress:
                progress("Sampling", scheduler.stats().generated_tokens, total * length)
        for error in scheduler.take_failed().values():
            raise error
        finished = sorted(scheduler.take_finished(), key=lambda result: result.request_id)
        rows += [[*result.prompt_token_ids, *result.token_ids] for result in finished]
    if progress:
        progress("Sampling", total * length, total * length)
    return _take(rows[:count], tokens), _take(rows[count:], held)


def _prompts(tokenizer: Tokenizer, vocabulary: int, length: int, rng: random.Random) -> Iterator[list[int]]:
    """Three in four start a text at a random token. In the fourth, the model writes a conversation."""
    opening: list[int] = []
    if tokenizer.has_chat_template:
        with suppress(BudwoodError):
            text = tokenizer.render_chat([{"role": "user", "content": _MARK}])
            opening = tokenizer.encode_prompt(text.partition(_MARK)[0])
    start = tokenizer.encode("")[:1]
    while True:
        yield from ([*start, rng.randrange(vocabulary)] for _ in range(3))
        if 0 < len(opening) <= length // 2:
            yield opening
