"""DistilBERT."""

from budwood import _core
from budwood.models.config import Config
from budwood.models.encoder import EncoderModel, EncoderSpec, LayerPaths

_PATHS = LayerPaths(
    query="attention.q_lin",
    key="attention.k_lin",
    value="attention.v_lin",
    output="attention.out_lin",
    attention_norm="sa_layer_norm",
    up="ffn.lin1",
    down="ffn.lin2",
    mlp_norm="output_layer_norm",
)


class DistilBert(EncoderModel):
    """BERT under other names, without token types."""

    model_type = "distilbert"
    body_name = "distilbert"
    classifier_paths = "pre_classifier", "classifier"
    classifier_activation = _core.Unary.relu
    defaults = Config.defaults(n_layers=6, vocab_size=30_522)

    @staticmethod
    def describe(config: Config) -> EncoderSpec:
        """The config's fields have other names too."""
        spec = EncoderSpec.read(
            config,
            hidden_size="dim",
            intermediate_size="hidden_dim",
            num_hidden_layers="n_layers",
            num_attention_heads="n_heads",
            hidden_act="activation",
        )
        return spec._replace(norm_eps=1e-12, layers_path="transformer.layer", paths=_PATHS)
