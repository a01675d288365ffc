"""The Content-Type of an upload."""

import mimetypes
import posixpath
from functools import cache

_COMPRESSED = {"gzip": "application/gzip", "bzip2": "application/x-bzip2", "xz": "application/x-xz"}
# Making the table reads the system's files, which a task that only downloads never needs.
_types = cache(mimetypes.MimeTypes)


def content_type(key: str) -> str:
    """The type of the stored bytes: `a.txt.gz` is gzip, not text."""
    kind, encoding = _types().guess_type("file" + posixpath.splitext(key)[1])
    return (_COMPRESSED.get(encoding) if encoding else kind) or "application/octet-stream"
