"""Sends a plan's outputs from its workspace to their stores."""

import stat
from collections.abc import Iterator

from tesferry.documents.versions import RECEIPT_VERSION
from tesferry.errors import StorageError, quoted
from tesferry.files import paths, patterns
from tesferry.files.rooted import Root
from tesferry.storage import urls
from tesferry.v1.failure_pb2 import Reason
from tesferry.v1.plan_pb2 import PlannedOutput, StoragePlan
from tesferry.v1.receipt_pb2 import Export
from tesferry.v1.task_pb2 import FileType
from tesferry.v1.transfer_pb2 import FileResult
from tesferry_transfer.filesystem.listed_names import check_found_path
from tesferry_transfer.filesystem.source import Source
from tesferry_transfer.scheduling.call import Call
from tesferry_transfer.scheduling.jobs import Claims, Item, Job, Steps, type_warning
from tesferry_transfer.stores.selection import Stores

# The directories above a file in the walk, by device and inode. Meeting one again is a loop.
Ancestors = frozenset[tuple[int, int]]


class Publisher:
    """Links are followed inside the workspace, and what they lead to is published."""

    def __init__(
        self, plan: StoragePlan, workspace: Root, stores: Stores, call: Call, *, lenient: bool
    ) -> None:
        self._plan = plan
        self._workspace = workspace
        self._stores = stores
        self._call = call
        self._lenient = lenient
        self._claims = Claims()

    def jobs(self) -> Iterator[Job]:
        for entry in self._plan.outputs:
            item = Item(entry.index, entry.path, entry.url)
            publish = self._publish_pattern if entry.path_prefix else self._publish_output
            yield Job(item, publish(entry, item))

    def _publish_output(self, entry: PlannedOutput, item: Item) -> Steps:
        try:
            is_directory = stat.S_ISDIR(self._workspace.stat(item.path).st_mode)
        except (FileNotFoundError, NotADirectoryError):
            yield self._missing(item)
            return
        found = FileType.DIRECTORY if is_directory else FileType.FILE
        if not is_directory and urls.names_directory(item.url):
            item.url = urls.child(item.url, item.path.rpartition("/")[2])
        result = item.result(found) if is_directory else self._send(item)
        if result:
            result.warning = type_warning(item.path, entry.type, found)
            yield result
        if is_directory:
            yield from self._publish_directory(item, frozenset())

    def _missing(self, item: Item) -> FileResult:
        if self._lenient:
            result = item.result()
            result.warning = f"{quoted(item.path)} was not produced, and is skipped."
            return result
        remedy = (
            "Its wildcards are taken literally; set path_prefix to make it a pattern."
            if patterns.has_wildcard(item.path)
            else "If it is optional, set MissingOutputs to warn."
        )
        return item.failed(StorageError(Reason.REASON_NOT_FOUND, f"it was not produced. {remedy}"))

    def _publish_pattern(self, entry: PlannedOutput, item: Item) -> Steps:
        # Slow to import, and few tasks have a pattern.
        from tesferry_transfer.outputs import wildcards

        found = wildcards.matches(self._workspace, entry.path, self._call.cancel)
        if not found:
            result = item.result()
            result.warning = f"nothing matches {quoted(item.path)}."
            yield result
        for path in found:
            name = paths.below(path, entry.path_prefix)
            match = Item(item.index, path, urls.child(item.url, name or ""))
            if name is None:
                problem = f"it is outside path_prefix {quoted(entry.path_prefix)}. Shorten that."
                yield match.failed(StorageError(Reason.REASON_INVALID_TASK, problem))
            else:
                yield Job(match, self._publish_found(match, frozenset()))

    def _publish_found(self, item: Item, above: Ancestors) -> Steps:
        """Something that may be a directory."""
        check_found_path(item.path)
        if stat.S_ISDIR(self._workspace.stat(item.path).st_mode):
            yield from self._publish_directory(item, above)
        else:
            yield from self._publish_file(item)

    def _publish_directory(self, item: Item, above: Ancestors) -> Steps:
        status = self._workspace.stat(item.path)
        if (identity := (status.st_dev, status.st_ino)) in above:
            raise StorageError(
                Reason.REASON_UNSAFE_PATH, "it leads back to a directory above it. Remove the link."
            )
        listing = self._workspace.list(item.path)
        if not listing:
            store = self._stores.for_output(item.url)
            item.route = store.route
            self._call.retrier.run(item.route, store.make_directory, item.url)
        above |= {identity}
        for name, kind in listing:
            child = item.child(name)
            if kind == stat.S_IFREG:
                yield Job(child, self._publish_file(child))
            else:
                yield Job(child, self._publish_found(child, above))

    def _publish_file(self, item: Item) -> Steps:
        check_found_path(item.path)
        if result := self._send(item):
            yield result

    def _send(self, item: Item) -> FileResult | None:
        """None if another entry of the task covers the same file."""
        if not self._claims.take(urls.identity(item.url), item.path):
            return None
        store = self._stores.for_output(item.url)
        item.route = store.route

        def write() -> tuple[int, Export | None]:
            with Source(self._workspace, item.path, self._call.meter) as source:
                return source.size, store.write(item.url, source)

        size, export = self._call.retrier.run(item.route, write)
        result = item.result(FileType.FILE, size)
        receipt = result.receipt
        receipt.version, receipt.index, receipt.size_bytes = RECEIPT_VERSION, item.index, size
        receipt.path, receipt.url = result.path, result.url
        if export:
            receipt.export.CopyFrom(export)
        return result
