"""CRCs with the interface of hashlib."""

import zlib
from collections.abc import Callable
from functools import cache


class Crc:
    """A CRC-64/NVME, CRC-32C or CRC-32. Those of consecutive pieces can be joined."""

    def __init__(self, algorithm: str = "crc64nvme") -> None:
        self.value = 0
        self._algorithm = algorithm
        self._function = zlib.crc32 if algorithm == "crc32" else _from_awscrt(algorithm)

    def update(self, data: bytes | memoryview, /) -> None:
        self.value = self._function(data, self.value)

    def append(self, following: "Crc", size: int) -> None:
        """Go on as if updated with the `size` bytes that `following` has seen."""
        combine = _from_awscrt(f"combine_{self._algorithm}")
        self.value = combine(self.value, following.value, size)

    def digest(self) -> bytes:
        return self.value.to_bytes(8 if self._algorithm == "crc64nvme" else 4)


@cache
def _from_awscrt(name: str) -> Callable[..., int]:
    from awscrt import checksums  # Slow to load, and most small files never need it.

    function: Callable[..., int] = getattr(checksums, name)
    return function
