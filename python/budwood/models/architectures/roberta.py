"""RoBERTa and XLM-RoBERTa, which differ only in their tokenizers."""

from budwood.models.architectures.bert import Bert
from budwood.models.config import Config
from budwood.models.encoder import EncoderModel, EncoderSpec


class Roberta(EncoderModel):
    """BERT with positions that start after the padding token's id."""

    model_type = "roberta"
    body_name = "roberta"
    classifier_paths = "classifier.dense", "classifier.out_proj"
    defaults = Config.defaults(vocab_size=50_265)

    @staticmethod
    def describe(config: Config) -> EncoderSpec:
        """So 514 positions hold 512 tokens."""
        return Bert.describe(config)._replace(padding_token=config.count("pad_token_id", 1, least=0))


class XLMRoberta(Roberta):
    """RoBERTa in a hundred languages."""

    model_type = "xlm-roberta"
    defaults = Config.defaults(vocab_size=30_522)
