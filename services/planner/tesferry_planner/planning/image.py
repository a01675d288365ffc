"""What a mount would hide of an executor's image, and which mounts are refused for it."""

from collections.abc import Iterable

from tesferry.errors import quoted
from tesferry.files import paths

_PROGRAMS = [
    f"{base}/{name}"
    for base in ("", "/usr")
    for name in """bin sbin lib lib32 lib64 libx32 libexec lib/x86_64-linux-gnu
        lib/aarch64-linux-gnu""".split()
]
_SYSTEM = frozenset(
    _PROGRAMS
    + """/boot /dev /etc /proc /sys /usr /usr/include /usr/share /usr/local /usr/local/bin
        /usr/local/sbin /usr/local/lib""".split()
)
_INSIDE_SYSTEM = tuple(f"{directory}/" for directory in _SYSTEM)
_KERNEL = ("/dev/", "/proc/", "/sys/")
COMMONLY_FILLED = frozenset(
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


def is_inside_system(path: str) -> bool:
    """Whether the path lies among the image's system files."""
    return path.startswith(_INSIDE_SYSTEM) and not path.startswith(_KERNEL)
