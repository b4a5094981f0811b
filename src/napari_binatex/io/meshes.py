"""The surface of a phase as a closed triangle mesh, in binary STL or PLY."""

from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ..microstructure.phase_volume import PhaseVolume
from .file_access import PathLike
from .output import open_output

_BYTES_PER_VOXEL = 40
# Just off one half, where voxels that share only an edge would give a saddle exactly on the level.
_LEVEL = 0.501


def write_mesh(
    path: PathLike,
    image: Any,
    phase: Any = None,
    *,
    spacing: Any = None,
    region: Any = None,
    overwrite: bool = False,
) -> None:
    """Write the surface of one phase of a volume, closed where the phase meets the border.

    Parameters
    ----------
    path : path
        It ends in .stl or .ply.
    image : (z, y, x) array of up to 64 values
    phase : number, optional
        The value to enclose; by default the larger of two.
    spacing : three numbers, optional
        The size of a voxel along z, y and x. The vertices are (x, y, z) in its unit, from the
        centre of the first voxel, and the normals point out of the phase.
    region : array, optional
        The sample is where this is non-zero. The surface is closed along its border too.
    overwrite : bool
        Replace an existing file that is not an unedited output of this package.

    Returns
    -------
    None

    Examples
    --------
    >>> import tempfile
    >>> import numpy as np
    >>> import napari_binatex as bt
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     bt.write_mesh(f"{directory}/cube.stl", np.pad(np.ones((4, 4, 4)), 1))
    """
    from skimage.measure import marching_cubes

    writers = {".stl": _write_stl, ".ply": _write_ply}
    if (suffix := Path(path).suffix.lower()) not in writers:
        raise ValueError(f"Cannot write {Path(path).name}. A mesh's name ends in .stl or .ply.")
    volume = PhaseVolume.from_image(image, region, spacing, bytes_per_voxel=_BYTES_PER_VOXEL)
    if volume.ndim != 3:
        raise ValueError(f"A mesh needs a volume, but image has shape {volume.image_shape}.")
    mask = volume.to_image_grid(volume.select_phase(phase), False)
    if not mask.any():
        raise ValueError("The image has no voxel of that phase, so there is no surface to write.")
    vertices, faces, _, _ = marching_cubes(np.pad(mask, 1), _LEVEL)
    # Reversing the axes also turns the faces outward.
    vertices = ((vertices - 1) * volume.voxel_size)[:, ::-1].astype("<f4")
    with open_output(path, overwrite=overwrite) as file:
        writers[suffix](file, vertices, faces)


def _write_stl(file: BinaryIO, vertices: np.ndarray, faces: np.ndarray) -> None:
    records = np.zeros(len(faces), [("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("", "<u2")])
    corners = records["corners"] = vertices[faces]
    # In double precision: the squared area of a nanometre triangle, in metres, underflows single.
    normals = np.cross(corners[:, 1] - corners[:, 0], (corners[:, 2] - corners[:, 0]).astype(float))
    records["normal"] = normals / np.linalg.norm(normals, axis=1, keepdims=True)
    file.write(b"napari-binatex".ljust(80) + len(faces).to_bytes(4, "little"))
    file.write(records.data)


def _write_ply(file: BinaryIO, vertices: np.ndarray, faces: np.ndarray) -> None:
    header = [
        "ply",
        "format binary_little_endian 1.0",
        f"element vertex {len(vertices)}",
        *(f"property float {axis}" for axis in "xyz"),
        f"element face {len(faces)}",
        "property list uchar int vertex_indices",
        "end_header\n",
    ]
    records = np.empty(len(faces), [("count", "u1"), ("indices", "<i4", 3)])
    records["count"] = 3
    records["indices"] = faces
    file.write("\n".join(header).encode() + vertices.tobytes())
    file.write(records.data)
