"""Measures each image of a directory, on one grey range that is pooled in bounded memory."""

from contextlib import closing
from dataclasses import dataclass
from typing import Any, TypedDict

import numpy as np
import pandas as pd

from ..cooccurrence.measure_options import MeasureOptions
from ..cooccurrence.quantization import DEFAULT_LEVELS, ValueRange, as_ranges, compute_pooled_range
from ..cooccurrence.regionprops import measure
from ..cooccurrence.relations import get_relation_names
from ..core.image_stack import Array, ImageStack
from ..core.jit import as_read_only, kernel
from ..core.progress import Cancelled
from ..core.tiling import reduce_values
from .directory_options import MeasureDirectoryOptions
from .loaders import ImageReader, LoadedImage, create_object_rows, load_image_and_labels
from .pairing import Entry
from .resumable_table import Rows, TableWriter
from .runner import ImageMapper, Task

# Values other than small integers are sampled by their rank from either end: every rank up to
# _EXACT_RANK_COUNT, then ranks in a geometric series. A smaller ratio is more exact, and slower.
_EXACT_RANK_COUNT = 1024
_RANK_RATIO = 1.005
# Merged samples are subsampled again above this length.
_MAX_SAMPLE_COUNT = 1 << 16
# `compute_pooled_range` takes the second of this many values: the 0.1st percentile.
_QUANTILE_COUNT = 1001


@dataclass(frozen=True)
class ValueCounts:
    """The distribution of pixel values. Adding two pools them."""

    dtype: np.dtype
    histogram: np.ndarray  # The counts of 0, 1, 2, ..., for bool and unsigned types to 16 bits.
    samples: np.ndarray  # For other types, (2, n): values, and the pixel count of each.

    @classmethod
    def from_pixels(cls, pixels: Array, region: Array) -> ValueCounts:
        """Count the valid pixels in `region`, which may be None."""
        return reduce_values(cls._from_values, cls.__add__, pixels, region)

    @classmethod
    def _from_values(cls, values: np.ndarray) -> ValueCounts:
        if values.dtype.kind in "bu" and values.itemsize <= 2:
            integers = as_read_only(values, np.uint16)
            histogram = np.zeros(int(integers.max(initial=0)) + 1, np.int64)
            _count_values(integers, histogram)
            return cls(values.dtype, histogram, np.empty((2, 0)))
        # numpy sorts 32-bit values many times faster than narrower ones.
        sorted_values = np.sort(values.astype(np.result_type(values, np.float32), copy=False))
        ranks = _select_ranks(len(sorted_values))
        samples = _create_samples(sorted_values[ranks], ranks)
        return cls(values.dtype, np.zeros(0, np.int64), samples)

    def __add__(self, other: ValueCounts) -> ValueCounts:
        shorter, longer = sorted([self.histogram, other.histogram], key=len)
        histogram = longer.copy()
        histogram[: len(shorter)] += shorter
        samples = np.hstack([self.samples, other.samples])
        if samples.shape[1] > _MAX_SAMPLE_COUNT:
            ranks = _select_ranks(int(samples[1].sum()))
            samples = _create_samples(_get_values_at_ranks(samples, ranks), ranks)
        return ValueCounts(np.result_type(self.dtype, other.dtype), histogram, samples)

    def compute_quantiles(self) -> np.ndarray:
        """Return a (1, n) image with the same extremes and percentiles; n is 0 without pixels."""
        samples = np.hstack([self.samples, [np.arange(len(self.histogram)), self.histogram]])
        max_rank = int(samples[1].sum()) - 1
        if max_rank < 0:
            return np.empty((1, 0), self.dtype)
        # Ranks are rounded towards the median, so the upper half mirrors the lower.
        step_count = _QUANTILE_COUNT - 1
        lower_ranks = (np.arange(step_count // 2 + 1) * max_rank + step_count - 1) // step_count
        ranks = np.concatenate([lower_ranks, max_rank - lower_ranks[:-1]])
        return _get_values_at_ranks(samples, ranks).astype(self.dtype)[None]

    def compute_range(self) -> ValueRange:
        """Return the range that `measure` would choose for all the pixels together."""
        quantiles = self.compute_quantiles()
        if not quantiles.size:  # There are no pairs, whatever the range.
            return (0, 0)
        return compute_pooled_range([(quantiles, None)], stretch_dim=True)


@kernel
def _count_values(values: np.ndarray, histogram: np.ndarray) -> None:
    """Add (n,) `values` to `histogram`. Unlike `np.bincount`, this releases the GIL."""
    for i in range(len(values)):
        histogram[values[i]] += 1


def _select_ranks(count: int) -> np.ndarray:
    """Return an ascending subset of the ranks 0 to count - 1, densest towards both ends."""
    if count <= 4 * _EXACT_RANK_COUNT:
        return np.arange(count)
    log_ranks = np.arange(np.log(_EXACT_RANK_COUNT), np.log(count / 2 - 1), np.log(_RANK_RATIO))
    sparse_ranks = np.exp(log_ranks).round().astype(np.int64)
    lower_ranks = np.concatenate([np.arange(_EXACT_RANK_COUNT - 1), sparse_ranks])
    return np.concatenate([lower_ranks, count - 1 - lower_ranks[::-1]])


def _create_samples(values: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    """Return (2, n) samples, each of which represents the pixels since the preceding rank."""
    return np.array([values, np.diff(ranks, prepend=-1)], float)


def _get_values_at_ranks(samples: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    """Return the values at the indices `ranks` of all the pixels in sorted order."""
    values, counts = samples[:, np.argsort(samples[0])]
    return values[np.cumsum(counts).searchsorted(ranks, "right")]


class _PooledChannel(TypedDict):
    """The grey range and the kind of dtype of one channel, over the whole directory."""

    range: list[float]
    dtype_kind: str


class MeasureTask(Task):
    """`measure` on each image; by default on one grey range per channel for all of them."""

    job = "measure"

    def __init__(self, options: MeasureDirectoryOptions) -> None:
        self.overwrite = options.overwrite
        self._reader = ImageReader(**options.select_values(ImageReader))
        self._channel_names = list(options.channel_names or options.channels or [])
        self._value_range = options.value_range
        # The keywords of `measure` that are the same for every image.
        self._keywords = options.select_values(MeasureOptions)
        for name in ("spacing", "value_range", "channel_names"):
            del self._keywords[name]
        # A fixed bin width makes images comparable without a common range.
        self._pools_range = options.value_range is None and options.bin_width is None
        self.shared_state_fraction = 0.2 if self._pools_range else 0.0
        # By channel name, which is empty for a file without channels.
        self._pooled_channels: dict[str, _PooledChannel] = {}
        self._check_keywords(options.value_range)

    def _check_keywords(self, value_range: Any) -> None:
        """Raise for invalid options once, instead of an error row for every file."""
        channel_count = max(np.size(value_range) // 2, 1)
        blank = np.zeros((channel_count, *(2,) * self._reader.ndim), np.uint8)
        measure(blank, channel_axis=0, value_range=value_range, **self._keywords)

    def format_settings(self) -> str:
        keywords = self._keywords | {
            "relations": get_relation_names(self._keywords["relations"]),
            "bin_width": float(self._keywords["bin_width"] or 0),
            "value_range": np.array(self._value_range, float).ravel().tolist(),
            "channel_names": self._channel_names,
        }
        return f"{self._reader.format_settings()} {sorted(keywords.items())}"

    def compute_shared_state(self, map_entries: ImageMapper, cached_state: Any) -> Any:
        if self._pools_range:
            self._pooled_channels = cached_state or self._pool_channels(map_entries)
        elif self._value_range is None:
            self._check_bin_width(map_entries)
        return self._pooled_channels

    def _pool_channels(self, map_entries: ImageMapper) -> dict[str, _PooledChannel]:
        """Read every image once, and return each channel's range over all of them."""
        totals: dict[str, ValueCounts] = {}
        for channel_counts in map_entries(self._count_channel_values):
            for name, counts in channel_counts.items():
                totals[name] = totals[name] + counts if name in totals else counts
        return {
            name: {"range": [*counts.compute_range()], "dtype_kind": _describe_dtype(counts.dtype)}
            for name, counts in totals.items()
        }

    def _check_bin_width(self, map_entries: ImageMapper) -> None:
        """Raise ValueError if `bin_width` suits no image. This usually reads only the first."""
        last_error = None
        with closing(map_entries(self._count_channel_values)) as results:
            for channel_counts in filter(None, results):
                try:
                    for counts in channel_counts.values():
                        if (quantiles := counts.compute_quantiles()).size:
                            self._check_keywords((quantiles.min().item(), quantiles.max().item()))
                except ValueError as error:
                    last_error = error
                else:
                    return
        if last_error is not None:
            raise last_error

    def _count_channel_values(self, entry: Entry) -> dict[str, ValueCounts]:
        """Count each channel's values, within the objects if there are labels."""
        try:
            image, labels = load_image_and_labels(self._reader, entry)
            stack = ImageStack.from_array(image.pixels, image.channel_axis)
            counts = [ValueCounts.from_pixels(pixels, labels) for pixels in stack.channels]
            names = self._reader.get_channel_names(image, self._channel_names)
            return dict(zip(names or [""], counts, strict=True))
        except Cancelled:
            raise
        except Exception:  # `compute_rows` fails likewise, and that error gets a row.
            return {}

    def compute_rows(self, entry: Entry) -> Rows:
        image, labels = load_image_and_labels(self._reader, entry)
        names = self._reader.get_channel_names(image, self._channel_names)
        notes = list(image.notes)
        value_range = self._value_range
        if self._pools_range:
            pooled_channels = [self._pooled_channels[name] for name in names or [""]]
            notes += _list_dtype_notes(image, labels, pooled_channels)
            value_range = [channel["range"] for channel in pooled_channels]
        table = measure(
            image.pixels,
            labels,
            value_range=value_range,
            spacing=image.spacing,
            channel_axis=image.channel_axis,
            channel_names=names or None,
            **self._keywords,
        )
        return create_object_rows(
            entry, table, notes, levels=table.attrs["levels"], unit=image.unit
        )

    def read_table(self, table: TableWriter) -> pd.DataFrame:
        rows = table.read()
        ranges: list[Any]
        if self._pools_range:
            ranges = [tuple(channel["range"]) for channel in self._pooled_channels.values()]
        elif self._value_range is not None:
            ranges = as_ranges(self._value_range, np.size(self._value_range) // 2)
        else:  # The union of the images' own ranges.
            lows = rows.filter(regex="^range_low").min().tolist()
            ranges = list(zip(lows, rows.filter(regex="^range_high").max().tolist(), strict=True))
        rows.attrs["value_range"] = ranges[0] if len(ranges) == 1 else ranges
        return rows


def _describe_dtype(dtype: np.dtype) -> str:
    """Name the groups of dtypes that usually have different value scales."""
    if dtype.kind in "iu":
        return "8-bit numbers" if dtype.itemsize == 1 else "16-bit or longer numbers"
    return "black and white" if dtype.kind == "b" else "floating point"


def _list_dtype_notes(
    image: LoadedImage, labels: Array, pooled_channels: list[_PooledChannel]
) -> list[str]:
    """Return a note for each channel whose dtype differs from that of the pooled values.

    Raises ValueError if the values of such a channel would all fall into one grey level.
    """
    notes = []
    channels = ImageStack.from_array(image.pixels, image.channel_axis).channels
    for pixels, pooled in zip(channels, pooled_channels, strict=True):
        dtype_kind = _describe_dtype(pixels.dtype)
        if dtype_kind == pooled["dtype_kind"]:
            continue
        low, high = ValueCounts.from_pixels(pixels, labels).compute_range()
        pooled_low, pooled_high = pooled["range"]
        if 0 < high - low < (pooled_high - pooled_low) / DEFAULT_LEVELS:
            raise ValueError(
                f"It holds {dtype_kind} from {low:g} to {high:g}, but the range of all files is "
                f"{pooled_low:g} to {pooled_high:g}. Measure them separately, or pass value_range."
            )
        notes.append(f"it holds {dtype_kind}, unlike other files")
    return notes
