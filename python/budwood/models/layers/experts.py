"""A mixture of experts in place of an MLP."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from budwood import _core, nn
from budwood.models.config import Config
from budwood.models.layers.context import ForwardContext
from budwood.models.layers.placeholders import Renamable, placeholder
from budwood.models.layers.spec import DecoderSpec
from budwood.nn.parameter import Weight
from budwood.tensors import Tensor

# In all layers together: each is a module, and a damaged config must not fill the memory.
_MAX_EXPERTS = 2**16


@dataclass(frozen=True)
class ExpertSpec:
    """A layer has `count` experts of a `width`, and each token uses `active` of them.

    With `normalize`, those experts' weights sum to 1.
    """

    count: int
    active: int
    width: int
    normalize: bool

    @classmethod
    def read(cls, config: Config, *, normalize: bool) -> Self:
        """The count has two names in transformers 5."""
        name = "num_local_experts" if config.has("num_local_experts") else "num_experts"
        count = config.count(name, most=_MAX_EXPERTS // config.count("num_hidden_layers"))
        return cls(
            count,
            config.count("num_experts_per_tok", most=count),
            config.count("moe_intermediate_size"),
            normalize,
        )


class Matrix(nn.Module):
    """A weight [outputs, inputs] that takes no adapter: in transformers it is no linear layer either."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight: Weight = placeholder(outputs, inputs)


class Router(Matrix):
    """Gives each expert's logit. It is never quantised: it is small, and a small error changes the choice."""


class Expert(Renamable):
    """The weights of a gated MLP."""

    def __init__(self, width: int, inner: int, names: Mapping[str, str] | None) -> None:
        super().__init__(names)
        self.gate_proj = Matrix(width, inner)
        self.up_proj = Matrix(width, inner)
        self.down_proj = Matrix(inner, width)


class SparseMLP(nn.Module):
    """A router, and experts of which each token uses a few."""

    def __init__(
        self, decoder: DecoderSpec, spec: ExpertSpec, names: Mapping[str, str] | None = None
    ) -> None:
        super().__init__()
        self.spec, self.activation = spec, decoder.activation
        self.gate = Router(decoder.width, spec.count)
        self.experts = nn.ModuleList([Expert(decoder.width, spec.width, names) for _ in range(spec.count)])

    @property
    def active_bytes(self) -> int:
        """The size of the experts that one token reads."""
        matrices = (module for module in self.experts[0].children() if isinstance(module, Matrix))
        return self.spec.active * sum(matrix.weight.nbytes for matrix in matrices)

    def route(self, logits: Tensor) -> Tensor:
        """Each row's weight for each expert: the greatest of a softmax, and zero for the others."""
        scores = _core.softmax(logits, 1, False)
        return _core.top_k_gates(scores, None, self.spec.active, self.spec.normalize, 0)

    def forward(self, x: Tensor, ctx: ForwardContext, residual: Tensor | None = None) -> Tensor:
        """The weighted sum of the experts' outputs for x, added to `residual`."""
        gates = self.route(_core.linear(x, self.gate.weight, None))
        weights = [(e.gate_proj.weight, e.up_proj.weight, e.down_proj.weight) for e in self.experts]
        output = _core.mix_experts(x, gates, weights, self.activation)
        return output if residual is None else residual + output
