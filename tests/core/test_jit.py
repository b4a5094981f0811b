import gc
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import cloudpickle
import numba

import napari_binatex
from napari_binatex.core.jit import _CacheFiles
from napari_binatex.core.tiling import _transpose

CALLER = """
from .callee import get_value
from .core.jit import kernel

@kernel
def call():
    return get_value()
"""
CALLEE = """
from .core.jit import kernel

@kernel
def get_value():
    return {}
"""
SCRIPT = "from package.caller import call; print(call(), len(call.stats.cache_hits))"


def test_cache_is_reused_until_a_callee_in_another_file_changes(tmp_path, monkeypatch):
    package = tmp_path / "package"
    (package / "core").mkdir(parents=True)
    shutil.copy(Path(napari_binatex.__file__).parent / "core" / "jit.py", package / "core")
    (package / "caller.py").write_text(CALLER)
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))

    def run_with_callee(value):
        (package / "callee.py").write_text(CALLEE.format(value))
        command = [sys.executable, "-B", "-c", SCRIPT]
        return subprocess.check_output(command, cwd=tmp_path, text=True).split()

    assert run_with_callee(1) == ["1", "0"]
    assert run_with_callee(1) == ["1", "1"]
    assert run_with_callee(2) == ["2", "0"]


def test_concurrent_saves_never_give_a_signature_the_code_of_another(tmp_path, monkeypatch):
    first, second = (_CacheFiles(str(tmp_path), "kernel", "sources") for _ in range(2))
    save_data = first._save_data

    def save_data_after_other_process(name, data):
        monkeypatch.setattr(second, "_load_index", dict)  # It had read the index before.
        second.save("float32", "code for float32")
        save_data(name, data)

    monkeypatch.setattr(first, "_save_data", save_data_after_other_process)
    first.save("uint8", "code for uint8")
    assert [first.load(key) for key in ("uint8", "float32")] == [
        "code for uint8",
        "code for float32",
    ]


def test_garbage_collector_is_enabled_again_after_compilation():
    assert numba.njit(lambda: 1)() == 1
    assert gc.isenabled()


def test_kernel_is_pickled_by_name():
    data = cloudpickle.dumps(_transpose)
    assert pickle.loads(data) is _transpose
    assert len(data) < 100
