import pytest


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    """Each GGUF file that is opened leaves a folder there."""
    monkeypatch.setenv("HF_ASSETS_CACHE", str(tmp_path / "assets"))
