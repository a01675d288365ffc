"""A local copy of some objects, kept current by one list and then a watch."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Generic, TypeVar

from tesferry.errors import CanceledError
from tesferry.process.cancellation import CancelToken
from tesferry.process.clock import Backoff
from tesferry_kube.api import Api, Labels, Object, pause_after_watch
from tesferry_kube.api_errors import ExpiredError

T = TypeVar("T")

_WATCH_SECONDS = 55


class Cache(Generic[T]):
    """It may lag behind the API server, so confirm there whatever cannot be undone.

    `convert` gives what to keep of an object, or None to ignore it. `index` names the group that
    an item is found in. `on_change` gets an item before and after, with None for absence, and
    must not block.
    """

    def __init__(
        self,
        kind: str,
        labels: Labels,
        fields: Labels,
        *,
        convert: Callable[[Object], T | None],
        index: Callable[[T], str],
        on_change: Callable[[T | None, T | None], None],
    ) -> None:
        self.kind = kind
        self.is_listed = False
        self._labels, self._fields = labels, fields
        self._convert, self._index, self._on_change = convert, index, on_change
        self._lock = threading.Lock()
        self._items: dict[str, T] = {}
        self._groups: defaultdict[str, dict[str, T]] = defaultdict(dict)
        self._versions: dict[str, str] = {}
        self._resume_at = ""

    def get(self, name: str) -> T | None:
        return self._items.get(name)

    def group(self, key: str) -> list[T]:
        with self._lock:
            return list(self._groups.get(key, {}).values())

    def run(
        self,
        api: Api,
        longest_pause: float,
        on_listed: Callable[[Exception | None], None],
        cancel: CancelToken,
    ) -> None:
        """Keep it current until `cancel`. `on_listed` gets None after a list, or an error."""
        backoff = Backoff(0.5, longest_pause, api.clock)
        with suppress(CanceledError):
            while True:
                began = time.monotonic()
                failure = self._try_to_follow(api, on_listed, cancel)
                if isinstance(failure, ExpiredError):
                    self._resume_at = ""
                elif failure:
                    on_listed(failure)
                pause_after_watch(
                    backoff, time.monotonic() - began, _WATCH_SECONDS, failure, cancel
                )

    def _try_to_follow(
        self, api: Api, on_listed: Callable[[None], None], cancel: CancelToken
    ) -> Exception | None:
        try:
            if not self._resume_at:
                self._resume_at = self._list(api)
                on_listed(None)
            for change, found in api.watch(
                self.kind, self._labels, self._fields, self._resume_at, _WATCH_SECONDS, cancel
            ):
                if change != "BOOKMARK":
                    self._put(found)
                if change == "DELETED":
                    self._remove(found["metadata"]["name"])
                self._resume_at = found["metadata"]["resourceVersion"]
        except CanceledError:
            raise
        except Exception as error:  # A cache that stopped would silently stall every task.
            return error
        return None

    def _list(self, api: Api) -> str:
        """Bring every item up to date, and return the version to watch from."""
        gone, token = set(self._versions), ""
        while True:
            items, token, version = api.page(
                self.kind, self._labels, token=token, fields=self._fields
            )
            for found in items:
                gone.discard(found["metadata"]["name"])
                self._put(found)
            if not token:
                break
        for name in gone:
            self._remove(name)
        self.is_listed = True
        return version

    def _put(self, found: Object) -> None:
        metadata = found["metadata"]
        if self._versions.get(metadata["name"]) != metadata["resourceVersion"]:
            self._versions[metadata["name"]] = metadata["resourceVersion"]
            metadata.pop("managedFields", None)
            self._replace(metadata["name"], self._convert(found))

    def _remove(self, name: str) -> None:
        self._versions.pop(name, None)
        self._replace(name, None)

    def _replace(self, name: str, new: T | None) -> None:
        with self._lock:
            if (old := self._items.get(name)) is not None:
                group = self._index(old)
                del self._groups[group][name]
                if not self._groups[group]:
                    del self._groups[group]
            if new is None:
                self._items.pop(name, None)
            else:
                self._items[name] = self._groups[self._index(new)][name] = new
        if old is not None or new is not None:
            self._on_change(old, new)
