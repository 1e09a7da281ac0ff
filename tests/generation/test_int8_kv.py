"""Keys and values in int8."""

import numpy as np
import pytest

import budwood as bw
from budwood import _core
from support.toy_models import random_tokens


def test_a_page_takes_a_byte_a_number_and_a_scale_for_each_head_of_a_token():
    spec = bw.nn.KVSpec(layers=3, kv_heads=2, head_dim=64)
    assert (
        spec.page_bytes("int8") == bw.nn.KVCache(spec, dtype="int8").page_bytes == 3 * 2 * 32 * 2 * (64 + 4)
    )


def test_logits_stay_close_to_those_of_an_f32_cache(folder):
    tokens = random_tokens(300)
    exact, rounded = (bw.LLM(folder, kv=kv).logits(tokens) for kv in ("f32", "int8"))
    assert 0 < np.linalg.norm(rounded - exact) < 0.02 * np.linalg.norm(exact)


@pytest.mark.parametrize("dim", [24, 64, 96, 256])
def test_attention_matches_numpy_although_one_channel_of_the_keys_is_large(dim):
    rng, tokens = np.random.default_rng(dim), 70
    q, k, v = rng.normal(size=(3, tokens, dim)).astype(np.float32)
    q[:, 5], k[:, 5] = 0, 40  # without the rotation, the keys' other channels would keep three bits
    cache = bw.nn.KVCache(bw.nn.KVSpec(1, 1, dim), dtype="int8")
    sequence = cache.sequence()
    batch = bw.nn.Batch([[0] * tokens], sequences=[sequence])
    out = _core.attention(*map(bw.tensor, (q, k, v)), batch, cache, 0, dim, dim**-0.5, 0).numpy()
    weights = np.tril(np.exp(q @ k.T * dim**-0.5))
    wanted = weights / weights.sum(-1, keepdims=True) @ v
    assert np.linalg.norm(out - wanted) < 0.035 * np.linalg.norm(wanted)
