"""Files that PyTorch really wrote, and Budwood's files read by PyTorch."""

import argparse
import zipfile

import numpy as np
import pytest

from budwood.errors import UnsupportedError
from budwood.io import load, open_tensors, save
from budwood.io.dtypes import ELEMENTS

torch = pytest.importorskip("torch")
safetensors_torch = pytest.importorskip("safetensors.torch")
pytestmark = pytest.mark.compare

SUPPORTED = {dtype: element for dtype, element in ELEMENTS.items() if element.storage is not None}
both_containers = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "checkpoint.pt"


def every_dtype():
    values = torch.rand(3, 5, generator=torch.Generator().manual_seed(0)) * 100
    return {dtype: values.to(getattr(torch, element.name)) for dtype, element in SUPPORTED.items()}


def assert_same(file, expected):
    assert set(file) == set(expected)
    for name, tensor in expected.items():
        assert f"torch.{ELEMENTS[file.entries[name].dtype].name}" == str(tensor.dtype)
        np.testing.assert_array_equal(file.float32(name), tensor.detach().float().numpy(), strict=True)


@both_containers
@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_every_dtype(path, zipped, protocol):
    tensors = every_dtype()
    torch.save(tensors, path, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    file = open_tensors(path)
    assert (file.format, file.ignored_globals) == ("pytorch-zip" if zipped else "pytorch-legacy", ())
    assert_same(file, tensors)


@both_containers
def test_random_views_of_a_shared_storage(path, zipped):
    rng, base, views = np.random.default_rng(0), torch.randn(4, 5, 6), {}
    for index in range(50):
        cuts = tuple(slice(rng.integers(4), rng.integers(2, 7), rng.integers(1, 3)) for _ in range(3))
        view = base[cuts].permute(*rng.permutation(3).tolist())
        views[str(index)] = view.expand(2, *view.shape) if index % 3 else view
    torch.save(views, path, _use_new_zipfile_serialization=zipped)
    assert_same(open_tensors(path), views)
    for name, tensor in load(path).items():
        np.testing.assert_array_equal(tensor.numpy(), views[name].numpy(), strict=True)


def small_model():
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 2, False))
    model.register_buffer("scratch", torch.ones(2), persistent=False)
    return model


@both_containers
def test_a_training_checkpoint(path, zipped):
    model = small_model()
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(5, 3)).sum().backward()
    optimizer.step()
    root = {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "args": argparse.Namespace(lr=0.5),
        "best": np.float64(0.25),
        "random": np.random.RandomState(0).get_state(),
    }
    torch.save(root, path, _use_new_zipfile_serialization=zipped)
    file = open_tensors(path)
    assert_same(file, model.state_dict())
    assert file.metadata["args.lr"] == "0.5"
    assert "argparse.Namespace" in file.ignored_globals
    moment = open_tensors(path, unwrap=False).raw("optimizer.state.0.exp_avg")
    assert np.array_equal(moment, optimizer.state[model[0].weight]["exp_avg"].numpy())


@both_containers
@pytest.mark.parametrize("protocol", [2, 4])
def test_a_whole_pickled_module_reads_as_its_state_dict(path, zipped, protocol):
    model = small_model()
    torch.save(model, path, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    assert_same(open_tensors(path), model.state_dict())


def test_bare_tensors_parameters_and_attributes(path):
    plain, parameter = torch.randn(2), torch.nn.Parameter(torch.randn(3))
    torch.save(plain, path)
    assert_same(open_tensors(path), {"tensor": plain})
    plain.note = parameter.note = "an attribute"
    torch.save([plain, parameter], path)
    assert_same(open_tensors(path), {"0": plain, "1": parameter})


def test_zip64(path, tmp_path, monkeypatch):
    tensors = every_dtype()
    torch.save(tensors, path)
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 8)  # so every size and offset takes the 64-bit form
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(tmp_path / "wide", "w") as wide:
        for name in source.namelist():
            wide.writestr(name, source.read(name))
    assert b"PK\6\6" in (tmp_path / "wide").read_bytes()
    assert_same(open_tensors(tmp_path / "wide"), tensors)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.eye(2).to_sparse(), "sparse"),
        (lambda: torch.ones(2, device="meta"), "meta"),
        (lambda: torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8), "qtensor"),
        (lambda: torch.ones(2, dtype=torch.complex64), "C64"),
        (lambda: torch.ones(2, dtype=torch.complex128), "ComplexDouble"),
        (lambda: torch.ones(2)._neg_view(), "negated"),
    ],
)
def test_other_tensors_are_refused_by_name(path, make, message):
    torch.save({"w": make()}, path)
    with pytest.raises(UnsupportedError, match=message):
        open_tensors(path).raw("w")


def test_safetensors_round_trip_through_tensors(path, tmp_path):
    tensors = every_dtype()
    safetensors_torch.save_file(tensors, path, {"format": "pt"})
    loaded = load(path)
    assert {name: tensor.dtype.name for name, tensor in loaded.items()} == {
        dtype: element.name for dtype, element in SUPPORTED.items()
    }
    save(loaded, tmp_path / "again", loaded.metadata)
    assert (tmp_path / "again").read_bytes() == path.read_bytes()
    assert_same(open_tensors(path), safetensors_torch.load_file(tmp_path / "again"))
