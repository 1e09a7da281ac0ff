"""Train a convolutional network to tell noisy shapes apart. With PyTorch's imports it runs under PyTorch."""

import argparse
import time

import numpy as np

import budwood as bw
from budwood import nn
from budwood.nn import functional as F
from budwood.utils.data import DataLoader, TensorDataset

SIDE, CLASSES = 28, 4


def shapes(count: int, seed: int) -> TensorDataset:
    """Discs, rings, squares and crosses, of any size and place."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(CLASSES, size=count)
    centres, sizes = rng.uniform(9, SIDE - 9, (2, count, 1, 1)), rng.uniform(4, 8, (count, 1, 1))
    x, y = np.abs(np.mgrid[:SIDE, :SIDE][:, None] - centres) / sizes
    disc, square = np.hypot(x, y) < 1, np.maximum(x, y) < 1
    kinds = [disc, disc & (np.hypot(x, y) > 0.6), square, square & (np.minimum(x, y) < 0.25)]
    images = np.choose(labels[:, None, None], kinds) + rng.normal(0, 0.3, (count, SIDE, SIDE))
    return TensorDataset(bw.tensor(images, dtype=bw.float32).unsqueeze(1), bw.tensor(labels))


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(1, 32, 3, padding=1),
            nn.BatchNorm2d(32),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Conv2d(32, 64, 3, padding=1),
            nn.BatchNorm2d(64),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Conv2d(64, 128, 3, padding=1),
            nn.GroupNorm(8, 128),
            nn.ReLU(),
            nn.AdaptiveAvgPool2d(1),
        )
        self.head = nn.Linear(128, CLASSES)

    def forward(self, images: bw.Tensor) -> bw.Tensor:
        return self.head(self.features(images).flatten(1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    steps = parser.parse_args().steps

    bw.manual_seed(0)
    device = bw.device("cuda" if bw.cuda.is_available() else "cpu")
    model = Classifier().to(device)
    loader = DataLoader(shapes(64 * steps, seed=0), batch_size=64)
    optimizer = bw.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=1e-4)
    scheduler = bw.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=0.1, total_steps=steps)

    for step, (images, labels) in enumerate(loader, 1):
        started = time.perf_counter()
        loss = F.cross_entropy(model(images.to(device)), labels.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        print(f"step {step}: loss {loss.item():.5f} in {1e3 * (time.perf_counter() - started):.1f} ms")

    model.eval()
    images, labels = shapes(256, seed=1).tensors
    with bw.no_grad():
        print(f"accuracy on new images: {(model(images).argmax(1) == labels).float().mean().item():.1%}")


if __name__ == "__main__":
    main()
