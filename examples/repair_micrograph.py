"""Fill a scratch in a grey micrograph, check the phases under it, and save the result as TIFF."""

import numpy as np
import tifffile
from scipy import ndimage
from skimage import data, draw

import napari_binatex as bt


def make_scratched_micrograph():
    image = ndimage.gaussian_filter(data.gravel(), 1)[:256, :256]
    scratch = np.zeros(image.shape, bool)
    scratch[draw.line(20, 10, 230, 240)] = True
    scratch = ndimage.binary_dilation(scratch, iterations=6)
    return np.where(scratch, np.uint8(255), image), scratch


def main():
    image, scratch = make_scratched_micrograph()
    repaired = bt.inpaint(image, scratch, rng=0)
    tifffile.imwrite("repaired.tif", repaired)

    phases = bt.binarize(repaired)
    for name, region in {"outside the scratch": ~scratch, "in the fill": scratch}.items():
        print(
            f"{name}: mean grey {repaired[region].mean():.0f}, "
            f"bright fraction {phases[region].mean():.3f}, lineal path",
            bt.lineal_path(phases, region, max_distance=8)[2::2].round(3),
        )
    bt.write_binary("phases.tif", phases)


if __name__ == "__main__":
    main()
