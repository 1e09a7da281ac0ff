"""One request on bare token ids, from start to finish."""

from collections.abc import Sequence
from typing import Literal

from budwood.generation.batch_scheduler import BatchScheduler
from budwood.generation.config import GenerateConfig, single_sample
from budwood.generation.engine.runner import AutoregressiveModel
from budwood.generation.loop import EngineLoop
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
    return generate_speculative(model, None, ids, config, kv=kv)


def generate_speculative(
    target: AutoregressiveModel,
    draft: AutoregressiveModel | Literal["lookup"] | None,
    ids: Sequence[int],
    config: GenerateConfig | None = None,
    speculation: SpeculativeConfig | None = None,
    *,
    kv: Literal["f16", "f32"] = "f16",
) -> Completion:
    """What `generate(target, ids, config)` returns, in fewer passes if draft tokens are accepted.

    The result's `speculation` says how many were.
    """
    scheduler = BatchScheduler(target, draft=draft, speculation=speculation, kv=kv, prefix_cache=False)
    config = single_sample(config, {}, "use a BatchScheduler")
    return EngineLoop(scheduler).submit([(ids, None)], config, stream=False).result()[0]
