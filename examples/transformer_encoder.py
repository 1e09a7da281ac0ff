"""Train an encoder to find the commonest token. With PyTorch's imports it runs under PyTorch."""

import argparse
import time

import numpy as np

import budwood as bw
from budwood import nn
from budwood.nn import functional as F
from budwood.utils.data import DataLoader, TensorDataset

PAD, TOKENS, LENGTH, WIDTH = 0, 20, 64, 128


def sequences(count: int, seed: int) -> TensorDataset:
    """Random tokens, of which about a quarter are replaced by the label."""
    rng = np.random.default_rng(seed)
    labels, ids = rng.integers(1, TOKENS, count), rng.integers(1, TOKENS, (count, LENGTH))
    ids = np.where(rng.random(ids.shape) < 0.25, labels[:, None], ids)
    ids[np.arange(LENGTH) >= rng.integers(LENGTH // 2, LENGTH + 1, (count, 1))] = PAD
    return TensorDataset(bw.tensor(ids), bw.tensor(labels))


class Encoder(nn.Module):
    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.tokens = nn.Embedding(TOKENS, WIDTH, padding_idx=PAD)
        self.positions = nn.Embedding(LENGTH, WIDTH)
        layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout, activation="gelu", batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, num_layers=2)
        self.head = nn.Linear(WIDTH, TOKENS)

    def forward(self, ids: bw.Tensor) -> bw.Tensor:
        padding = ids == PAD
        x = self.tokens(ids) + self.positions(bw.arange(ids.size(1)))
        x = self.encoder(x, src_key_padding_mask=padding).masked_fill(padding.unsqueeze(-1), 0.0)
        return self.head(x.sum(1) / (~padding).sum(1, keepdim=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--dropout", type=float, default=0.1)
    options = parser.parse_args()

    bw.manual_seed(0)
    model = Encoder(options.dropout)
    optimizer = bw.optim.AdamW(model.parameters(), lr=1e-3)

    for step, (ids, labels) in enumerate(DataLoader(sequences(32 * options.steps, seed=0), batch_size=32), 1):
        started = time.perf_counter()
        loss = F.cross_entropy(model(ids), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step}: loss {loss.item():.5f} in {1e3 * (time.perf_counter() - started):.1f} ms")

    model.eval()
    ids, labels = sequences(256, seed=1).tensors
    with bw.no_grad():
        print(f"accuracy on new sequences: {(model(ids).argmax(1) == labels).float().mean().item():.1%}")


if __name__ == "__main__":
    main()
