"""A fitted segmentation model: a pixel model, a texture model, or both.

The novelty of an image is how far its structure lies from that of the training images.
Each block is compared with its nearest training blocks, so the class fractions do not matter.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy import float32

from ...core.boxes import expand_box, to_relative_box
from ...core.progress import track_progress
from ...core.tiling import Extent
from ..intensity_correction import Correction, IntensityReference, Match
from ..intensity_mixture import Blocks, Cells, IntensityMixture
from ..resampling import Zoom, zoom_spacing
from .cell_descriptor import CellFeatures, average_cells, upsample_cells
from .filter_bank import FILTER_BANKS, apply_gaussian
from .model_selection import ClassAssignment
from .pixel_model import PixelModel
from .texture_model import TextureModel, WeightedCells
from .tile_features import SMOOTHING_RADII, ChannelTransform, TileFeatures, convert_to_pixels

# Details are measured at 1, 2, 4 and 8 pixels, and skewness at the first three of these scales.
SCALE_COUNT = 4
FEATURES_PER_CHANNEL = 2 * SCALE_COUNT
_MAX_IMAGE_BLOCKS = 384
_MAX_REFERENCE_BLOCKS = 768
_MIN_VALID_FRACTION = 0.75
# In the units of the intensity mixture.
_MIN_DETAIL = 0.02
_NEIGHBOUR_COUNT = 4
# The detail at 4 and 8 pixels over that at 1 pixel, in a block of mere noise. White noise has about
# 0.2; a fine periodic pattern has less, and a texture more.
_EMPTY_DETAIL_RATIOS = (0.1, 0.33)
# The weights of the mean, of the log details, and of the skewnesses. The finest detail varies
# with focus and noise.
_FEATURE_WEIGHTS = np.array([0.5, 0.6, 1, 1, 0.7, 0.7, 0.7, 0.7], float32)
# Each limit alone makes an image unfamiliar. Those of the blocks' mean residual and of the
# intensities' misfit are by whether it has several channels, since stains vary between specimens.
_MAX_BIASES = {False: 0.22, True: 0.45}
_MAX_MISFITS = {False: 2.5, True: 3.5}
# The fraction of a uniform residual of the log details that does not count, with several channels.
_IGNORED_CONTRAST = 0.6
# One minus the cosine between two hues.
_MAX_HUE_DISTANCE = 0.7
_MIN_SATURATION_RATIO = 0.4
# Between the channels.
_MAX_LOG_GAIN_STD = 0.55
# In standard errors: the evidence that an image is inverted.
_MAX_INVERSION = 2.0
_POLARITY_SHRINKAGE = 0.3
# Beyond this novelty, the temperature of the probabilities rises with this slope.
_MAX_UNSOFTENED_NOVELTY = 0.6
_TEMPERATURE_SLOPE = 1.0


class BlockStatistics(NamedTuple):
    """Statistics of an image's blocks. The last axis indexes the blocks."""

    features: np.ndarray  # (FEATURES_PER_CHANNEL, channels, blocks): mean, details, skewnesses.
    positions: np.ndarray  # (2, blocks)

    @classmethod
    def from_blocks(cls, blocks: Blocks) -> BlockStatistics:
        """Measure some of the blocks that are mostly valid."""
        valid_fractions = np.isfinite(blocks.values[0]).mean((0, 1))
        min_fraction = _MIN_VALID_FRACTION * valid_fractions.max()
        indices = np.flatnonzero(valid_fractions > min_fraction)
        indices = np.random.default_rng(0).permutation(indices)[:_MAX_IMAGE_BLOCKS]
        values = blocks.values.take(indices, -1)
        has_gaps = (valid_fractions[indices] < 1).any()
        means = (np.nanmean if has_gaps else np.mean)(values, (1, 2), keepdims=True)
        values = np.nan_to_num(values - means) if has_gaps else values - means
        magnitudes = abs(values).max((1, 2), keepdims=True) + float32(1e-30)
        values /= magnitudes  # Cubes must not overflow.
        details = []
        skewnesses = []
        for _ in range(SCALE_COUNT):
            quadrants = [values[:, row::2, column::2] for row in (0, 1) for column in (0, 1)]
            coarser = sum(quadrants[1:], quadrants[0]) / 4
            energies = sum(((quadrant - coarser) ** 2).mean((1, 2)) for quadrant in quadrants) / 4
            details.append(np.sqrt(energies) * magnitudes[:, 0, 0])
            squares = values**2
            variances = squares.mean((1, 2)) + float32(1e-4)
            skewnesses.append(np.tanh((squares * values).mean((1, 2)) / variances**1.5))
            values = coarser
        features = np.array([means[:, 0, 0], *details, *skewnesses[:-1]], float32)
        return cls(features, blocks.positions[:, indices])

    def compute_points(self, correction: Correction, mixture: IntensityMixture) -> np.ndarray:
        """Return weighted (blocks, features), after `correction`."""
        means, details, _ = correction.correct_cells(
            Cells(self.features[0], self.features[1 : 1 + SCALE_COUNT], self.positions)
        )
        features = np.concatenate(
            [
                ((means - mixture.centre) / mixture.unit).clip(-100, 100)[None],
                np.log(details / mixture.unit + _MIN_DETAIL),
                self.features[1 + SCALE_COUNT :],
            ],
            dtype=float32,
        )
        features *= _FEATURE_WEIGHTS[:, None, None]
        return features.reshape(FEATURES_PER_CHANNEL * len(means), -1).T


def compute_hue(correction: Correction, mixture: IntensityMixture) -> np.ndarray:
    """Return the hue of the training images' typical value, before `correction`.

    It is each channel's value above the mean of all, in units of the mixture.
    """
    values = (
        mixture.quantiles[:, 2:4].mean(1, keepdims=True) - correction.offsets
    ) / correction.gains
    return np.ravel((values - values.mean()) / (mixture.unit / correction.gains).mean())


@dataclass(frozen=True)
class NoveltyDetector:
    points: np.ndarray  # (blocks, features) of the training images, as float16.
    hues: np.ndarray  # (frames, channels) of the training images, as from `compute_hue`.

    @classmethod
    def fit(cls, image_points: list[np.ndarray], hues: list[np.ndarray]) -> NoveltyDetector:
        """Keep equally many of each image's points, which are in random order."""
        count = -(-_MAX_REFERENCE_BLOCKS // len(image_points))
        return cls(
            np.vstack([points[:count] for points in image_points], dtype=np.float16), np.array(hues)
        )

    def score_blocks(
        self, blocks: BlockStatistics, match: Match, reference: IntensityReference
    ) -> float:
        """Return the novelty of an image's `blocks`: above 1 if it is unfamiliar."""
        points = blocks.compute_points(match.correction, reference.mixture)
        if not (len(points) and len(self.points)):
            return np.inf
        is_multichannel = self.hues.shape[1] > 1
        scores = [
            self._measure_bias(points) / _MAX_BIASES[is_multichannel],
            match.misfit / _MAX_MISFITS[is_multichannel],
        ]
        # A correction hides another hue. Two channels have no hue, only a difference.
        if self.hues.shape[1] > 2:
            hue = compute_hue(match.correction, reference.mixture)
            scores.append(self._measure_hue_distance(hue) / _MAX_HUE_DISTANCE)
            scores.append(np.log(match.correction.gains).std() / _MAX_LOG_GAIN_STD)
        # Only presumed fractions tell an inversion from the opposite fractions.
        if reference.mode == "interleaved" and not is_multichannel:
            scores.append(self._measure_inversion(points) / _MAX_INVERSION)
        return float(np.linalg.norm(scores))

    def _measure_bias(self, points: np.ndarray) -> float:
        """Return the norm per channel of the mean residual from the nearest training points."""
        training = self.points.astype(float32)
        distances = (training**2).sum(1) - 2 * points @ training.T
        count = min(_NEIGHBOUR_COUNT, len(self.points))
        nearest = np.argpartition(distances, count - 1)[:, :count]
        residuals = points - training[nearest].mean(1)
        # Training may have had no empty block. The match judges the level and noise of those.
        features = points.reshape(len(points), FEATURES_PER_CHANNEL, -1) / _FEATURE_WEIGHTS[:, None]
        details = np.exp(features[:, 1 : 1 + SCALE_COUNT]).sum(2)
        ratios = details[:, 2:].mean(1) / details[:, 0]
        residuals[(_EMPTY_DETAIL_RATIOS[0] < ratios) & (ratios < _EMPTY_DETAIL_RATIOS[1])] = 0
        channel_count = points.shape[1] / FEATURES_PER_CHANNEL
        biases = residuals.mean(0).reshape(FEATURES_PER_CHANNEL, -1)
        if channel_count > 1:
            # Stained specimens vary in the contrast of their details, less so in their spectrum.
            biases[1 : 1 + SCALE_COUNT] -= _IGNORED_CONTRAST * biases[1 : 1 + SCALE_COUNT].mean(0)
        return float(np.sqrt((biases**2).sum() / channel_count))

    def _measure_hue_distance(self, hue: np.ndarray) -> float:
        """Return one minus the cosine to the nearest training hue, or less if that is greyish."""
        saturations = np.linalg.norm(self.hues, axis=1)
        # The hue of a nearly grey image is noise, and resembles none.
        norms = np.maximum(np.linalg.norm(hue), _MIN_SATURATION_RATIO * saturations)
        cosines = self.hues @ hue / (saturations * norms + 1e-6)
        return float(((1 - cosines) * np.tanh(saturations**2)).min())

    def _measure_inversion(self, points: np.ndarray) -> float:
        """Return by how many standard errors `points` are nearer to the inverted training points.

        Fisher's discriminant between the training points and their inverses gives the direction.
        """
        training = _compute_odd_features(self.points)
        means = training.mean(0)
        covariance = (training - means).T @ (training - means) / len(training)
        covariance += np.diag(_POLARITY_SHRINKAGE * covariance.diagonal() + 1e-9)
        direction = np.linalg.solve(covariance, means)
        polarities = _compute_odd_features(points) @ direction
        error = max(polarities.std(), (training @ direction).std(), 1e-9) / len(points) ** 0.5
        return float(max(-polarities.mean() / error, 0))


def _compute_odd_features(points: np.ndarray) -> np.ndarray:
    """Return (blocks, features) of one channel's `points` that change sign if it is inverted."""
    means, details, skewnesses = np.split(points.astype(float), [1, 1 + SCALE_COUNT], 1)
    means = np.tanh((means - means.mean()) / (2 * means.std() + 1e-6))
    details = details - details.mean(0)
    products = means * details, means**3, skewnesses * details[:, 1:], skewnesses * means**2
    return np.hstack([skewnesses, *products])


def soften_probabilities(probabilities: np.ndarray, novelty: float) -> np.ndarray:
    """Flatten (classes, ...) in place, the more the higher `novelty` is. NaN changes nothing."""
    if not novelty > _MAX_UNSOFTENED_NOVELTY:
        return probabilities
    temperature = 1 + _TEMPERATURE_SLOPE * (min(novelty, 10) - _MAX_UNSOFTENED_NOVELTY)
    probabilities **= float32(1 / temperature)
    probabilities /= probabilities.sum(0)
    return probabilities


# The tiles do not depend on an image's chunks, so neither do the results.
_PLANE_TILE_LENGTH = 512
_VOLUME_TILE_SHAPE = (96, 160, 160)
_TEXTURE_HALO = 64
# How far into the halo pixel classes are excluded from textures. Stored models depend on it.
_TEXTURE_WEIGHT_RADIUS = 6


@dataclass(frozen=True)
class SegmentationModel:
    """The pixel model separates the pixel classes from each other and from the background.

    If the pixel classes have a parent class, that is the background, and they occur only where the
    texture model predicts it. Otherwise the background is the union of the textures, which the
    texture model then separates.
    """

    channel_transform: ChannelTransform
    ndim: int
    assignment: ClassAssignment
    pixel_model: PixelModel | None  # Its outputs are the pixel classes, then any background.
    texture_model: TextureModel | None

    def predict_proba(self, tile: TileFeatures) -> np.ndarray:
        """Return (classes, ...) within `tile.inner_slices`."""
        if self.pixel_model is None:
            assert self.texture_model is not None
            return predict_textures(self.texture_model, tile)
        padded = self.pixel_model.predict_proba(tile)
        inner = padded[:, *to_relative_box(tile.inner_slices, tile.support_slices)]
        if self.texture_model is None:
            return inner
        is_texture, parent = self.assignment
        pixel_classes, background = np.split(inner, [-1])
        probabilities = np.empty((len(is_texture), *inner.shape[1:]), float32)
        if parent is None:
            weights = compute_texture_weights(tile, padded)
            textures = predict_textures(self.texture_model, tile, weights)
            probabilities[is_texture] = background * textures
            probabilities[~is_texture] = pixel_classes
        else:
            probabilities[is_texture] = predict_textures(self.texture_model, tile)
            probabilities[~is_texture] = pixel_classes * probabilities[parent]
            probabilities[parent] *= background[0]
        return probabilities


def get_tile_geometry(
    spacing: tuple[float, ...], zoom: Zoom | None, with_texture: bool
) -> tuple[Extent, Extent]:
    """Return the halo and the shape of the tiles in which an image is segmented, before `zoom`."""
    halo: tuple[int, ...] = (0, _TEXTURE_HALO, _TEXTURE_HALO)
    shape: tuple[int, ...] = (1, _PLANE_TILE_LENGTH, _PLANE_TILE_LENGTH)
    if len(spacing) == 3:
        radius = FILTER_BANKS[3].radius + SMOOTHING_RADII[3]
        radii = convert_to_pixels(radius, zoom_spacing(spacing, zoom))
        halo, shape = (radii[0], *halo[1:]) if with_texture else radii, _VOLUME_TILE_SHAPE
    factors = (1, 1, 1, *(zoom or ()))[-3:]
    return convert_to_pixels(halo, factors), convert_to_pixels(shape, factors)


def predict_textures(
    model: TextureModel, tile: TileFeatures, pixel_weights: np.ndarray | None = None
) -> np.ndarray:
    """Return (texture classes, ...) within `tile.inner_slices`.

    A volume is predicted plane by plane, and then smoothed along z.
    """
    if len(tile.spacing) == 2:
        cells = weight_cells(tile.get_cell_features(model.oriented), pixel_weights)
        return upsample_cells(model.predict_proba(cells), tile.inner_slices)
    planes = []
    for index in track_progress(range(tile.support_slices[0].start, tile.support_slices[0].stop)):
        plane_weights = None if pixel_weights is None else pixel_weights[index]
        cells = weight_cells(tile.get_plane(index).get_cell_features(model.oriented), plane_weights)
        # A plane without valid pixels gets a negligible weight.
        planes.append(model.predict_proba(cells) * (cells.is_texture.any() + float32(1e-3)))
    smoothed = apply_gaussian(np.stack(planes, -1), SMOOTHING_RADII[3] / 3, tile.spacing[:1])
    probabilities = np.moveaxis(smoothed / smoothed.sum(0), -1, 1)
    inner_planes = to_relative_box(tile.inner_slices, tile.support_slices)[0]
    return upsample_cells(probabilities[:, inner_planes], tile.inner_slices[1:])


def compute_texture_weights(tile: TileFeatures, pixel_probabilities: np.ndarray) -> np.ndarray:
    """Return each pixel's probability of texture, from the output of the pixel model."""
    weights = tile.valid_mask.astype(float32)
    radii = convert_to_pixels(_TEXTURE_WEIGHT_RADIUS, tile.spacing)
    box = expand_box(tile.inner_slices, radii, weights.shape)
    weights[box] *= pixel_probabilities[-1][to_relative_box(box, tile.support_slices)]
    return weights


def weight_cells(cells: CellFeatures, pixel_weights: np.ndarray | None) -> WeightedCells:
    """Weight a plane's cells by the mean of `pixel_weights` or, if None, by their validity."""
    if pixel_weights is None:
        return WeightedCells(cells, cells.is_valid.astype(float32))
    return WeightedCells(cells, average_cells(pixel_weights[None]).ravel())
