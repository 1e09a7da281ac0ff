"""MPNet: RoBERTa with T5's relative position bias, which all layers share."""

import numpy as np

from budwood import nn
from budwood.models.architectures.roberta import Roberta
from budwood.models.config import Config
from budwood.models.encoder import EncoderBody, EncoderSpec, LayerPaths
from budwood.models.layers import embedding
from budwood.models.layers.placeholders import place
from budwood.models.pooling import TextBatch
from budwood.tensors import Tensor

_PATHS = LayerPaths(
    query="attention.attn.q",
    key="attention.attn.k",
    value="attention.attn.v",
    output="attention.attn.o",
    attention_norm="attention.LayerNorm",
)
_TABLE = "encoder.relative_attention_bias"
_BUCKETS = 32  # half for each direction
# Where each of a direction's buckets begins: one for each distance to 8, then wider by a factor of √2.
_BUCKET_STARTS = (*range(9), 12, 16, 23, 32, 46, 64, 91)


class _Body(EncoderBody):
    def __init__(self, spec: EncoderSpec) -> None:
        super().__init__(spec)
        place(self, _TABLE, embedding(_BUCKETS, spec.heads))

    def position_bias(self, batch: TextBatch) -> Tensor:
        longest = max(len(text.ids) for text in batch.texts)
        distances = np.arange(1 - longest, longest)
        buckets = (
            np.searchsorted(_BUCKET_STARTS, abs(distances), "right") - 1 + (distances > 0) * _BUCKETS // 2
        )
        table = self.get_submodule(_TABLE)
        assert isinstance(table, nn.Embedding)
        return nn.embed_tokens(table, batch.of(buckets.tolist())).T.contiguous()


class MPNet(Roberta):
    """It has no token types, and RoBERTa's classifier."""

    model_type = "mpnet"
    body_name = "mpnet"
    body_class = _Body
    defaults = Config.defaults(vocab_size=30_527)

    @staticmethod
    def describe(config: Config) -> EncoderSpec:
        """As in transformers, the padding token is 1 whatever the config says."""
        if config.count("relative_attention_num_buckets", _BUCKETS) != _BUCKETS:
            config.reject("relative_attention_num_buckets", str(_BUCKETS))
        return EncoderSpec.read(config)._replace(padding_token=1, paths=_PATHS)
