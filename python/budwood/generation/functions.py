"""Generation on bare token ids, from start to finish."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, Literal, overload

from budwood.errors import InvalidArgumentError
from budwood.generation.batch_scheduler import BatchScheduler
from budwood.generation.config import GenerateConfig, single_sample, with_settings
from budwood.generation.engine.limits import SchedulerLimits
from budwood.generation.engine.runner import AutoregressiveModel, KVFormat
from budwood.generation.loop import EngineLoop
from budwood.generation.plain_model import PlainModel
from budwood.generation.results import Completion
from budwood.generation.speculation.drafters import SpeculativeConfig
from budwood.inference import evaluating
from budwood.nn import Module
from budwood.tensors import Tensor

Model = AutoregressiveModel | Callable[[Tensor], Any]


@overload
def generate(
    model: Model, ids: Sequence[int], config: GenerateConfig | None = None, **options: Any
) -> Completion: ...
@overload
def generate(
    model: Model, ids: Sequence[Sequence[int]], config: GenerateConfig | None = None, **options: Any
) -> list[Completion]: ...
@overload
def generate(model: Model, ids: Tensor, config: GenerateConfig | None = None, **options: Any) -> Any: ...
def generate(
    model: Any,
    ids: Any,
    config: GenerateConfig | None = None,
    *,
    kv: KVFormat = "f16",
    block_size: int | None = None,
    **settings: Any,
) -> Completion | list[Completion]:
    """Continue the token ids of a prompt, or of a batch of them. Nothing is kept from one call to the next.

    Args:
        model: An `AutoregressiveModel`, or a plain module that maps ids [batch, length] to logits. That one
            runs in evaluation mode, on the whole context for every token.
        ids: One prompt, which gives one result. A list of prompts or a matrix gives `n` for each, in order.
        config: The settings. Keywords such as `max_tokens` replace its fields.
        kv: The precision of an `AutoregressiveModel`'s keys and values.
        block_size: How many of the latest tokens a plain module sees. By default it is the `block_size` or
            `context_length` of the module or of its `config`, and otherwise there is no limit.
    """
    many = _is_batch(ids)
    prompts = list(ids) if many else [ids]
    hint = "pass a list of prompts, or use a BatchScheduler"
    config = with_settings(config, settings) if many else single_sample(config, settings, hint)
    with ExitStack() as modes:
        if callable(model) and not hasattr(model, "forward_step"):
            if isinstance(model, Module):
                modes.enter_context(evaluating(model))
            model = PlainModel(model, block_size)
        elif block_size is not None:
            raise InvalidArgumentError("block_size is for a plain module; this model has a forward_step")
        limits = SchedulerLimits(max_queued=max(len(prompts), 1))
        loop = EngineLoop(BatchScheduler(model, limits, kv=kv, prefix_cache=False))
        results = loop.submit([(prompt, None) for prompt in prompts], config, stream=False).result()
    return results if many else results[0]


def _is_batch(ids: Any) -> bool:
    if isinstance(ids, list | tuple) and ids:
        return isinstance(ids[0], Sequence) or getattr(ids[0], "ndim", 0) > 0
    return getattr(ids, "ndim", 0) > 1


def generate_speculative(
    target: AutoregressiveModel,
    draft: AutoregressiveModel | Literal["lookup"] | None,
    ids: Sequence[int],
    config: GenerateConfig | None = None,
    speculation: SpeculativeConfig | None = None,
    *,
    kv: KVFormat = "f16",
) -> Completion:
    """What `generate(target, ids, config)` returns, in fewer passes if draft tokens are accepted.

    The result's `speculation` says how many were.
    """
    scheduler = BatchScheduler(target, draft=draft, speculation=speculation, kv=kv, prefix_cache=False)
    config = single_sample(config, {}, "use a BatchScheduler")
    return EngineLoop(scheduler).submit([(ids, None)], config, stream=False).result()[0]
