"""`binatex inpaint` and `binatex synthesize`: from one file to another."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from ..autologistic.fitting import Fit
from ..core.image_stack import ChannelAxis, ImageStack, load_array, normalize_spacing
from ..core.phases import find_binary_values
from ..io.file_access import PathLike, wrap_read_errors
from ..io.grids.grid import is_masked_or_nan
from ..io.grids.parsing import parse_number
from ..io.images.formats import check_writable_suffix, read_all_series, select_series, write_image
from ..io.images.image_data import (
    Calibration,
    ImageData,
    Metadata,
    add_mask,
    get_data_bar_mask,
    get_full_scale,
    pad_over_data_bar,
)
from ..io.images.masks import align_mask, decode_mask, is_label_file, needs_alignment
from ..io.images.text_grids import restore_grid_corner
from ..io.models.serialization import load_model
from ..io.output import reserve_output
from ..synthesis.guides import format_guide_note
from ..synthesis.inpainting import MISFIT_NOTE, InpaintingPlan
from ..synthesis.realisations import draw_realisations
from ..synthesis.sources import Sections
from ..synthesis.synthesis_options import InpaintOptions, SynthesisOptions

_BETA_LENGTH = 5
# The keys of `ImageData.metadata` that describe where an image lies.
_POSITION_KEYS = ("grid", "geotiff_tags", "orientation", "stored_orientation")


def inpaint_file(
    image: PathLike,
    output: PathLike,
    *,
    hole: PathLike | None = None,
    example: PathLike | None = None,
    region: PathLike | None = None,
    guide: Sequence[PathLike] = (),
    variable: str | None = None,
    ndim: int | None = None,
    spacing: Sequence[float] | None = None,
    overwrite: bool = False,
    **options: Any,
) -> None:
    """Fill a file's `hole`, or else its missing cells. `options` are those of `inpaint`."""
    check_writable_suffix(output)
    inputs = [path for path in (image, hole, example, region) if path is not None]
    inputs += [_split_variable(path)[0] for path in guide]
    with reserve_output(output, _format_job("inpaint", variable), inputs, overwrite=overwrite):
        source = _read_source(image, variable)
        leading_axes = _get_leading_axes(source)
        has_depth = leading_axes.endswith(("Z", "Q"))
        if ndim is None:
            ndim = 3 if "Z" in leading_axes or has_depth else 2
        if ndim == 3 and not has_depth:
            raise ValueError(
                f"{Path(image).name} has the axes {source.axes}, which do not end in a volume. "
                f"Fill it plane by plane, with ndim 2."
            )
        cells = _find_cells_to_fill(source, hole)
        region_mask = region and _read_mask(region, source)
        source = replace(source, calibration=_set_spacing(source.calibration, spacing, ndim))
        geometry = {"ndim": ndim, "spacing": source.get_pixel_size(ndim)[0]}
        plan = InpaintingPlan(
            source.data,
            _reduce_to_pixels(cells, source.channel_axis),
            InpaintOptions.from_arguments(_set_kind(options, source) | geometry),
            source=example and _read_example(example, variable, source.channel_axis),
            region=region_mask,
            guide=_read_guides(guide),
            channel_axis=source.channel_axis,
        )
        write_image(output, restore_grid_corner(_merge_fill(source, plan.draw_fills(), cells)))
        if plan.check_model() is False:
            _print_warning(MISFIT_NOTE)
        if guide and not any(plan.guide_scores):
            _print_warning(format_guide_note(plan.guide_scores))


def _print_warning(message: str) -> None:
    if message:
        tqdm.write(message.strip(), sys.stderr)  # This keeps the progress bar intact.


def _format_job(command: str, variable: str | None) -> str:
    """Return the name in an output's provenance. Each variable of a file is another input."""
    return command if variable is None else f"{command} --variable {variable}"


def _find_cells_to_fill(source: ImageData, hole: PathLike | None) -> np.ndarray:
    """Return a mask of the shape of `source.data`. The data bar is never filled."""
    if hole is None:
        cells = is_masked_or_nan(source.data) & ~get_data_bar_mask(source)
        if not cells.any():
            raise ValueError("The image has no missing cells. Give a mask of the hole to fill.")
        return cells
    stack = ImageStack.from_array(source.data, source.channel_axis)
    cells = stack.check_mask(_read_mask(hole, source), "hole")
    if stack.channel_axis is not None:
        cells = np.expand_dims(cells, stack.channel_axis)
    return np.broadcast_to(cells, source.data.shape) & ~get_data_bar_mask(source)


def _reduce_to_pixels(cells: np.ndarray, channel_axis: ChannelAxis) -> np.ndarray:
    """Drop the channel axis of `cells` if they are the same in every channel."""
    if not isinstance(channel_axis, int):
        return cells
    pixels = np.asarray(cells.any(channel_axis))
    return pixels if (pixels == cells.all(channel_axis)).all() else cells


def _merge_fill(source: ImageData, filled: np.ndarray, cells: np.ndarray) -> ImageData:
    """Return `source` with `cells` from `filled`, and opaque. Several fills are a first axis."""
    data = np.where(cells, np.ma.getdata(filled), np.ma.getdata(source.data))
    missing = np.where(cells, np.ma.getmaskarray(filled), np.ma.getmaskarray(source.data))
    alpha = source.alpha
    if alpha is not None:
        is_filled = cells & ~missing
        is_filled = is_filled.all(-1) if source.is_colour else is_filled
        alpha = np.where(is_filled, get_full_scale(alpha.dtype), alpha)
    axes = source.axes.rjust(data.ndim, "Q")
    return replace(source, data=add_mask(data, missing), axes=axes, alpha=alpha)


def synthesize_file(
    examples: Sequence[PathLike],
    output: PathLike,
    *,
    shape: Sequence[int],
    known: PathLike | None = None,
    source_guide: Sequence[PathLike] = (),
    guide: Sequence[PathLike] = (),
    shares: Mapping[float, float | Path] | None = None,
    variable: str | None = None,
    ndim: int | None = None,
    spacing: Sequence[float] | None = None,
    overwrite: bool = False,
    **options: Any,
) -> None:
    """Synthesise from an example, a saved Fit, three sections (xy, xz and yz), or β.

    `options` are those of `synthesize`.
    """
    beta = [parse_number(str(token)) for token in examples]
    if len(beta) == _BETA_LENGTH and None not in beta:
        examples = []
    elif len(examples) not in (1, 3):
        raise ValueError("Give one example, three sections (xy, xz and yz), or five numbers.")
    check_writable_suffix(output)
    inputs = [path for path in (*examples, known) if path is not None]
    map_paths = {value: item for value, item in (shares or {}).items() if isinstance(item, Path)}
    inputs += [_split_variable(path)[0] for path in (*source_guide, *guide, *map_paths.values())]
    if source_guide and len(examples) == 3:
        raise ValueError("--source-guide needs one example, not three sections. Use Python.")
    with reserve_output(output, _format_job("synthesize", variable), inputs, overwrite=overwrite):
        has_sections = len(examples) == 3
        has_image = bool(examples) and not _is_model_file(examples[0])
        template = _read_source(examples[0], variable) if has_image else ImageData(np.empty((0, 0)))
        leading_axes = _get_leading_axes(template)
        if ndim is None:
            ndim = 2 if leading_axes.endswith("T") else min(len(shape), 3)

        depth = None
        if has_sections:  # The rows of the xz section run along z.
            depth = _read_source(examples[1], variable).calibration.get("Y")
        elif ndim == 3 and not leading_axes:  # One plane is the example for every direction.
            depth = template.calibration.get("X")
        calibration = {a: item for a, item in template.calibration.items() if a in "ZYX"[-ndim:]}
        if depth is not None and ndim == 3:
            calibration["Z"] = Calibration(depth.spacing, depth.unit)
        template = replace(template, calibration=_set_spacing(calibration, spacing, ndim))

        # Channels go last, where they are the same axis for any shape.
        channel_axis: ChannelAxis = "none" if template.channel_axis == "none" else -1
        sources = [_read_example(path, variable, channel_axis) for path in examples] or [beta]
        maps: dict[float, Any] = {
            value: _read_fraction_map(path) for value, path in map_paths.items()
        }
        options |= {
            "ndim": ndim,
            "spacing": template.get_pixel_size(ndim)[0],
            "shares": shares and {**shares, **maps},
        }
        realisations = draw_realisations(
            Sections(*sources) if has_sections else sources[0],
            tuple(shape),
            SynthesisOptions.from_arguments(_set_kind(options, template)),
            known=known and _read_example(known, variable, channel_axis),
            source_guide=_read_guides(source_guide),
            guide=_read_guides(guide),
            channel_axis=channel_axis,
        )
        if not any(realisations.guide_scores):
            _print_warning(format_guide_note(realisations.guide_scores))
        result = realisations.images
        if has_image and result.dtype == bool:  # Restore the example's two phase codes.
            codes = np.concatenate([np.ma.compressed(source) for source in sources])
            result = find_binary_values(codes[None])[result.view(np.uint8)]
        if known is not None:
            template = _move_to_grid(template, _read_source(known, variable), spacing, ndim)
        elif grid_paths := [*guide, *map_paths.values()]:
            grid = _read_source(*_split_variable(grid_paths[0]))
            template = _move_to_grid(template, grid, spacing, ndim)
        write_image(output, _create_synthesis_image(template, result, ndim))


def _set_kind(options: dict[str, Any], image: ImageData) -> dict[str, Any]:
    """Resolve the kind "auto" for a file that declares labels, as for a Labels layer."""
    if image.metadata.get("is_labels") and options.get("kind", "auto") == "auto":
        return options | {"kind": "phases"}
    return options


def _move_to_grid(
    template: ImageData, known: ImageData, spacing: Sequence[float] | None, ndim: int
) -> ImageData:
    """Give `template` the position and cell size of the known cells, if their file states one."""
    if known.calibration.get("X", Calibration()).origin is None:
        return template
    metadata: Any = {k: v for k, v in template.metadata.items() if k not in _POSITION_KEYS}
    metadata |= {k: v for k, v in known.metadata.items() if k in _POSITION_KEYS}
    calibration = {a: item for a, item in known.calibration.items() if a in "ZYX"[-ndim:]}
    return replace(
        template, calibration=_set_spacing(calibration, spacing, ndim), metadata=metadata
    )


def _create_synthesis_image(template: ImageData, result: np.ndarray, ndim: int) -> ImageData:
    """Name the axes of `result`, and give it the calibration and metadata of `template`."""
    channel_letter = next((letter for letter in "SC" if letter in template.axes), "")
    axes = "ZYX"[-ndim:].rjust(result.ndim - len(channel_letter), "Q")
    if channel_letter == "C":
        result = np.moveaxis(result, -1, -3)
    axes = axes[:-2] + {"": "YX", "C": "CYX", "S": "YXS"}[channel_letter]
    metadata = template.metadata.copy()
    metadata.pop("data_bar_height", None)
    image = replace(template, data=result, axes=axes, alpha=None, metadata=metadata)
    return restore_grid_corner(image)


def _get_leading_axes(image: ImageData) -> str:
    """Return the letters of the axes that are neither channels, rows nor columns."""
    return "".join(letter for letter in image.axes if letter not in "SCYX")


def _set_spacing(
    calibration: Mapping[str, Calibration], spacing: Sequence[float] | None, ndim: int
) -> dict[str, Calibration]:
    """Return `calibration` with the user's `spacing`, if there is one, in the unit of x."""
    updated = dict(calibration)
    if spacing is not None:
        normalize_spacing(spacing, ndim)
        unit = calibration.get("X", Calibration()).unit
        for axis, size in zip("ZYX"[-ndim:], spacing, strict=True):
            updated[axis] = updated.get(axis, Calibration())._replace(spacing=size, unit=unit)
    return updated


def _is_model_file(path: PathLike) -> bool:
    return Path(path).suffix.lower() == ".binatex"


def _read_source(path: PathLike, variable: str | None, option: str = "--variable") -> ImageData:
    """Read an image into memory. A label image with a palette keeps its codes."""
    images = read_all_series(path, apply_palette=False)
    if "palette" in images[0].metadata and not is_label_file(path):
        images = read_all_series(path)
    elif "palette" in images[0].metadata:  # A blend of two indices would be an unrelated colour.
        images = [replace(x, metadata=x.metadata | Metadata(is_labels=True)) for x in images]
    with wrap_read_errors(path):
        image = select_series(images, variable, option)
        return replace(image, data=load_array(image.data))


def _read_example(path: PathLike, variable: str | None, channel_axis: ChannelAxis) -> Any:
    """Read a saved Fit, or values with their channels along `channel_axis`."""
    if _is_model_file(path):
        model = load_model(path)
        if not isinstance(model, Fit):
            raise TypeError(f"This job needs a Fit, but the model is a {type(model).__name__}.")
        return model
    image = _read_source(path, variable)
    # A masked array, so that an example of the image's own shape is not taken as a region.
    values = np.ma.asarray(image.data)
    if isinstance(image.channel_axis, int) != isinstance(channel_axis, int):
        raise ValueError(f"Either all the images need channels or none, but {path} differs.")
    if isinstance(image.channel_axis, int) and isinstance(channel_axis, int):
        return np.moveaxis(values, image.channel_axis, channel_axis)
    return values


def _split_variable(path: PathLike) -> tuple[PathLike, str | None]:
    """Split FILE:NAME, unless a file has that whole name."""
    file_name, _, variable = str(path).rpartition(":")
    has_variable = file_name and not Path(path).exists() and Path(file_name).exists()
    return (file_name, variable) if has_variable else (path, None)


def _read_guides(paths: Sequence[PathLike]) -> list[np.ndarray] | None:
    """Read every channel of every file."""
    images = (_read_source(*_split_variable(path), "FILE:NAME") for path in paths)
    stacks = (ImageStack.from_array(image.data, image.channel_axis, "guide") for image in images)
    return [channel for stack in stacks for channel in stack.channels] or None


def _read_fraction_map(path: PathLike) -> np.ndarray:
    channels = _read_guides([path]) or []
    if len(channels) > 1:
        raise ValueError(f"A map in --shares needs one channel, but {path} has {len(channels)}.")
    return channels[0]


def _read_mask(path: PathLike, source: ImageData) -> np.ndarray:
    """Read a mask file as true in its foreground, on the grid of `source`."""
    image = _read_source(path, None)
    with wrap_read_errors(path):
        mask = decode_mask(image).labels
    if needs_alignment(mask, source):
        mask, _ = align_mask(mask, source)
    return pad_over_data_bar(mask.data != 0, source)
