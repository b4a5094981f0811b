"""Lists a directory's images, and pairs each with its other channels and its label file.

Names propose the pairs. A file that is named like a mask is one only if its content agrees.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import reduce
from operator import and_
from pathlib import Path
from typing import Literal, NamedTuple

import tifffile

from ..core.parallel import map_parallel
from ..core.progress import progress_range, report_progress
from ..io.file_access import PathLike, wrap_read_errors
from ..io.images.formats import get_suffix, is_image_file
from ..io.images.medical import is_dicom_file
from ..io.images.ome_zarr import is_zarr_image, list_label_images
from ..io.images.raw_volumes import list_data_files
from ..io.images.tiff import list_ome_files

# A directory of label files; None for label files beside the images; False for no labels.
type LabelDirectory = PathLike | Literal[False] | None
# Decides by its content whether a file is a mask or a label image.
type MaskPredicate = Callable[[Path], bool]

# The subdirectory of `segment_folder`'s output for split objects; it is a valid label directory.
OBJECTS_DIRECTORY = "objects"
# The TIFF Software tag of the label files that `segment_folder` writes.
SEGMENTATION_SOFTWARE = "napari-binatex segment"
# The counter that napari appends to a repeated layer name, or to the channels of a split image.
LAYER_COUNTER = re.compile(r" \[(\d+)\]$")

_SEPARATORS = "-_. "
# Files that commonly lie among images. Any other unsupported file may be an image.
_DOCUMENT_SUFFIXES = (
    *(".csv", ".tsv", ".xls", ".xlsx", ".txt", ".md", ".log", ".pdf", ".doc", ".docx", ".html"),
    *(".json", ".xml", ".yaml", ".toml", ".ini", ".db", ".py", ".ipynb", ".sh", ".binatex"),
)


def _compile_word_pattern(alternatives: str) -> re.Pattern[str]:
    """Match one of `alternatives` as a word of a file name, with one adjacent separator."""
    return re.compile(rf"[-_. ](?:{alternatives})(?![^-_. ])|^(?:{alternatives})(?:[-_. ]|$)")


_MASK_WORDS = "cp_masks|masks?|labels?|lbl|gt|seg|segmented|(?:simple )?segmentation"
_MASK_WORD = _compile_word_pattern(_MASK_WORDS)
_IMAGE_WORD = _compile_word_pattern("img|images?|raw")
# Elsewhere in a name, as in label_free_1, a mask word counts only if the matching image exists.
_MASK_AFFIX = re.compile(rf"[-_. ](?:{_MASK_WORDS})$|^masks?(?:[-_. ]|$)")
# The auxiliary images that Cellpose saves beside its masks.
_CELLPOSE_WORD = _compile_word_pattern("flows|dp|outlines|cp_outlines|cp_output")


@dataclass(frozen=True, slots=True)
class Entry:
    """One image of a directory."""

    name: str  # The path of its first file, relative to the directory, with forward slashes.
    files: tuple[Path, ...]  # One, or one per channel.
    label_file: Path | None = None
    problem: str | None = None  # Why it cannot be processed.
    note: str | None = None  # For the column "note" of its rows.
    companion_files: tuple[Path, ...] = ()  # The rest of an OME-TIFF, or a header's data file.
    cells: Mapping[str, str] = field(default_factory=dict)  # Its row in a CSV of paths.

    @property
    def inputs(self) -> tuple[Path, ...]:
        label_files = () if self.label_file is None else (self.label_file,)
        return (*self.files, *label_files, *self.companion_files)


class SkippedPath(NamedTuple):
    """A file or directory that belongs to no entry, although `pattern` does not exclude it."""

    name: str  # As `Entry.name`.
    reason: str
    is_unexpected: (
        bool  # It may be an image that the user meant to include, so it raises a warning.
    )


@dataclass(frozen=True)
class Listing:
    """The images below `root`, sorted by name, and everything that was skipped."""

    root: Path
    entries: list[Entry] = field(default_factory=list)
    skipped: list[SkippedPath] = field(default_factory=list)

    def get_name(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()


@dataclass(frozen=True)
class FileSelection:
    """Which files to take, and how to pair them. `ObjectDirectoryOptions` checks the fields."""

    directory: PathLike
    pattern: str = "*"
    recursive: bool = True
    channels: Sequence[str] | None = None
    labels: LabelDirectory = None
    label_pattern: str | None = None

    def list_images(self, is_mask: MaskPredicate) -> Listing:
        """List and pair the images. `is_mask` is called only for files named like masks."""
        listing = Listing(_resolve_directory(self.directory))
        root = listing.root
        label_root = _resolve_directory(self.labels) if self.labels else root
        for directory, files in self._walk_directories(listing, label_root):
            report_progress(0.0)  # A search of a whole disk can be cancelled.
            external_labels = None
            if label_root != root:
                external_labels = _scan_directory(label_root / directory.relative_to(root)).images
            self._pair_files(listing, directory, files, external_labels, is_mask)
        companions = {file for entry in listing.entries for file in entry.companion_files}
        listing.skipped[:] = [x for x in listing.skipped if root / x.name not in companions]
        if not listing.entries:
            message = f"There are no images in {root}"
            if self.pattern != "*":
                message += f" that match {self.pattern!r}"
            if self.channels:
                message += f" with {' or '.join(self.channels)} in their names"
            if listing.skipped:
                name, reason, _ = max(listing.skipped, key=lambda path: path.is_unexpected)
                message += f". {len(listing.skipped):,} were skipped, such as {name}: {reason}"
            raise ValueError(f"{message}.")
        listing.entries.sort(key=lambda entry: entry.name)
        listing.skipped.sort()
        return listing

    def _walk_directories(
        self, listing: Listing, label_root: Path
    ) -> Iterator[tuple[Path, list[Path]]]:
        """Yield each directory with its image files, and record other paths as skipped."""
        root = listing.root
        if is_image_directory(root):
            raise ValueError(f"{root.name} is one image. Choose the directory that contains it.")
        stack = [root]
        visited = {root, label_root}  # Symbolic links may form a cycle.
        while stack:
            directory = stack.pop()
            contents = _scan_directory(directory)
            yield directory, contents.images
            for file in contents.other_files:
                is_document = file.suffix.lower() in _DOCUMENT_SUFFIXES
                reason = "not in a supported image format"
                if not is_document and is_dicom_file(file):
                    reason = "a DICOM series needs a directory of its own, without other images"
                self._skip_file(listing, file, reason, not is_document)
            for subdirectory in contents.subdirectories if self.recursive else ():
                name, resolved = listing.get_name(subdirectory), subdirectory.resolve()
                if not os.access(subdirectory, os.R_OK | os.X_OK):
                    listing.skipped.append(SkippedPath(name, "no permission to read it", True))
                elif resolved not in visited:
                    visited.add(resolved)
                    stack.append(subdirectory)
                elif resolved != label_root:
                    listing.skipped.append(SkippedPath(name, f"the same as {resolved}", False))

    def _skip_file(self, listing: Listing, file: Path, reason: str, is_unexpected: bool) -> None:
        if self._matches_pattern(name := listing.get_name(file)):
            listing.skipped.append(SkippedPath(name, reason, is_unexpected))

    def _pair_files(
        self,
        listing: Listing,
        directory: Path,
        files: list[Path],
        external_labels: list[Path] | None,
        is_mask: MaskPredicate,
    ) -> None:
        """Add the entries of one directory, with label files from `files` or `external_labels`."""
        companions = _group_companion_files(files)
        files = list(companions)
        index = _NameIndex(files, self.channels or ())
        is_external = external_labels is not None
        parts = directory.relative_to(listing.root).parts
        is_mask_directory = bool(parts) and (
            any(re.fullmatch(_MASK_WORDS, part.lower()) for part in parts)
            or all(map(_has_mask_affix, files))
        )
        # The user's label pattern needs no confirmation by content.
        explicit_labels = {x for x in files if not is_external and self._match_label_pattern(x)}
        candidates = [
            file
            for file in files
            if file not in explicit_labels
            and (is_mask_directory or _has_mask_affix(file) or index.find_images(file, _MASK_WORD))
        ]
        with progress_range(0.0, 0.0):
            verdicts = zip(candidates, map_parallel(is_mask, candidates), strict=True)
            masks = explicit_labels | {file for file, verdict in verdicts if verdict}

        label_files = defaultdict(list)
        for label_file in sorted(masks) if external_labels is None else external_labels:
            for image in self._find_labelled_images(label_file, index, is_external):
                label_files[image].append(label_file)
        masked_images = {image for mask in masks for image in index.find_images(mask, _MASK_WORD)}
        masked_images |= label_files.keys()

        images = []
        auxiliary_names = defaultdict(list)
        unused_masks = set()
        for file in files:
            # Without a mask of its image, or with one of its own, liver_DP is an ordinary image.
            parents = masked_images.intersection(index.find_images(file, _CELLPOSE_WORD))
            if file in explicit_labels:
                if not self._find_labelled_images(file, index, is_external):
                    self._skip_file(listing, file, "a label file without an image", True)
            elif file in masks and index.find_images(file, _MASK_WORD):
                unused_masks.add(file)
            elif file in masks and is_mask_directory:
                reason = "a mask in a directory of masks, which can be passed as labels"
                self._skip_file(listing, file, reason, not is_segmentation_output(file))
            elif parents and file not in masked_images:
                self._skip_file(listing, file, "auxiliary output of Cellpose", False)
                for parent in parents:
                    auxiliary_names[parent].append(file.name)
            else:
                images.append(file)

        for entry in self._group_channels(listing, images):
            entry_labels = {label for file in entry.files for label in label_files.get(file, ())}
            if self.labels is not False:
                unused_masks -= entry_labels
            companion_files = tuple(x for file in entry.files for x in companions[file])
            entry = replace(entry, companion_files=companion_files)
            if not any(self._matches_pattern(listing.get_name(file)) for file in entry.inputs):
                continue
            if names := [name for file in entry.files for name in auxiliary_names.get(file, ())]:
                entry = replace(entry, note=f"skipped as Cellpose output: {', '.join(names)}")
            if entry.files[0] in masks and not entry_labels:
                problem = "It is named like a mask, but no image has a matching name. Rename one."
                listing.entries.append(replace(entry, problem=problem))
            else:
                listing.entries.append(self._assign_label_file(entry, entry_labels, is_external))
        for file in unused_masks:
            self._skip_file(listing, file, "a mask that this run does not use", False)

    def _find_labelled_images(
        self, label_file: Path, index: _NameIndex, is_external: bool
    ) -> list[Path]:
        """Return the images that `label_file` belongs to, by its name."""
        if self.label_pattern is not None:
            return index.find_by_name(self._match_label_pattern(label_file) or "")
        same_name = index.find_by_name(get_stem(label_file).lower()) if is_external else []
        return same_name or index.find_images(label_file, _MASK_WORD)

    def _match_label_pattern(self, file: Path) -> str | None:
        """Return the text that the * of `label_pattern` matches, or None."""
        if self.label_pattern is None:
            return None
        prefix, suffix = map(re.escape, self.label_pattern.lower().split("*"))
        for name in (file.name, get_stem(file)):  # The pattern may omit the extension.
            if match := re.fullmatch(f"{prefix}(.+){suffix}", name.lower()):
                return match[1]
        return None

    def _matches_pattern(self, name: str) -> bool:
        """Return whether the relative path `name` matches, ignoring case and the kind of slash."""
        pattern = self.pattern.lower().replace("\\", "/")
        text = name if "/" in pattern else name.rpartition("/")[2]
        return fnmatchcase(text.lower(), pattern.removeprefix("./"))

    def _group_channels(self, listing: Listing, images: list[Path]) -> list[Entry]:
        """Return an entry per file, or per group of files whose names differ only by a channel."""
        if self.channels is None:
            return [Entry(listing.get_name(file), (file,)) for file in images]
        channel_list = ", ".join(self.channels)
        groups: dict[tuple[str, str], dict[str, list[Path]]] = {}
        for file in images:
            if parts := _split_at_channel(get_stem(file), self.channels):
                prefix, channel, suffix = parts
                groups.setdefault((prefix, suffix), defaultdict(list))[channel].append(file)
            else:
                self._skip_file(listing, file, f"none of the channels {channel_list}", False)
        entries = []
        for group in groups.values():
            files = tuple(file for channel in self.channels for file in group[channel])
            problem = None
            if any(len(group[channel]) != 1 for channel in self.channels):
                problem = (
                    f"It needs one file for each of the channels {channel_list}, "
                    f"but has {[file.name for file in files]}."
                )
            entries.append(Entry(listing.get_name(files[0]), files, problem=problem))
        return entries

    def _assign_label_file(
        self, entry: Entry, candidates: Iterable[Path], is_external: bool
    ) -> Entry:
        """Return `entry` with its one label file, or with the problem if that is ambiguous."""
        if entry.problem or self.labels is False:
            return entry
        label_files = sorted(candidates)
        if not label_files and not is_image_file(entry.files[0]):  # An OME-Zarr may contain labels.
            label_files = list_label_images(entry.files[0])
            if self.label_pattern is not None:  # The pattern then names one of them.
                label_files = [x for x in label_files if fnmatchcase(x.name, self.label_pattern)]
        needs_labels = is_external or self.label_pattern is not None
        if len(label_files) > 1 or (needs_labels and not label_files):
            problem = f"It needs one label file, but has {[file.name for file in label_files]}."
            remedy = " Choose one with a label pattern." if label_files else ""
            return replace(entry, problem=problem + remedy)
        if not label_files:
            return entry
        companion_files = (*entry.companion_files, *list_data_files(label_files[0]))
        return replace(entry, label_file=label_files[0], companion_files=companion_files)


class _NameIndex:
    """The image files of one directory, by each name under which a label file may refer to them."""

    def __init__(self, files: Iterable[Path], channels: Sequence[str]) -> None:
        self._by_name = defaultdict(list)
        self._by_short_name = defaultdict(list)
        for file in files:
            name = get_stem(file)
            self._by_name[name.lower()].append(file)
            # The short name of w_img and of w_d0 is w.
            if parts := _split_at_channel(name, channels):
                prefix, _, suffix = parts
                name = (prefix.rstrip(_SEPARATORS) + suffix).strip(_SEPARATORS)
            self._by_short_name[_IMAGE_WORD.sub("", name.lower())].append(file)

    def find_by_name(self, name: str) -> list[Path]:
        """Return the files with the lower-case stem `name`, or else with that short name."""
        return self._by_name.get(name) or self._by_short_name.get(name, [])

    def find_images(self, file: Path, word_pattern: re.Pattern[str]) -> list[Path]:
        """Return the files whose name is that of `file` without a match of `word_pattern`."""
        name = get_stem(file).lower()
        for match in reversed(list(word_pattern.finditer(name))):
            if images := self.find_by_name(name[: match.start()] + name[match.end() :]):
                return images
        return []


def list_companion_files(file: Path) -> list[Path]:
    """Return the other files of an OME-TIFF, or the data file of a header. They are no images."""
    return [path for path in list_ome_files(file) if path != file] + list_data_files(file)


def _group_companion_files(files: Sequence[Path]) -> dict[Path, list[Path]]:
    """Map each file that is not the companion of another to its companions."""
    companions = {}
    grouped_files = set()
    for file in files:
        if file not in grouped_files:
            report_progress(0.0)
            companions[file] = list_companion_files(file)
            grouped_files.update(companions[file])
    return companions


def is_segmentation_output(file: Path) -> bool:
    """Return whether `file` is a TIFF that names `segment_folder` as its writer."""
    with suppress(OSError, ValueError), wrap_read_errors(file), tifffile.TiffFile(file) as tiff:
        return tiff.pages.first.software == SEGMENTATION_SOFTWARE
    return False


def get_stem(file: Path) -> str:
    """Return a file's name without its extension, and without a preceding ".ome"."""
    suffix = get_suffix(file)
    name = file.name[: -len(suffix)] if is_image_file(file) or suffix == ".zarr" else file.name
    return name[: -len(".ome")] if name.lower().endswith(".ome") else name


def find_channel_names(files: Sequence[Path]) -> list[str] | None:
    """Return the one word in which the names of `files` differ, as d0 and d1 in A_d0 and A_d1."""
    word_lists = [re.split(f"[{_SEPARATORS}]", get_stem(file)) for file in files]
    if len({len(words) for words in word_lists}) != 1:
        return None
    differing = [list(words) for words in zip(*word_lists, strict=True) if len(set(words)) > 1]
    is_unambiguous = len(differing) == 1 and len(set(differing[0])) == len(files)
    return differing[0] if is_unambiguous else None


def _has_mask_affix(file: Path) -> bool:
    return _MASK_AFFIX.search(get_stem(file).lower()) is not None


def _split_at_channel(name: str, channels: Sequence[str]) -> tuple[str, str, str] | None:
    """Split `name` at the last occurrence of a channel, into (prefix, channel, suffix)."""
    if not channels:
        return None
    pattern = "|".join(map(_format_channel_pattern, sorted(channels, key=len, reverse=True)))
    matches = list(re.finditer(pattern, name))
    if not matches:
        return None
    return name[: matches[-1].start()], matches[-1][0], name[matches[-1].end() :]


def _format_channel_pattern(channel: str) -> str:
    """Return a regular expression for `channel` that matches neither d1 in d10 nor GFP in EGFP."""
    preceding = _get_character_class(channel[0])
    following = _get_character_class(channel[-1])
    return f"(?<!{preceding}){re.escape(channel)}(?!{following})"


def _get_character_class(character: str) -> str:
    """Return a pattern of any digit for a digit, any letter for a letter, and else of nothing."""
    if character.isdigit():
        return "[0-9]"
    return "[A-Za-z]" if character.isalpha() else "(?!)"


def _resolve_directory(directory: PathLike) -> Path:
    path = Path(directory).resolve()
    if not path.is_dir():
        raise FileNotFoundError(f"There is no directory {path}.")
    return path


def is_image_directory(directory: Path) -> bool:
    """Return whether `directory` is an OME-Zarr, or has DICOM files and no other image."""
    if is_zarr_image(directory):
        return True
    paths = []
    for path in directory.glob("[!.]*"):
        if is_image_file(path) or path.is_dir():
            return False
        paths.append(path)
    return any(map(is_dicom_file, paths))


class _DirectoryContents(NamedTuple):
    images: list[Path]
    subdirectories: list[Path]
    other_files: list[Path]


def _scan_directory(directory: Path) -> _DirectoryContents:
    """Classify the entries of `directory`, except hidden ones. A missing directory is empty."""
    contents = _DirectoryContents([], [], [])
    if not directory.is_dir():
        return contents
    for item in sorted(os.scandir(directory), key=lambda item: item.name):
        if item.name.startswith("."):
            continue
        path = directory / item.name
        if item.is_dir():
            (contents.images if is_image_directory(path) else contents.subdirectories).append(path)
        else:
            (contents.images if is_image_file(path) else contents.other_files).append(path)
    return contents


def match_channels(
    names: Sequence[str], channel_names: Sequence[str], noun: str, *, require_match: bool = False
) -> list[int]:
    """Return the index in `names` of each of a model's `channel_names`. `noun` is for the error.

    Only the words and numbers that differ within each list are compared, ignoring case, so
    `B02_gfp, B02_dapi` matches `A01_dapi, A01_gfp`. If that does not identify every channel, the
    order is kept, unless a name contradicts it. `require_match` rejects that case too, for callers
    whose order is arbitrary.
    """
    matches = _match_names(channel_names, names)
    channel_indices = list(range(len(names)))
    order = [name_index for _, name_index in matches]
    if [index for index, _ in matches] == channel_indices == sorted(order):
        return order
    is_consistent = all(channel_index == name_index for channel_index, name_index in matches)
    # Layers that differ only in napari's counter are identified by their order.
    is_positional = _has_one_base_name(names) and _has_one_base_name(channel_names)
    if is_consistent and (is_positional or not require_match):
        return channel_indices
    raise ValueError(
        f"The {noun}s {list(names)} cannot be matched by name to the model's channels "
        f"{list(channel_names)}. Rename each {noun} after its channel."
    )


def _match_names(channel_names: Sequence[str], names: Sequence[str]) -> list[tuple[int, int]]:
    """Return the sorted (channel index, name index) pairs that the names support."""
    channel_keys = _extract_keys(channel_names)
    keys = _extract_keys(names)
    if len(set(keys)) == len(keys) and set(keys) == set(channel_keys):
        return [(index, keys.index(key)) for index, key in enumerate(channel_keys)]
    if _has_one_base_name(names) or _has_one_base_name(channel_names):
        return []  # A counter that occurs in both lists is a coincidence.
    channel_indices = _index_unique_tokens(channel_keys)
    name_indices = _index_unique_tokens(keys)
    shared_tokens = channel_indices.keys() & name_indices.keys()
    return sorted({(channel_indices[token], name_indices[token]) for token in shared_tokens})


def _has_one_base_name(names: Sequence[str]) -> bool:
    return len({LAYER_COUNTER.sub("", name) for name in names}) == 1


def _extract_keys(names: Sequence[str]) -> list[tuple[str, ...]]:
    """Return the tokens of each name that are not common to all, or else its counter."""
    if _has_one_base_name(names):
        return [(match[1] if (match := LAYER_COUNTER.search(name)) else "0",) for name in names]
    # A token is a run of letters, or a number without its leading zeros.
    token_counts = [
        Counter(re.findall(r"[^\W\d_]+|[1-9]\d*|0(?!\d)", LAYER_COUNTER.sub("", name).casefold()))
        for name in names
    ]
    common_counts = reduce(and_, token_counts)
    return [tuple(sorted((counts - common_counts).elements())) for counts in token_counts]


def _index_unique_tokens(keys: list[tuple[str, ...]]) -> dict[str, int]:
    """Map each token that occurs in exactly one key to the index of that key."""
    counts = Counter(token for key in keys for token in set(key))
    return {token: index for index, key in enumerate(keys) for token in key if counts[token] == 1}
