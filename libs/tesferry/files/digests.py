"""The digest in a receipt, computed one way for the writer and for the verifier."""

import base64
import hashlib

from tesferry.files.crc import Crc
from tesferry.limits import MIB
from tesferry.v1.receipt_pb2 import Digest

# Larger objects are usually uploaded in parts, and then their ETag is no MD5.
_MD5_UP_TO = 8 * MIB


class Digester:
    """Computes a file's digest from its chunks. MD5 is slow, so only a small file gets one."""

    def __init__(self, expected_size: int) -> None:
        self._size = 0
        self.crc = Crc()
        self._md5 = hashlib.md5(usedforsecurity=False) if expected_size <= _MD5_UP_TO else None

    def update(self, chunk: bytes) -> None:
        self._size += len(chunk)
        self.crc.update(chunk)
        if self._md5:
            self._md5.update(chunk)

    def digest(self) -> Digest:
        self.fill(digest := Digest())
        return digest

    def fill(self, digest: Digest) -> None:
        digest.size_bytes = self._size
        digest.crc64nvme = base64.b64encode(self.crc.digest()).decode()
        digest.md5 = self._md5.hexdigest() if self._md5 else ""
