import pytest

from support.tiny_models import make_model
from support.training_runs import make_rows, write_rows


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """A folder of 14 training rows, so that an epoch of batches of 4 ends with a short one."""
    folder = tmp_path_factory.mktemp("data")
    for seed, (name, count) in enumerate({"train": 14, "valid": 5, "test": 3}.items()):
        write_rows(folder / f"{name}.jsonl", make_rows(count, seed))
    return folder
