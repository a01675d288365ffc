"""The Content-Type of an upload."""

import mimetypes
import posixpath

_COMPRESSED = {"gzip": "application/gzip", "bzip2": "application/x-bzip2", "xz": "application/x-xz"}
_guess_type = mimetypes.MimeTypes().guess_type


def content_type(key: str) -> str:
    """The type of the stored bytes: `a.txt.gz` is gzip, not text."""
    kind, encoding = _guess_type("file" + posixpath.splitext(key)[1])
    return (_COMPRESSED.get(encoding) if encoding else kind) or "application/octet-stream"
