import subprocess
import sys
import threading

from numba.core import event

from napari_binatex.plugin import warmup


def test_warm_up_loads_all_kernels_for_inpaint_and_measure():
    code = """
from numba.core import event
from skimage import data
import napari_binatex as bt
from napari_binatex.plugin import warmup
for name in warmup.WARM_UP_STEPS:
    list(warmup.iterate_warm_up(name, lambda: None, has_plots=True))
grey = data.gravel()[:99, :99]
with event.install_recorder("numba:compiler_lock") as loading:
    bt.inpaint(grey > 120, grey > 200)
    bt.inpaint(grey, grey > 200)
    bt.measure(grey, grey // 64)
print(len(loading.buffer))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "0"


def test_helper_runs_once_and_only_if_a_kernel_is_compiled(monkeypatch):
    results = []
    run = subprocess.run
    monkeypatch.setattr(subprocess, "run", lambda *args, **kw: results.append(run(*args, **kw)))
    monkeypatch.setattr("os.process_cpu_count", lambda: 2)
    monkeypatch.setitem(warmup.WARM_UP_STEPS, "fit", [])

    def simulate_compilation():
        with event.trigger_event("numba:compile"):
            pass

    def get_exit_codes(prepare):
        list(warmup.iterate_warm_up("fit", prepare, has_plots=False))
        for thread in threading.enumerate():
            if thread.name == "binatex-helper":
                thread.join()
        return [result.returncode for result in results]

    warmup._start_helper.cache_clear()
    assert get_exit_codes(lambda: None) == []
    assert get_exit_codes(simulate_compilation) == [0]
    assert get_exit_codes(simulate_compilation) == [0]
