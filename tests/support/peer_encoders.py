"""Tiny encoders that transformers builds and saves, with every parameter random. Importing needs PyTorch."""

import torch
import transformers

from support.tiny_encoders import VOCABULARY, make_bert
from support.tiny_models import CONFIGS as DECODERS

_BERT = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2}
_BERT |= {"max_position_embeddings": 160, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
_TOKENS = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
CONFIGS = {
    "bert": _BERT,
    "distilbert": {"dim": 24, "hidden_dim": 40, "n_layers": 2, "n_heads": 2, "max_position_embeddings": 160},
    "roberta": _BERT,
    "xlm-roberta": _BERT,
    "mpnet": _BERT,
    "modernbert": _BERT
    | {"num_hidden_layers": 3, "global_attn_every_n_layers": 2, "local_attention": 8, "norm_bias": True}
    | {"cls_token_id": 2, "sep_token_id": 3, "classifier_pooling": "mean", "local_rope_theta": 300.0},
    "qwen3": DECODERS["qwen3"],
    "gemma3_text": DECODERS["gemma3_text"] | {"use_bidirectional_attention": True},
    "gpt2": DECODERS["gpt2"],
}


def make_peer_model(folder, family, labels=0):
    """A bare body, or a classifier with so many labels, under BERT's tokenizer."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        make_bert(folder / "tokenizer"), model_max_length=150
    )
    if family not in ("bert", "roberta", "xlm-roberta"):
        tokenizer.model_input_names = ["input_ids", "attention_mask"]
        tokenizer.init_kwargs["model_input_names"] = tokenizer.model_input_names
    tokenizer.save_pretrained(folder)
    fields = CONFIGS[family] | _TOKENS | ({"num_labels": labels} if labels else {})
    config = transformers.AutoConfig.for_model(family, vocab_size=len(VOCABULARY), **fields)
    auto = transformers.AutoModelForSequenceClassification if labels else transformers.AutoModel
    randomize(auto.from_config(config)).save_pretrained(folder)
    return folder


@torch.no_grad()
def randomize(model):
    """Move every parameter that is trained."""
    torch.manual_seed(0)
    for value in model.parameters():
        if value.requires_grad:
            value += torch.randn_like(value) * 0.2
    return model.eval()


def peer_logits(model, folder, texts):
    """One text or pair at a time, so that nothing is padded."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    each = ([text] if isinstance(text, str) else text for text in texts)
    return torch.cat(
        [model(**tokenizer(*text, truncation=True, return_tensors="pt")).logits for text in each]
    )
