"""A user's own model on bare token ids."""

import numpy as np
import pytest

import budwood as bw
from budwood import GenerateConfig, nn
from support.toy_models import Table, drain


class OneLayer(nn.Module):
    vocab_size = 20
    kv_spec = nn.KVSpec(layers=1, kv_heads=2, head_dim=8)

    def __init__(self):
        super().__init__()
        self.embed, self.place = nn.Embedding(20, 16), nn.Embedding(100, 16)
        self.query, self.key, self.value = (nn.Linear(16, 16) for _ in range(3))
        self.head = nn.Linear(16, 20)

    def forward_step(self, batch, cache):
        x = self.embed(batch.tokens) + self.place(batch.positions)
        mixed = nn.causal_attention(
            self.query(x), self.key(x), self.value(x), batch, cache, layer=0, head_dim=8
        )
        return self.head((x + mixed)[batch.logit_rows])

    def next_logits(self, tokens):
        """The same in plain NumPy."""

        def apply(layer, x):
            return x @ layer.weight.detach().numpy().T + layer.bias.detach().numpy()

        x = self.embed.weight.detach().numpy()[tokens] + self.place.weight.detach().numpy()[: len(tokens)]
        query, keys, values = (
            apply(layer, x).reshape(-1, 2, 8) for layer in (self.query, self.key, self.value)
        )
        weights = np.exp(np.einsum("hd,thd->ht", query[-1], keys) / 8**0.5)
        mixed = np.einsum("ht,thd->hd", weights / weights.sum(1, keepdims=True), values)
        return apply(self.head, x[-1] + mixed.ravel())


@pytest.mark.parametrize("cached", [True, False])
def test_a_model_built_from_nn_matches_a_plain_loop(cached):
    bw.manual_seed(0)
    model, tokens, logprobs = OneLayer(), [3, 1, 4], []
    if not cached:
        model.kv_spec = None
    for _ in range(50):
        logits = model.next_logits(tokens)
        tokens.append(int(logits.argmax()))
        logprobs.append(logits.max() - np.log(np.exp(logits).sum()))

    config = GenerateConfig(max_tokens=50, logprobs=0)
    result = bw.generate(model, tokens[:3], config, kv="f32")
    assert result.token_ids == tokens[3:]
    assert result.logprobs == pytest.approx(logprobs, abs=1e-4)
    assert bw.generate_speculative(model, OneLayer(), tokens[:3], config, kv="f32").token_ids == tokens[3:]

    scheduler = bw.BatchScheduler(model, bw.SchedulerLimits(max_step_tokens=7), kv="f32")
    ids = {scheduler.submit(tokens[:length], GenerateConfig(max_tokens=5)): length for length in (3, 40, 45)}
    for request, (result,) in drain(scheduler).items():
        assert result.token_ids == tokens[ids[request] : ids[request] + 5]


@pytest.mark.parametrize("prompt", [[0, 1], (0, 1), range(2), np.array([0, 1], np.int32), "tensor"])
def test_a_lookup_table_takes_any_kind_of_ids(prompt):
    prompt = bw.tensor([0, 1]) if isinstance(prompt, str) else prompt
    result = bw.generate(Table.counting(), prompt, GenerateConfig(max_tokens=3))
    assert (result.token_ids, result.text, result.logprobs) == ([2, 3, 4], "", None)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ([], "empty"),
        ([3, 10], "token id 10 .* 10 tokens"),
        ([-1], "token id -1"),
        ([2**70], "out of range"),
        ([1.0], "integer"),
        ([[[1]]], "flat"),
        (None, "flat"),
        (b"\x01", "string or a list"),
        ("text", "needs a tokenizer"),
    ],
)
def test_bad_prompts(prompt, message):
    with pytest.raises(bw.BudwoodError, match=message):
        bw.generate(Table.counting(), prompt)


def test_a_model_that_breaks_the_protocol_is_told_how():
    with pytest.raises(bw.errors.DTypeError, match="no `vocab_size`"):
        bw.generate(object(), [0])
    model = Table.counting()
    model.forward_step = lambda batch, cache: bw.zeros(len(batch), 10)
    with pytest.raises(bw.errors.ShapeError, match=r"\[3, 10\].*\[1, 10\].*logit_rows"):
        bw.generate(model, [0, 1, 2])
    model.forward_step = lambda batch, cache: np.zeros((1, 10))
    with pytest.raises(bw.errors.DTypeError, match="Tensor, not ndarray"):
        bw.generate(model, [0])


def test_logits_may_be_strided_of_another_dtype_or_need_a_gradient():
    model = Table.counting(3)
    config = GenerateConfig(max_tokens=1, logprobs=1, presence_penalty=1)
    table = bw.tensor([[0.0, 9.0], [1.0, 9.0], [0.5, 9.0]], requires_grad=True)
    for logits in (table.T[:1], table.T[:1].to(bw.float16), bw.tensor([[0.0, 1.0, 0.5]], requires_grad=True)):
        model.forward_step = lambda batch, cache, logits=logits: logits
        assert bw.generate(model, [0], config).token_ids == [1]


def test_one_result_cannot_hold_several_samples():
    with pytest.raises(bw.errors.InvalidArgumentError, match="BatchScheduler"):
        bw.generate(Table.counting(), [0], GenerateConfig(n=2))
