"""The textures of a comparison: whole layers, their volumes or regions, and the reference."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod
from typing import Any, Literal

import numpy as np
from napari.layers import Layer

from ..core.image_stack import Array, ImageStack, stack_arrays
from ..core.label_index import LabelIndex
from ..core.phases import find_binary_values
from ..microstructure.block_sampling import BlockSample
from ..microstructure.phase_volume import MAX_DESCRIBED_PHASES
from ..microstructure.seams_and_connectivity import measure_seam
from ..microstructure.similarity import Likeness, are_recoded, compare_samples
from .binarize_layer import Foreground, format_foreground, read_binary_pixels
from .layer_view import LayerView, Planes
from .microstructure_layer import find_layer_phases

type _Representation = Literal["colours", "pixels", "binary"]


class TextureLayer:
    """A snapshot of a layer and its regions. `read` may then be called on any thread.

    Attributes
    ----------
    pixels, binary : array
        The values, with colour converted to grey; and True on the foreground.
    colours : list of array, or None
        The channels of an RGB layer.
    phase_values : array or None
        The distinct values, or None for grey values.
    foreground_text : str
        Which pixels are foreground; empty if the layer was already binary.
    """

    def __init__(self, layer: Layer, labels: Layer | None, planes: Planes) -> None:
        self.view = LayerView(layer, planes)
        self.labels = self.view.align_optional_mask(labels, "Labels layer")
        self.colours = None
        if self.view.is_converted_to_grey:
            self.colours = LayerView(layer, planes, colour=True).get_channels()

    def read(self, foreground: Foreground, *, rest: bool) -> None:
        """Load the pixels, and determine the phases and the foreground."""
        valid_mask = None if rest else self.labels
        self.pixels: Array = self.view.read_pixels()
        self.phase_values: Array = find_layer_phases(self.view, self.pixels, valid_mask)
        if self.phase_values is not None and len(self.phase_values) > MAX_DESCRIBED_PHASES:
            # So many labels are objects of one phase.
            self.pixels = self.binary = self.pixels != 0
            self.phase_values = np.array([False, True])
            self.foreground_text = "any label"
            return
        two_valued, binarization = read_binary_pixels(self.view, foreground, valid_mask)
        # Determined once, so that a single-phase region is not mistaken for the other phase.
        self.binary = two_valued == find_binary_values(two_valued, valid_mask)[1]
        self.foreground_text = format_foreground(binarization)

    def iterate_textures(self, *, rest: bool, merge: bool) -> Iterator[Texture]:
        """Yield the regions of each volume. The planes of a stack are pooled."""
        leading_shape = self.view.shape[:-3] if self.view.ndim == 3 else ()
        has_region = False
        for volume_index in np.ndindex(leading_shape):
            index_text = f" {list(volume_index)}" if prod(leading_shape) > 1 else ""
            regions = self._iterate_regions(volume_index, rest=rest, merge=merge)
            for suffix, short_name, box, label in regions:
                has_region |= label != 0
                name = f"{self.view.names[0]}{index_text}{suffix}"
                short_name = f"{short_name}{index_text}" if suffix else f"“{name}”"
                yield Texture(self, name, short_name, volume_index, box, label)
        if not has_region:
            raise ValueError("The Labels layer is empty. Paint a region, or choose no layer.")

    def _iterate_regions(
        self, volume_index: tuple[int, ...], *, rest: bool, merge: bool
    ) -> Iterator[tuple[str, str, tuple[Any, ...], int | None]]:
        """Yield each region's name suffix, short name, bounding box and label."""
        if self.labels is None:
            yield "", "", (...,), None
            return
        labels = self.labels[volume_index]
        label_index = LabelIndex.from_labels(
            labels != 0 if merge else labels, ndim=self.view.ndim, pool_planes=True
        )
        for row, label in enumerate(label_index.labels.tolist()):
            if merge:
                yield ": painted", "the painted region", label_index.get_slices(row), None
            else:
                yield f": {label}", f"region {label}", label_index.get_slices(row), label
        if rest and len(label_index) and label_index.sizes.sum() < labels.size:
            yield ": the rest", "the rest", (...,), 0


@dataclass(frozen=True, eq=False)
class Texture:
    """A whole layer, one of its volumes, or a labelled region."""

    source: TextureLayer
    name: str
    short_name: str  # Without the layer's name, for comparisons within one layer.
    volume_index: tuple[int, ...]
    box: tuple[Any, ...]  # The bounding box within that volume.
    label: int | None  # None for all non-zero labels, and 0 for the unlabelled rest.

    def crop(self, array: Array) -> Array:
        """Crop an array of the layer's shape to this texture."""
        return array[self.volume_index][self.box]

    def compute_region(self) -> Array:
        """Return the mask of its valid pixels, or None if they fill the bounding box."""
        region = None
        if self.source.labels is not None:
            labels = self.crop(self.source.labels)
            region = labels != 0 if self.label is None else labels == self.label
        if self.source.pixels.dtype.kind == "f":
            is_finite = np.isfinite(self.crop(self.source.pixels))
            region = is_finite if region is None else region & is_finite
        return region

    def create_stack(self, representation: _Representation) -> tuple[ImageStack, Array]:
        """Return its pixels in `representation`, and its region."""
        data = getattr(self.source, representation)
        if representation == "colours":
            channels = stack_arrays([self.crop(channel) for channel in data], 0)
        else:
            channels = self.crop(data)[None]
        stack = ImageStack.from_array(channels, 0, ndim=self.source.view.ndim)
        return stack, stack.check_mask(self.compute_region(), "region")


class Reference:
    """The texture that others are compared with. They are converted to its unit and phase codes."""

    def __init__(self, texture: Texture) -> None:
        self.texture = texture
        self._source = texture.source
        self._samples: dict[_Representation, BlockSample] = {}

    def convert_spacing(self, view: LayerView) -> tuple[tuple[float, ...], Any]:
        """Return the spacing of `view` and its unit: the reference's, if that is compatible."""
        unit = self._source.view.unit
        if not view.unit.is_compatible_with(unit):
            return view.spacing, view.unit
        return tuple((size * view.unit).m_as(unit) for size in view.spacing), unit

    def convert_codes(self, source: TextureLayer, values: np.ndarray) -> np.ndarray:
        """Return the codes in the tables for some phase `values` of `source`."""
        if self._is_recoded(source):
            indices = np.searchsorted(source.phase_values, values)
            values = np.take(self._source.phase_values, indices)
        return values.astype(float if values.dtype.kind == "f" else int)

    def compute_likeness(self, texture: Texture) -> Likeness:
        """Compare `texture` in the most informative representation that both have."""
        has_phases = texture.source.phase_values is not None
        representation: _Representation
        if texture.source.colours and self._source.colours:
            representation, kind = "colours", "auto"
        elif has_phases == (self._source.phase_values is not None):
            representation, kind = "pixels", "phases" if has_phases else "grey"
        else:
            representation, kind = "binary", "phases"
        if representation not in self._samples:
            self._samples[representation] = self._extract_sample(self.texture, representation)
        sample = self._extract_sample(texture, representation)
        seam = self._measure_seam(texture, representation)
        return compare_samples(sample, self._samples[representation], kind, seam)

    def format_assumptions(self, source: TextureLayer) -> str:
        """Return sentences on what was assumed about `source`, each after a space."""
        name = source.view.names[0]
        text = ""
        if source.phase_values is None:
            grey = ", in grey," if source.colours else ""
            text += f" In the tables, phase 1 is where {name}{grey} is {source.foreground_text}."
        if self._is_recoded(source):
            old_codes, new_codes = (
                ", ".join(f"{value:g}" for value in values)
                for values in (source.phase_values, self._source.phase_values)
            )
            text += f" The values {old_codes} of {name} were taken as {new_codes}."
        if not self._has_comparable_scale(source.view):
            text += f" The pixels of {name} were taken to be as wide as the reference's."
        elif abs(self._match_spacing(source.view)[-1] / self._source.view.spacing[-1] - 1) > 0.01:
            text += f" {name} has another pixel size, which was allowed for."
        return text

    def _has_comparable_scale(self, view: LayerView) -> bool:
        """Return whether the ratio of the pixel size of `view` to the reference's is known."""
        reference_view = self._source.view
        has_compatible_unit = view.unit.is_compatible_with(reference_view.unit)
        return has_compatible_unit and _is_calibrated(view) == _is_calibrated(reference_view)

    def _match_spacing(self, view: LayerView) -> np.ndarray:
        """Return the spacing in the reference's unit, assuming equal pixel widths if unknown."""
        spacing = np.array(self.convert_spacing(view)[0])
        if self._has_comparable_scale(view):
            return spacing
        return spacing / spacing[-1] * self._source.view.spacing[-1]

    def _is_recoded(self, source: TextureLayer) -> bool:
        if source.phase_values is None or self._source.phase_values is None:
            return False
        return are_recoded(source.phase_values, self._source.phase_values)

    def _measure_seam(self, texture: Texture, representation: _Representation) -> float | None:
        """Return the seam between `texture` and the reference, if they are in one volume."""
        if texture.source is not self._source or texture.volume_index != self.texture.volume_index:
            return None
        uncropped = (replace(part, box=(...,)) for part in (texture, self.texture))
        first, second = (part.create_stack(representation) for part in uncropped)
        return None if first[1] is None else measure_seam(*first, *second)

    def _extract_sample(self, texture: Texture, representation: _Representation) -> BlockSample:
        source = texture.source
        stack, region = texture.create_stack(representation)
        sample = BlockSample.from_stack(
            stack, region, self._match_spacing(source.view), texture.name
        )
        if representation == "pixels" and self._is_recoded(source):
            return sample.remap_values(source.phase_values, self._source.phase_values)
        return sample


def _is_calibrated(view: LayerView) -> bool:
    return str(view.unit) != "pixel" or set(view.spacing) != {1}


def assign_references(
    textures: list[Texture], reference_source: TextureLayer, *, per_layer: bool
) -> list[Reference]:
    """Return each texture's reference: a part of `reference_source`, preferably its rest.

    With `per_layer`, a volume that has an unlabelled rest uses that instead.
    """
    candidates = [texture for texture in textures if texture.source is reference_source]
    default = Reference(min(candidates, key=lambda texture: texture.label != 0))
    rests = {
        (texture.source, texture.volume_index): Reference(texture)
        for texture in textures
        if texture.label == 0 and per_layer
    }
    return [rests.get((texture.source, texture.volume_index), default) for texture in textures]
