"""BERT, and MiniLM, E5 and BGE, which are BERTs."""

from budwood import _core
from budwood.models.config import Config
from budwood.models.encoder import EncoderModel, EncoderSpec
from budwood.models.heads import Dense, PooledHead
from budwood.models.pooling import Pooling


class Bert(EncoderModel):
    """Learned positions, and token types that tell the texts of a pair apart."""

    model_type = "bert"
    body_name = "bert"
    defaults = Config.defaults(vocab_size=30_522)

    @staticmethod
    def describe(config: Config) -> EncoderSpec:
        """The family's plain form."""
        return EncoderSpec.read(config)._replace(token_types=config.count("type_vocab_size", 2))

    def classifier_head(self, labels: tuple[str, ...]) -> PooledHead:
        """The first token, through the pooler."""
        pooler = Dense("bert.pooler.dense", self.width, self.width, activation=_core.Unary.tanh)
        steps = pooler, Dense("classifier", self.width, len(labels))
        return PooledHead(Pooling(("cls",)), steps, labels=labels)
