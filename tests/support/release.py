"""The released commit, installed from this repository's history and kept in .tools/."""

import fcntl
import subprocess
import sys
import tempfile

from tests.support.manual import REPOSITORY

RELEASE = "4b2c2d7"


def installed_release():
    """The directory of its commands, with the dependencies that it pinned."""
    home = (REPOSITORY / ".tools").resolve() / f"release-{RELEASE}"
    home.parent.mkdir(exist_ok=True)
    with home.with_suffix(".lock").open("w") as lock, tempfile.TemporaryDirectory() as source:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Each pytest-xdist process comes here.
        if not (stamp := home / "installed").exists():
            extract_release(source)
            _python("-m", "venv", "--clear", "--without-pip", home)
            pip = "-m", "pip", "--python", home / "bin/python", "install", "--no-compile"
            _python(*pip, "--constraint", f"{source}/constraints.txt", source)
            stamp.touch()
    return home / "bin"


def extract_release(directory):
    archive = subprocess.check_output(["git", "archive", RELEASE], cwd=REPOSITORY)
    subprocess.run(["tar", "--extract", "--directory", directory], input=archive, check=True)


def _python(*arguments):
    subprocess.run([sys.executable, *arguments], check=True)
