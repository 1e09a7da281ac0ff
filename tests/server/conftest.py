import pytest

from budwood.generation import LLM, GenerateConfig
from support.replies import THINKING_TEMPLATE, Script, make_chat_model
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


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    """A server whose model can think, and says `scripted.script.reply` as far as the grammars let it."""
    from support.serving import serving

    folder = make_chat_model(tmp_path_factory.mktemp("scripted"), template=THINKING_TEMPLATE)
    llm = LLM(folder, reply_format="hermes")
    script = Script(llm.tokenizer)
    with serving(llm, defaults=GenerateConfig(logits_processors=[script])) as running:
        running.script = script
        yield running
