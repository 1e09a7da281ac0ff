"""`bw.generate` on a module that only maps ids to logits."""

from types import SimpleNamespace

import pytest

import budwood as bw
from budwood import nn
from support.toy_models import Table

PROMPTS = [[1, 2, 3], [4], [5, 6, 7], [8, 9, 1, 2, 3, 4, 5, 6]]


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.config = SimpleNamespace(block_size=5)
        self.embed, self.drop = nn.Embedding(11, 16), nn.Dropout()
        self.lstm, self.head = nn.LSTM(16, 16, batch_first=True), nn.Linear(16, 11, bias=False)

    def forward(self, ids):
        outputs, state = self.lstm(self.drop(self.embed(ids)))
        return self.head(outputs), state


@pytest.fixture
def model():
    bw.manual_seed(0)
    return Recurrent()


@pytest.mark.parametrize("block_size", [None, 2])
def test_a_batch_matches_a_plain_loop(model, block_size):
    results = bw.generate(model, PROMPTS, max_tokens=6, logprobs=0, block_size=block_size)
    assert model.drop.training
    model.eval()
    for prompt, result in zip(PROMPTS, results, strict=True):
        tokens, logprobs = list(prompt), []
        for _ in range(6):
            best = model(bw.tensor([tokens[-(block_size or 5) :]]))[0][0, -1].log_softmax(0).max(0)
            tokens.append(best.indices.item())
            logprobs.append(best.values.item())
        assert result.token_ids == tokens[len(prompt) :]
        assert result.logprobs == pytest.approx(logprobs, abs=1e-5)


def test_a_sample_is_the_same_alone_and_in_a_batch(model):
    settings = {
        "max_tokens": 8,
        "temperature": 1.0,
        "top_k": 5,
        "seed": 3,
        "logprobs": 1,
        "prompt_logprobs": 0,
    }
    alone = [bw.generate(model, prompt, **settings) for prompt in PROMPTS]
    assert bw.generate(model, PROMPTS, **settings) == alone
    assert bw.generate(model, bw.tensor(PROMPTS[::2]), **settings) == alone[::2]
    assert [result.index for result in bw.generate(model, PROMPTS[:2], n=2, **settings)] == [0, 1, 0, 1]


@pytest.mark.parametrize(
    "wrap",
    [lambda x: x, lambda x: x[:, -1], lambda x: (x[:, -1:], None), lambda x: SimpleNamespace(logits=x)],
)
def test_logits_come_in_the_usual_wrappings(wrap):
    table = bw.eye(5).roll(1, 1)
    assert bw.generate(lambda ids: wrap(table[ids]), [0, 2], max_tokens=3).token_ids == [3, 4, 0]


def test_an_autoregressive_model_takes_keywords_and_a_long_batch():
    results = bw.generate(Table.counting(), [[0], [4]] * 520, bw.GenerateConfig(max_tokens=9), max_tokens=2)
    assert [result.token_ids for result in results] == [[1, 2], [5, 6]] * 520


def test_refusals(model):
    with pytest.raises(bw.errors.DTypeError, match="must return logits"):
        bw.generate(lambda ids: {}, [0])
    with pytest.raises(bw.errors.ShapeError, match="batch, length, vocabulary"):
        bw.generate(lambda ids: bw.ones(3), [0])
    with pytest.raises(bw.BudwoodError, match="did you mean max_tokens"):
        bw.generate(model, [0], max_new_tokens=3)
    with pytest.raises(bw.BudwoodError, match="token id 11"):
        bw.generate(model, [[0], [11]])
    assert model.training
