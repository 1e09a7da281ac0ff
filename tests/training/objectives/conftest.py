import pytest

from support.tiny_models import make_model


@pytest.fixture(scope="session")
def teacher(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("teacher"), seed=7)
