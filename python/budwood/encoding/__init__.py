"""Vectors, scores and labels for whole texts.

`tokenizing` makes tokens of texts and pairs, `pipeline` joins that to a model under one head and adapter,
`encoder` is the public class, and `table` embeds a file of any length.
"""

from budwood.encoding.encoder import Classification, Encoder, EncoderStats, RankedDocument
from budwood.encoding.table import EmbedSummary, embed_table

__all__ = ["Classification", "EmbedSummary", "Encoder", "EncoderStats", "RankedDocument", "embed_table"]
