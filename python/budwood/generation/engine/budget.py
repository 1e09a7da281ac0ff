"""What a step may spend on prompts.

Cost is counted in tokens at the start of a sequence. A later token attends to more, and so costs more.
"""

import sys
from dataclasses import dataclass
from typing import Self

from budwood.nn import KVState

_STEP_COST = 512
_DEFAULT_WIDTH = 1024
_KEYS_PER_WIDTH = 4  # attending to 4 * width keys takes about as long as a token's products with the weights


@dataclass(frozen=True)
class StepBudget:
    """The costs of one model's steps.

    Attributes:
        step: What a step may cost. A prompt that costs more is long.
        doubling_depth: The position at which a token costs 2.
    """

    step: int
    doubling_depth: int

    @classmethod
    def of(cls, model: object, max_step_tokens: int) -> Self:
        """A model without a head of the usual kind is taken to be of middling width."""
        head = getattr(model, "lm_head", None)
        width = getattr(head, "in_features", _DEFAULT_WIDTH)
        depth = _KEYS_PER_WIDTH * width
        if spec := getattr(model, "kv_spec", None):  # in windowed and recurrent layers, the cost is bounded
            full = sum(isinstance(state, KVState) and not state.window for state in spec.states)
            depth = depth * spec.layers // full if full else sys.maxsize
        return cls(max(_STEP_COST, max_step_tokens), depth)

    def cost(self, start: int, tokens: int) -> float:
        """The cost of a chunk that follows `start` tokens."""
        return tokens * (1 + start / self.doubling_depth)

    def tokens(self, start: int, cost: float) -> int:
        """The length of the chunk that has this cost; at least 1."""
        return max(1, int(cost / self.cost(start, 1)))

    def long_share(self, others: float, shortest: int | None) -> float:
        """What a long prompt may add to a step whose other work costs `others`.

        Alone it takes half a step, which bounds the wait of whoever arrives next. Beside other sequences it
        takes an eighth of the shortest one's length, so that a short chat is hardly slowed; but never less
        than they take, so that it cannot starve.
        """
        return self.step / 2 if shortest is None else min(self.step / 2, max(others, shortest / 8))
