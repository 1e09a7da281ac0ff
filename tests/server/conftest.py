import pytest

from budwood.generation import LLM
from support.tiny_models import CHAT_TEMPLATE, make_adapter, make_model


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    template = "{% if style is defined %}{{ style }}{% endif %}" + CHAT_TEMPLATE
    return make_model(tmp_path_factory.mktemp("served"), chat_template=template)


@pytest.fixture(scope="session")
def adapters(tmp_path_factory, folder):
    root = tmp_path_factory.mktemp("served-adapters")
    return {name: make_adapter(root / name, folder, seed=seed) for seed, name in enumerate("ab")}


@pytest.fixture(scope="session")
def llm(folder, adapters):
    return LLM(folder, adapters=adapters)


@pytest.fixture(scope="module")
def server(llm):
    from support.serving import serving

    with serving(llm) as running:
        yield running


@pytest.fixture
def client(server):
    return server.client
