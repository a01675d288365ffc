"""A blob's user metadata: its time as rclone keeps it, and its execute bit."""

import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime

from tesferry_transfer.filesystem.file_info import FileInfo

_MTIME = "mtime"
_GCLOUD_MTIME = "goog-reserved-file-mtime"
_FRACTION = re.compile(r"\.(\d{1,9})", re.ASCII)


def for_upload(info: FileInfo, mode_key: str) -> dict[str, str]:
    metadata = {mode_key: "755"} if info.executable else {}
    if info.mtime_ns is not None:
        seconds, fraction = divmod(info.mtime_ns, 10**9)
        metadata[_MTIME] = f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%T}.{fraction:09}Z"
    return metadata


def file_info(
    size: int, version: str, modified: datetime, metadata: Mapping[str, str], mode_key: str
) -> FileInfo:
    """`modified` is the store's own time, which serves if the metadata has none."""
    mode = metadata.get(mode_key, "")
    is_executable = bool(re.fullmatch("[0-7]{3,7}", mode) and int(mode, 8) & 0o111)
    return FileInfo(size, version, _mtime_ns(metadata, modified), is_executable)


def _mtime_ns(metadata: Mapping[str, str], modified: datetime) -> int:
    text = metadata.get(_MTIME, "")
    with suppress(ValueError, OverflowError):
        if (stated := datetime.fromisoformat(text)).tzinfo:
            fraction = match[1] if (match := _FRACTION.search(text)) else ""
            seconds = int(stated.replace(microsecond=0).timestamp())
            return seconds * 10**9 + int(fraction.ljust(9, "0"))
    if re.fullmatch("[0-9]{1,11}", text := metadata.get(_GCLOUD_MTIME, "")):
        return int(text) * 10**9
    return int(modified.timestamp()) * 10**9
