"""The served encoders, and the one kind of request that their routes' bodies become."""

import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from budwood.encoding import Encoder
from budwood.encoding.pipeline import Pipeline, Rows
from budwood.errors import InvalidArgumentError
from budwood.models.pooling import TextTokens
from budwood.server.errors import ApiError, shown


@dataclass(frozen=True)
class EncoderTarget:
    """An encoder, or one of its adapters, under the name that requests use."""

    name: str
    encoder: Encoder
    pipeline: Pipeline
    parent: str | None


@dataclass(frozen=True)
class EncodingRequest:
    """One checked request: the texts to run, and what makes a response's body of their rows."""

    target: EncoderTarget
    texts: list[TextTokens]
    respond: Callable[[Rows], object]


class ServedEncoders:
    """Encoders and their adapters by name. Any thread may use it."""

    def __init__(self, encoders: Mapping[str, Encoder], taken: Collection[str] = ()) -> None:
        """`taken` has the names of the language model and its adapters."""
        self.created = int(time.time())
        self.targets: dict[str, EncoderTarget] = {}
        for name, encoder in encoders.items():
            for adapter in (None, *encoder.adapters):
                if (own := adapter or name) in self.targets or own in taken:
                    raise InvalidArgumentError(f"two models or adapters are called {own!r}; rename one")
                self.targets[own] = EncoderTarget(own, encoder, encoder._pipeline(adapter), adapter and name)

    def target(self, name: str | None, *, embeds: bool) -> EncoderTarget:
        """What a name stands for. None is the first embedding model, or for reranking a cross-encoder."""
        targets = self.targets
        most_labels = 0 if embeds else 2  # a cross-encoder has one or two; an embedding model reranks too
        able = [name for name, each in targets.items() if len(each.pipeline.head.labels) <= most_labels]
        if name is None and able:
            name = max(able, key=lambda name: bool(targets[name].pipeline.head.labels))
        if name in able:
            return targets[name]
        job = "embed" if embeds else "rerank"
        advice = f"choose from {', '.join(able)}" if able else "start the server with one, as --encoder"
        if name in targets:
            raise ApiError(f"the model {shown(name)} cannot {job}; {advice}", "model", "invalid_value")
        problem = f"there is no model {shown(name)} that can" if name else "no model here can"
        raise ApiError(f"{problem} {job}; {advice}", "model", "model_not_found", status=404)
