"""A run that `bw.save` stored in 0.2.0 goes on as it would have. Running this file wrote the checkpoint."""

from pathlib import Path

import numpy as np

import budwood as bw
from budwood import nn

STORED = Path(__file__).parent / "0.2.0" / "training_state.safetensors"


def make_parts():
    model = nn.Sequential(nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4), nn.Dropout())
    optimizer = bw.optim.AdamW(model.parameters())
    scheduler = bw.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 10)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def train(steps, model, optimizer, scheduler):
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = model(bw.randn(8, 3)).sin().sum()
        loss.backward()
        optimizer.step()
        scheduler.step()
        losses.append(loss.item())
    return losses


def test_a_model_its_optimiser_and_its_schedule_resume():
    assert bw.io.open_tensors(STORED).metadata["budwood.structure"].startswith('{"version":1,')
    checkpoint, parts = bw.load(STORED, map_location="cpu"), make_parts()
    for name, part in parts.items():
        part.load_state_dict(checkpoint[name])
    bw.set_rng_state(checkpoint["rng"])
    assert checkpoint["step"] == 4
    np.testing.assert_allclose(train(6, **parts), checkpoint["later_losses"], rtol=1e-4, atol=1e-4)


if __name__ == "__main__":
    import copy

    bw.manual_seed(0)
    run = make_parts()
    train(4, **run)
    state = copy.deepcopy({name: part.state_dict() for name, part in run.items()})
    bw.save({**state, "step": 4, "rng": bw.get_rng_state(), "later_losses": train(6, **run)}, STORED)
