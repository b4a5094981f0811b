"""Install the package as users do, from a wheel and from git, and check that each works."""

import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
UV = (sys.executable, "-m", "uv", "--quiet")
IMPORT_ALL_SCRIPT = """
import npe2
import napari_binatex as bt

npe2.PluginManifest.from_distribution("napari-binatex").validate_imports()
for module in (bt, bt.layers):
    for name in module.__all__:
        getattr(module, name)
"""


def main():
    with tempfile.TemporaryDirectory() as directory:

        def run_command(*command):
            subprocess.run(command, cwd=directory, check=True)

        def install_package(url):
            requirement = f"napari-binatex[all] @ {url}"
            run_command(
                *UV,
                "pip",
                "install",
                "-p",
                python,
                "--reinstall-package=napari-binatex",
                requirement,
            )

        python = Path(directory, "env", "Scripts" if sys.platform == "win32" else "bin", "python")
        run_command(*UV, "venv", "-p", sys.executable, "env")
        run_command(
            *UV, "build", "--out-dir", directory, ROOT
        )  # The wheel is built from the sdist.
        (wheel,) = Path(directory).glob("*.whl")
        install_package(wheel.as_uri())
        run_command(python, "-I", ROOT / "scripts" / "demo.py", "demo.png")
        run_command(python.with_name("binatex"), "--version")

        # The code is the same, so only a file missing from git can fail: import all declared names.
        install_package(f"git+{ROOT.as_uri()}")
        run_command(python, "-I", "-c", IMPORT_ALL_SCRIPT)


if __name__ == "__main__":
    main()
