"""How many tokens to draft for one sample. Costs are in units of the time that a plain token takes."""

from collections import defaultdict
from typing import NamedTuple

_PRIOR_WEIGHT = 2.0  # in tokens tried
_MEMORY_PER_ROUND = 0.85
_MEMORY_PER_TOKEN = 0.99  # evidence also fades while nothing is tried, so that drafting is tried again

# Drafting may lose 1.5% of a short answer's time in advance, and 2% of every token's.
_ADVANCE, _SHORT_ANSWER = 0.015, 128
_CREDIT_PER_TOKEN = 0.02
_MOST_CREDIT = 8.0


_PRIOR_MISSES = 1.0
_CALIBRATION_MEMORY = 0.99  # per token tried


class Plan(NamedTuple):
    """A number of draft tokens, each one's chance of acceptance, and the expected gain in speed."""

    length: int
    chance: float
    speedup: float


class Calibration:
    """Turns the probability that a draft model gave its token into the chance that the target agrees.

    The chance of a miss falls linearly with the probability. Its scale is learnt for the pair of models.
    """

    def __init__(self) -> None:
        self._misses = self._expected_misses = 0.0

    def chance(self, probability: float) -> float:
        """That such a token is accepted, if those before it are."""
        scale = (self._misses + _PRIOR_MISSES) / (self._expected_misses + _PRIOR_MISSES)
        return max(0.0, 1 - scale * _usual_miss(probability))

    def record(self, probabilities: list[float], accepted: int) -> None:
        """Learn from a draft, up to its first rejected token."""
        for place, probability in enumerate(probabilities[: accepted + 1]):
            self._misses = _CALIBRATION_MEMORY * self._misses + (place == accepted)
            self._expected_misses = _CALIBRATION_MEMORY * self._expected_misses + _usual_miss(probability)


def _usual_miss(probability: float) -> float:
    return 0.75 - 0.7 * probability


class Lookahead:
    """Learns how often draft tokens are accepted, and counts the time that they save and waste."""

    def __init__(self, remaining_tokens: int) -> None:
        self._horizon = min(remaining_tokens, _SHORT_ANSWER)
        self._credit = _ADVANCE * self._horizon
        self._entry_costs = 0.0
        self._evidence: defaultdict[float, tuple[float, float, int]] = defaultdict(lambda: (0.0, 0.0, 0))
        self._clock = 0
        self._bet = (0.0, 0.0)

    def plan(self, most: int, prior: float, cost: float) -> Plan:
        """The best draft of this kind, with no commitment to it. The arguments are those of `choose`."""
        accepted, tried = self._recall(prior)
        chance = (accepted + prior * _PRIOR_WEIGHT) / (tried + _PRIOR_WEIGHT)
        count, tokens = 0, 1.0
        while count < most and chance ** (count + 1) * (1 + count * cost) > tokens * cost:
            count += 1
            tokens += chance**count
        return Plan(count, chance, tokens / (1 + count * cost))

    def choose(self, most: int, prior: float, cost: float, entry_cost: float = 0.0) -> int:
        """The number of draft tokens, from 0 to `most`, that should yield the most tokens for the time.

        `prior` is the chance of such a token being accepted; each kind of draft is learnt separately.
        `cost` is that of one draft token, and `entry_cost` that of drafting at all, which is paid at once.
        """
        # Entry costs alone may be borrowed from what the rest of a short answer will earn.
        loan = min(self._entry_costs + entry_cost, _CREDIT_PER_TOKEN * max(0, self._horizon - self._clock))
        if self._credit + loan <= entry_cost:
            return 0
        count = self.plan(most, prior, cost).length
        self._bet = prior, cost
        if count:
            self._credit -= entry_cost
            self._entry_costs += entry_cost
        return count

    def tick(self) -> None:
        """Note that a step has passed."""
        self._clock += 1
        self._credit = min(self._credit + _CREDIT_PER_TOKEN, _MOST_CREDIT)

    def record(self, proposed: int, accepted: int) -> None:
        """Learn from the outcome of the latest choice."""
        prior, cost = self._bet
        hits, tried = (_MEMORY_PER_ROUND * value for value in self._recall(prior))
        self._evidence[prior] = hits + accepted, tried + min(accepted + 1, proposed), self._clock
        self._credit += accepted - proposed * cost

    def _recall(self, prior: float) -> tuple[float, float]:
        accepted, tried, time = self._evidence[prior]
        fading = _MEMORY_PER_TOKEN ** (self._clock - time)
        return accepted * fading, tried * fading
