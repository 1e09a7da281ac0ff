"""`bw.save` and `bw.load` of a model, an optimiser and a step together."""

import math
from pathlib import Path

import numpy as np
import pytest

import budwood as bw
from budwood import nn
from budwood.errors import BudwoodError, FormatError, UnsupportedError

GOLDEN = Path(__file__).parents[1] / "release" / "0.2.0" / "nested.safetensors"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "checkpoint.safetensors"


def sample():
    return {
        "model": {"a.b": bw.arange(3), "a": {"b": bw.ones(2).bfloat16()}},
        "state": {0: [None, True, 2**70, -math.inf], "0": ("é", np.arange(2.0))},
        "empty": {},
    }


def test_the_first_version_still_opens(path):
    assert repr(dict(bw.load(GOLDEN))) == repr(sample())
    bw.save(sample(), path)
    assert path.read_bytes() == GOLDEN.read_bytes()


@pytest.mark.parametrize("algorithm", [bw.optim.AdamW, bw.optim.RMSprop, bw.optim.Muon])
def test_training_resumes_to_the_same_bits(algorithm, tmp_path):
    def parts():
        model = nn.Sequential(nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4, affine=False), nn.Dropout())
        optimizer = algorithm(model.parameters())
        scheduler = bw.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 10)
        return {"model": model, "optimizer": optimizer, "scheduler": scheduler}

    def train(model, optimizer, scheduler):
        for _ in range(5):
            optimizer.zero_grad()
            model(bw.randn(8, 3)).sin().sum().backward()
            optimizer.step()
            scheduler.step()
        return [x.tolist() for x in model.state_dict().values()]

    first, second, path = parts(), parts(), tmp_path / "checkpoint.pt"
    train(**first)
    bw.save({name: part.state_dict() for name, part in first.items()} | {"rng": bw.get_rng_state()}, path)
    expected = train(**first)
    checkpoint = bw.load(path, map_location="cpu", weights_only=True)
    for name, part in second.items():
        part.load_state_dict(checkpoint[name])
    bw.set_rng_state(checkpoint["rng"])
    assert train(**second) == expected


def test_other_readers_see_dotted_names(path):
    bw.save({"model": nn.Linear(2, 2).state_dict(), "loss": np.float32(0.5)}, path, {"note": "x"})
    assert sorted(bw.io.open_tensors(path).entries) == ["model.bias", "model.weight"]
    loaded = bw.load(path, bw.device("cpu"))
    assert (loaded["loss"], loaded.metadata) == (0.5, {"note": "x"})
    bw.save(loaded["model"], path, bw.io.open_tensors(path).metadata)
    assert sorted(bw.load(path)) == ["bias", "weight"]
    with pytest.raises(UnsupportedError, match="CPU only"):
        bw.load(path, map_location="cuda")


def test_what_cannot_be_saved_is_named_and_the_old_file_stays(path):
    bw.save({"step": 1}, path)
    circle = []
    circle.append(circle)
    for value, message in [
        (nn.ReLU(), r"'run\.x' is a .*ReLU.*state_dict"),
        ({1, 2}, r"'run\.x' is a set"),
        ({(1, 2): 3}, "strings or integers"),
        (circle, "contains itself"),
    ]:
        with pytest.raises(BudwoodError, match=message):
            bw.save({"run": {"x": value}}, path)
    assert bw.load(path) == {"step": 1}


@pytest.mark.parametrize(
    "value",
    [
        "3",
        pytest.param("[" * 5000, id="deep"),
        '{"dict":[1]}',
        '{"dict":[[[],1]]}',
        '{"dict":[["a",{"tensor":"b"}]]}',
        "{}",
    ],
)
def test_a_damaged_structure(value, path):
    with bw.io.stream_tensors(path, {}, {"budwood.structure": f'{{"version":1,"value":{value}}}'}):
        pass
    with pytest.raises(FormatError, match="damaged"):
        bw.load(path)


def test_a_later_version_is_refused(path):
    with bw.io.stream_tensors(path, {}, {"budwood.structure": '{"version":2}'}):
        pass
    with pytest.raises(UnsupportedError, match=r"version 2.*upgrade"):
        bw.load(path)
