"""What a mount would hide of an executor's image, and which mounts are refused for it."""

from collections.abc import Iterable

from tesferry import paths
from tesferry.errors import quoted

_LIBRARIES = [
    f"{base}/{name}"
    for base in ("", "/usr")
    for name in """bin sbin lib lib32 lib64 libx32 libexec lib/x86_64-linux-gnu
        lib/aarch64-linux-gnu""".split()
]
_SYSTEM = frozenset(
    _LIBRARIES
    + """/boot /dev /etc /proc /sys /usr /usr/include /usr/share /usr/local /usr/local/bin
        /usr/local/sbin /usr/local/lib""".split()
)
_INSIDE_SYSTEM = tuple(f"{directory}/" for directory in _SYSTEM)
_KERNEL = ("/dev/", "/proc/", "/sys/")
_COMMONLY_FILLED = frozenset(
    """/app /conda /data /home /nix /opt /opt/bin /opt/conda /opt/conda/bin /opt/conda/envs
    /opt/venv /root /run /srv /var /var/lib /var/run /venv""".split()
)


def refusal(path: str, forbidden: Iterable[str]) -> str:
    """Why nothing may be mounted at `path`, or "" if it may."""
    if path in _SYSTEM:
        return "which would hide that system directory of the image"
    if path.startswith(_KERNEL) and not paths.contains("/dev/shm", path):
        return "where the kernel's own files are"
    for prefix in forbidden:
        if paths.contains(prefix, path) or paths.contains(path, prefix):
            return f"but the operator forbids mounts at, below or above {quoted(prefix)}"
    return ""


def may_hide_files(path: str, *, is_directory: bool) -> bool:
    """Whether images often have files there. One file among the system's hides none beside it."""
    inside_system = path.startswith(_INSIDE_SYSTEM) and not path.startswith(_KERNEL)
    return path in _COMMONLY_FILLED or (is_directory and inside_system)
