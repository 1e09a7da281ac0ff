"""Frozen adapters, against weights with the change merged in."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from budwood.errors import InvalidArgumentError, ShapeError
from budwood.lora import Adapter
from budwood.lora.algebra.lazy import LazyTensor
from budwood.lora.names import Target
from budwood.models import load_model
from budwood.models.adapters import build_adapter
from support.plain_models import cached_logits, plain_logits, random_changes, random_tokens
from support.tiny_models import ARCHITECTURES, make_model

TOKENS = random_tokens(20)
QUERY = "model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return load_model(make_model(tmp_path_factory.mktemp("llama")))


@pytest.mark.parametrize("dora", [False, True])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_an_adapter_on_every_layer_equals_merged_weights(tmp_path, architecture, dora):
    model = load_model(make_model(tmp_path, architecture))
    changes = random_changes(tmp_path, dora=dora)
    assert list(changes.modules) == list(model.adaptable())
    logits = cached_logits(model, TOKENS, [15, 1, 4], build_adapter(model, changes))
    assert_allclose(logits, plain_logits(tmp_path, TOKENS, changes), atol=1e-4)


@pytest.mark.parametrize("path", ["model.embed_tokens", "lm_head"])
def test_an_adapter_on_one_of_two_tied_layers_leaves_the_other(tmp_path, path):
    model = load_model(make_model(tmp_path, tie_word_embeddings=True))
    changes = Adapter.of([random_changes(tmp_path).modules[path]])
    logits = cached_logits(model, TOKENS, adapter=build_adapter(model, changes))
    assert_allclose(logits, plain_logits(tmp_path, TOKENS, changes), atol=1e-4)


@pytest.mark.parametrize(
    ("prefix", "advice"),
    [
        ("policy.model.", "without the prefix 'policy.'"),
        ("", "with the prefix 'model.'"),
        ("transformer.", "with the prefix 'model.' in place of 'transformer.'"),
    ],
)
def test_the_prefix_that_would_fit_is_named(model, prefix, advice):
    changes = Adapter.of(
        module.renamed(Target("", path.replace("model.", prefix)))
        for path, module in random_changes(model.folder).modules.items()
        if "layers" in path
    )
    with pytest.raises(InvalidArgumentError, match=f"^0 of 14 adapter modules matched.*{advice}$"):
        build_adapter(model, changes)


def test_an_adapter_for_a_deeper_model(model, tmp_path):
    with pytest.raises(InvalidArgumentError, match=r"16 of 23 .*layers\.2\.self_attn.*use the base model"):
        build_adapter(model, random_changes(make_model(tmp_path, num_hidden_layers=3)))


@pytest.mark.parametrize(("field", "shape"), [("down", (3, 47)), ("up", (48, 2)), ("magnitude", (5,))])
def test_a_misshapen_module_is_named(model, field, shape):
    changes = random_changes(model.folder)
    changes.modules[QUERY].tensors[field] = LazyTensor.of(np.ones(shape, np.float32))
    with pytest.raises(ShapeError, match=f"{QUERY}.*48 inputs and 48 outputs"):
        build_adapter(model, changes)


def test_an_empty_or_diverged_adapter_is_refused(model):
    with pytest.raises(InvalidArgumentError, match="no module"):
        build_adapter(model, Adapter.of([]))
    changes = random_changes(model.folder)
    changes.modules[QUERY].tensors["up"].read()[-1, -1] = np.nan
    with pytest.raises(InvalidArgumentError, match=f"{QUERY} holds NaN"):
        build_adapter(model, changes)
