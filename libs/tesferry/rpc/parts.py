"""Messages of any size, as streams of parts that each fit a gRPC message."""

from collections.abc import Iterable, Iterator
from copy import copy
from itertools import chain, islice, pairwise
from typing import Any, TypeVar, cast

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from tesferry import limits
from tesferry.errors import InvalidError, failure
from tesferry.v1.failure_pb2 import Failure, Reason

M = TypeVar("M", bound=Message)

_PART_BYTES = limits.MIB
_ITEMS_NAMED = 20


def split(message: M) -> Iterator[M]:
    """The `slices` of a message that has a `more` field, which is set on all but the last."""
    return _marked(slices(message))


def merge(parts: Iterable[M]) -> M:
    """The whole message. A stream that is empty, cut short or too large is refused."""
    whole: M | None = None
    more = True
    for part in bounded(parts):
        more = part.more  # type: ignore[attr-defined]
        if whole is None:
            whole = part
        else:
            whole.MergeFrom(part)
    if whole is None or more:
        raise InvalidError(
            Reason.REASON_INVALID_REQUEST,
            "the stream ended before its last part. Send every part, with `more` set on all but "
            "the last.",
        )
    whole.ClearField("more")
    return whole


def bounded(messages: Iterable[M], limit: int = limits.STREAMED_BYTES) -> Iterator[M]:
    """The messages of a stream, until together they pass `limit` bytes."""
    size = 0
    for message in messages:
        size += message.ByteSize()
        if size > limit:
            raise InvalidError(
                Reason.REASON_LIMIT_EXCEEDED,
                f"the stream is larger than {limit // limits.MIB} MiB. Split the task.",
            )
        yield message


def batches(items: Iterable[Any]) -> Iterator[list[Any]]:
    """Messages or strings, in order, in lists that each fit a gRPC message."""
    batch: list[Any] = []
    size = 0
    for item in items:
        weight = 8 + _size(item)
        if batch and size + weight > _PART_BYTES:
            yield batch
            batch, size = [], 0
        batch.append(item)
        size += weight
    if batch:
        yield batch


def slices(message: M) -> Iterator[M]:
    """Messages that each fit a gRPC message, and that merge back into `message`.

    An item that cannot fit is refused here, and not later, where gRPC would hide the error.
    """
    if problems := list(islice(oversized_items(message), _ITEMS_NAMED)):
        raise InvalidError.from_failures(problems)
    return _slices(message)


def oversized_items(message: Message, prefix: str = "") -> Iterator[Failure]:
    """A failure for each text, map or item of a list that is too large for one message."""
    if message.ByteSize() <= limits.ITEM_BYTES:
        return
    for field, value in message.ListFields():
        name = prefix + field.name
        if isinstance(value, Message):
            # The fields of a task are named from the task, whichever request carries it.
            yield from oversized_items(value, "" if name == "task" else f"{name}.")
        elif _is_list(field):
            for index, item in enumerate(value):
                if _size(item) > limits.ITEM_BYTES:
                    yield _too_large(f"{name}[{index}]", item)
        elif _field_size(message, field) > limits.ITEM_BYTES:
            yield _too_large(name, value)


def _too_large(name: str, item: object) -> Failure:
    bulk = ""
    if isinstance(item, Message):
        fields = (field for field, _ in item.ListFields())
        bulk = f", mostly in its {max(fields, key=lambda field: _field_size(item, field)).name}"
    return failure(
        Reason.REASON_LIMIT_EXCEEDED,
        f"is larger than {limits.ITEM_BYTES // limits.MIB} MiB{bulk}. Store that text as a file, "
        "and give its URL instead.",
        field=name,
    )


def _slices(message: M) -> Iterator[M]:
    make: Any = type(message)
    if message.ByteSize() <= _PART_BYTES:
        yield copy(message)
        return
    for field, value in message.ListFields():
        pieces: Iterable[object]
        if isinstance(value, Message):
            pieces = _slices(value)
        else:
            pieces = batches(value) if _is_list(field) else [value]
        for piece in pieces:
            yield make(**{field.name: piece})


def _marked(parts: Iterator[M]) -> Iterator[M]:
    for part, following in pairwise(chain(parts, [None])):
        part.more = following is not None  # type: ignore[union-attr]
        yield cast(M, part)


def _is_list(field: FieldDescriptor) -> bool:
    is_map = field.message_type and field.message_type.GetOptions().map_entry
    return field.is_repeated and not is_map


def _field_size(message: Message, field: FieldDescriptor) -> int:
    return type(message)(**{field.name: getattr(message, field.name)}).ByteSize()


def _size(item: Message | str) -> int:
    return item.ByteSize() if isinstance(item, Message) else len(item.encode())
