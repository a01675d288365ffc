"""The `tesferry` command under resource limits."""

from tests.support.fleet import TESFERRY


def capped(**limits):
    """Keys are prlimit's, such as `nofile`, and `data` for heap and thread stacks together."""
    return ("prlimit", *(f"--{name}={value}" for name, value in limits.items()), *TESFERRY)
