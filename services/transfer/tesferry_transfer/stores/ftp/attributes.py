"""A file's mode and time, through whichever of FTP's optional commands a server has."""

import re
import time

from tesferry_transfer.filesystem.file_info import FileInfo
from tesferry_transfer.stores.ftp.session import Session

_MLST_MODE = re.compile(r"[ ;]unix\.mode=(?:0o)?([0-7]+);", re.IGNORECASE)
_LISTED_MODE = re.compile(r"^(?:\d{3}-| )?-([-rwxsStT]{9})", re.MULTILINE)
_EXECUTE = 0o111


def is_executable(session: Session, path: str) -> bool:
    return bool((_mode_of(session, path) or 0) & _EXECUTE)


def set_attributes(session: Session, path: str, info: FileInfo, *, is_new: bool) -> None:
    """Give a file the time and the execute bit of `info`, as far as the server allows."""
    if info.mtime_ns is not None:
        utc = time.strftime("%Y%m%d%H%M%S", time.gmtime(info.mtime_ns // 10**9))
        if not session.offers(f"MFMT {utc} {path}"):
            session.offers(f"MDTM {utc} {path}")  # vsftpd's way.
    if info.executable or not is_new:
        mode = _mode_of(session, path) or 0o644
        # Whoever may read it may run it. The server's other bits stay.
        wanted = mode | (mode & 0o444) >> 2 if info.executable else mode & ~_EXECUTE
        if wanted != mode:
            session.offers(f"SITE CHMOD {wanted:03o} {path}")


def _mode_of(session: Session, path: str) -> int | None:
    """The permission bits of a regular file, if the server shows them."""
    if facts := session.offers(f"MLST {path}"):
        found = _MLST_MODE.search(facts)
        return int(found[1], 8) & 0o777 if found else None
    if set(path).isdisjoint("*?[{") and (  # STAT would glob these.
        found := _LISTED_MODE.search(session.listing_line(path))
    ):
        return int("".join("0" if bit in "-ST" else "1" for bit in found[1]), 2)
    return None
