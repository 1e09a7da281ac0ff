"""Train an LSTM to predict a text's next character. With PyTorch's imports it runs under PyTorch."""

import argparse
import time
from pathlib import Path

import budwood as bw
from budwood import nn
from budwood.nn import functional as F
from budwood.utils.data import DataLoader, Dataset

LENGTH, BATCH = 64, 32


class Passages(Dataset[tuple[bw.Tensor, bw.Tensor]]):
    """Stretches from all over a text, each with the characters that follow."""

    def __init__(self, ids: bw.Tensor, count: int) -> None:
        self.ids = ids
        self.count = count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> tuple[bw.Tensor, bw.Tensor]:
        start = index * 7919 % (len(self.ids) - LENGTH)
        return self.ids[start : start + LENGTH], self.ids[start + 1 : start + LENGTH + 1]


State = tuple[bw.Tensor, bw.Tensor]


class CharLSTM(nn.Module):
    def __init__(self, characters: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(characters, 64)
        self.lstm = nn.LSTM(64, 256, num_layers=2, batch_first=True)
        self.head = nn.Linear(256, characters)

    def forward(self, ids: bw.Tensor, state: State | None = None) -> tuple[bw.Tensor, State]:
        outputs, last = self.lstm(self.embedding(ids), state)
        return self.head(outputs), last


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, default=Path(__file__).parent / "garden" / "train.jsonl")
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()

    text = options.text.read_text(encoding="utf-8")
    alphabet = sorted(set(text))
    ids = bw.tensor([alphabet.index(character) for character in text])
    bw.manual_seed(0)
    model = CharLSTM(len(alphabet))
    optimizer = bw.optim.RMSprop(model.parameters(), lr=2e-3, alpha=0.95)

    for step, (inputs, targets) in enumerate(DataLoader(Passages(ids, BATCH * options.steps), BATCH), 1):
        started = time.perf_counter()
        logits, _ = model(inputs)
        loss = F.cross_entropy(logits.view(-1, len(alphabet)), targets.view(-1))
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        print(f"step {step}: loss {loss.item():.5f} in {1e3 * (time.perf_counter() - started):.1f} ms")

    model.eval()
    written, latest, state = text[:8], ids[None, :8], None
    with bw.no_grad():
        for _ in range(200):
            logits, state = model(latest, state)
            latest = logits[:, -1].argmax(-1, keepdim=True)
            written += alphabet[int(latest)]
    print(written)


if __name__ == "__main__":
    main()
