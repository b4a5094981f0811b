"""The output writer replaces only its own unedited files."""

import errno
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from napari_binatex.io import output
from napari_binatex.io.output import open_output, open_output_directory, reserve_output


def write_file(path, content, **options):
    with open_output(path, **options) as file:
        file.write(content)


def write_store(path, content, **options):
    with open_output_directory(path, **options) as directory:
        (directory / "chunk").write_bytes(content)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "result.bin"


def test_own_output_is_replaced_without_leaving_other_files(path):
    path.touch()
    write_file(path, b"first")
    write_file(path, b"second")
    assert path.read_bytes() == b"second"
    assert list(path.parent.iterdir()) == [path]


def test_foreign_file_is_replaced_only_with_overwrite(path):
    path.write_bytes(b"foreign")
    write_file(path, b"foreign")  # Equal content is no conflict, and does not transfer ownership.
    with pytest.raises(FileExistsError, match=r"result\.bin.*no record.*overwrite=True.*--overw"):
        write_file(path, b"new")
    assert path.read_bytes() == b"foreign"
    assert list(path.parent.iterdir()) == [path]
    write_file(path, b"new", overwrite=True)
    assert path.read_bytes() == b"new"


def test_edit_with_equal_size_and_mtime_is_detected(path):
    write_file(path, b"first")
    status = path.stat()
    path.write_bytes(b"FIRST")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(FileExistsError, match="edited"):
        write_file(path, b"second")


@pytest.mark.parametrize("has_home", [True, False])
def test_output_is_recognised_without_writable_home(path, tmp_path, monkeypatch, has_home):
    def get_state_path(*_, **__):
        if not has_home:
            raise RuntimeError("could not determine the home directory")
        return tmp_path / "state"

    (tmp_path / "state").touch()
    monkeypatch.setattr(output, "user_state_path", get_state_path)
    write_file(path, b"first")
    write_file(path, b"second")
    assert path.read_bytes() == b"second"
    path.write_bytes(b"edited")
    with pytest.raises(FileExistsError, match="was edited"):
        write_file(path, b"third")


def test_link_added_to_store_is_an_edit(path, tmp_path):
    write_store(path, b"first")
    (path / "labels").symlink_to(tmp_path, target_is_directory=True)
    with pytest.raises(FileExistsError, match="was edited"):
        write_store(path, b"second")


def test_file_of_input_directory_is_never_replaced(path, tmp_path):
    for content in (b"first", b"second"):
        with reserve_output(path, "inpaint", [tmp_path]):
            write_file(path, content)
    (tmp_path / "slice_1.tif").write_bytes(b"input")
    with (
        pytest.raises(ValueError, match=r"slice_1\.tif is part of an input"),
        reserve_output(tmp_path / "slice_1.tif", "inpaint", [tmp_path], overwrite=True),
    ):
        pytest.fail("the job started")


def test_reservation_distinguishes_inputs(path, tmp_path):
    for content in (b"first", b"second"):
        with reserve_output(path, "inpaint", [tmp_path / "a.tif"]):
            write_file(path, content)
    with (
        pytest.raises(FileExistsError, match=r"another job or input.*a\.tif"),
        reserve_output(path, "inpaint", [tmp_path / "b.tif"]),
    ):
        pytest.fail("the job started")
    with reserve_output(path, "inpaint", [tmp_path / "b.tif"], overwrite=True):
        write_file(path, b"third")
    assert path.read_bytes() == b"third"


def test_file_created_during_job_survives(path):
    with reserve_output(path, "inpaint", []):
        path.write_bytes(b"foreign")
        with pytest.raises(FileExistsError):
            write_file(path, b"new")
    assert path.read_bytes() == b"foreign"


def test_input_is_never_replaced(path):
    path.write_bytes(b"input")
    with (
        pytest.raises(ValueError, match="is an input"),
        reserve_output(path, "inpaint", [path], overwrite=True),
    ):
        pytest.fail("the job started")


def test_second_writer_is_refused(path):
    with reserve_output(path, "inpaint", []), ThreadPoolExecutor(1) as pool:
        for _ in range(2):  # A refused writer must not remove the lock.
            with pytest.raises(BlockingIOError, match="another run"):
                pool.submit(write_file, path, b"second", overwrite=True).result()
    assert not list(path.parent.iterdir())


def test_full_disk_names_target_and_keeps_old_file(path, monkeypatch):
    def fail_sync(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_file(path, b"first")
    monkeypatch.setattr(os, "fsync", fail_sync)
    with pytest.raises(OSError, match=r"result\.bin: No space") as raised:
        write_file(path, b"second")
    assert raised.value.errno == errno.ENOSPC
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"first"]


def test_read_only_target_is_kept_even_with_overwrite(path):
    write_file(path, b"first")
    path.chmod(0o444)
    with pytest.raises(PermissionError, match=r"result\.bin is read-only"):
        write_file(path, b"second", overwrite=True)


def test_store_with_added_file_is_replaced_only_with_overwrite(path):
    write_store(path, b"first")
    write_store(path, b"second")
    (path / "annotations").write_bytes(b"manual")
    with pytest.raises(FileExistsError, match="edited"):
        write_store(path, b"third")
    assert (path / "chunk").read_bytes() == b"second"
    write_store(path, b"third", overwrite=True)
    assert sorted(path.parent.rglob("*")) == [path, path / "chunk"]
