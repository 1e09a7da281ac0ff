import shutil
from pathlib import Path

import pytest

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/surface.jsonl"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request, tmp_path, monkeypatch):
    """A copy of what a release stored, as the working folder."""
    folder = shutil.copytree(request.param, tmp_path / request.param.name)
    monkeypatch.chdir(folder)
    return folder
