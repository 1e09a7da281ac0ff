"""Models such as a user might write, and a way to run a scheduler dry."""

import numpy as np

import budwood as bw


class Table:
    """A lookup table: the next token's logits depend on the last token alone."""

    kv_spec = None

    def __init__(self, logits):
        self.logits = np.asarray(logits, np.float32)
        self.vocab_size = self.logits.shape[1]
        self.passes = 0

    @classmethod
    def random(cls, size=12, seed=0):
        return cls(np.random.default_rng(seed).normal(0, 1.5, (size, size)))

    @classmethod
    def constant(cls, logits):
        return cls([logits] * len(logits))

    @classmethod
    def counting(cls, size=10):
        """After token i comes i + 1."""
        return cls(5 * np.roll(np.eye(size), 1, axis=1))

    def forward_step(self, batch, cache):
        self.passes += 1
        return bw.tensor(self.logits[batch.tokens.numpy()[batch.logit_rows.numpy()]])


class Watched:
    """Wraps a model, notes each batch's tokens and rows, and first shows the batch to `hook`."""

    def __init__(self, model, hook=None):
        self.model, self.hook = model, hook
        self.vocab_size, self.kv_spec = model.vocab_size, model.kv_spec
        self.context_length = getattr(model, "context_length", None)
        self.sizes, self.rows = [], []

    def forward_step(self, batch, cache):
        self.sizes.append(len(batch))
        self.rows.append(batch.logit_rows.shape[0])
        logits = self.model.forward_step(batch, cache)
        if self.hook:
            self.hook(batch)
        return logits


def drain(scheduler):
    """Step until idle. Returns the finished results by request, and checks that no page is left in use."""
    for _ in range(100_000):
        if scheduler.idle:
            break
        scheduler.step()
    assert (scheduler.idle, scheduler.queued_count, scheduler.active_count) == (True, 0, 0)
    assert scheduler.stats().kv_pages_used == 0
    results = {}
    for completion in scheduler.take_finished():
        results.setdefault(completion.request_id, []).append(completion)
    return results


def force(tokens, prompt_length):
    """A logits processor that makes the model say these tokens."""

    def processor(so_far, logits):
        logits[tokens[len(so_far) - prompt_length]] = 1e9

    return processor


def random_tokens(count, seed=0, vocab_size=267):
    """Ids that are not special in the tiny models."""
    return np.random.default_rng(seed).integers(3, vocab_size, count).tolist()
