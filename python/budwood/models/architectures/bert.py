"""BERT, and MiniLM, E5 and BGE, which are BERTs."""

from budwood.models.config import Config
from budwood.models.encoder import EncoderModel, EncoderSpec


class Bert(EncoderModel):
    """Learned positions, and token types that tell the texts of a pair apart."""

    model_type = "bert"
    body_name = "bert"
    classifier_paths = "bert.pooler.dense", "classifier"
    defaults = Config.defaults(vocab_size=30_522)

    @staticmethod
    def describe(config: Config) -> EncoderSpec:
        """The family's plain form."""
        return EncoderSpec.read(config)._replace(token_types=config.count("type_vocab_size", 2))
