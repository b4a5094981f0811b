"""The `cooccurrence` subpackage does not shadow the public functions of the same name."""

import subprocess
import sys

import pytest

IMPORT_SUBPACKAGE = "import napari_binatex.cooccurrence.regionprops"
CHECK_FUNCTIONS = """
import napari_binatex as bt
from napari_binatex import cooccurrence

assert cooccurrence is bt.cooccurrence
assert callable(bt.cooccurrence), bt.cooccurrence
assert callable(bt.layers.cooccurrence), bt.layers.cooccurrence
"""


@pytest.mark.parametrize(
    "statements",
    [(IMPORT_SUBPACKAGE, CHECK_FUNCTIONS), (CHECK_FUNCTIONS, IMPORT_SUBPACKAGE, CHECK_FUNCTIONS)],
    ids=["subpackage first", "function first"],
)
def test_cooccurrence_stays_callable_in_any_import_order(statements):
    command = [sys.executable, "-c", "\n".join(statements)]
    process = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stderr
