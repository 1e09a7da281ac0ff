"""What drafting costs, in units of the target's pass over one row."""

from collections import deque
from statistics import median

from budwood import _core
from budwood.generation.engine.runner import AutoregressiveModel
from budwood.models.causal_lm import CausalLM
from budwood.models.layers import SparseMLP

# What one more row adds, up to eight. A pass of one mostly waits for the weights, so the faster the
# arithmetic, the cheaper a row.
_ROW_COSTS = {"avx512_vnni": 0.06, "avx512_bf16": 0.06, "avx2": 0.17, "portable": 0.5}
_OTHER_ROW_COST = 0.15
_INT4_ROW_FACTOR = 2  # half the wait, and the same arithmetic
_UNKNOWN_DRAFT_COST = 0.1
_LEAST_ROW_COST = 0.01


class _Estimate:
    """The median of recent measurements, among which a first guess counts five times at the start."""

    def __init__(self, guess: float) -> None:
        self.value = guess
        self._recent = deque([guess] * 5, maxlen=31)

    def add(self, measurement: float) -> None:
        self._recent.append(measurement)
        self.value = median(self._recent)


class PassCosts:
    """Starts from the instruction set and the models' sizes. Budwood's own models are then timed as they run.

    A model of the user's may take any time for any reason, so it keeps the first guess.
    """

    def __init__(
        self, target: AutoregressiveModel, draft: AutoregressiveModel | None, draft_cost: float | None
    ) -> None:
        self._times_target = isinstance(target, CausalLM)
        self._times_draft = self._times_target and isinstance(draft, CausalLM) and draft_cost is None
        self._row = _Estimate(_row_cost(target))
        self._draft = _Estimate(_relative_cost(draft, target) if draft_cost is None else draft_cost)
        self._latest = (0, 0, 0.0)  # pass of the target: its samples, rows and seconds

    @property
    def row(self) -> float:
        """What one more row adds to the target's pass."""
        return max(self._row.value, _LEAST_ROW_COST)

    @property
    def draft(self) -> float:
        """A pass of the draft model, over the target's on as many samples."""
        return self._draft.value

    def time_target(self, samples: int, rows: int, seconds: float) -> None:
        """Note a pass that only decoded. Two in turn differ in little but their rows."""
        (their_samples, their_rows, their_seconds), self._latest = self._latest, (samples, rows, seconds)
        if self._times_target and their_samples == samples and their_rows != rows:
            each = (seconds - their_seconds) / (rows - their_rows)
            first = seconds - each * (rows - 1)
            self._row.add(min(each / first, 1.0) if first > 0 else 1.0)

    def time_draft(self, samples: int, seconds: float) -> None:
        """Note a pass of the draft that only decoded."""
        _, rows, their_seconds = self._latest
        if self._times_draft and their_seconds:
            plain = their_seconds * (1 + self.row * (samples - 1)) / (1 + self.row * (rows - 1))
            self._draft.add(seconds / plain)


def _relative_cost(draft: AutoregressiveModel | None, target: AutoregressiveModel) -> float:
    if isinstance(draft, CausalLM) and isinstance(target, CausalLM):
        return _weight_bytes(draft) / _weight_bytes(target)
    return _UNKNOWN_DRAFT_COST


def _row_cost(model: AutoregressiveModel) -> float:
    if not isinstance(model, CausalLM):
        return _OTHER_ROW_COST
    cost = _ROW_COSTS.get(_core.isa(), _OTHER_ROW_COST)
    weights = (layer.weight for layer in model.adaptable().values())
    is_int4 = any(isinstance(weight, _core.PackedWeight) and weight.format == "int4" for weight in weights)
    return cost * _INT4_ROW_FACTOR if is_int4 else cost


def _weight_bytes(model: CausalLM) -> int:
    weights = {id(layer.weight): layer.weight for layer in model.adaptable().values()}
    routed = sum(module.active_bytes for module in model.modules() if isinstance(module, SparseMLP))
    return routed + sum(weight.nbytes for weight in weights.values())
