"""The texture model that a job draws from: a table of 81 probabilities, or an exemplar."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..autologistic.comparison import check_goodness_of_fit
from ..autologistic.fitting import Fit, fit_state
from ..autologistic.neighbourhoods import NO_BLOCKS_MESSAGE, as_state, tx
from ..core.image_stack import ChannelAxis, ImageStack
from ..core.sampling import Sample, extract_sample
from ..core.validation import InsufficientDataError
from .guides import read_guides
from .patchmatch.exemplar import Exemplar, ExemplarSection
from .synthesis_options import SamplingOptions

PAPER_METHODS = ("autologistic", "vhdd")
# The patch engine needs no complete 3×3 block, but as many known pixels as one has.
_MIN_KNOWN_PIXELS = 9
# The result's axes along the planes, rows and columns of the xy, xz and yz sections.
_SECTION_AXES = ((0, 1, 2), (1, 0, 2), (2, 0, 1))
_GAP_SENTINEL = np.finfo(np.float32).min


@dataclass(frozen=True, eq=False)
class Sections:
    """A source for anisotropic volumes: a training image for each of three orthogonal sections.

    Each is a plane, or a stack of planes, with the pixel sizes of the volume to make.

    Parameters
    ----------
    xy, xz, yz : arrays
        As `volume[k]`, `volume[:, k]` and `volume[:, :, k]` would be: z runs down the last two.

    Examples
    --------
    >>> beds = np.random.default_rng(0).random((40, 1)) < np.full(40, 0.5)
    >>> bt.synthesize(bt.Sections(beds.T, beds, beds), (12, 16, 20), rng=0).shape
    (12, 16, 20)
    """

    xy: Any
    xz: Any
    yz: Any


@dataclass(frozen=True)
class GibbsModel:
    """The probability of foreground given each of the 81 neighbourhoods."""

    method: str
    probabilities: np.ndarray
    foreground_fraction: float


type TextureModel = GibbsModel | Exemplar


@dataclass(frozen=True)
class SynthesisConfig:
    """A job's options, and what was inferred from its inputs."""

    options: SamplingOptions
    kind: str  # "phases" or "grey".
    spacing: tuple[float, ...]  # Of a plane or a volume.
    # The background and foreground values, if Gibbs sampling is applicable.
    binary_values: np.ndarray | None


def fit_texture_model(
    sections: Sequence[ExemplarSection], config: SynthesisConfig, hole_depth: float = np.inf
) -> TextureModel:
    """Learn from an example, for holes up to `hole_depth` pixels deep."""
    if min(np.count_nonzero(section.sample.known) for section in sections) < _MIN_KNOWN_PIXELS:
        raise InsufficientDataError(NO_BLOCKS_MESSAGE)
    method = config.options.method
    if config.binary_values is not None and method != "patterns":
        state = as_state(sections[0].sample, config.binary_values[1])
        if method != "auto" or check_goodness_of_fit(state):
            return create_gibbs_model(fit_state(state), method)
    return Exemplar(sections, config.kind, (1.0, *config.spacing)[-3:], hole_depth)


def is_model(source: Any) -> bool:
    """Return whether `source` is a Fit or β, rather than an example."""
    if source is None or isinstance(source, Sections):
        return False
    return isinstance(source, Fit) or np.ndim(source) < 2


def create_gibbs_model(source: Any, method: str) -> GibbsModel:
    """Convert β or a Fit to the table that `method` samples from."""
    if method == "patterns":
        raise ValueError("method='patterns' needs an example image as its source, not β or a Fit.")
    if isinstance(source, Fit):
        if method == "vhdd":
            return GibbsModel("vhdd", source.prop, source.share)
        return GibbsModel("autologistic", source.tx, source.share)
    if method == "vhdd":
        raise ValueError(
            "method='vhdd' needs counts: give it an image or a Fit as its source, not β."
        )
    return GibbsModel("autologistic", tx(source), 0.5)


def read_sections(
    source: Any, channel_axis: ChannelAxis, spacing: tuple[float, ...]
) -> list[ExemplarSection]:
    """Read an example image, or `Sections`, for a result with this `spacing`."""
    if isinstance(source, Sections):
        if len(spacing) == 2:
            raise ValueError("Sections make a volume: they need three axes, and method='patterns'.")
        samples = [
            extract_sample(ImageStack.from_array(image, channel_axis, "section").channels)
            for image in (source.xy, source.xz, source.yz)
        ]
        channel_counts = [len(sample.values) for sample in samples]
        if len(set(channel_counts)) > 1:
            raise ValueError(
                f"The three sections must have the same number of channels, not {channel_counts}."
            )
        return list(map(ExemplarSection, samples, _SECTION_AXES))
    stack = ImageStack.from_array(source, channel_axis, "source", ndim=None)
    sample = extract_sample(stack.channels, None, min(stack.ndim, len(spacing)))
    return orient_sample(sample, spacing)


def read_source_guides(
    source: Any, source_guide: Any, channel_axis: ChannelAxis, spacing: tuple[float, ...]
) -> list[np.ndarray]:
    """Return a (guides, ...) array for each result of `read_sections`, with NaN in the gaps."""

    def extract_guides(image: Any, guide: Any, ndim: int) -> Sample:
        stack = ImageStack.from_array(image, channel_axis, "source", ndim=None)
        guides = read_guides(guide, stack.shape, "source_guide")
        # Without gaps, further channels do not change which part of the image is sampled.
        channels = [channel.astype(float) for channel in stack.channels]
        channels += [np.where(np.isfinite(guide), guide, _GAP_SENTINEL) for guide in guides]
        sample = extract_sample(channels, None, min(stack.ndim, ndim))
        values = sample.values[len(stack.channels) :]
        return Sample(np.where(values == _GAP_SENTINEL, np.nan, values), sample.known)

    if isinstance(source, Sections) != isinstance(source_guide, Sections):
        raise ValueError("source_guide must be Sections if, and only if, the source is Sections.")
    if not isinstance(source, Sections):
        sample = extract_guides(source, source_guide, len(spacing))
        return [section.sample.values for section in orient_sample(sample, spacing)]
    return [
        extract_guides(getattr(source, name), getattr(source_guide, name), 2).values
        for name in ("xy", "xz", "yz")
    ]


def orient_sample(sample: Sample, spacing: tuple[float, ...]) -> list[ExemplarSection]:
    """Orient a sample in the result. For a volume, a single plane serves as all three sections."""
    if len(spacing) == 2 or sample.shape[0] > 1:
        return [ExemplarSection(sample, is_volume=len(spacing) == 3)]
    # Along z, the xz section has the plane's rows, and the yz section its columns.
    depth, height, width = spacing
    transposed = _map_arrays(sample, lambda array: array.swapaxes(-1, -2))
    xz = _resample_rows(sample, depth / height)
    yz = _resample_rows(transposed, depth / width)
    return list(map(ExemplarSection, (sample, xz, yz), _SECTION_AXES))


def _resample_rows(sample: Sample, step: float) -> Sample:
    step = min(step, max(sample.shape[1] - 1, 1))  # A section needs two rows to have patterns.
    rows = np.arange(0, sample.shape[1], step).astype(int)
    return _map_arrays(sample, lambda array: array[..., rows, :])


def _map_arrays(sample: Sample, function: Callable[[np.ndarray], np.ndarray]) -> Sample:
    return Sample(*(np.ascontiguousarray(function(a)) for a in (sample.values, sample.known)))
