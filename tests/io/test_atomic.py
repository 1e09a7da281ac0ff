"""A write happens wholly or not at all."""

import errno
import os
import resource
import stat
from contextlib import contextmanager
from pathlib import Path

import pytest

from budwood.errors import OverwriteError, WriteError
from budwood.io import atomic


def contents(folder):
    return {str(item.relative_to(folder)): item.read_text() for item in folder.rglob("*") if item.is_file()}


@contextmanager
def file_size_limit(nbytes):
    previous = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, previous[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous)


def test_the_old_file_stays_until_the_new_one_is_whole(tmp_path):
    path = tmp_path / "new folder" / ("é" * 127)
    atomic.write_text(path, "old")
    with atomic.atomic_file(path) as file:
        file.write(b"new")
        file.flush()
        assert path.read_text() == "old"
    assert contents(path.parent) == {path.name: "new"}


@pytest.mark.parametrize("error", [KeyboardInterrupt(), FileNotFoundError(errno.ENOENT, "an input")])
def test_the_callers_failure_passes_through_and_leaves_nothing(tmp_path, error):
    atomic.write_text(tmp_path / "file", "old")
    with pytest.raises(type(error)), atomic.atomic_file(tmp_path / "file"):
        raise error
    with pytest.raises(type(error)), atomic.atomic_folder(tmp_path / "folder"):
        raise error
    assert [item.name for item in tmp_path.iterdir()] == ["file"]
    assert contents(tmp_path) == {"file": "old"}


@pytest.mark.parametrize("nbytes", [200, 1 << 20], ids=["when flushed", "when written"])
def test_running_out_of_room(tmp_path, nbytes):
    atomic.write_text(tmp_path / "file", "old")
    with pytest.raises(WriteError, match=r"cannot write .*file: it is larger"), file_size_limit(100):
        atomic.write_bytes(tmp_path / "file", bytes(nbytes))
    assert contents(tmp_path) == {"file": "old"}


def test_a_full_disk_that_shows_only_at_fsync(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(WriteError, match="the disk is full") as caught:
        atomic.write_text(tmp_path / "file", "text")
    assert caught.value.errno == errno.ENOSPC
    assert contents(tmp_path) == {}


def test_permissions_follow_the_umask_and_then_the_old_file(tmp_path):
    path, previous = tmp_path / "file", os.umask(0o027)
    try:
        atomic.write_text(path, "")
    finally:
        os.umask(previous)
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    path.chmod(0o600)
    atomic.write_text(path, "")
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_a_read_only_file_is_kept(tmp_path, monkeypatch):
    atomic.write_text(tmp_path / "file", "old")
    monkeypatch.setattr(os, "access", lambda *_: False)  # no mode stops root
    with pytest.raises(WriteError, match="read-only"):
        atomic.write_text(tmp_path / "file", "new")


def test_links_and_pipes_are_written_through(tmp_path):
    (tmp_path / "link").symlink_to("file")
    atomic.write_json(tmp_path / "link", ["é"])
    assert (tmp_path / "file").read_text(encoding="utf-8") == '[\n  "é"\n]\n'
    os.mkfifo(tmp_path / "pipe")
    reader = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    atomic.write_text(tmp_path / "pipe", "through")
    assert os.read(reader, 99) == b"through"
    os.close(reader)


def test_places_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(WriteError, match="it is a folder"):
        atomic.write_text(tmp_path, "")
    with pytest.raises(WriteError, match="a part of that path is a file"):
        atomic.write_text(tmp_path / "file" / "inner", "")
    with pytest.raises(OverwriteError, match="is a file"), atomic.atomic_folder(tmp_path / "file"):
        pass


@pytest.mark.parametrize("working_folder", [False, True])
def test_a_folder_is_replaced_only_on_request(tmp_path, monkeypatch, working_folder):
    out = tmp_path / "out"
    out.mkdir()
    monkeypatch.chdir(out if working_folder else tmp_path)
    with atomic.atomic_folder(out) as folder:
        (folder / "a").write_text("1")
        assert not (out / "a").exists()
    with pytest.raises(OverwriteError, match="not empty"), atomic.atomic_folder(out):
        pass
    with atomic.atomic_folder(out, overwrite=True) as folder:
        atomic.copy_file(out / "a", folder / "b")
    assert contents(tmp_path) == {"out/b": "1"}
    assert Path.cwd().exists()


def test_a_failed_replacement_restores_the_old_folder(tmp_path, monkeypatch):
    atomic.write_text(tmp_path / "out" / "a", "old")
    rename = Path.rename

    def interrupted(source, target):
        if source.suffix == ".tmp":
            raise KeyboardInterrupt
        return rename(source, target)

    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt), atomic.atomic_folder(tmp_path / "out", overwrite=True):
        pass
    assert contents(tmp_path) == {"out/a": "old"}


def test_only_our_own_temporaries_are_removed(tmp_path):
    (tmp_path / ".notes.tmp").write_text("mine")
    abandoned = atomic.atomic_folder(tmp_path / "folder")
    (abandoned.__enter__() / "half").touch()
    (tmp_path / ".file.0123456789ab.tmp").touch()
    atomic.remove_temporaries(tmp_path)
    assert [item.name for item in tmp_path.iterdir()] == [".notes.tmp"]


def test_an_input_is_protected_under_any_name(tmp_path):
    source = tmp_path / "folder" / "input"
    atomic.write_text(source, "")
    (tmp_path / "soft").symlink_to(source)
    (tmp_path / "hard").hardlink_to(source)
    for output in (source, tmp_path / "soft", tmp_path / "hard", source.parent):
        with pytest.raises(OverwriteError, match="would overwrite the input"):
            atomic.protect_inputs(output, [source])
    atomic.protect_inputs(source.with_name("output"), [source])
