"""A segmented plane or volume in memory, for the measurements that cannot go tile by tile."""

from dataclasses import dataclass
from math import prod
from numbers import Real
from typing import Any, Self

import numpy as np

from ..core.boxes import Box, find_bounding_box
from ..core.image_stack import ImageStack, compute_valid_mask, load_array
from ..core.phases import check_binary_values, find_distinct_values
from ..core.validation import InsufficientDataError

# An image with more distinct values is taken for a grey image.
MAX_DESCRIBED_PHASES = 64
# The size that an error recommends uses this fraction of the memory, part of which holds the input.
_RECOMMENDED_MEMORY_FRACTION = 0.8


@dataclass(frozen=True)
class PhaseVolume:
    """The bounding box of a sample, with three axes. A plane is one voxel deep."""

    data: np.ndarray
    valid_mask: np.ndarray | None  # None if the sample fills the box.
    phase_values: np.ndarray  # Ascending.
    voxel_size: np.ndarray  # A plane's depth is 1.
    image_shape: tuple[int, ...]
    box: Box  # Within the image.

    @classmethod
    def from_image(
        cls,
        image: Any,
        region: Any,
        spacing: Any,
        *,
        bytes_per_voxel: float,
        max_bytes_per_voxel: float = 0,
        max_phase_count: int = MAX_DESCRIBED_PHASES,
    ) -> Self:
        """Validate and load an image, if the job passes `check_memory`."""
        stack = ImageStack.from_array(image, "none", ndim=None, spacing=spacing)
        if stack.leading_shape:
            raise ValueError(
                f"image must be one plane or one volume, but has shape {stack.shape}. "
                f"Measure each volume of a stack separately."
            )
        check_memory(stack.shape, bytes_per_voxel, max_bytes_per_voxel)
        data = load_array(stack.pixels)
        region = load_array(stack.check_mask(region, "region"))
        phase_values = find_phase_values(data, region, max_phase_count)
        valid_mask = compute_valid_mask(data, region)
        box = (slice(None),) * stack.ndim if valid_mask is None else find_bounding_box(valid_mask)
        index = (*[None] * (3 - stack.ndim), *box)
        voxel_size = to_voxel_size(spacing, stack.ndim)
        valid_mask = None if valid_mask is None else valid_mask[index]
        return cls(np.asarray(data)[index], valid_mask, phase_values, voxel_size, stack.shape, box)

    @property
    def ndim(self) -> int:
        return len(self.image_shape)

    @property
    def voxel_count(self) -> int:
        """The number of voxels in the sample."""
        return self.data.size if self.valid_mask is None else int(self.valid_mask.sum())

    def select_phase(self, phase: Any) -> np.ndarray:
        """Return the mask of `phase`, which defaults to the foreground of a two-valued image."""
        mask = np.equal(self.data, resolve_phase(phase, self.phase_values), order="C")
        return mask if self.valid_mask is None else mask & self.valid_mask

    def to_image_grid(self, field: np.ndarray, fill_value: float) -> np.ndarray:
        """Return a field over the bounding box in the shape of the image."""
        if field.size == prod(self.image_shape):
            return field.reshape(self.image_shape)
        result = np.full(self.image_shape, fill_value, field.dtype)
        result[self.box] = field.reshape(field.shape[-self.ndim :])
        return result


def to_voxel_size(spacing: Any, ndim: int) -> np.ndarray:
    """Return a validated `spacing` for three axes. A plane's depth is 1."""
    voxel_size = np.ones(3)
    voxel_size[-ndim:] = 1 if spacing is None else spacing
    return voxel_size


def resolve_phase(phase: Any, values: np.ndarray) -> Any:
    """Validate `phase` against an image's `values`. None stands for the foreground of two."""
    if phase is None:
        if len(values) > 2:
            raise ValueError(
                f"The image has the phases {values.tolist()}. Pass one, as in phase={values[0]}."
            )
        return check_binary_values(values)[1]
    # In an image of one value, the other phase has a volume fraction of 0.
    is_number = isinstance(phase, Real | np.bool_)
    if not is_number or (len(values) > 1 and phase not in values):
        raise ValueError(
            f"phase must be one of the image's values {values.tolist()}, not {phase!r}."
        )
    return phase


def compute_phase_indices(
    data: np.ndarray, valid_mask: np.ndarray | None, values: np.ndarray
) -> np.ndarray:
    """Return 1 + each voxel's index in the ascending `values`, or 0 outside `valid_mask`."""
    indices = np.ones(data.shape, np.min_scalar_type(len(values)))
    for value in values[1:]:
        indices += data >= value
    if valid_mask is not None:
        indices *= valid_mask
    return indices


def find_phase_values(
    pixels: Any, region: Any, max_count: int = MAX_DESCRIBED_PHASES
) -> np.ndarray:
    """Return the distinct values of a segmented image; raise ValueError for a grey one."""
    values = find_distinct_values(pixels, region, max_count)
    if not len(values):
        raise InsufficientDataError("There is nothing to measure: the region has no known pixels.")
    if len(values) > max_count:
        raise ValueError(
            f"An image of phases has at most {max_count} values, but this one has more, "
            f"such as {', '.join(map(str, values[:3]))}. Segment it first, or threshold it with "
            f"binarize. For labelled objects, pass `labels > 0`."
        )
    return values.astype(values.dtype.newbyteorder("="))


def get_available_memory() -> int:
    """Return the bytes that can be allocated without swapping."""
    import psutil

    return psutil.virtual_memory().available


def check_memory(
    shape: tuple[int, ...], bytes_per_voxel: float, max_bytes_per_voxel: float = 0
) -> None:
    """Raise MemoryError if a job needs more than is available, and name a shape that would fit.

    If the need depends on the image's content, that shape is for `max_bytes_per_voxel`.
    """
    required_bytes = prod(shape) * bytes_per_voxel
    available_bytes = get_available_memory()
    if required_bytes > available_bytes:
        usable_bytes = _RECOMMENDED_MEMORY_FRACTION * available_bytes
        voxel_count = usable_bytes / max(bytes_per_voxel, max_bytes_per_voxel)
        lengths = np.minimum(shape, int(voxel_count ** (1 / len(shape))))
        raise MemoryError(
            f"An image of shape {shape} needs {required_bytes / 1e9:,.1f} GB of memory for this "
            f"measurement, but {available_bytes / 1e9:,.1f} GB are available. Crop or downsample "
            f"it: {' × '.join(map(str, lengths))} would fit."
        )
