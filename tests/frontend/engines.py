"""Snakemake and py-tes, in a virtual environment that is built once and kept in .tools/."""

import fcntl
import hashlib
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).parent
TOOLS = HERE.parents[1] / ".tools"


@dataclass
class Engines:
    directory: Path

    @property
    def python(self):
        return self.directory / "bin/python"

    @property
    def new_py_tes(self):
        """Put this on PYTHONPATH for the py-tes of TES 1.1."""
        return self.directory / "py-tes"


def installed_engines():
    pins = (HERE / "snakemake.txt").read_text() + (HERE / "py-tes.txt").read_text()
    digest = hashlib.sha256(f"{sys.base_prefix}{pins}".encode()).hexdigest()[:12]
    engines = Engines(TOOLS / f"engines-{digest}")
    TOOLS.mkdir(exist_ok=True)
    with (TOOLS / "engines.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Each pytest-xdist process comes here.
        if not (stamp := engines.directory / "installed").exists():
            _python("-m", "venv", "--clear", "--without-pip", engines.directory)
            pip = "-m", "pip", "--python", engines.python, "install", "--no-deps", "--no-compile"
            _python(*pip, "-r", HERE / "snakemake.txt")
            _python(*pip, "-r", HERE / "py-tes.txt", "--target", engines.new_py_tes)
            stamp.touch()
    return engines


def _python(*arguments):
    subprocess.run([sys.executable, *arguments], check=True)
