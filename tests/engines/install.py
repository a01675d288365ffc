"""The engines and clients, each installed on first use and kept in .tools/."""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

PINS = Path(__file__).with_name("pins")
TOOLS = (Path(__file__).parents[2] / ".tools").resolve()
# The installers' settings live in the home directory, which each test replaces.
_ENVIRONMENT = dict(os.environ)


def python_environment(name):
    """A virtual environment with exactly the packages of pins/NAME.txt."""
    pins = PINS / f"{name}.txt"

    def install(directory):
        _run(sys.executable, "-m", "venv", "--without-pip", directory)
        pip = sys.executable, "-m", "pip", "--python", directory / "bin/python"
        _run(*pip, "install", "--quiet", "--no-deps", "--no-compile", "-r", pins)

    return _installed_once(name, sys.base_prefix + pins.read_text(), install)


def conda_environment(name, *packages):
    """With exactly these packages. Java's own list would add some 70, for drawing windows."""

    def install(directory):
        options = "--quiet", "--yes", "--channel", "conda-forge", "--prefix", directory
        _run("micromamba", "create", *options, "--no-deps", *packages)

    return _installed_once(name, " ".join(packages), install)


def _installed_once(name, version, install):
    directory = TOOLS / f"{name}-{hashlib.sha256(version.encode()).hexdigest()[:12]}"
    TOOLS.mkdir(exist_ok=True)
    with (TOOLS / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Each pytest-xdist process comes here.
        if not (stamp := directory / "installed").exists():
            shutil.rmtree(directory, ignore_errors=True)
            install(directory)
            stamp.touch()
    return directory


def _run(*command):
    subprocess.run(command, env=_ENVIRONMENT, check=True)
