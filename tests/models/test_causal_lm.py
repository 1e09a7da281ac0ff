"""Each architecture against a plain NumPy reference, and the promises of replay and checkpointing."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from budwood import _core, nn
from budwood.errors import OutOfRangeError
from budwood.models import load_model
from budwood.models.adapters import build_adapter
from budwood.tensors import no_grad, tensor
from support.plain_models import cached_logits, new_cache, plain_logits, random_changes, random_tokens
from support.tiny_models import ARCHITECTURES, VOCAB_SIZE, make_model

TOKENS = random_tokens(40)


@pytest.fixture(scope="module", params=ARCHITECTURES)
def folder(request, tmp_path_factory):
    return make_model(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture
def llama(tmp_path):
    return make_model(tmp_path / "llama")


@pytest.fixture
def passes(monkeypatch):
    """The batches for which a model's Python code ran."""
    batches, embed = [], nn.embed_tokens
    monkeypatch.setattr(nn, "embed_tokens", lambda layer, batch: batches.append(batch) or embed(layer, batch))
    return batches


def summed_loss(logits, targets):
    return (np.log(np.exp(logits).sum(-1)) - logits[np.arange(len(targets)), targets]).sum()


@pytest.mark.parametrize("trainable", [False, True])
def test_logits_match_the_reference(folder, trainable):
    model, expected = load_model(folder, trainable=trainable), plain_logits(folder, TOKENS)
    assert_allclose(cached_logits(model, TOKENS), expected, atol=1e-4)
    assert_allclose(model(nn.Batch([TOKENS])).detach().numpy(), expected, atol=1e-4)


def test_ragged_rows_and_logit_rows(folder):
    rows = [TOKENS[:3], TOKENS[3:30], TOKENS[30:31]]
    expected = np.concatenate([plain_logits(folder, row) for row in rows])[[1, 2, 17, 30]]
    logits = load_model(folder).forward_step(nn.Batch(rows, logit_rows=[1, 2, 17, 30]), None)
    assert_allclose(logits.numpy(), expected, atol=1e-4)


@pytest.mark.parametrize("length", [7, 8, 9, 17])
def test_a_window_of_eight_holds_the_token_and_seven_more(tmp_path, length):
    model = load_model(make_model(tmp_path, "mistral", num_hidden_layers=1))
    tokens = TOKENS[:length]
    logits = cached_logits(model, tokens)
    assert_array_equal(cached_logits(model, tokens, [1] * length), logits)
    for position in range(length):
        altered = cached_logits(model, [*tokens[:position], 0, *tokens[position + 1 :]])
        assert np.array_equal(altered[-1], logits[-1]) == (position < length - 8)


@pytest.mark.parametrize("weights", ["auto", "int8", "int4"])
def test_replay_is_bit_identical_to_the_eager_pass(folder, weights, passes):
    model = load_model(folder, weights)
    adapter = build_adapter(model, random_changes(folder))
    # The step that is recorded has one sequence, no adapter and no logits; the later ones have all three.
    steps = [
        ([5], [None], []),
        ([33, 1, 9], [adapter, None, adapter], [32, 33, 40]),
        ([1, 1], [None] * 2, None),
    ]

    def run(forward):
        cache = new_cache(model, "f16")
        sequences = [cache.sequence() for _ in range(3)]
        for sizes, adapters, logit_rows in steps:
            tokens = [random_tokens(size, seed) for seed, size in enumerate(sizes)]
            batch = nn.Batch(
                tokens, sequences=sequences[: len(sizes)], adapters=adapters, logit_rows=logit_rows
            )
            with no_grad():
                logits = forward(batch, cache).numpy()
            batch.commit()
            yield logits

    replayed = list(run(model.forward_step))
    assert len(passes) == 1
    assert [len(logits) for logits in replayed] == [0, 3, 2]
    for actual, expected in zip(replayed, run(model.forward), strict=True):
        assert_array_equal(actual, expected)


def test_chunking_changes_no_bit(folder):
    model = load_model(folder)
    assert_array_equal(cached_logits(model, TOKENS, [1, 7, 1, 24, 1, 6]), cached_logits(model, TOKENS))


def test_a_recording_follows_every_change_to_the_model(llama):
    model = load_model(llama, trainable=True)
    mlp = model.model.layers[0].mlp
    other = load_model(make_model(llama.parent / "other", seed=1), trainable=True)

    def change_in_place():
        mlp.up_proj.weight.mul_(2)

    def rebind():
        mlp.up_proj.weight.data = mlp.up_proj.weight * 0.25

    def attach_lora():
        mlp.gate_proj.add_lora(2, 4)
        for parameter in mlp.gate_proj.lora.parameters():
            parameter.fill_(0.1)

    changes = [
        change_in_place,
        rebind,
        lambda: mlp.down_proj.pack("int8"),
        attach_lora,
        lambda: setattr(mlp.gate_proj, "lora", None),
        lambda: model.load_state_dict(other.state_dict()),
        lambda: setattr(model.model, "norm", nn.RMSNorm(48, 1e-5)),
        lambda: model.model.layers.__setitem__(0, load_model(llama).model.layers[0]),
    ]
    before = cached_logits(model, TOKENS, [20, 20])
    for change in changes:
        with no_grad():
            change()
            cache = new_cache(model)
            sequence = cache.sequence()
            eager = model.forward(nn.Batch([TOKENS], sequences=[sequence]), cache).numpy()
        assert not np.array_equal(eager, before)
        before = cached_logits(model, TOKENS, [20, 20])
        assert_array_equal(before, eager)


def test_a_hook_sees_every_step(llama):
    model, rows = load_model(llama), []
    cached_logits(model, TOKENS)
    model.model.layers[0].register_forward_hook(lambda module, args, output: rows.append(len(output)))
    cached_logits(model, TOKENS, [30, 9, 1])
    assert rows == [30, 9, 1]


def test_a_copy_has_weights_of_its_own(llama):
    model = load_model(llama)
    expected = cached_logits(model, TOKENS)
    twin = copy.deepcopy(model)
    twin.model.norm.weight.mul_(2)
    assert_array_equal(cached_logits(twin, TOKENS), 2 * expected)
    assert_array_equal(cached_logits(model, TOKENS), expected)


def test_threads_share_a_model(llama):
    def decode(model, seed):
        return cached_logits(model, random_tokens(30, seed), [1] * 30)

    alone, shared = load_model(llama), load_model(llama)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda seed: decode(shared, seed), range(8)))
    for seed, logits in enumerate(results):
        assert_array_equal(logits, decode(alone, seed))


@pytest.mark.parametrize("token", [-1, VOCAB_SIZE])
def test_a_token_out_of_range_is_refused_while_recording_and_replaying(llama, token):
    model = load_model(llama)
    for _ in range(2):
        with pytest.raises(OutOfRangeError, match=str(token)):
            cached_logits(model, [5, token])
        assert_allclose(cached_logits(model, TOKENS), plain_logits(llama, TOKENS), atol=1e-4)


def test_a_position_that_gpt2_has_not_learned_is_refused(tmp_path):
    with pytest.raises(OutOfRangeError, match="16"):
        cached_logits(load_model(make_model(tmp_path, "gpt2", n_positions=16)), TOKENS[:17])


@pytest.mark.parametrize("adapted", [False, True])
def test_loss_matches_the_reference(folder, adapted):
    model, changes = load_model(folder), random_changes(folder) if adapted else None
    adapter = build_adapter(model, changes) if adapted else None
    batch = nn.Batch([TOKENS[:-1]], logit_rows=range(10, 39), adapters=[adapter])
    with no_grad():
        loss = model.loss(batch, tensor(TOKENS[11:]))
    assert loss.item() == pytest.approx(
        summed_loss(plain_logits(folder, TOKENS, changes)[10:39], TOKENS[11:]), 1e-5
    )


def gradients(model):
    batch = nn.Batch([TOKENS[:9], TOKENS[9:30]], logit_rows=range(5, 25))
    model.zero_grad()
    model.loss(batch, tensor(TOKENS[:20])).backward()
    return {name: p.grad.numpy().copy() for name, p in model.named_parameters() if p.requires_grad}


def test_gradients_match_finite_differences(folder):
    model = load_model(folder, trainable=True)
    batch, targets = nn.Batch([TOKENS[:9], TOKENS[9:30]], logit_rows=range(5, 25)), tensor(TOKENS[:20])
    parameters, step = dict(model.named_parameters()), 5e-3
    for name, gradient in gradients(model).items():
        slope, losses = float(np.linalg.norm(gradient)), []
        with no_grad():
            for move in (step, -2 * step, step):  # along the gradient, where the slope is its length
                parameters[name].add_(tensor(gradient * (move / slope)))
                losses.append(model.loss(batch, targets).item())
        assert (losses[0] - losses[1]) / (2 * step) == pytest.approx(slope, rel=1e-2, abs=5e-3), name


@pytest.mark.parametrize("trainable", [False, True])
def test_checkpointing_gives_the_same_gradients(folder, trainable):
    model = load_model(folder, trainable=trainable)
    if not trainable:
        for path, layer in model.adaptable().items():
            if ".mlp." in path:
                layer.add_lora(2, 4)
                with no_grad():
                    for parameter in layer.lora.parameters():
                        parameter.normal_(0, 0.1)
    plain = gradients(model)
    model.checkpointing = True
    for name, gradient in gradients(model).items():
        assert_allclose(gradient, plain[name], rtol=1e-5, atol=1e-6, err_msg=name)
        assert gradient.any()


def test_checkpointing_keeps_less(tmp_path):
    model = load_model(make_model(tmp_path, num_hidden_layers=8), trainable=True)
    held = []
    for model.checkpointing in (False, True):
        before = _core.pool_stats()["requested_bytes"]
        loss = model.loss(nn.Batch([random_tokens(500)]), tensor(random_tokens(500)))
        held.append(_core.pool_stats()["requested_bytes"] - before)
        del loss
    assert held[1] < held[0] / 4
