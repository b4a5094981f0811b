"""Set up the project, then open the demo or run all checks. Any Python with pip can start it.

python scripts/run.py demo
python scripts/run.py test [tox arguments]
"""

import ast
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PYTHON_VERSION = (ROOT / ".python-version").read_text().strip()
INTERPRETER = "Scripts/python.exe" if os.name == "nt" else "bin/python"
# This environment holds only uv, which finds or installs PYTHON_VERSION for the others.
BOOTSTRAP_PYTHON = ROOT / ".uv" / INTERPRETER
# Not .venv, which tox makes a file that points at its own environment (PEP 832).
DEMO_DIRECTORY = ROOT / ".demo"
DEMO_PYTHON = DEMO_DIRECTORY / INTERPRETER
# Not `python -m uv`: the uv that tox starts would inherit that interpreter as its target.
UV = [BOOTSTRAP_PYTHON.with_stem("uv"), "--quiet"]
# What Qt and OpenGL need on Debian and Ubuntu, and a virtual screen.
SYSTEM_PACKAGES = """
    xvfb xauth git libgl1 libegl1 libgl1-mesa-dri libglx-mesa0 libglib2.0-0 libfontconfig1
    fonts-dejavu-core libdbus-1-3 libxkbcommon-x11-0 libxcb-cursor0 libxcb-icccm4 libxcb-image0
    libxcb-keysyms1 libxcb-randr0 libxcb-render-util0 libxcb-shape0 libxcb-xinerama0
"""
XVFB_COMMAND = ["xvfb-run", "-a", "-s", "-screen 0 1400x900x24"]
# uv's environment variable for each key of pip's configuration.
UV_VARIABLES = {"index-url": "UV_DEFAULT_INDEX", "cert": "SSL_CERT_FILE"}


def run_command(*command, **variables):
    """Run `command` with defaults for these environment variables, and exit if it fails."""
    environment = variables | dict(os.environ)
    # Offscreen Qt cannot show an image layer.
    if environment.get("QT_QPA_PLATFORM") == "offscreen":
        del environment["QT_QPA_PLATFORM"]
    # Without bytecode files, each of the many subprocesses would compile napari's sources again.
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    if status := subprocess.run(command, cwd=ROOT, env=environment, check=False).returncode:
        sys.exit(status)


def list_missing_packages():
    query = ["dpkg-query", "-W", "-f", "${db:Status-Status} ${Package} ${Provides}\n"]
    lines = subprocess.check_output(query, text=True).replace(",", " ").splitlines()
    installed = {name for line in lines if line.startswith("installed ") for name in line.split()}
    return [name for name in SYSTEM_PACKAGES.split() if name not in installed]


def install_system_packages():
    if not shutil.which("apt-get"):
        print(f"If Qt does not start, install your system's equivalents of:{SYSTEM_PACKAGES}")
        return
    if not (missing := list_missing_packages()):
        return
    sudo = [] if os.geteuid() == 0 else ["sudo", "-n"]
    if sudo and not (
        shutil.which("sudo") and subprocess.run([*sudo, "true"], check=False).returncode == 0
    ):
        line = f"sudo apt-get update && sudo apt-get install -y {' '.join(missing)}"
        sys.exit(f"Some system packages are missing. Run this, then try again:\n\n    {line}")
    apt = [*sudo, "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]
    run_command(*apt, "update")
    run_command(*apt, "install", "-y", "--no-install-recommends", *missing)


def install_uv():
    """Install uv, and return the variables that give it pip's package index and certificates."""
    if not BOOTSTRAP_PYTHON.exists():
        venv.create(ROOT / ".uv", with_pip=True, clear=True)
    pip = [BOOTSTRAP_PYTHON, "-m", "pip"]
    run_command(*pip, "install", "--quiet", "uv")
    variables = {"UV_HTTP_TIMEOUT": "180"}
    configuration = subprocess.check_output([*pip, "config", "list"], text=True)
    # Keys from the environment, which begin with ":env:", override those from files.
    for line in sorted(configuration.splitlines(), key=lambda line: line.startswith(":env:")):
        key, _, value = line.partition("=")
        if name := UV_VARIABLES.get(key.rpartition(".")[2]):
            variables[name] = ast.literal_eval(value)
    return variables


def run_checks(tox_arguments, uv_variables):
    screen = XVFB_COMMAND if sys.platform == "linux" else []
    tox = [*UV, "tool", "run", "--python", PYTHON_VERSION, "--with", "tox-uv", "tox"]
    parallel = ["run-parallel", "--parallel", "2", "--parallel-no-spinner"]
    print("Running the checks. Each one's output appears when it ends.", flush=True)
    run_command(*screen, *tox, *parallel, *tox_arguments, **uv_variables)


def run_demo(uv_variables):
    print(f"Installing napari and the plugin in .demo, on Python {PYTHON_VERSION}.", flush=True)
    options = ["--allow-existing", "--no-project", "--python", PYTHON_VERSION]
    run_command(*UV, "venv", *options, DEMO_DIRECTORY, **uv_variables)
    run_command(*UV, "pip", "install", "--python", DEMO_PYTHON, "-e", ".[all]", **uv_variables)
    has_display = os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
    if sys.platform == "linux" and not has_display:
        run_command(*XVFB_COMMAND, DEMO_PYTHON, "scripts/demo.py", "demo.png")
    else:
        run_command(DEMO_PYTHON, "scripts/demo.py")


def main():
    if sys.argv[1:2] not in (["demo"], ["test"]):
        sys.exit(__doc__)
    if sys.platform == "linux":
        install_system_packages()
    uv_variables = install_uv()
    if sys.argv[1] == "test":
        run_checks(sys.argv[2:], uv_variables)
    else:
        run_demo(uv_variables)


if __name__ == "__main__":
    main()
