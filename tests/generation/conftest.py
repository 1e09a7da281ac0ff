import pytest

import budwood as bw
from support.tiny_models import make_adapter, make_model


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def adapters(tmp_path_factory, folder):
    root = tmp_path_factory.mktemp("adapters")
    return {name: make_adapter(root / name, folder, seed=seed) for seed, name in enumerate("ab")}


@pytest.fixture(scope="session")
def model(folder):
    return bw.models.load_model(folder)


@pytest.fixture
def llm(folder, adapters):
    llm = bw.LLM(folder, adapters=adapters)
    yield llm
    stats = llm.stats()
    assert (stats.queued, stats.active, stats.kv_pages_used) == (0, 0, 0)


@pytest.fixture
def page_bytes(model):
    return bw.nn.KVCache(model.kv_spec).page_bytes
