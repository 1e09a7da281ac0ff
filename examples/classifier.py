"""Train a small network to tell three interleaved spirals apart."""

import math

import budwood as bw
from budwood import nn
from budwood.data import DataLoader, TensorDataset

CLASSES = 3


def spirals(count: int) -> tuple[bw.Tensor, bw.Tensor]:
    labels = bw.randint(CLASSES, (count,))
    radius = 0.1 + bw.rand(count)
    angle = labels * (2 * math.pi / CLASSES) + 5 * radius + 0.2 * bw.randn(count)
    return bw.stack([radius * angle.cos(), radius * angle.sin()], dim=1), labels


def main() -> None:
    bw.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, CLASSES))
    optimizer = bw.optim.AdamW(model.parameters(), lr=3e-3)
    loader = DataLoader(TensorDataset(*spirals(2000)), batch_size=64, shuffle=True)

    for epoch in range(1, 31):
        for points, labels in loader:
            loss = nn.functional.cross_entropy(model(points), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        if epoch % 10 == 0:
            print(f"epoch {epoch}: loss {loss.item():.3f}")

    points, labels = spirals(1000)
    logits = bw.cat(model.predict_batches(DataLoader(TensorDataset(points), batch_size=256)))
    print(f"accuracy on new points: {(logits.argmax(dim=1) == labels).float().mean():.1%}")


if __name__ == "__main__":
    main()
