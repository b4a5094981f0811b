"""The one writer of output files and directory stores.

A write locks its target, stages the content beside it, checks that an existing target may be
replaced, and renames. A target may be replaced if it is empty, or if its content digest and
provenance (the job and its inputs) equal those recorded when it was written.

The records are in the user's state directory, so that an output directory holds only outputs;
if that directory is not writable, they are hidden files beside their targets.
A target without a record is treated as the user's own file.
"""

import hashlib
import io
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from platformdirs import user_state_path

from .file_access import PathLike

_WRITE_PERMISSION_BITS = 0o222
UNKNOWN_FILE = "binatex has no record of writing it"
EDITED_FILE = "it was edited after binatex wrote it"


class OutputConflictError(FileExistsError):
    """An existing target was not replaced, and `overwrite=True` would replace it."""

    def __init__(self, description: str) -> None:
        super().__init__(description)
        self.description = description

    @classmethod
    def from_reason(cls, target: Path, reason: str) -> OutputConflictError:
        return cls(f"{target} exists and was not replaced: {reason}.")

    def __str__(self) -> str:
        return (
            f"{self.description} Choose another name, or replace it with overwrite=True "
            f"(--overwrite on the command line)."
        )


@dataclass(frozen=True)
class _Reservation:
    """A locked target, and the conditions for replacing it."""

    target: Path
    provenance: str
    overwrite: bool
    known_digest: str | None = None

    def check_replaceable(self) -> None:
        """Raise FileExistsError if replacing the target would lose data."""
        if self.overwrite:
            return
        if reason := find_conflict(self.target, self.provenance, self.known_digest):
            raise OutputConflictError.from_reason(self.target, reason)

    def commit(self, staged: Path) -> None:
        """Rename `staged` to the target, and record its digest."""
        digest = compute_digest(staged)
        try:
            self.check_replaceable()
        except FileExistsError:
            if compute_digest(self.target) == digest:
                return  # The target already has this content.
            raise
        _record_output(self.target, self.provenance, digest)
        replace_path(staged, self.target)


_reservations: ContextVar[tuple[_Reservation, ...]] = ContextVar("reservations", default=())


@contextmanager
def open_output(path: PathLike, *, overwrite: bool = False) -> Iterator[BinaryIO]:
    """Yield a binary file whose content replaces `path` when the block ends without an error.

    Raises FileExistsError if `path` holds other content that is not an unedited output of an
    earlier call, unless `overwrite` is true.
    """
    with (
        _acquire_reservation(path, "", overwrite) as reservation,
        open_staged_file(reservation.target) as (file, staged),
    ):
        yield file
        sync_and_close(file)
        reservation.commit(staged)


@contextmanager
def open_output_directory(path: PathLike, *, overwrite: bool = False) -> Iterator[Path]:
    """Yield an empty directory that replaces the store at `path`; see `open_output`.

    With `overwrite`, everything below `path` is deleted, so the caller checks that it is a store.
    """
    with _acquire_reservation(path, "", overwrite) as reservation:
        target = reservation.target
        if target.exists() and not target.is_dir():
            raise FileExistsError(f"Cannot write {target}: it is a file. Choose another name.")
        reservation.check_replaceable()
        staged = get_sibling_path(target, "tmp")
        shutil.rmtree(staged, ignore_errors=True)  # Left by a killed process.
        try:
            with _wrap_write_errors(target):
                staged.mkdir()
                yield staged
                reservation.commit(staged)
        finally:
            shutil.rmtree(staged, ignore_errors=True)


@contextmanager
def reserve_output(
    path: PathLike,
    job: str,
    inputs: Iterable[PathLike],
    *,
    overwrite: bool = False,
    known_digest: str | None = None,
) -> Iterator[None]:
    """Lock and check `path` before a long job that computes it from the files `inputs`.

    Writes to `path` inside the block, on this thread, use this lock and `overwrite`. They replace
    only the unedited output of the same `job` on the same `inputs`, and never one of `inputs`.
    `known_digest` is the digest of such an output, from a record that the caller keeps.
    """
    input_paths = [Path(input_path).resolve() for input_path in inputs]
    check_not_input(path, input_paths)
    provenance = format_provenance(job, input_paths)
    target = Path(path).resolve()
    # An input directory is a stack of slices or a store, whose files are inputs too.
    if not set(target.parents).isdisjoint(input_paths) and find_conflict(target, provenance):
        raise ValueError(
            f"{path} is part of an input, which is never replaced. Choose another name."
        )
    with _acquire_reservation(path, provenance, overwrite, known_digest) as reservation:
        reservation.check_replaceable()
        with _reservations.set((*_reservations.get(), reservation)):
            yield


@contextmanager
def _acquire_reservation(
    path: PathLike, provenance: str, overwrite: bool, known_digest: str | None = None
) -> Iterator[_Reservation]:
    """Yield the enclosing reservation of `path`, or else lock `path` for a new one."""
    target = Path(path).resolve()
    for reservation in _reservations.get():
        if reservation.target == target:
            yield reservation
            return
    with lock_output(target):
        yield _Reservation(target, provenance, overwrite, known_digest)


@contextmanager
def lock_output(target: Path) -> Iterator[None]:
    """Hold the lock of the resolved path `target`; raise BlockingIOError if another run has it."""
    import filelock  # Slow to import.

    check_writable(target)
    lock_path = get_sibling_path(target, "lock")
    with ExitStack() as stack:
        with _wrap_write_errors(target):
            try:
                stack.enter_context(filelock.FileLock(lock_path, blocking=False))
            except filelock.Timeout:
                raise BlockingIOError(
                    f"Cannot write {target}: another run is writing it. "
                    f"Wait for that run to end, or choose another name."
                ) from None
        try:
            yield
        finally:
            # Unlinked while held: filelock rejects a lock on an unlinked file. Windows refuses
            # this, and there filelock removes the file on release.
            with suppress(OSError):
                lock_path.unlink()


def check_writable(path: PathLike) -> None:
    """Raise OSError if the directory of `path` is missing, or if it or `path` is read-only."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(
            f"Cannot write {target.name}: there is no directory {target.parent}."
        )
    # A rename would replace a read-only file without an error.
    for existing in filter(Path.exists, (target, target.parent)):
        is_protected = existing.is_file() and not existing.stat().st_mode & _WRITE_PERMISSION_BITS
        if is_protected or not os.access(existing, os.W_OK):
            raise PermissionError(
                f"Cannot write {target.name}: {existing} is read-only. Save it somewhere else."
            )


def check_not_input(path: PathLike, inputs: Iterable[Path]) -> None:
    """Raise ValueError if `path` is one of `inputs`, a link to one, or a directory above one."""
    target = Path(path).resolve()
    if target.exists() and any(
        input_path.exists()
        and (target.samefile(input_path) or target in input_path.resolve().parents)
        for input_path in inputs
    ):
        raise ValueError(f"{path} is an input, which is never replaced. Choose another name.")


def format_provenance(job: str, inputs: Iterable[Path]) -> str:
    """Return the text that identifies `job` on the files `inputs`."""
    return " ".join([job, *(str(input_path.resolve()) for input_path in inputs)])


def find_conflict(target: Path, provenance: str, known_digest: str | None = None) -> str | None:
    """Return why a job with `provenance` must not replace `target`, or None if it may."""
    if is_empty(target):
        return None
    records = _read_records(target)
    if not records and known_digest is None:
        return UNKNOWN_FILE
    digest = compute_digest(target)
    if digest == known_digest or records.get(digest) == provenance:
        return None
    if digest not in records:
        return EDITED_FILE
    return f"it is the result of another job or input ({records[digest] or 'a save call'})"


def _read_records(target: Path) -> dict[str, str]:
    """Return the provenance, by digest, of the last two contents that were written to `target`."""
    records: dict[str, str] = {}
    for record_path in _iterate_record_paths(target):
        with suppress(OSError, ValueError, TypeError):
            records |= dict(json.loads(record_path.read_bytes()))
    return records


def _record_output(target: Path, provenance: str, digest: str) -> None:
    """Record that a job with `provenance` is about to write content with `digest` to `target`."""
    # The previous record is kept, since the process may be killed before the rename.
    previous = [item for item in _read_records(target).items() if item[0] != digest][-1:]
    # Without a record the output is still valid, and a later write is refused.
    for record_path in _iterate_record_paths(target):
        with suppress(OSError):
            record_path.parent.mkdir(parents=True, exist_ok=True)
            record_path.write_text(json.dumps([*previous, (digest, provenance)]))
            return


def is_empty(path: Path) -> bool:
    """Return whether `path` is missing, a file of 0 bytes or a directory without entries."""
    if path.is_dir():
        return not any(path.iterdir())
    return not path.exists() or path.stat().st_size == 0


def compute_digest(path: Path) -> str:
    """Return the SHA-256 of a file, or of the names and contents of a directory's files.

    A symbolic link within a directory counts as a file whose content is the path that it holds.
    """
    if path.is_dir():
        entries = [
            (
                file.relative_to(path).as_posix(),
                os.readlink(file) if file.is_symlink() else compute_digest(file),
            )
            for file in sorted(path.rglob("*"))
            if file.is_symlink() or file.is_file()
        ]
        return hashlib.sha256(json.dumps(entries).encode()).hexdigest()
    with path.open("rb", buffering=0) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class _FileWithoutDescriptor(io.BufferedRandom):
    """Hides `fileno`: given a descriptor, Pillow writes to it directly and ignores a full disk."""

    def fileno(self) -> int:
        raise io.UnsupportedOperation("fileno")


@contextmanager
def open_staged_file(target: Path) -> Iterator[tuple[io.BufferedRandom, Path]]:
    """Yield a temporary file beside the locked `target`, and its path. It is deleted on exit."""
    if target.exists() and not target.is_file():
        raise IsADirectoryError(f"Cannot write {target}: it is not a file. Choose another name.")
    staged = get_sibling_path(target, "tmp")
    with _wrap_write_errors(target):
        staged.unlink(missing_ok=True)  # Left by a killed process.
        try:
            with _FileWithoutDescriptor(io.FileIO(str(staged), "x+")) as file:
                yield file, staged
        finally:
            staged.unlink(missing_ok=True)


def sync_and_close(file: io.BufferedRandom) -> None:
    """Close a staged file once its content is on disk."""
    if not file.closed:
        file.flush()
        os.fsync(file.raw.fileno())
        file.close()


def replace_path(staged: Path, target: Path) -> None:
    """Rename the file or directory `staged` to `target`, keeping the permissions of `target`."""
    if target.exists():
        shutil.copymode(target, staged)
    if not target.is_dir():
        staged.replace(target)
        return
    # A rename cannot replace a directory that has entries.
    previous = get_sibling_path(target, "old")
    shutil.rmtree(previous, ignore_errors=True)
    target.rename(previous)
    try:
        staged.rename(target)
    except BaseException:
        previous.rename(target)
        raise
    shutil.rmtree(previous, ignore_errors=True)


@contextmanager
def _wrap_write_errors(target: Path) -> Iterator[None]:
    """Name `target` in an OSError, whose own message names a temporary file or none."""
    try:
        yield
    except OSError as error:
        if str(error).startswith((f"{target} ", f"Cannot write {target}")):
            raise
        wrapped = type(error)(
            f"Cannot write {target}: {error.strerror or error}. Nothing was changed there."
        )
        wrapped.errno = error.errno
        raise wrapped from error


def hash_text(text: str) -> str:
    """Return a 32-digit hexadecimal hash of `text`."""
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:32]


def get_sibling_path(target: Path, suffix: str) -> Path:
    """Return a hidden path beside `target`, of a length that does not depend on its name."""
    return target.with_name(f".binatex-{hash_text(os.path.normcase(target.name))}.{suffix}")


def _iterate_record_paths(target: Path) -> Iterator[Path]:
    """Yield the locations of the record of `target`, in order of preference."""
    with suppress(RuntimeError):  # The user has no home directory, as in some containers.
        directory = user_state_path("napari-binatex", appauthor=False) / "outputs"
        yield directory / hash_text(os.path.normcase(target))
    yield get_sibling_path(target, "record")
