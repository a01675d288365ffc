"""Directories in a bucket: the keys under a prefix, without their folder markers."""

from typing import NamedTuple
from urllib.parse import unquote_plus

from tesferry.errors import StorageError
from tesferry.v1.failure_pb2 import Reason
from tesferry_transfer.stores.base import Entry, Page
from tesferry_transfer.stores.s3 import refusals
from tesferry_transfer.stores.s3.bucket import Bucket


class _Keys(NamedTuple):
    """One page. `following` is the token of the next, or ""."""

    keys: list[str]
    empty: set[str]
    following: str


class Lister:
    """A folder marker is a key that ends in a slash, or an empty object beside `key/…`."""

    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        self._empty_files: set[str] = set()  # Listed, and known to be no markers.

    def page(self, key: str, cursor: str) -> Page:
        prefix = key.removesuffix("/") + "/" if key else ""
        query = {"continuation-token": cursor} if cursor else {}
        listed = self._list(prefix, query)
        if not (listed.keys or cursor or listed.following):
            raise StorageError(Reason.REASON_NOT_FOUND, "no key has this prefix. Check the URL.")
        markers = self._markers_in(listed) if listed.empty else set()
        self._empty_files |= listed.empty - markers
        entries = [
            _entry(key, prefix) for key in listed.keys if key != prefix and key not in markers
        ]
        return Page(entries, [listed.following] if listed.following else [])

    def is_marker(self, key: str) -> bool:
        """Whether an empty object stands for a folder. One who may not list gets the object."""
        if key in self._empty_files:
            return False
        try:
            return self._has_keys_below(key)
        except refusals.RefusalError as error:
            if error.status in (403, 405, 501) and error.code not in refusals.STALE_KEY_CODES:
                return False
            raise

    def _markers_in(self, listed: _Keys) -> set[str]:
        folders: set[str] = set()
        for key in listed.keys:
            while (key := key.rpartition("/")[0]) and key not in folders:
                folders.add(key)
        # Keys are sorted, so `a/…` can be on a later page only if this one ends with `a…`.
        last = listed.keys[-1] if listed.following else ""
        undecided = (key for key in listed.empty - folders if last.startswith(key))
        return (listed.empty & folders) | set(filter(self._has_keys_below, undecided))

    def _has_keys_below(self, key: str) -> bool:
        listed = self._list(f"{key}/", {"max-keys": "1"})
        while listed.following and not listed.keys:  # A page of deleted versions is empty.
            listed = self._list(f"{key}/", {"continuation-token": listed.following})
        return any(found.startswith(f"{key}/") for found in listed.keys)

    def _list(self, prefix: str, more: dict[str, str]) -> _Keys:
        query = {"list-type": "2", "encoding-type": "url", "prefix": prefix} | more
        with self._bucket.request("GET", "", query=query) as response:
            page = refusals.document(response, "ListBucketResult")
        decode = unquote_plus if page.findtext("{*}EncodingType") == "url" else str
        namespace = page.tag.removesuffix("ListBucketResult")  # `{*}` is slow for each key.
        keys, empty = [], set()
        for item in page.iterfind("{*}Contents"):
            keys.append(key := decode(item.findtext(f"{namespace}Key", "")))
            if item.findtext(f"{namespace}Size") == "0" and not key.endswith("/"):
                empty.add(key)
        truncated = page.findtext("{*}IsTruncated")
        following = page.findtext("{*}NextContinuationToken", "") if truncated == "true" else ""
        is_stuck = truncated != "false" and following in ("", more.get("continuation-token"))
        if is_stuck and not (keys and "max-keys" in more):
            raise StorageError(
                Reason.REASON_REJECTED,
                "the server cut a listing short and gave no token for the rest. Use a server "
                "that implements ListObjectsV2, or name the files one by one.",
            )
        return _Keys(keys, empty, following)


def _entry(key: str, prefix: str) -> Entry:
    if not key.startswith(prefix):
        problem = "the server listed a key outside the prefix. Check how it encodes listings."
        return Entry(key, problem=StorageError(Reason.REASON_REJECTED, problem))
    return Entry(key[len(prefix) :].removesuffix("/"), is_directory=key.endswith("/"))
