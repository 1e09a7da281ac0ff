"""How long a run is, and its learning rate at each step."""

import math

from budwood.training.config import FinetuneConfig

_DEFAULT_MAX_EPOCHS = 10  # however small the data set


def planned_steps(config: FinetuneConfig, rows: int) -> int:
    """The steps of a whole run over so many rows, unless its time runs out first."""
    if config.steps is not None:
        return config.steps
    per_epoch = math.ceil(rows / config.rows_per_step)
    if config.epochs:
        return max(1, math.ceil(round(config.epochs * per_epoch, 6)))  # 1.1 * 10 is a little above 11
    if config.max_minutes:
        return _DEFAULT_MAX_EPOCHS * per_epoch
    recipe = config.recipe
    steps = per_epoch * max(recipe.epochs, min(math.ceil(recipe.min_steps / per_epoch), _DEFAULT_MAX_EPOCHS))
    return min(steps, recipe.max_steps or steps)


def learning_rate(config: FinetuneConfig, done: int, total: int) -> float:
    """The rate of the step that follows `done` steps, as transformers' schedules give it."""
    warmup = config.warmup_length
    if warmup < 1:
        warmup = math.ceil(round(warmup * total, 6))
    if done < warmup:
        return config.peak_lr * done / warmup
    passed = (done - warmup) / (total - warmup)
    factors = {"constant": 1.0, "linear": 1 - passed, "cosine": (1 + math.cos(math.pi * passed)) / 2}
    return config.peak_lr * factors[config.schedule]
