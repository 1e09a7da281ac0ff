import pytest

from budwood.io import open_tensors


@pytest.fixture
def open_bytes(tmp_path):
    """Open a file of the given content, under a name that says nothing of its format."""

    def open_bytes(content, **options):
        path = tmp_path / "file"
        path.unlink(missing_ok=True)  # an earlier mapping must keep its own file
        path.write_bytes(content)
        return open_tensors(path, **options)

    return open_bytes
