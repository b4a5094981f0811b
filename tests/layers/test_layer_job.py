import subprocess
import sys


def test_layer_functions_do_not_import_qt_and_package_import_is_lazy():
    code = (
        "import sys, napari_binatex as bt\n"
        "assert not {'numba', 'napari', 'numpy'} & set(sys.modules)\n"
        "[getattr(bt.layers, name) for name in bt.layers.__all__]\n"
        "assert not {'PyQt6.QtWidgets', 'PySide6.QtWidgets'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
