import shlex

import numpy as np
import pandas as pd
import pytest
import tifffile
from napari.layers import Image, Labels, Shapes
from npe2 import PluginManifest
from synthetic_images import make_field

import napari_binatex as bt
from napari_binatex.cli.main import main
from napari_binatex.layers.layer_job import Call
from napari_binatex.plugin.code_export import (
    ExportFiles,
    RecordedCall,
    build_command,
    format_script,
)

LABELS = np.kron([[1, 2]], np.ones((32, 32), np.uint8))
NOISE = np.random.default_rng(0).integers(0, 255, (2, *LABELS.shape), np.uint8)


def test_command_lists_channels_in_model_order(viewer, npe2pm, tmp_path):
    npe2pm.register(PluginManifest.from_distribution("napari-binatex"))
    layers = []
    for stain, pixels in zip(("gfp", "dapi"), NOISE, strict=True):
        path = tmp_path / f"B02_{stain}.asc"
        bt.layers.write_layer(path, Image(pixels))
        layers += viewer.open(path, plugin="napari-binatex")
    channels = [Image(NOISE[1], name="A01_dapi"), Image(NOISE[0], name="A01_gfp")]
    (call,) = bt.layers.classify.job(bt.layers.train(channels, Labels(LABELS)), layers).calls
    command, _ = build_command(
        RecordedCall.from_result(call, None).call, ExportFiles(lambda: tmp_path)
    )
    assert "--channels dapi gfp" in command


def test_script_reruns_but_does_not_overwrite_an_edited_output(tmp_path):
    (tmp_path / "images").mkdir()
    tifffile.imwrite(tmp_path / "images" / "a.tif", NOISE[0])
    output = tmp_path / "classes.csv"
    arguments = {
        "folder": tmp_path / "images",
        "model": bt.TextureClassifier().fit(list(NOISE), ["a", "b"]),
        "output": output,
        "overwrite": True,
    }
    step = RecordedCall.from_result(Call("classify_folder", arguments, ()), None)
    for _ in range(2):
        files = ExportFiles(lambda: tmp_path)
        script = format_script([step], files)
        files.create_save_job().run()
        exec(script, {})
    edited = pd.read_csv(output).assign(comment="checked").to_csv(index=False)
    output.write_text(edited, newline="")
    with pytest.raises(FileExistsError, match="overwrite"):
        exec(script, {})
    assert output.read_bytes().decode() == edited


@pytest.mark.parametrize("function", ["inpaint", "synthesize"])
def test_exports_repeat_a_guided_job(viewer, tmp_path, function):
    field = make_field(0, 2, (48, 48))
    image = viewer.add_image((field > 0).astype(np.uint8), name="facies")
    guide = viewer.add_image(field, name="seismic")
    trend = viewer.add_image(np.tile(np.linspace(0.2, 0.6, 48), (48, 1)), name="trend")
    hole = viewer.add_layer(Shapes([[10, 10], [30, 30]], name="hole"))
    job = bt.layers.inpaint.job(image, hole, guide=[guide], rng=1)
    if function == "synthesize":
        keywords = {"source_guide": [guide], "guide": [guide], "shares": {1: trend}}
        job = bt.layers.synthesize.job(image, (48, 48), rng=1, **keywords)
    expected = job.run()
    step = RecordedCall.from_result(job.calls[0], expected)
    files = ExportFiles(lambda: tmp_path)
    namespace = {"viewer": viewer}
    exec(format_script([step], files), namespace)
    np.testing.assert_array_equal(namespace["result"].data, expected.data)
    tokens = shlex.split(build_command(step.call, files)[0])
    files.create_save_job().run()
    assert main(tokens[1:]) == 0
    np.testing.assert_array_equal(tifffile.imread(tokens[tokens.index("-o") + 1]), expected.data)
