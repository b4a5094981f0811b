"""The options of `compute_radiomics`."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from numbers import Real
from typing import Annotated, Any

import numpy as np

from ..cooccurrence.measure_options import MAX_LEVELS
from ..core.options import SPACING, Option, Options
from ..core.validation import check_choice

FAMILIES = {
    "morphology": "Morphology",
    "local_intensity": "Local intensity",
    "statistics": "Intensity statistics",
    "histogram": "Intensity histogram",
    "intensity_volume": "Intensity-volume histogram",
    "glcm": "Co-occurrence (GLCM)",
    "glrlm": "Run lengths (GLRLM)",
    "glszm": "Size zones (GLSZM)",
    "gldzm": "Distance zones (GLDZM)",
    "ngtdm": "Grey tone differences (NGTDM)",
    "ngldm": "Grey level dependences (NGLDM)",
}
AGGREGATIONS = {
    "2d_average": "Per slice and direction",
    "2d_merge": "Per slice, directions merged",
    "2.5d_average": "Per direction, slices merged",
    "2.5d_merge": "Slices and directions merged",
    "3d_average": "Volume, per direction",
    "3d_merge": "Volume, directions merged",
}
DEFAULT_BIN_COUNT = 32


@dataclass(frozen=True, kw_only=True)
class RadiomicsOptions(Options):
    """Which IBSI features are computed, and how the image is processed first."""

    spacing: Annotated[Sequence[float] | None, SPACING] = None
    families: Annotated[
        Sequence[str],
        Option(f"Any of {', '.join(FAMILIES)}; all by default.", metavar="FAMILY"),
    ] = tuple(FAMILIES)
    bin_width: Annotated[
        float | None,
        Option(
            "The width of each grey level, in image intensity units, instead of a bin count. The "
            "first starts at the low end of the resegmentation range, or at the region's minimum.",
            label="Bin width",
            none_label="none",
            metavar="WIDTH",
        ),
    ] = None
    bin_count: Annotated[
        int | None,
        Option(
            "The number of grey levels between each region's minimum and maximum; "
            f"{DEFAULT_BIN_COUNT} by default.",
            label="Bin count",
            limits=(2, MAX_LEVELS),
        ),
    ] = None
    resample_spacing: Annotated[
        Sequence[float] | None,
        Option(
            "Resample to this voxel size along (z,) y and x. Two sizes resample a volume within "
            "its slices.",
            label="Resample to",
            none_label="none; or such as 2 2 2",
            metavar="SIZE",
        ),
    ] = None
    interpolation: Annotated[
        str,
        Option(
            "How intensities are resampled. Masks are always interpolated linearly.",
            label="Interpolation",
            choices={"linear": "Linear", "cubic": "Cubic spline"},
        ),
    ] = "linear"
    round_intensities: Annotated[
        bool,
        Option(
            "Round intensities to integers after resampling, as for Hounsfield units.",
            label="Round intensities",
        ),
    ] = False
    resegment_range: Annotated[
        Sequence[float] | None,
        Option(
            "Exclude voxels with intensities outside LOW HIGH. Either end may be infinite.",
            label="Intensity range",
            none_label="all; or such as -500 400",
            metavar="END",
        ),
    ] = None
    outlier_sigma: Annotated[
        float | None,
        Option(
            "Exclude voxels more than this many standard deviations from the region's mean.",
            label="Outlier limit",
            none_label="none",
            metavar="SIGMA",
        ),
    ] = None
    aggregation: Annotated[
        str,
        Option(
            "Which texture matrices are computed. Their features are averaged.",
            label="Aggregation",
            choices=AGGREGATIONS,
        ),
    ] = "3d_average"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.bin_width is not None and self.bin_count is not None:
            raise ValueError("Pass either bin_width or bin_count, not both.")
        for name, check in (
            ("families", _check_families),
            ("bin_width", _check_positive),
            ("outlier_sigma", _check_positive),
            ("spacing", _check_voxel_size),
            ("resample_spacing", _check_voxel_size),
            ("resegment_range", _check_range),
        ):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, check(name, value))

    @property
    def effective_bin_count(self) -> int | None:
        """`bin_count` or its default; None if `bin_width` is set."""
        return None if self.bin_width else self.bin_count or DEFAULT_BIN_COUNT

    @property
    def intensity_limits(self) -> Sequence[float]:
        """`resegment_range`, or infinite limits."""
        return self.resegment_range or (-inf, inf)


def _check_families(name: str, value: Any) -> tuple[str, ...]:
    """Return the distinct families in `value`, in the order of the table's columns."""
    selected = {
        check_choice(f"Each of {name}", family, FAMILIES)
        for family in ([value] if isinstance(value, str) else value)
    }
    if not selected:
        raise ValueError(f"{name} is empty. Choose at least one of {', '.join(FAMILIES)}.")
    return tuple(family for family in FAMILIES if family in selected)


def _check_positive(name: str, value: Any) -> float:
    if not (isinstance(value, Real) and 0 < float(value) < inf):
        raise ValueError(f"{name} must be a positive number, not {value!r}.")
    return float(value)


def _check_voxel_size(name: str, value: Any) -> tuple[float, ...]:
    if np.shape(value) not in ((2,), (3,)):
        raise ValueError(f"{name} must be 2 or 3 sizes, along (z,) y and x, not {value!r}.")
    return tuple(_check_positive(f"Each of {name}", size) for size in value)


def _check_range(name: str, value: Any) -> tuple[float, float]:
    """Return (low, high) as floats. None stands for an infinite end."""
    if np.shape(value) == (2,):
        low, high = value
        low, high = -inf if low is None else low, inf if high is None else high
        if isinstance(low, Real) and isinstance(high, Real) and low < high:
            return float(low), float(high)
    raise ValueError(f"{name} must be (low, high) with low below high, not {value!r}.")
