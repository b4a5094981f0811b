"""The docstrings' examples, the manual's code and the example scripts all run."""

import doctest
import inspect
import re
import runpy
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
from PIL import Image

import napari_binatex as bt

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CODE_BLOCK = re.compile(r"```python\n(.*?)```", re.DOTALL)
PUBLIC_OBJECTS = {
    f"{prefix}.{name}": getattr(module, name)
    for prefix, module in (("bt", bt), ("bt.layers", bt.layers))
    for name in module.__all__
    if name != "layers"
}


@pytest.fixture(autouse=True)
def temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load_example(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))["main"]


@pytest.mark.parametrize("item", PUBLIC_OBJECTS.values(), ids=PUBLIC_OBJECTS)
def test_docstring_example_passes(item):
    text = inspect.getdoc(item)
    test = doctest.DocTestParser().get_doctest(text, {"bt": bt, "np": np}, item.__name__, None, 0)
    failed, attempted = doctest.DocTestRunner().run(test)
    assert attempted
    assert not failed


@pytest.mark.parametrize(
    "name", [name for name in PUBLIC_OBJECTS if not inspect.isclass(PUBLIC_OBJECTS[name])]
)
def test_docstring_has_parameters_and_returns(name):
    text = inspect.getdoc(PUBLIC_OBJECTS[name])
    assert "Parameters\n---" in text
    assert (
        "Returns\n---" in text or inspect.signature(PUBLIC_OBJECTS[name]).return_annotation is None
    )


@pytest.mark.parametrize(
    "page", [p for p in PAGES if CODE_BLOCK.search(p.read_text("utf-8"))], ids=lambda p: p.name
)
def test_manual_code_blocks_run(page):
    names = {}
    exec("\n".join(CODE_BLOCK.findall(page.read_text("utf-8"))), names)
    assert names["bt"] is bt


def test_relative_links_resolve():
    for page in [*PAGES, ROOT / "CONTRIBUTING.md"]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), (page.name, target)


def test_repair_micrograph():
    load_example("repair_micrograph")()
    assert [Image.open(name).mode for name in ("repaired.tif", "phases.tif")] == ["L", "1"]


def test_conditional_realisations():
    load_example("conditional_realisations")()
    assert (
        bt.read_binary("realisations.gslib")[:, [20, 45], [30, 90]].tolist() == [[True, False]] * 10
    )


def test_classify_cells():
    load_example("classify_cells")()
    assert Path("cells.csv").read_text().count("speckled") == pytest.approx(2 * 3 * 12, abs=3)


def test_on_a_cluster(photos):
    load_example("on_a_cluster")()
    expected = bt.feature_maps(photos["gravel"], bt.MC())["entropy"]
    np.testing.assert_array_equal(da.from_zarr("entropy.zarr")[:400, :400], expected[:400, :400])


def test_rulloni(capsys):
    load_example("rulloni")(12)
    bfgs, annealing, _ = re.search(
        r"\| di \| (\S+) \| (\S+) \| (\S+)", capsys.readouterr().out
    ).groups()
    assert float(bfgs) == pytest.approx(float(annealing), abs=0.01)


def test_ito_kim_salcedo(photos, capsys):
    for name in ("brick", "grass"):
        Image.fromarray(photos[name]).save(f"{name}.tif")
    load_example("ito_kim_salcedo")(".", "*.tif")
    assert "| mr_4 + mc_2_5 | 100.0 |" in capsys.readouterr().out
