"""RoBERTa and XLM-RoBERTa, which differ only in their tokenizers."""

from budwood import _core
from budwood.models.architectures.bert import Bert
from budwood.models.config import Config
from budwood.models.encoder import EncoderModel, EncoderSpec
from budwood.models.heads import Dense, PooledHead
from budwood.models.pooling import Pooling


class Roberta(EncoderModel):
    """BERT with positions that start after the padding token's id."""

    model_type = "roberta"
    body_name = "roberta"
    defaults = Config.defaults(vocab_size=50_265)

    @staticmethod
    def describe(config: Config) -> EncoderSpec:
        """So 514 positions hold 512 tokens."""
        return Bert.describe(config)._replace(padding_token=config.count("pad_token_id", 1, least=0))

    def classifier_head(self, labels: tuple[str, ...]) -> PooledHead:
        """The first token, through a layer like BERT's pooler."""
        hidden = Dense("classifier.dense", self.width, self.width, activation=_core.Unary.tanh)
        steps = hidden, Dense("classifier.out_proj", self.width, len(labels))
        return PooledHead(Pooling(("cls",)), steps, labels=labels)


class XLMRoberta(Roberta):
    """RoBERTa in a hundred languages."""

    model_type = "xlm-roberta"
    defaults = Config.defaults(vocab_size=30_522)
