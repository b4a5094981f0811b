"""A CSV table that is written image by image, and from which a later run can resume.

A hidden journal beside the table has lines of JSON: a header with the run's settings, a `Record`
for each image, and a marker once the run is complete. A record is written before its rows, so the
journal accounts for every byte of the table, and any other byte is an edit by the user.
"""

import csv
import io
import json
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple
from zlib import crc32

import numpy as np
import pandas as pd

from ..io import output
from ..io.tables import escape_formula

_COMPLETION_MARKER = "complete"


class Rows(NamedTuple):
    """One image's rows, as lists, which are faster to encode and to pickle than a DataFrame."""

    columns: list[str]
    cells: list[list[Any]]
    has_no_objects: bool = False  # The image has labels, but no object.
    is_unfamiliar: bool = False  # The image is unlike the model's training images.

    @classmethod
    def from_table(cls, table: pd.DataFrame, **constants: Any) -> Rows:
        """Convert `table`, and append a constant column for each of `constants`."""
        constant_cells = list(constants.values())
        cells = [row + constant_cells for row in table.to_numpy(object).tolist()]
        return cls([*table.columns, *constants], cells)

    def drop_column(self, column: str) -> Rows:
        """Return the rows without `column`."""
        index = self.columns.index(column)
        columns = self.columns[:index] + self.columns[index + 1 :]
        cells = [row[:index] + row[index + 1 :] for row in self.cells]
        return self._replace(columns=columns, cells=cells)

    def append_note(self, note: str) -> Rows:
        """Return the rows with `note` appended to their column "note"."""
        if "note" not in self.columns:
            cells = [[*row, note] for row in self.cells]
            return self._replace(columns=[*self.columns, "note"], cells=cells)
        index = self.columns.index("note")
        cells = [[*row[:index], f"{row[index]}; {note}", *row[index + 1 :]] for row in self.cells]
        return self._replace(cells=cells)


class Record(NamedTuple):
    """The journal's entry for one image. It is stored as a list, in the order of the fields."""

    name: str
    fingerprint: str | None  # Of the content of the input files; None if the image failed.
    offset: int  # Of the rows in the table, in bytes.
    size: int
    checksum: int
    row_count: int
    has_no_objects: bool
    output_digests: Sequence[str] = ()  # Of the files that were written for the image.
    is_unfamiliar: bool = False


@dataclass
class StoredTable:
    """A table on disk, checked against its journal."""

    path: Path
    header: dict[str, Any] = field(default_factory=dict)
    # By image name: the records of successful images whose rows are intact.
    records: dict[str, Record] = field(default_factory=dict)
    conflict: str | None = None  # Why replacing the table would lose the user's data.

    @classmethod
    def load(cls, path: Path) -> StoredTable:
        """Read the journal of `path`, and verify the table's checksums. Either may be missing."""
        if output.is_empty(path):
            return cls(path)
        try:
            header, records, is_complete = _read_journal(path)
            header_row = _encode_rows([header["columns"]])
        except OSError, ValueError, TypeError, LookupError:
            return cls(path, conflict=output.UNKNOWN_FILE)
        stored = cls(path, header)
        with path.open("rb") as file:
            if file.read(len(header_row)) != header_row:
                stored.conflict = output.EDITED_FILE
                return stored
            for record in records:
                data = _read_rows(file, record)
                if crc32(data) == record.checksum:
                    if record.fingerprint is not None:
                        stored.records[record.name] = record
                    continue
                is_truncated = len(data) < record.size and data.count(b"\n") < record.row_count
                if is_complete or not is_truncated:
                    stored.conflict = output.EDITED_FILE
            # An interrupted run may end in a partial line.
            remainder = file.readline()
            if remainder and (is_complete or remainder.endswith(b"\n")):
                stored.conflict = output.EDITED_FILE
        return stored


class TableWriter:
    """Appends rows to the table at `path`, which is untouched until `append` or `finish`.

    The table starts with the rows of `kept_names` from `source`. The caller holds the lock.
    """

    def __init__(
        self,
        path: Path,
        header: dict[str, Any],
        columns: Sequence[str],
        source: StoredTable,
        kept_names: Iterable[str],
        overwrite: bool,
    ) -> None:
        self.path = path
        self._header = header
        self._overwrite = overwrite
        self.records = {name: source.records[name] for name in kept_names}
        self._records_path = source.path  # The file that the records' offsets refer to.
        self._columns = source.header["columns"] if self.records else ["file", *columns, "error"]
        self._exit_stack = ExitStack()
        self._files: tuple[BinaryIO, BinaryIO] | None = None  # The journal and the table.

    def append(
        self, name: str, rows: Rows, fingerprint: str | None, output_digests: Sequence[str]
    ) -> None:
        """Append one image's rows, and flush them."""
        row_columns = ["file", *rows.columns]
        if self._files is None or not set(row_columns) <= set(self._columns):
            self._rewrite(_merge_columns(self._columns, row_columns), list(self.records))
        assert self._files is not None
        named_rows = ([name, *row] for row in rows.cells)
        data = _encode_rows(_align_cells(named_rows, row_columns, self._columns))
        record = Record(
            name,
            fingerprint,
            offset=self._files[1].tell(),
            size=len(data),
            checksum=crc32(data),
            row_count=len(rows.cells),
            has_no_objects=rows.has_no_objects,
            output_digests=output_digests,
            is_unfamiliar=rows.is_unfamiliar,
        )
        self._write(_encode_json_line(record), data)
        self.records[name] = record

    def finish(self, path: Path, names: list[str]) -> None:
        """Complete the table at `path`, with the images in the order of `names`."""
        if self._files is None or path != self.path or list(self.records) != names:
            self.path = path
            self._rewrite(self._columns, names)
        else:
            self._check_unedited()
        self._write(_encode_json_line(_COMPLETION_MARKER), b"")

    def count_images_without_objects(self) -> int:
        """Count the images that have no objects, including those of earlier runs."""
        return sum(record.has_no_objects for record in self.records.values())

    def list_unfamiliar_images(self) -> list[str]:
        """Return the names of the unfamiliar images, including those of earlier runs."""
        return [name for name, record in self.records.items() if record.is_unfamiliar]

    def close(self) -> None:
        with suppress(OSError):  # `_write` has reported a full disk.
            self._exit_stack.close()

    def _write(self, journal_data: bytes, table_data: bytes) -> None:
        assert self._files is not None
        try:
            for file, data in zip(self._files, (journal_data, table_data), strict=True):
                file.write(data)
                file.flush()
        except OSError as error:
            raise OSError(
                f"Cannot write {self.path}: {error.strerror}. Run the job again to resume."
            ) from error

    def _check_unedited(self) -> None:
        """Raise FileExistsError if the table was created or edited during this run."""
        if not self._overwrite and (reason := StoredTable.load(self.path).conflict):
            raise output.OutputConflictError.from_reason(self.path, reason)

    def _rewrite(self, columns: list[str], names: list[str]) -> None:
        """Replace the table by one with `columns` and the images `names`, in constant memory."""
        self.close()
        journal_path = _get_journal_path(self.path)
        with output.open_staged_file(self.path) as (table, staged_table):
            table.write(_encode_rows([columns]))
            records = self._copy_rows(table, columns, names) if names else {}
            output.sync_and_close(table)
            self._check_unedited()
            with output.open_staged_file(journal_path) as (journal, staged_journal):
                journal.write(_encode_json_line(self._header | {"columns": columns}))
                journal.writelines(map(_encode_json_line, records.values()))
                output.sync_and_close(journal)
                output.replace_path(staged_table, self.path)
                output.replace_path(staged_journal, journal_path)
        self._columns = columns
        self.records = records
        self._records_path = self.path
        self._files = (
            self._exit_stack.enter_context(journal_path.open("ab")),
            self._exit_stack.enter_context(self.path.open("ab")),
        )

    def _copy_rows(self, file: BinaryIO, columns: list[str], names: list[str]) -> dict[str, Record]:
        """Write the rows of `names` to `file` under `columns`, and return their new records."""
        records = {}
        with self._records_path.open("rb") as source:
            for name in names:
                record = self.records[name]
                data = _read_rows(source, record)
                if crc32(data) != record.checksum:
                    raise output.OutputConflictError.from_reason(
                        self.path, "it was edited during this run"
                    )
                if columns != self._columns:
                    cells = csv.reader(io.StringIO(data.decode(), newline=""))
                    data = _encode_rows(_align_cells(cells, self._columns, columns))
                records[name] = record._replace(
                    offset=file.tell(), size=len(data), checksum=crc32(data)
                )
                file.write(data)
        return records

    def read(self, classes: Iterable[Any] = ()) -> pd.DataFrame:
        """Return the finished table, with file names and `classes` as they were before encoding."""
        table = pd.read_csv(
            self.path,
            dtype=dict.fromkeys(("file", "class", "unit", "note", "error"), str),
            keep_default_na=False,
            na_values=[""],
            low_memory=False,
        )
        table.columns = pd.Index(self._columns)
        # Names are escaped for spreadsheets in the table, but not in the journal.
        row_counts = [record.row_count for record in self.records.values()]
        table["file"] = np.repeat(np.array(list(self.records), object), row_counts)
        if "class" in table:
            by_text = {str(escape_formula(value)): value for value in classes}
            table["class"] = pd.Series([by_text.get(text) for text in table["class"]], dtype=object)
        # Empty cells, as in an error row, would turn these columns into floats and objects.
        integers = table.filter(regex=r"^(plane(_\d+)?|label|pixels|levels|objects)$").columns
        booleans = table.columns.intersection(["unfamiliar"])
        return table.astype(dict.fromkeys(integers, "Int64") | dict.fromkeys(booleans, "boolean"))


def delete_table(path: Path) -> None:
    """Delete a table and its journal, if they exist."""
    path.unlink(missing_ok=True)
    _get_journal_path(path).unlink(missing_ok=True)


def _get_journal_path(table_path: Path) -> Path:
    return table_path.with_name(f".{table_path.name.removeprefix('.')}.journal")


def _read_journal(table_path: Path) -> tuple[dict[str, Any], list[Record], bool]:
    """Return a journal's header, its records, and whether its run is complete."""
    records: list[Record] = []
    with _get_journal_path(table_path).open("rb") as journal:
        header = dict(json.loads(journal.readline()))
        with suppress(ValueError, TypeError):  # After a crash, the last line may be partial.
            for value in map(json.loads, journal):
                if value == _COMPLETION_MARKER:
                    return header, records, True
                records.append(Record(*value))
    # Journals without "job" predate the marker, so no difference can be attributed to a crash.
    return header, records, "job" not in header


def _read_rows(table: BinaryIO, record: Record) -> bytes:
    table.seek(record.offset)
    return table.read(record.size)


def _encode_json_line(value: Any) -> bytes:
    return json.dumps(value).encode() + b"\n"


def _merge_columns(columns: list[str], new_columns: list[str]) -> list[str]:
    """Insert each missing one of `new_columns` into `columns`, after its predecessor."""
    merged = list(columns)
    for previous, column in pairwise(new_columns):
        if column not in merged:
            merged.insert(merged.index(previous) + 1, column)
    return merged


def _align_cells(
    rows: Iterable[list[Any]], row_columns: list[str], columns: list[str]
) -> Iterable[list[Any]]:
    """Reorder the cells from `row_columns` to `columns`, with None in the other columns."""
    index_by_column = {column: index for index, column in enumerate(row_columns)}
    indices = [index_by_column.get(column) for column in columns]
    return ([None if index is None else row[index] for index in indices] for row in rows)


def _encode_rows(rows: Iterable[list[Any]]) -> bytes:
    """Encode rows as CSV. The overhead of `DataFrame.to_csv` would dominate for small images."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerows([_format_cell(value) for value in row] for row in rows)
    return text.getvalue().encode(errors="backslashreplace")  # A file name may be any bytes.


def _format_cell(value: Any) -> Any:
    is_missing = value is pd.NA or value != value  # Only NaN differs from itself.
    return None if is_missing else escape_formula(value)
