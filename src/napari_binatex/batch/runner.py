"""Runs a task on every image of a directory, resumably and without losing earlier results.

A run keeps the rows of an earlier run if the settings, the content of the input files and the
output files are unchanged. If it has to recompute other rows of the existing table, it writes to a
hidden draft, which replaces the table once all of those images have succeeded. Their output files
are drafts until then too, so that the table and the files are always of the same run.
"""

import shutil
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from hashlib import blake2b
from importlib.metadata import version
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, NamedTuple
from zlib import crc32

import pandas as pd

from ..core.parallel import map_parallel
from ..core.progress import Cancelled, progress_range, report_progress, report_skipped
from ..io.file_access import PathLike
from ..io.images.formats import is_image_file
from ..io.output import (
    OutputConflictError,
    compute_digest,
    find_conflict,
    format_provenance,
    get_sibling_path,
    hash_text,
    lock_output,
    open_output,
    reserve_output,
)
from .executors import map_images
from .pairing import Entry, Listing, SkippedPath, is_segmentation_output
from .resumable_table import Record, Rows, StoredTable, TableWriter, delete_table

# Applies a function to each usable image, and yields the results in order.
type ImageMapper = Callable[[Callable[[Entry], Any]], Generator[Any]]

PROBABILITIES_SUFFIX = "_probabilities.tif"
_READ_BLOCK_BYTES = 1 << 20
_MAX_LISTED_NAMES = 5


class Task(ABC):
    """The work of a job on each image. It is pickled for the workers of a cluster."""

    job: str
    # Columns that the table has even if every image fails.
    columns: Sequence[str] = ()
    # The fraction of the progress bar that `compute_shared_state` takes.
    shared_state_fraction = 0.0
    overwrite = False
    # Set by the runner: the digests that its journal has for this task's output files.
    known_digests: Mapping[Path, str] = {}
    # Set by the runner while output files are written as drafts.
    draft_directory: Path | None = None

    @abstractmethod
    def format_settings(self) -> str:
        """Return a text with everything besides the files that the rows depend on."""

    @property
    def settings(self) -> str:
        """What must be equal for a later run to reuse this run's rows."""
        return f"{self.job} {version('napari-binatex')} {self.format_settings()}"

    @abstractmethod
    def compute_rows(self, entry: Entry) -> Rows:
        """Process one image."""

    def select_entries(self, entries: list[Entry]) -> list[Entry]:
        """Return the entries to process. It is called before any other use of them."""
        # The results of `segment_folder` may lie among the images, but are not inputs.
        return [
            entry
            for entry in entries
            if not (
                entry.name.endswith(PROBABILITIES_SUFFIX) and is_segmentation_output(entry.files[0])
            )
        ]

    def compute_shared_state(self, map_entries: ImageMapper, cached_state: Any) -> Any:
        """Compute and return what all images share, as JSON data, unless it is `cached_state`."""
        return None

    def get_output_paths(self, entry: Entry) -> list[Path]:
        """Return the files that `compute_rows` writes."""
        return []

    @contextmanager
    def open_output_file(self, path: Path, entry: Entry) -> Iterator[BinaryIO]:
        """Yield the file for `path`, which is one of the `get_output_paths` of `entry`."""
        target = _get_draft_path(self.draft_directory, path)
        target.parent.mkdir(parents=True, exist_ok=True)
        overwrite = self.overwrite or target != path
        known_digest = self.known_digests.get(path)
        with (
            reserve_output(
                target, self.job, entry.files, overwrite=overwrite, known_digest=known_digest
            ),
            open_output(target) as file,
        ):
            yield file

    def get_table_path(self, output: PathLike) -> Path:
        """Return the resolved path of the table for the argument `output`."""
        return Path(output).resolve()

    def create_output_directory(self) -> None:
        """Create the directory for the output files, if there are any."""
        return

    def read_table(self, table: TableWriter) -> pd.DataFrame:
        """Return the finished table."""
        return table.read()


@dataclass(frozen=True)
class RunSummary:
    """The result of a run. The counts are of images."""

    table: TableWriter
    total_count: int
    resumed_count: int  # Finished by an earlier run.
    failed_count: int
    skipped: list[SkippedPath]
    entries: list[Entry]

    def __str__(self) -> str:
        text = f"Finished {self.total_count - self.failed_count:,} of {self.total_count:,} images"
        if self.resumed_count:
            text += f" ({self.resumed_count:,} in an earlier run)"
        if empty_count := self.table.count_images_without_objects():
            text += f", {empty_count:,} without objects"
        text += f". The table is {self.table.path}."
        if names := self.table.list_unfamiliar_images():
            text += (
                f" {len(names):,} unfamiliar (unlike the training images), so check their results: "
                f"{format_names(names)}."
            )
        if self.failed_count:
            text += f" {self.failed_count:,} failed: see its column 'error'."
        if self.skipped:
            text += f" Skipped: {format_names([path.name for path in self.skipped])}."
        return text


class _ImageResult(NamedTuple):
    rows: Rows
    output_digests: Sequence[str] = ()
    error: str | None = None


def run_task(task: Task, listing: Listing, output: PathLike) -> RunSummary:
    """Write each image's rows as they finish, except those that an earlier run has written."""
    table_path = task.get_table_path(output)
    task.create_output_directory()
    if table_path.is_dir() or is_image_file(table_path) or table_path.suffix.lower() == ".binatex":
        raise ValueError(f"Cannot write a table to {table_path}. Choose a file that ends in .csv.")
    with lock_output(table_path):
        return _Run(task, listing, table_path).execute()


class _Run:
    """The state of one run, while it holds the lock of its table."""

    def __init__(self, task: Task, listing: Listing, table_path: Path) -> None:
        self._task = task
        self._root = listing.root
        self._entries = task.select_entries(listing.entries)
        outputs = {table_path, *(path for x in self._entries for path in task.get_output_paths(x))}
        self._skipped = [path for path in listing.skipped if self._root / path.name not in outputs]
        self._existing = StoredTable.load(table_path)
        self._draft = StoredTable.load(get_sibling_path(table_path, "draft"))
        if self._draft.header.get("directory") != str(self._root):
            self._draft = StoredTable(self._draft.path)
        self._draft_directory = get_sibling_path(table_path, "drafts")
        # The images whose rows in the existing table must not be lost.
        self._protected_names = set() if task.overwrite else set(self._existing.records)
        self._fingerprints: dict[str, str | None] = {}
        sizes = (
            sum(file.stat().st_size for path in entry.inputs for file in _list_files(path))
            for entry in self._entries
        )
        self._max_input_bytes = max(sizes, default=0)

    def execute(self) -> RunSummary:
        task, table_path = self._task, self._existing.path
        if self._existing.conflict and not task.overwrite:
            raise OutputConflictError.from_reason(table_path, self._existing.conflict)
        if self._existing.records or self._draft.records:
            # A first run has nothing to compare: it hashes each file just before reading it.
            with progress_range(0.0, 0.0):
                fingerprints = map_parallel(_compute_fingerprint, self._entries)
                for entry, fingerprint in zip(self._entries, fingerprints, strict=True):
                    self._fingerprints[entry.name] = fingerprint
        self._check_same_input()
        self._check_no_rows_lost({x.name: x.problem for x in self._entries if x.problem})
        _report_skipped_paths(self._skipped)

        with progress_range(0.0, task.shared_state_fraction):
            header = self._create_header()
        is_draft_current = _has_same_values(self._draft.header, header, "settings", "shared_state")
        source = self._draft if is_draft_current else self._existing
        is_reusable = _has_same_values(source.header, header, "settings", "shared_state")
        kept_names, pending = self._split_entries(source.records if is_reusable else {})
        self._check_no_rows_lost({x.name: x.problem for x in pending if x.problem})

        uses_draft = any(entry.name in self._protected_names for entry in pending)
        path = self._draft.path if uses_draft else table_path
        table = TableWriter(path, header, task.columns, source, kept_names, task.overwrite)
        task.draft_directory = self._draft_directory if uses_draft else None
        if not uses_draft:
            self._commit_drafts(table.records)
        with closing(table):
            errors = self._process_entries(pending, table)
            if uses_draft and len(errors) == len(self._entries):  # It has nothing to resume.
                table.close()
                delete_table(path)
            self._check_no_rows_lost(errors)
            self._commit_drafts(table.records)
            table.finish(table_path, [entry.name for entry in self._entries])
        delete_table(self._draft.path)
        return RunSummary(
            table, len(self._entries), len(kept_names), len(errors), self._skipped, self._entries
        )

    def _commit_drafts(self, records: Mapping[str, Record]) -> None:
        """Replace each output file by its draft, if `records` has that; delete all drafts."""
        task = self._task
        task.draft_directory = None
        if not self._draft_directory.exists():
            return
        drafts = [
            (entry, path, draft)
            for entry in self._entries
            if (record := records.get(entry.name))
            for path, digest in zip(
                task.get_output_paths(entry), record.output_digests, strict=False
            )
            if _has_digest(draft := _get_draft_path(self._draft_directory, path), digest)
        ]
        # A file that was edited since the run began must stop it before any file is replaced.
        conflicts = {entry.name: _find_output_conflict(task, entry, ()) for entry, *_ in drafts}
        self._check_no_rows_lost({name: text for name, text in conflicts.items() if text})
        for entry, path, draft in drafts:
            with draft.open("rb") as source, task.open_output_file(path, entry) as file:
                shutil.copyfileobj(source, file)
        shutil.rmtree(self._draft_directory)

    def _check_same_input(self) -> None:
        """Raise FileExistsError if the existing table has results of another job or input."""
        if not self._protected_names:
            return
        header, records = self._existing.header, self._existing.records
        names = {entry.name for entry in self._entries}
        inputs = {path for entry in self._entries for path in entry.inputs}
        # Rows of deleted files are dropped, but not those of files that a pattern now excludes.
        excluded = [
            name
            for name in records
            if name not in names
            and self._root / name not in inputs
            and (self._root / name).exists()
        ]
        if "job" in header:
            is_same_job = header["job"] == self._task.job
            # A directory that was moved is recognised by its content.
            is_same_directory = header["directory"] == str(self._root) or all(
                record.fingerprint == self._fingerprints.get(name)
                for name, record in records.items()
            )
        else:  # The settings start with "Measuring", "Classifying" or "Segmenting".
            is_same_job = header["settings"].lower().startswith(self._task.job[:-1])
            is_same_directory = any(_matches_path_hash(x, records) for x in self._entries)

        if not is_same_job:
            reason = f"it is the result of another job than {self._task.job}"
        elif not is_same_directory:
            reason = f"it is the result of another input ({header.get('directory', 'unknown')})"
        elif excluded or names.isdisjoint(records):
            reason = f"this run does not include {format_names(excluded or list(records))}"
        else:
            return
        raise OutputConflictError.from_reason(self._existing.path, reason)

    def _check_no_rows_lost(self, errors: Mapping[str, str]) -> None:
        """Raise FileExistsError if an image with results in the existing table has an error."""
        if names := [name for name in errors if name in self._protected_names]:
            raise OutputConflictError.from_reason(
                self._existing.path,
                f"it has results for {format_names(names)}, which this run cannot process "
                f"({names[0]}: {errors[names[0]]})",
            )

    def _map_entries[T](self, entries: list[Entry], function: Callable[[Entry], T]) -> Generator[T]:
        """Yield `function(entry)` in order, and store each missing fingerprint on the way."""
        items = [(entry, self._fingerprints.get(entry.name)) for entry in entries]
        results = map_images(
            partial(_call_with_fingerprint, function), items, self._max_input_bytes
        )
        with closing(results):
            for entry, (fingerprint, result) in zip(entries, results, strict=True):
                self._fingerprints[entry.name] = fingerprint
                yield result

    def _create_header(self) -> dict[str, Any]:
        """Compute what all images share, such as their grey range; return the journal's header."""
        usable = [entry for entry in self._entries if not entry.problem]

        def hash_inputs() -> str:
            return compute_short_hash(
                repr([(x.name, self._fingerprints.get(x.name)) for x in usable])
            )

        header: dict[str, Any] = {
            "job": self._task.job,
            "directory": str(self._root),
            "settings": self._task.settings,
            "inputs": hash_inputs(),
        }
        cached_states = (
            stored.header.get("shared_state")
            for stored in (self._draft, self._existing)
            if _has_same_values(stored.header, header, "settings", "inputs")
        )
        header["shared_state"] = self._task.compute_shared_state(
            partial(self._map_entries, usable), next(cached_states, None)
        )
        return header | {"inputs": hash_inputs()}

    def _split_entries(self, records: Mapping[str, Record]) -> tuple[list[str], list[Entry]]:
        """Return the names whose `records` are current, and the entries to process.

        An entry whose output files must not be replaced gets a `problem`.
        """
        task = self._task
        task.known_digests = {
            path: output_digest
            for stored in (self._draft, self._existing)
            for entry in self._entries
            if (record := stored.records.get(entry.name))
            for path, output_digest in zip(
                task.get_output_paths(entry), record.output_digests, strict=False
            )
        }
        input_paths = {path.resolve() for entry in self._entries for path in entry.inputs}
        kept_names, pending = [], []
        for entry in self._entries:
            report_progress(task.shared_state_fraction)
            record = records.get(entry.name)
            is_current = record and record.fingerprint == self._fingerprints.get(entry.name)
            if entry.problem:
                pending.append(entry)
            elif record and is_current and self._has_intact_outputs(entry, record):
                kept_names.append(entry.name)
            elif (conflict := _find_output_conflict(task, entry, input_paths)) and is_current:
                report_skipped(f"{entry.name} keeps its rows from the earlier run. {conflict}")
                kept_names.append(entry.name)
            else:
                pending.append(replace(entry, problem=conflict))
        return kept_names, pending

    def _has_intact_outputs(self, entry: Entry, record: Record) -> bool:
        """Return whether each output file of `entry`, or its draft, is the one in `record`."""
        paths = self._task.get_output_paths(entry)
        return len(paths) == len(record.output_digests) and all(
            _has_digest(_get_draft_path(self._draft_directory, path), digest)
            or _has_digest(path, digest)
            for path, digest in zip(paths, record.output_digests, strict=True)
        )

    def _process_entries(self, entries: list[Entry], table: TableWriter) -> dict[str, str]:
        """Append the rows of `entries` to `table`, and return the error of each failed image."""
        errors = {}
        start = self._task.shared_state_fraction
        results = self._map_entries(entries, partial(_process_entry, self._task))
        with progress_range(start, 1 - start), closing(results):
            for entry, result in zip(entries, results, strict=True):
                fingerprint = self._fingerprints[entry.name] if result.error is None else None
                table.append(entry.name, result.rows, fingerprint, result.output_digests)
                if result.error is not None:
                    errors[entry.name] = result.error
                    report_skipped(f"{entry.name} was skipped. {result.error}")
        return errors


def _process_entry(task: Task, entry: Entry) -> _ImageResult:
    """Process one image, on any thread or worker. An exception becomes an error row."""
    message = entry.problem
    if message is None:
        try:
            rows = task.compute_rows(entry)
            digests = [
                compute_digest(_get_draft_path(task.draft_directory, path))
                for path in task.get_output_paths(entry)
            ]
        except Cancelled:
            raise
        except Exception as error:  # No failure of one image stops the others.
            is_expected = isinstance(error, ValueError | TypeError | OSError)
            message = str(error) if is_expected else f"{type(error).__name__}: {error}"
            message = " ".join(message.split())
        else:
            rows = rows.append_note(entry.note) if entry.note else rows
            return _ImageResult(_prepend_cells(rows, entry), digests)
    return _ImageResult(_prepend_cells(Rows(["error"], [[message]]), entry), error=message)


def _prepend_cells(rows: Rows, entry: Entry) -> Rows:
    """Copy the entry's cells from a CSV of paths into each of `rows`."""
    cells = [[*entry.cells.values(), *row] for row in rows.cells]
    return rows._replace(columns=[*entry.cells, *rows.columns], cells=cells)


def _has_same_values(first: Mapping[str, Any], second: Mapping[str, Any], *keys: str) -> bool:
    return all(first.get(key) == second.get(key) for key in keys)


def _get_draft_path(draft_directory: Path | None, path: Path) -> Path:
    """Return the path of the draft of an output file; without `draft_directory`, its own."""
    return path if draft_directory is None else draft_directory / hash_text(str(path))


def _has_digest(path: Path, digest: str) -> bool:
    return path.is_file() and compute_digest(path) == digest


def _find_output_conflict(task: Task, entry: Entry, input_paths: Collection[Path]) -> str | None:
    """Return why an output file of `entry` must not be replaced, or None if all may be."""
    for path in task.get_output_paths(entry):
        target = path.resolve()
        if target in input_paths:
            return f"{path} exists and is an input, which is never replaced. Choose another output."
        provenance = format_provenance(task.job, entry.files)
        known_digest = task.known_digests.get(path)
        if not task.overwrite and (reason := find_conflict(target, provenance, known_digest)):
            return str(OutputConflictError.from_reason(path, reason))
    return None


def _report_skipped_paths(skipped: Iterable[SkippedPath]) -> None:
    """Warn once for each directory and reason, about the paths that may be images."""
    groups = defaultdict(list)
    for path in skipped:
        if path.is_unexpected:
            groups[PurePosixPath(path.name).parent, path.reason].append(path.name)
    for (_, reason), names in groups.items():
        report_skipped(f"Skipped {format_names(names)}: {reason}.")


def format_names(names: Sequence[str]) -> str:
    """Join the first few `names`, and count the rest."""
    text = ", ".join(names[:_MAX_LISTED_NAMES])
    omitted_count = len(names) - _MAX_LISTED_NAMES
    return f"{text} and {omitted_count:,} more" if omitted_count > 0 else text


def compute_short_hash(text: str) -> str:
    """Return a 16-digit hexadecimal hash of `text`."""
    return blake2b(text.encode(errors="backslashreplace"), digest_size=8).hexdigest()


def _list_files(path: Path) -> list[Path]:
    """Return `path` if it is a regular file, or the files below it if it is a zarr store."""
    return list(filter(Path.is_file, sorted(path.rglob("*")) if path.is_dir() else [path]))


def _call_with_fingerprint[T](
    function: Callable[[Entry], T], item: tuple[Entry, str | None]
) -> tuple[str | None, T]:
    entry, fingerprint = item
    # In this order, a file that changes in between is processed again by the next run.
    return fingerprint or _compute_fingerprint(entry), function(entry)


def _compute_fingerprint(entry: Entry) -> str | None:
    """Return a hash of the content of the input files, or None if one is unreadable.

    It uses CRC-32, which detects changes at several times the speed of a cryptographic hash.
    """
    checksums = []
    try:
        for path in entry.inputs:
            for file_path in _list_files(path):
                checksum = 0
                with file_path.open("rb", buffering=0) as file:
                    while block := file.read(_READ_BLOCK_BYTES):
                        report_progress(0.0)
                        checksum = crc32(block, checksum)
                    name = file_path.relative_to(path.parent).as_posix()
                    checksums.append((name, file.tell(), checksum))
    except OSError:  # Reading the image reports the cause.
        return None
    return compute_short_hash(repr((checksums, entry.note, *entry.cells.items())))


def _matches_path_hash(entry: Entry, records: Mapping[str, Record]) -> bool:
    """Return whether a journal without "directory" has a record of these same input files.

    Its fingerprints start with a hash of their absolute paths and status.
    """
    statuses = [(str(file), file.stat()) for path in entry.inputs for file in _list_files(path)]
    fields = [(name, x.st_size, x.st_mtime_ns, x.st_mode) for name, x in statuses]
    record = records.get(entry.name)
    return record is not None and str(record.fingerprint).startswith(
        compute_short_hash(repr(fields))
    )
