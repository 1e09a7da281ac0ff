"""One request on bare token ids, from start to finish."""

from collections.abc import Sequence
from typing import Literal

from budwood.errors import InvalidArgumentError
from budwood.generation.config import GenerateConfig, with_settings
from budwood.generation.engine.runner import AutoregressiveModel
from budwood.generation.engine.scheduler import BatchScheduler
from budwood.generation.results import Completion
from budwood.generation.speculation.drafters import SpeculativeConfig


def generate(
    model: AutoregressiveModel,
    ids: Sequence[int],
    config: GenerateConfig | None = None,
    *,
    kv: Literal["f16", "f32"] = "f16",
) -> Completion:
    """Continue the token ids. Nothing is kept from one call to the next."""
    return _complete(BatchScheduler(model, kv=kv, prefix_cache=False), ids, config)


def generate_speculative(
    target: AutoregressiveModel,
    draft: AutoregressiveModel | Literal["lookup"],
    ids: Sequence[int],
    config: GenerateConfig | None = None,
    speculation: SpeculativeConfig | None = None,
    *,
    kv: Literal["f16", "f32"] = "f16",
) -> Completion:
    """What `generate(target, ids, config)` returns, in fewer passes of the target when `draft` guesses well.

    The result's `speculation` says how well that was.
    """
    scheduler = BatchScheduler(target, draft=draft, speculation=speculation, kv=kv, prefix_cache=False)
    return _complete(scheduler, ids, config)


def single_sample(config: GenerateConfig, cure: str) -> GenerateConfig:
    """Refuse several samples where one result is returned."""
    if config.n not in (None, 1):
        raise InvalidArgumentError(f"this call returns one result, so n cannot be {config.n!r}; {cure}")
    return config


def _complete(scheduler: BatchScheduler, ids: Sequence[int], config: GenerateConfig | None) -> Completion:
    request = scheduler.submit(
        ids, single_sample(with_settings(config, {}), "use a BatchScheduler"), stream=False
    )
    while not scheduler.idle:
        scheduler.step()
    if failures := scheduler.take_failed():
        raise failures[request]
    return scheduler.take_finished()[0]
