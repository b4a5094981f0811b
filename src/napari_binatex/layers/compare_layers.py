"""Describing the textures of layers and their regions, and comparing them with a reference."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Annotated, Any, NamedTuple

import numpy as np
import pandas as pd
from napari.layers import Layer
from scipy.spatial.distance import pdist, squareform

from ..autologistic.fitting import Fit, fit, fit_counts
from ..autologistic.neighbourhoods import NEIGHBOURHOOD_COUNT, count_neighbourhoods, prop
from ..core.image_stack import Array, normalize_spacing
from ..core.options import Option, Options
from ..core.progress import progress_range, track_progress
from ..core.validation import Rng
from ..microstructure.correlation_functions import (
    MAX_DISTANCE,
    compute_curves_by_axis,
    lineal_path,
    two_point_correlation,
)
from ..microstructure.phase_summary import describe_with_totals
from ..microstructure.similarity import Likeness
from ..synthesis.realisations import synthesize
from .binarize_layer import Foreground
from .compared_textures import Reference, Texture, TextureLayer, assign_references
from .layer_job import Job, layer_function
from .layer_view import LayerView, Planes, list_layers, unwrap_layer
from .output_layers import JOB_KEY

MAX_TEXTURES = 256
# A distance within this fraction of the upper limit of the usual range is reported as borderline.
_BORDERLINE_MARGIN = 0.1
_LIKENESS_COLUMNS = ["alike", "distance", "usual_low", "usual_high", "differs_in", "conclusive"]
_CURVE_COLUMNS = ["texture", "phase", "axis", "distance", "unit", "two_point", "lineal_path"]
_PHASE_COLUMNS = [
    "texture",
    "phase",
    "ndim",
    "unit",
    "share",
    "volume",
    "total_surface",
    "surface",
    "surface_in_3d",
    "euler",
    "pieces",
    "largest_piece",
    *(f"{measure}_{axis}" for measure in ("spans", "chord") for axis in "zyx"),
]


@dataclass(frozen=True, kw_only=True)
class CompareOptions(Options):
    """The options of `layers.compare`."""

    rest: Annotated[
        bool,
        Option(
            "Take the pixels outside the regions as the reference.",
            label="Against the unlabelled rest",
        ),
    ] = False
    merge: Annotated[
        bool, Option("Take all that is painted as one region.", label="All labels as one")
    ] = False
    distance: Annotated[
        str,
        Option(
            "It is shown beside the verdict, and plays no part in it. dt compares prop, di "
            "compares tx of the fits, and de compares prop of a sample of each fit.",
            label="Paper's distance",
            choices={
                "dt": "dt: between the images",
                "di": "di: between their models",
                "de": "de: between model samples",
            },
        ),
    ] = "dt"
    max_distance: Annotated[
        int,
        Option(
            "The length of the two curves, in pixels.",
            label="Longest distance",
            limits=(0, MAX_DISTANCE),
        ),
    ] = 64


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`.

    Attributes
    ----------
    verdict : str
        Whether the textures are like the reference, in a sentence or two.
    likeness : DataFrame
        A row for each texture but a reference, with the fields of `napari_binatex.likeness`.
    phases : DataFrame
        A row for each texture and phase, with the columns of `napari_binatex.describe`; axes are
        named z, y and x. `volume` and `total_surface` are totals, in powers of `unit`: for a
        plane, its area and perimeter. `surface_in_3d` is the surface per volume, which for a
        plane is estimated as if the material were isotropic.
    curves : DataFrame
        A row for each texture, phase, axis and distance, with `two_point` and `lineal_path`.
    distance : str
        Which of the paper's distances `distances` holds.
    distances : DataFrame
        That distance between the foregrounds, with a row and a column for each texture.
    summary : DataFrame
        For each texture, the foreground's `share`, how many of the 81 neighbourhoods are
        `unseen`, and, if any layer had to be binarized, which pixels were its `foreground`.
    prop, two_point, lineal_path : DataFrame
        The foreground's curves, with a column for each texture.
    note : str
        Which planes were used and what was assumed, as sentences for a status.
    """

    verdict: str
    likeness: pd.DataFrame
    phases: pd.DataFrame
    curves: pd.DataFrame
    distance: str
    distances: pd.DataFrame
    summary: pd.DataFrame
    prop: pd.DataFrame
    two_point: pd.DataFrame
    lineal_path: pd.DataFrame
    note: str

    def pairs(self) -> pd.DataFrame:
        """Return a row for each pair: the paper's distance and, for the reference, the verdict."""
        names = self.distances.index
        first, second = np.triu_indices(len(names), 1)
        compared = set(zip(self.likeness["texture"], self.likeness["reference"], strict=True))
        rows = [
            (*(pair if pair in compared else pair[::-1]), self.distances.loc[pair])
            for pair in zip(names[first], names[second], strict=True)
        ]
        table = pd.DataFrame(rows, columns=["texture", "reference", self.distance])
        return table.merge(self.likeness, "left", ["texture", "reference"])

    def prop_rows(self) -> pd.DataFrame:
        """Return `prop` with a row for each texture and neighbourhood j."""
        return self.prop.unstack().rename_axis(["texture", "j"]).rename("prop").reset_index()


@layer_function
def compare(
    images: Layer | Sequence[Layer],
    labels: Layer | None = None,
    *,
    rest: bool = False,
    merge: bool = False,
    reference: Layer | None = None,
    distance: str = "dt",
    max_distance: int = 64,
    planes: Planes = "this",
    foreground: Foreground | None = None,
    rng: Rng = 0,
) -> Job[Comparison]:
    """Describe the phases of layers, or of their regions, and tell whether they are alike.

    Parameters
    ----------
    images : layer, or sequence of layers
        Phases, grey values or colour; sections and volumes may be mixed. One texture alone is
        only described.
    labels : Labels layer, optional
        Each of its labels marks a texture in every layer.
    rest : bool
        The pixels that have no label are one more texture. Unless `reference` is given, each
        region is compared with the rest of its layer.
    merge : bool
        Take all labels as one region. With `rest`, this checks a fill.
    reference : layer, optional
        What the others are compared with. By default the first that is no result of this
        package, and a section rather than a volume.
    distance : {"dt", "di", "de"}
        Which of the paper's distances to add: between the images, their fits, or samples of those.
    max_distance : int
        The length of the curves, in a layer's smallest pixel size.
    planes : {"this", "all", "volume"}
        The displayed plane, all planes pooled, or the volume. Each of several volumes in a layer
        is a separate texture.
    foreground : Foreground, optional
        How layers are made binary for the paper's distances, and grey ones for the tables too.
        By default at Otsu's threshold. Two grey layers are compared by their grey values.
    rng : int or numpy.random.Generator, optional
        The seed for "de".

    Returns
    -------
    Comparison
        It has the `verdict` in words, and the tidy tables `likeness`, `phases` and `curves`.

    Examples
    --------
    >>> import napari_binatex as bt
    >>> from napari.layers import Image
    >>> from skimage import data
    >>> gravel = data.gravel() > 120
    >>> top = Image(gravel[:128, :128], name="top", scale=(0.5, 0.5), units="um")
    >>> bottom = Image(gravel[-128:, -128:], name="bottom", scale=(0.5, 0.5), units="um")
    >>> comparison = bt.layers.compare([top, bottom])
    >>> comparison.verdict.split(":")[0]
    '“bottom” is like “top”'
    >>> float(comparison.phases.query("texture == 'top'")["volume"].sum())
    4096.0
    """
    options = CompareOptions.from_arguments(locals())
    layers = list_layers(images)
    reference = unwrap_layer(reference)
    if reference is not None and reference not in layers:
        layers.insert(0, reference)
    if not layers:
        raise ValueError("Choose at least one layer.")
    sources = [TextureLayer(layer, labels, planes) for layer in layers]
    if reference is None:
        reference_source = min(
            sources, key=lambda source: (JOB_KEY in source.view.layer.metadata, source.view.ndim)
        )
    else:
        reference_source = sources[layers.index(reference)]

    def compute() -> Comparison:
        textures: list[Texture] = []
        for source in sources:
            source.read(Foreground() if foreground is None else foreground, rest=rest)
            textures += islice(source.iterate_textures(rest=rest, merge=merge), MAX_TEXTURES + 1)
            if len(textures) > MAX_TEXTURES:
                raise ValueError(f"Compare at most {MAX_TEXTURES} textures at a time.")
        references = assign_references(textures, reference_source, per_layer=reference is None)
        return _compare_textures(textures, references, options, rng)

    return Job(compute)


class _Measurements(NamedTuple):
    """The results for one texture."""

    likeness: Likeness | None  # None for a reference.
    phases: pd.DataFrame
    curves: pd.DataFrame
    fitted: Fit | None  # None if the region contains no complete neighbourhood.
    two_point: np.ndarray
    lineal_path: np.ndarray


def _compare_textures(
    textures: list[Texture],
    references: list[Reference],
    options: CompareOptions,
    rng: Rng,
) -> Comparison:
    # Layers that are in no viewer may have equal names.
    raw_names = [texture.name for texture in textures]
    names = [
        f"{name} ({position})" if raw_names.count(name) > 1 else name
        for position, name in enumerate(raw_names, 1)
    ]
    results = []
    for index, name in enumerate(track_progress(names)):
        try:
            results.append(
                _measure_texture(name, textures[index], references[index], options.max_distance)
            )
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from error

    fits = [result.fitted for result in results]
    summary: dict[str, Any] = {
        "share": [result.two_point[0] for result in results],
        "unseen": [
            (fitted.totals == 0).sum() if fitted else NEIGHBOURHOOD_COUNT for fitted in fits
        ],
    }
    if any(texture.source.foreground_text for texture in textures):
        summary["foreground"] = [texture.source.foreground_text for texture in textures]
    missing_prop = np.full(NEIGHBOURHOOD_COUNT, np.nan)

    source_references = dict(zip([texture.source for texture in textures], references, strict=True))
    note = _format_planes_note([source.view for source in source_references])
    for source, reference in source_references.items():
        note += reference.format_assumptions(source)
    display_names = [
        texture.short_name if len(source_references) == 1 else f"“{texture.name}”"
        for texture in textures
    ]
    reference_indices = [textures.index(reference.texture) for reference in references]
    likenesses = [result.likeness for result in results]
    likeness_rows = [
        (
            name,
            names[index],
            likeness.alike,
            likeness.distance,
            *likeness.usual,
            likeness.differs_in,
            likeness.conclusive,
        )
        for name, index, likeness in zip(names, reference_indices, likenesses, strict=True)
        if likeness
    ]
    phases = pd.concat([result.phases for result in results], ignore_index=True)
    curves = pd.concat([result.curves for result in results], ignore_index=True)
    return Comparison(
        verdict=_format_verdict(display_names, reference_indices, likenesses),
        likeness=pd.DataFrame(likeness_rows, columns=["texture", "reference", *_LIKENESS_COLUMNS]),
        phases=phases.filter(_PHASE_COLUMNS),
        curves=curves.filter(_CURVE_COLUMNS),
        distance=options.distance,
        distances=pd.DataFrame(_compute_distances(fits, options.distance, rng), names, names),
        summary=pd.DataFrame(summary, names),
        prop=pd.DataFrame([fitted.prop if fitted else missing_prop for fitted in fits], names).T,
        two_point=pd.DataFrame([result.two_point for result in results], names).T,
        lineal_path=pd.DataFrame([result.lineal_path for result in results], names).T,
        note=note,
    )


def _measure_texture(
    name: str, texture: Texture, reference: Reference, max_distance: int
) -> _Measurements:
    source = texture.source
    region = texture.compute_region()
    binary = texture.crop(source.binary)
    phases = binary if source.phase_values is None else texture.crop(source.pixels)
    spacing, unit = reference.convert_spacing(source.view)
    options: dict[str, Any] = {"channel_axis": "none"}

    with progress_range(0, 0.1):
        is_whole = source.labels is None
        fitted = fit(binary, region, **options) if is_whole else _fit_region(binary, region)
    with progress_range(0.1, 0.2):
        phase_table = describe_with_totals(phases, region, spacing).reset_index()
    with progress_range(0.3, 0.3):
        values = phase_table["phase"].to_numpy()
        curve_table = _build_curve_table(phases, region, spacing, values, max_distance)
    with progress_range(0.6, 0.1):
        options |= {"max_distance": max_distance, "ndim": len(spacing), "spacing": spacing}
        two_point = two_point_correlation(binary, region, **options)
        lineal = lineal_path(binary, region, **options)
    with progress_range(0.7, 0.3):
        likeness = None if texture is reference.texture else reference.compute_likeness(texture)

    def add_identifiers(table: pd.DataFrame) -> pd.DataFrame:
        codes = reference.convert_codes(source, table["phase"].to_numpy())
        return table.assign(texture=name, unit=str(unit), phase=codes)

    tables = add_identifiers(phase_table), add_identifiers(curve_table)
    return _Measurements(likeness, *tables, fitted, two_point, lineal)


def _fit_region(binary: Array, region: Array) -> Fit | None:
    """Fit a labelled region, which may be absent from some planes, or too thin for any fit."""
    if min(binary.shape[-2:]) < 3:
        return None
    counts = count_neighbourhoods(binary, region, np.array([False, True]))
    return fit_counts(counts) if counts.any() else None


def _build_curve_table(
    phases: Array, region: Array, spacing: tuple[float, ...], values: np.ndarray, max_distance: int
) -> pd.DataFrame:
    """Return a row per phase, axis and measurable distance. The axis "all" pools the others."""
    step_lengths = dict(enumerate(normalize_spacing(spacing, len(spacing)), -len(spacing)))
    distances = np.arange(max_distance + 1) * min(spacing)
    axes = ["all", *"zyx"[-len(spacing) :]]
    tables = []
    for value in track_progress(list(values)):
        two_point_curves, lineal_curves = (
            compute_curves_by_axis(
                phases, region, np.array([value]), max_distance, step_lengths, is_lineal
            )
            for is_lineal in track_progress((False, True))
        )
        for axis, two_point, lineal in zip(axes, two_point_curves, lineal_curves, strict=True):
            columns = {"distance": distances, "two_point": two_point, "lineal_path": lineal}
            tables.append(pd.DataFrame(columns).assign(phase=value, axis=axis))
    return pd.concat(tables).dropna(subset="two_point")


def _compute_distances(fits: list[Fit | None], distance: str, rng: Rng) -> np.ndarray:
    """Return the matrix of the paper's `distance`, with NaN where there is no fit."""
    generator = np.random.default_rng(rng)

    def compute_vector(fitted: Fit | None) -> np.ndarray:
        if fitted is None:
            return np.full(NEIGHBOURHOOD_COUNT, np.nan)
        if distance == "de":
            return prop(synthesize(fitted.beta, (64, 64), rng=generator))
        return fitted.prop if distance == "dt" else fitted.tx

    return squareform(pdist([compute_vector(fitted) for fitted in fits]))


def _format_verdict(
    names: list[str], reference_indices: list[int], likenesses: list[Likeness | None]
) -> str:
    """Summarize the `likenesses`, which are None for references, in a sentence or two."""
    has_one_reference = len(set(reference_indices)) == 1
    reference = names[reference_indices[0]] if has_one_reference else "the rest of the same image"
    compared = [
        (name, likeness) for name, likeness in zip(names, likenesses, strict=True) if likeness
    ]
    if not compared:
        return f"Described {reference}. To judge its likeness, add a second layer or region."
    name, worst = max(
        compared,
        key=lambda pair: (
            not pair[1].alike,
            pair[1].conclusive,
            pair[1].distance / pair[1].usual[1],
        ),
    )
    alike_count = sum(likeness.alike for _, likeness in compared)
    details = f"distance {worst.distance:.2f}; usually up to {worst.usual[1]:.2f}"
    if worst.alike:
        subject = f"{name} is" if len(compared) == 1 else f"all {alike_count} textures are"
        qualifier = "" if len(compared) == 1 else "largest "
        text = (
            f"{subject} like {reference}: they differ no more than parts of one texture do "
            f"({qualifier}{details})."
        )
    elif not worst.conclusive:
        text = f"the sample is too small to tell whether {name} is like {reference}."
        if len(compared) > 1:
            text += f" Alike: {alike_count} of {len(compared)} textures."
    elif len(compared) == 1:
        text = (
            f"{name} is not like {reference}: they differ most in {worst.differs_in} ({details})."
        )
    else:
        verb = "is" if alike_count < 2 else "are"
        text = (
            f"{alike_count or 'none'} of {len(compared)} textures {verb} like {reference}. "
            f"The furthest, {name}, differs most in {worst.differs_in} ({details})."
        )
    if worst.conclusive and abs(worst.distance / worst.usual[1] - 1) < _BORDERLINE_MARGIN:
        text += " That is borderline."
    if any(likeness.pattern_width == 1 for _, likeness in compared):
        text += " Where a region is too thin for patterns, only the values were compared."
    return text[0].upper() + text[1:]


def _format_planes_note(views: list[LayerView]) -> str:
    # The verdict does use colour, so the sentence on conversion to grey is removed.
    notes = {view.names[0]: view.format_note().partition(" Colour")[0] for view in views}
    notes = {name: note for name, note in notes.items() if note}
    if len(set(notes.values())) == 1:
        return next(iter(notes.values()))
    return "".join(f" {name}:{note}" for name, note in notes.items())
