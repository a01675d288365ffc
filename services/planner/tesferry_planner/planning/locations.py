"""The rules for one container path and for one URL. No complaint here repeats a URL."""

import re
from urllib.parse import unquote, urlsplit

from tesferry import limits
from tesferry.documents.findings import Findings
from tesferry.errors import quoted
from tesferry.files import paths, patterns
from tesferry.storage import urls
from tesferry.v1.config_pb2 import SharedVolume

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")
_SUPPORTED = f"The supported schemes are {', '.join(urls.SCHEMES)}."


def container_path(field: str, text: str, findings: Findings, *, pattern: bool = False) -> str:
    """The path normalised, or "" if it is refused."""
    size = len(text.encode())
    if not text:
        findings.refuse(field, "is missing. Give an absolute container path.")
    elif not text.startswith("/"):
        # A URL that was put in the wrong field is still a secret.
        shown = quoted(urls.redact(text))
        findings.refuse(field, f"{shown} is not absolute. Start it with /.")
    elif "\0" in text:
        findings.refuse(field, f"{quoted(text)} holds a NUL, which no file name can. Remove it.")
    elif size > limits.PATH_BYTES:
        findings.exceed(field, f"is longer than {limits.PATH_BYTES} bytes. Shorten it.")
    elif (path := paths.normalise(text)).count("/") > limits.PATH_DEPTH:
        findings.exceed(field, f"is more than {limits.PATH_DEPTH} directories deep. Flatten it.")
    elif size > limits.NAME_BYTES and _has_long_name(path, pattern):
        findings.exceed(field, f"has a name longer than {limits.NAME_BYTES} bytes. Shorten it.")
    else:
        return path
    return ""


def check_url(
    field: str, url: str, shared: SharedVolume, findings: Findings, *, is_input: bool
) -> None:
    scheme = urls.scheme(url)
    complaint = ""
    if len(url.encode()) > limits.URL_BYTES:
        findings.exceed(field, f"is longer than {limits.URL_BYTES} bytes. Shorten it.")
    elif not url:
        complaint = "is missing. Give a URL" + (", or content." if is_input else ".")
    elif not scheme:
        complaint = f"is neither a URL nor an absolute path. {_SUPPORTED}"
    elif scheme not in urls.SCHEMES:
        complaint = f"the scheme {quoted(scheme)} is not supported. {_SUPPORTED}"
    elif "\0" in url:
        complaint = "holds a NUL. Remove it."
    elif scheme == "file":
        complaint = _file_complaint(urls.file_path(url), shared, is_input)
    elif scheme in urls.BUCKET_SCHEMES:
        complaint = urls.bucket_problem(url)
    elif scheme == "drs":
        complaint = _drs_complaint(url, is_input)
    else:
        complaint = _server_complaint(url, scheme)
    if complaint:
        findings.refuse(field, complaint)


def _has_long_name(path: str, pattern: bool) -> bool:
    names = (name for name in path.split("/") if not pattern or patterns.is_literal(name))
    return any(len(name.encode()) > limits.NAME_BYTES for name in names)


def _file_complaint(path: str, shared: SharedVolume, is_input: bool) -> str:
    if not (shared.host_base_path and shared.container_base_path):
        return (
            "file: URLs and bare paths are switched off. Use another scheme, or have the operator "
            "give this task's team a SharedVolume, or without teams, set HOST_BASE_PATH and "
            "CONTAINER_BASE_PATH."
        )
    base = paths.normalise(shared.host_base_path)
    spellings = (path, unquote(path)) if is_input else (path,)
    if any(paths.contains(base, paths.normalise(spelling)) for spelling in spellings):
        return ""
    return f"{quoted(path)} is outside the shared volume. Use a path below {quoted(base)}."


def _drs_complaint(url: str, is_input: bool) -> str:
    if not is_input:
        return urls.DRS_IS_READ_ONLY
    return "" if urls.drs_object(url) else urls.NO_DRS_URL


def _server_complaint(url: str, scheme: str) -> str:
    # FTP sends names decoded, so an encoded line break would start a new command as well.
    if _CONTROL.search(unquote(url) if scheme == "ftp" else url):
        return "holds a line break or another control character. Remove it."
    try:
        parts = urlsplit(url)
        reachable = bool(parts.hostname) and parts.port != 0
    except ValueError:
        reachable = False
    if reachable:
        return ""
    return (
        f"has no valid host and port. Write {scheme}://host/path or {scheme}://host:port/path, "
        "and percent-encode any password."
    )
