"""Fit and map an image on disk with dask.distributed. The calls are the same as in memory."""

import dask.array as da
import numpy as np
from distributed import Client, LocalCluster
from skimage import data

import napari_binatex as bt


def main():
    da.from_array(np.tile(data.gravel(), (4, 4)), 1024).to_zarr("gravel.zarr", mode="w")
    image = da.from_zarr("gravel.zarr")
    # For a real cluster, pass the scheduler's address to Client instead.
    options = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": None,
    }
    with LocalCluster(**options) as cluster, Client(cluster):
        print(bt.fit(bt.binarize(image)))
        bt.feature_maps(image, bt.MC())["entropy"].to_zarr("entropy.zarr", mode="w")


if __name__ == "__main__":
    main()
